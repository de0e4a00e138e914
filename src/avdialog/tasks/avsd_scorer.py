"""Scoring AVSD as the organisers do, but with answers paired by video instead of by position."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.text import read_json
from avdialog.files.videos import video_key
from avdialog.scoring import yes_no
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.spans import read_durations, span_statistics
from avdialog.tasks.avsd_editions import (
    EDITIONS,
    ONE_REFERENCE,
    PLAIN,
    WHOLE_VIDEO_ON_DSTC10,
    Edition,
    published_scores,
)
from avdialog.tasks.avsd_format import (
    coco_images,
    format_references,
    layout_key,
    named_items,
    parse_answers,
    parse_references,
    repeats_videos,
    video_of,
)
from avdialog.tasks.question_types import one_spelling, question_type
from avdialog.tasks.scorer import EXACT, IOU, References, Scorer

log = logging.getLogger(__name__)


class AvsdScorer(Scorer):
    """Dialogs' last turns, with their edition's rules."""

    advice = "Is it for another edition? Answers to every turn are scored against an evaluation's own_references.json."

    def __init__(self, references: References, questions: Sequence[Item], path: Path, is_plain: bool = True) -> None:
        """`is_plain` says that several references for a question are no sign of DSTC's."""
        self.videos = {video_key(item.video) for item in questions}
        self.fingerprint = fingerprint(
            sorted((video_key(each.video), sorted(each.references)) for each in questions), 8
        )
        self.most = max(len(item.references) for item in questions)  # references of one question
        self.edition = _edition(questions, references.dstc, path, is_plain or self.most == 1)
        self.missing_is_empty = self.edition is EDITIONS[10]
        self.by_turn = self.edition is EDITIONS[10] or repeats_videos(questions)
        self.is_yes_or_no = self.edition is PLAIN and yes_no.is_yes_or_no([item.references for item in questions])
        self.durations = read_durations(references.durations) if references.durations else None
        self.images: dict[str, Item] = {}  # the questions by their ids in COCO's layout
        super().__init__(references, questions, path)
        if len(questions) == 1:
            log.warning("CIDEr needs more than one question, as it weighs n-grams by how many have them. Here it is 0.")

    @staticmethod
    def open(references: References) -> "AvsdScorer":
        """The scorer of a file of references, in the dialog layout or in COCO's."""
        path = references.path
        content = read_json(path)
        is_plain = isinstance(content, dict) and content.get("edition") == PLAIN.name
        scorer = AvsdScorer(references, parse_references(content, path), path, is_plain)
        scorer.images = coco_images(content, path)
        return scorer

    def own_references(self) -> Any:
        if self.references.file:
            return None
        content = format_references(self.questions.values())
        return content | {"edition": PLAIN.name} if self.most > 1 else content

    def key(self, item: Item) -> str:
        return layout_key(item, self.by_turn)

    def items_of(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
        return named_items(dialogs, answers)

    def parse(self, content: Any, path: Path) -> list[Item]:
        return parse_answers(content, path, list(self.questions.values()), self.images)

    def why_unknown(self, answer: Item) -> str:
        if video_key(answer.video) in self.videos:
            return "answers have another number of turns, which these references need in full"
        return "answers are for unknown videos"

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        caveats = self._check_dialogs(items, given, path) + self._caveats_of_references()
        copied = sum(bool(item.spans) and item.spans == item.reference_spans for item in items)
        if copied > len(items) / 2 and self.edition is not PLAIN:  # of templated spans, a model may get all right
            log.warning("%s: most time spans equal the gold ones. Were they copied from the test file?", path)
            caveats.append("gold-spans-copied")
        items = [_completed(item, answer) for item, answer in zip(items, given, strict=True)]
        kinds = one_spelling(item.kind for item in items)
        return Scored(
            self.edition.name,
            [item._replace(kind=kind) for item, kind in zip(items, kinds, strict=True)],
            statistics={},
            references=f"{self.most}:{self.fingerprint}",
            caveats=caveats,
            main_metric="Accuracy" if self.is_yes_or_no else "CIDEr",
            official=self.fingerprint == self.edition.references,
            published=published_scores(self.edition, self.fingerprint),
        )

    def metrics(self, meteor: bool) -> list[Metric]:
        metrics = [Metric(self.edition.overlap), EXACT, IOU]
        if self.is_yes_or_no:
            metrics.append(Metric(yes_no.yes_no_statistics))
        if meteor:
            metrics.append(Metric(self.edition.meteor))
        return metrics

    def add_extras(self, scored: Scored) -> None:
        if any(item.kind for item in self.questions.values()):
            scored.extras["by_type"] = scored.by_type(lambda kind: [kind])
        if self.is_yes_or_no:
            scored.extras["replies"] = yes_no.count_unparsed(scored.items)
            scored.majority = yes_no.majority_statistic(scored.items)
            scored.majority_from = "references"
        if "IoU-1" in scored.statistics:
            self._add_whole_video(scored)

    def _add_whole_video(self, scored: Scored) -> None:
        """Add the scores of always predicting the whole video, which are above the published baseline's."""
        if self.durations is None:
            if self.fingerprint == EDITIONS[10].references:
                scored.extras["whole_video_quoted"] = WHOLE_VIDEO_ON_DSTC10
            return
        unknown = [item.video for item in scored.items if video_key(item.video) not in self.durations]
        if unknown:
            raise UserError(f"The table of durations lacks {len(unknown)} videos: {some_of(unknown)}.")
        whole = [[(0.0, self.durations[video_key(item.video)])] for item in scored.items]
        statistics = span_statistics(whole, [item.reference_spans for item in scored.items])
        scored.extras["whole_video"] = {name: statistic.score() for name, statistic in statistics.items()}

    def _caveats_of_references(self) -> list[str]:
        if self.fingerprint == ONE_REFERENCE:
            return ["one-reference:not-comparable-with-six"]
        if self.is_yes_or_no:
            total = len(self.questions)
            count = sum(yes_no.truth_of(item.references) is not None for item in self.questions.values())
            if count == total:  # one reference is all that such a question has
                return []
            return [f"accuracy-of-yes-or-no:{count}-of-{total}", "text-scores-not-comparable-with-papers"]
        if self.most == 1:
            return ["one-reference:not-comparable-with-papers"]
        if self.fingerprint != self.edition.references:
            return ["unofficial-references:not-comparable-with-papers"]
        return []

    def _check_dialogs(self, items: list[Item], answers: list[Item], path: Path) -> list[str]:
        """Refuse answers to other questions about the same videos. Answers to earlier turns too get a caveat."""
        longest = max(answer.turn or 1 for answer in answers)  # a submission may cut the history short, or omit it
        to_other_questions = []
        other_history = 0
        for item, answer in zip(items, answers, strict=True):
            other_turn = item.turn and answer.turn and answer.turn != min(item.turn, longest)
            if other_turn or _differ(item.question, answer.question):
                to_other_questions.append(item.video)
            for (_, expected), (_, given) in zip(reversed(item.history), reversed(answer.history), strict=False):
                other_history += _differ(expected, given)

        if len(to_other_questions) > len(answers) / 2:
            raise UserError(
                f"{path} does not match the references {self.path}: {len(to_other_questions)} of {len(answers)} "
                f"answers are to other questions or turns of the same videos ({some_of(to_other_questions, 3)}). "
                "Are they for another edition?"
            )
        if not other_history:
            return []
        log.warning(
            "%s: only each dialog's last turn is scored, but %d earlier answers differ from the references' too. "
            "To score every turn, end a dialog at each one, as `evaluate --split val` does.",
            path,
            other_history,
        )
        return ["last-turns-only"]


def _edition(questions: Sequence[Item], asked: int | None, path: Path, is_plain: bool) -> Edition:
    """The edition whose videos these are, or else the one that the user, the file's name or its spans point to."""
    videos = fingerprint(sorted(video_key(item.video) for item in questions), 8)
    for number, edition in EDITIONS.items():
        if edition.videos != videos:
            continue
        if asked not in (None, number):
            raise UserError(f"{path} holds the references of DSTC{number}, not of DSTC{asked}.")
        return edition
    if asked:
        return EDITIONS[asked]
    if is_plain:
        return PLAIN
    named = re.search(r"dstc(7|8|10)", path.name, re.IGNORECASE)
    if named:
        return EDITIONS[int(named[1])]
    if any(item.reference_spans for item in questions):
        return EDITIONS[10]
    log.warning("%s is no known edition's, so it is scored by DSTC8's rules. --dstc picks others.", path)
    return EDITIONS[8]


def _completed(item: Item, answer: Item) -> Item:
    """The item with all its fields. COCO's references have no questions or history, which the answers then give."""
    question = answer.question or item.question
    turn = item.turn or 1
    return item._replace(
        video=video_of(item.video),
        key=item.key or str(turn - 1),
        question=question,
        kind=item.kind or question_type(question),
        turn=turn,
        history=item.history or answer.history,
    )


def _differ(first: str, second: str) -> bool:
    """Whether two texts are both given, and differ in more than case, spacing and punctuation."""
    if not first or not second:
        return False
    return re.sub(r"\W", "", first.lower()) != re.sub(r"\W", "", second.lower())
