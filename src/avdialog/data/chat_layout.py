"""The input of a decoder-only model: the streams and caption, then the dialog in the model's chat template."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Example
from avdialog.data.dialog import TokenDialog
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import Vocabulary
from avdialog.errors import UserError

log = logging.getLogger(__name__)

_SLOT = re.compile(r"@@(\d+)@@")


class ChatLayout(Layout):
    """`[start] rows <s1> rows <s0> … caption <s4> chat`: a state token follows what it has to see.

    The template is rendered around numbered slots, and the utterances' ids take their places, so users' text never
    passes through it. The label at a position is the token that comes next.
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        tokenizer = vocabulary.tokenizer
        if not tokenizer.chat_template:
            raise UserError(f"{settings.backbone.name} has no chat template. Use an instruction-tuned model.")
        self.modalities = [*settings.streams, "caption"]
        self.caption_state = self.state(self.input.history_token or self.input.question_token)
        self.pack_length = self.input.pack_length
        self._prompts: dict[int, list[list[int] | int]] = {}

        closing = _SLOT.split(self._render(2))[-1]
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.end_id = next((token for token in self._ids(closing) if token in special), tokenizer.eos_token_id)
        # The model expects its start token first, so the streams go after it.
        text, start = self._render(3), tokenizer.bos_token
        self.start = [tokenizer.bos_token_id] if start and text.startswith(start) and text.count(start) == 1 else []

        self.one_pass = self.input.one_pass and self.input.history is None
        if self.one_pass and not all(self._only_appends(rounds) for rounds in range(3)):
            log.info("The chat template of %s rewrites earlier turns: training turn by turn.", settings.backbone.name)
            self.one_pass = False

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        ids = list(self.start)
        modalities = []
        contents = [*([self.placeholder_id] * len(rows) for rows in streams), caption]
        for content, state in zip(contents, [*self.stream_states, self.caption_state], strict=True):
            modalities.append((len(ids) + len(content), len(ids), len(content)))
            ids += content + state

        answer_starts = {}
        for piece in self._prompt(turns[-1] - first):
            if isinstance(piece, int):
                turn, is_answer = first + piece // 2, piece % 2
                if is_answer:
                    answer_starts[turn] = len(ids)
                piece = (dialog.answers[turn] or []) if is_answer else dialog.questions[turn]
            ids += piece
        prompt_length = answer_starts[turns[-1]] = len(ids)
        ids += dialog.answers[turns[-1]] or []

        labels = [IGNORED] * len(ids)
        for turn in turns:
            if (answer := dialog.answers[turn]) is not None:
                labels[answer_starts[turn] - 1 : answer_starts[turn] + len(answer)] = [*answer, self.end_id]
        return Example(ids, labels, modalities, streams), prompt_length

    def _prompt(self, rounds: int) -> list[list[int] | int]:
        """The template's ids, and each utterance's number, for a question after so many rounds."""
        if rounds not in self._prompts:
            parts = _SLOT.split(self._render(2 * rounds + 1))
            pieces: list[list[int] | int] = [int(p) if index % 2 else self._ids(p) for index, p in enumerate(parts)]
            pieces[0] = self._ids(parts[0])[len(self.start) :]
            self._prompts[rounds] = pieces
        return self._prompts[rounds]

    def _only_appends(self, rounds: int) -> bool:
        shorter, longer = self._prompt(rounds), self._prompt(rounds + 1)
        return longer[: len(shorter) + 1] == [*shorter, 2 * rounds + 1]

    def _render(self, utterances: int) -> str:
        messages = [{"role": ("user", "assistant")[n % 2], "content": f"@@{n}@@"} for n in range(utterances)]
        return self.vocabulary.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=utterances % 2 == 1,
            # Some templates print today's date, which would make a run's input change overnight.
            strftime_now=lambda _: "1 Jan 2025",
        )

    def _ids(self, text: str) -> list[int]:
        return self.vocabulary.tokenizer.encode(text, add_special_tokens=False)
