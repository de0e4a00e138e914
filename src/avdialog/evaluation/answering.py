"""Answering all of a split's questions, as they are and in blind tests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accelerate import Accelerator

from avdialog.config.settings import Settings
from avdialog.dialog.agenda import Agenda, turn_by_turn
from avdialog.dialog.messages import answer_from, reads_earlier_answers, rotations
from avdialog.dialog.question import Answer, Media, Question, by_video
from avdialog.evaluation.own_history import answer_in_order
from avdialog.evaluation.replies import AnswerFunction, Replies
from avdialog.inference.loaders import QuestionSet
from avdialog.scoring.error_bars import SIGNIFICANT, difference
from avdialog.scoring.scored import Scored

# The work is shared among processes, and an interruption loses none of it.


class Answered(NamedTuple):
    """A split's questions, with the history that the model had for them, and their answers."""

    questions: list[Question]
    answers: list[Answer]
    unscored: list[Answer]  # to the earlier turns, which serve only as history


def agenda_of(asked: QuestionSet, settings: Settings) -> Agenda:
    """What the model must answer for these questions, by `decode.history`."""
    has_history = any(len(dialog.turns) > 1 for dialog in asked.dialogs)
    if settings.decode.history == "own" and has_history and reads_earlier_answers(asked.dialogs, settings):
        assert asked.question is not None
        return turn_by_turn(asked.dialogs, asked.questions, asked.question)
    return Agenda.of(asked.questions)


def answer_agenda(
    answer: AnswerFunction,
    agenda: Agenda,
    dialogs_at_once: Callable[[], int],
    accelerator: Accelerator,
    partial: Path | None = None,
    title: str = "Answering",
) -> Answered:
    """Answer the agenda, and give every process all answers. The folder `partial` keeps them, to resume from."""
    if not agenda.dialogs:
        return Answered(agenda.questions, answer_all(answer, agenda.questions, accelerator, partial, title), [])
    replies = Replies(answer, accelerator, partial)
    questions, answers = answer_in_order(agenda, replies, dialogs_at_once, accelerator, title)
    unscored = [each for each, is_scored in zip(answers, agenda.is_scored, strict=True) if not is_scored]
    return Answered(list(compress(questions, agenda.is_scored)), list(compress(answers, agenda.is_scored)), unscored)


def answer_all(
    answer: AnswerFunction,
    questions: Sequence[Question],
    accelerator: Accelerator,
    partial: Path | None = None,
    title: str = "Answering",
) -> list[Answer]:
    """The same for questions that hold their history, and so can be answered in any order."""
    asked = [rotations(question) for question in questions]
    numbered = dict(enumerate(chain(*asked)))
    replies = Replies(answer, accelerator, partial)
    remaining = by_video(numbered, [number for number in numbered if number not in replies.known])
    mine = np.array_split(remaining, accelerator.num_processes)[accelerator.process_index].tolist()
    with replies.progress_bar(title, len(mine)) as bar:
        replies.ask({number: numbered[number] for number in mine}, bar)
    replies.gather()

    in_order = (replies.known[number] for number in numbered)
    return [
        answer_from(question, [next(in_order) for _ in ways]) for question, ways in zip(questions, asked, strict=True)
    ]


# Blind tests, or modality ablations: what a model scores when an input is taken away, or is another video's.


class BlindTest(NamedTuple):
    """A way to change a split's questions."""

    name: str
    input: str | None  # the one input that it removes or replaces; None for several


NO_HISTORY = BlindTest("no history", "history")

Blinded = Iterator[tuple[BlindTest, list[Question]]]


def blind_agendas(agenda: Agenda, settings: Settings) -> Iterator[tuple[BlindTest, Agenda]]:
    """Each test that applies. It changes the turns that are not scored too, or their answers would tell the input."""
    for test, questions in blind_tests(agenda.questions, settings):
        changed = agenda._replace(questions=questions)
        yield test, Agenda.of(changed.scored) if test == NO_HISTORY else changed


def blind_tests(questions: Sequence[Question], settings: Settings) -> Blinded:
    """Each test that applies, with its questions."""
    # Attention cannot say where a stream that is gone was needed. A learned span can be tested.
    questions = [replace(each, wants_span=each.wants_span and settings.train.spans) for each in questions]
    inputs = questions[0].media.inputs
    for name in inputs:
        yield from _media_tests(questions, settings.seed, name, [name])
    if len(inputs) > 1:
        yield from _media_tests(
            questions, settings.seed, "picture and sound" if questions[0].media.is_file else "streams", inputs
        )

    dialogs = [question.dialog for question in questions]
    if settings.input.caption != "none" and any(dialog.caption or dialog.summary for dialog in dialogs):
        changed = [replace(each, dialog=replace(each.dialog, caption="", summary="")) for each in questions]
        yield BlindTest("no caption", "caption"), changed
    if settings.input.history != 0 and any(len(dialog.turns) > 1 for dialog in dialogs):
        changed = [replace(each, dialog=replace(each.dialog, turns=each.dialog.turns[-1:])) for each in questions]
        yield NO_HISTORY, changed


def _media_tests(questions: list[Question], seed: int, name: str, inputs: list[str]) -> Blinded:
    """The questions without these inputs, and with another video's."""
    one_input = name if len(inputs) == 1 else None
    without = [replace(each, media=each.media.replaced(inputs, None)) for each in questions]
    yield BlindTest(f"no {name}", one_input), without
    others = _other_videos(questions, seed)
    if len(others) > 1:
        swapped = [replace(each, media=each.media.replaced(inputs, others[each.dialog.video])) for each in questions]
        yield BlindTest(f"another video's {name}", one_input), swapped


def _other_videos(questions: Sequence[Question], seed: int) -> dict[str, Media]:
    """For each video, the media of the next one in a random ring, so that none gets its own."""
    media = {question.dialog.video: question.media for question in questions}
    ring = list(np.random.default_rng(seed).permutation(list(media)))
    following = ring[1:] + ring[:1]
    return {video: media[other] for video, other in zip(ring, following, strict=True)}


def summarise(full: Scored, blinded: dict[BlindTest, Scored]) -> dict[str, Any]:
    """Each test's drops, overall and for each kind of question."""
    tests = {test.name: scored for test, scored in blinded.items()}
    inputs = {test.name: test.input for test in blinded}
    everything = range(len(full.items))
    overall = {}
    for name, scored in tests.items():
        overall[name] = {metric: drop(full, scored, metric, everything) for metric in scored.metrics}

    by_kind = {}
    for kind, chosen in full.groups(lambda item: item.kind).items():
        drops = {name: drop(full, scored, full.main_metric, chosen) for name, scored in tests.items()}
        needs, shown_by = _needed_most(drops, inputs)
        exact = {
            name: scored.statistics["Exact"].score(chosen) for name, scored in {"full input": full, **tests}.items()
        }
        by_kind[kind] = {"questions": len(chosen), "needs": needs, "shown_by": shown_by, "drops": drops, "Exact": exact}
    return {"metric": full.main_metric, "tests": overall, "by_kind": by_kind}


def drop(full: Scored, blinded: Scored, metric: str, chosen: Sequence[int]) -> dict[str, Any]:
    """How far `metric` falls on the chosen questions, with a paired interval."""
    after = blinded.estimate(metric, chosen)
    fall = difference(full.estimate(metric, chosen), after)
    return {"score": after.score, "drop": fall.value, "interval": fall.interval, "p": fall.p}


def _needed_most(drops: dict[str, dict[str, Any]], inputs: dict[str, str | None]) -> tuple[str | None, str | None]:
    """The single input whose loss hurts most, if any surely does, and the test that shows it."""
    sure = []
    for name in set(filter(None, inputs.values())):
        # Taking a stream away also unsettles the model, so an input counts by the smaller of its tests' drops.
        its_tests = [test for test in reversed(drops) if inputs[test] == name]
        mildest = min(its_tests, key=lambda test: drops[test]["drop"])
        if drops[mildest]["drop"] > 0 and drops[mildest]["p"] < SIGNIFICANT:
            sure.append((drops[mildest]["drop"], name, mildest))
    if not sure:
        return None, None
    _, name, test = max(sure)
    return name, test
