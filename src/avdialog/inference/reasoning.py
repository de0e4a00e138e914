"""A local model's reply that reasons before it answers: keeping its tags, and giving it room to finish."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from avdialog.config.settings import DecodeSettings
from avdialog.dialog.question import Answer
from avdialog.scoring.replies import final_answer

MORE_ROOM = (4096, 32768)  # the tokens of a second and a third try

_TAG = re.compile(r"think|thought|reason|channel|answer", re.IGNORECASE)  # </think>, [THINK], Gemma's <channel|>
_OPENING = re.compile(r"(?:<think>|<thinking>|\[THINK\]|◁think▷|<\|channel>thought)\s*\Z")


def hidden_ids(tokenizer: Any) -> set[int]:
    """The special tokens that a reply's text leaves out: all but the tags that set its reasoning apart."""
    added = tokenizer.added_tokens_decoder
    return {index for index, token in added.items() if token.special and not _TAG.search(token.content)}


def opened_reasoning(prompt: str) -> str:
    """The tag with which a prompt begins the model's reasoning, if any. Without it, that would pass for an answer."""
    match = _OPENING.search(prompt)
    return match[0] if match else ""


def with_room_to_finish(
    answer: Answer, ask_again: Callable[[int], Answer], decode: DecodeSettings, had: int, most: int
) -> Answer:
    """The answer, or if the `had` tokens were all reasoning, one with room for more, up to `most`.

    A reply that still has not reached its answer is a failure, and so is never scored as wrong.
    """
    rooms = [] if decode.max_length else sorted({min(room, most) for room in MORE_ROOM})
    for room in rooms:
        if room > had and _is_still_reasoning(answer):
            answer = ask_again(room)
    if not _is_still_reasoning(answer):
        return answer
    advice = (
        "raise decode.max_length" if decode.max_length else "the model was still reasoning when it had no more room"
    )
    return replace(answer, failure=f"the reply was cut off before its answer began; {advice}")


def _is_still_reasoning(answer: Answer) -> bool:
    return answer.truncated and bool(answer.text) and not final_answer(answer.text)
