"""AVSD's editions, and scoring them as the organisers do."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.text import read_json
from avdialog.files.videos import video_key
from avdialog.scoring import replies
from avdialog.scoring.dialogs import Dialogs
from avdialog.scoring.meteor import meteor_statistic, why_unavailable
from avdialog.scoring.overlap import Sentence, text_statistics
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.spans import read_durations, span_statistics
from avdialog.scoring.statistics import Statistic
from avdialog.scoring.tokenizer import tokenize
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
from avdialog.tasks.pairing import EXACT, IOU, References, Scorer, one_spelling, question_type
from avdialog.tasks.table_cells import untagged

log = logging.getLogger(__name__)

# The editions of AVSD: how each one tokenises, its metrics, and its published scores.


class Edition(NamedTuple):
    """An edition of the benchmark. They differ in the words that they remove before tokenising."""

    name: str
    removes: Callable[[str], bool]
    keeps_references_whole: bool = False  # whether its six references are used as stored, with no word removed
    videos: str = ""  # the fingerprint of the official reference file's videos
    references: str = ""  # and that of its references

    def words(self, text: str, remove: bool = True) -> list[str]:
        words = text.split()
        if remove:
            words = [word for word in words if not self.removes(word)]
        return tokenize(" ".join(words))

    def overlap(self, items: Sequence[Item]) -> dict[str, Statistic]:
        """BLEU, ROUGE-L and CIDEr."""
        return text_statistics(*self._sentences(items))

    def meteor(self, items: Sequence[Item]) -> dict[str, Statistic]:
        """METEOR, if this machine can run it."""
        reason = why_unavailable()
        if reason:
            log.info(reason)
            return {}
        answers, references = self._sentences(items)
        reference_words = [[sentence.words for sentence in theirs] for theirs in references]
        return {"METEOR": meteor_statistic([answer.words for answer in answers], reference_words)}

    def _sentences(self, items: Sequence[Item]) -> tuple[list[Sentence], list[list[Sentence]]]:
        has_several = any(len(item.references) > 1 for item in items)
        remove = not (self.keeps_references_whole and has_several)
        answers = [_sentence(self, item.answer, True) for item in items]
        references = [[_sentence(self, text, remove) for text in item.references] for item in items]
        return answers, references


@lru_cache(maxsize=1 << 15)  # a split's references come again for each system and each blind test
def _sentence(edition: Edition, text: str, remove: bool) -> Sentence:
    return Sentence(edition.words(text, remove))


def _is_one_character(word: str) -> bool:
    """DSTC7's rule. It is an accident of an unescaped regular expression, but every published figure has it."""
    return len(word) == 1


def _is_lone_stop(word: str) -> bool:
    return word in (",", ".")


EDITIONS = {
    7: Edition("dstc7", _is_one_character, True, "fc7df78b", "8507ff35"),
    8: Edition("dstc8", _is_lone_stop, True, "4c4bdc05", "702dfd84"),
    10: Edition("dstc10", _is_lone_stop, False, "764b0bd9", "b5e8d9e0"),
}
PLAIN = Edition("plain", _is_lone_stop)  # for validation dialogs and other datasets
BY_NAME = {edition.name: edition for edition in [*EDITIONS.values(), PLAIN]}

# × 100, for DSTC7, 8 and 10: from the tables of the MST-MIXER paper, and the last row from the V2Dial paper.
PUBLISHED_METRICS = ["Bleu_4", "METEOR", "ROUGE_L", "CIDEr"]
PUBLISHED: dict[str, list[list[float | None]]] = {
    "Official baseline (Hori et al., 2019)": [[30.5, 21.7, 48.1, 73.3], [28.9, 21.0, 48.0, 65.1]],
    "DSTC10 baseline (Shah et al., 2022)": [
        [40.6, 26.2, 55.4, 107.9],
        [39.4, 25.0, 54.5, 99.7],
        [24.7, 19.1, 43.7, 56.6],
    ],
    "MTN (2019)": [[39.2, 26.9, 55.9, 106.6]],
    "BiST (2020)": [[42.9, 28.4, 58.1, 119.2], [37.6, 27.3, 56.3, 101.7]],
    "RLM (2021)": [[45.9, 29.4, 60.6, 130.8], [44.5, 28.6, 59.8, 124.0]],
    "MST-MIXER, bart-base (2024)": [[39.8, None, 60.0, 113.9], [40.1, None, 55.4, 110.2]],
    "MST-MIXER (2024)": [[47.6, 31.3, 62.5, 138.8], [47.7, 30.6, 62.4, 135.4], [40.0, 25.7, 54.5, 99.8]],
    "V2Dial (2025)": [[47.4, 31.2, 62.3, 139.8], [47.5, 30.4, 62.1, 135.7], [40.3, 26.0, 55.4, 103.3]],
}
# Recent papers score DSTC7 against one reference. We have not seen the files that they used.
ONE_REFERENCE = "005696a6"  # the fingerprint of lbl_test_set4DSTC7-AVSD.json
PUBLISHED_WITH_ONE = {"PAVE-7B, one reference": {"CIDEr": 1.529}, "UniMVU, one reference": {"CIDEr": 1.651}}
WHOLE_VIDEO_ON_DSTC10 = {"IoU-1": 0.539, "IoU-2": 0.569}  # quoted where there is no table of durations


def published_scores(edition: Edition, references: str) -> dict[str, dict[str, float]]:
    """The scores that were published for the references with this fingerprint, by system."""
    if references == ONE_REFERENCE:
        return PUBLISHED_WITH_ONE
    if references != edition.references:
        return {}
    column = list(EDITIONS.values()).index(edition)
    scores = {}
    for system, by_edition in PUBLISHED.items():
        if column < len(by_edition):
            values = zip(PUBLISHED_METRICS, by_edition[column], strict=True)
            scores[system] = {metric: value / 100 for metric, value in values if value}
    return scores


# Scoring AVSD as the organisers do, but with answers paired by video instead of by position.

Measure = Callable[[Sequence[Item]], dict[str, Statistic]]


class AvsdScorer(Scorer):
    """Dialogs' last turns, with their edition's rules."""

    advice = "Is it for another edition? Answers to every turn are scored against an evaluation's own_references.json."

    def __init__(self, references: References, questions: Sequence[Item], path: Path, is_plain: bool = True) -> None:
        """`is_plain` says that several references for a question are no sign of DSTC's."""
        self.as_written = questions
        self.videos = {video_key(item.video) for item in questions}
        self.fingerprint = fingerprint(
            sorted((video_key(each.video), sorted(each.references)) for each in questions), 8
        )
        questions = [item._replace(references=list(map(untagged, item.references))) for item in questions]
        self.most = max(len(item.references) for item in questions)  # references of one question
        self.edition = _edition(questions, references.dstc, path, is_plain or self.most == 1)
        self.missing_is_empty = self.edition is EDITIONS[10]
        self.by_turn = self.edition is EDITIONS[10] or repeats_videos(questions)
        self.is_yes_or_no = self.edition is PLAIN and replies.is_yes_or_no([item.references for item in questions])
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
        content = format_references(self.as_written)
        return content | {"edition": PLAIN.name} if self.most > 1 else content

    def key(self, item: Item) -> str:
        return layout_key(item, self.by_turn)

    def first_video(self, item: Item) -> str:
        return video_of(item.video)

    def find_dialogs(self) -> Dialogs:
        return super().find_dialogs() if self.edition is PLAIN else []  # DSTC scores single turns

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
        # The DSTC10 test file in circulation holds the gold spans. No model is shown them.
        copied = sum(bool(item.spans) and item.spans == item.reference_spans for item in items)
        if copied > len(items) / 2 and self.edition is not PLAIN:  # of templated spans, a model may get all right
            log.warning("%s: most time spans equal the gold ones. Were they copied from the test file?", path)
            caveats.append("gold-spans-copied")
        signed = self.fingerprint
        if len(items) < len(self.questions):  # some of the official references are not the official ones
            signed = fingerprint([signed, sorted(map(self.key, items))], 8)
        guessed_types = sum(not item.kind for item in items)
        items = [_completed(item, answer) for item, answer in zip(items, given, strict=True)]
        kinds = one_spelling(item.kind for item in items)
        return Scored(
            self.edition.name,
            [item._replace(kind=kind) for item, kind in zip(items, kinds, strict=True)],
            statistics={},
            references=f"{self.most}:{signed}",
            caveats=caveats,
            main_metric="Accuracy" if self.is_yes_or_no else "CIDEr",
            official=signed == self.edition.references,
            published=published_scores(self.edition, signed),
            guessed_types=guessed_types,
        )

    def metrics(self, meteor: bool) -> list[Metric]:
        metrics = [self._text_metric(self.edition.overlap), EXACT, IOU]
        if self.is_yes_or_no:
            metrics.append(Metric(replies.yes_no_statistics))
        if meteor:
            metrics.append(self._text_metric(self.edition.meteor))
        return metrics

    def _text_metric(self, measure: Measure) -> Metric:
        return Metric(partial(_without_yes_or_no, measure) if self.is_yes_or_no else measure)

    def add_extras(self, scored: Scored) -> None:
        if any(item.kind for item in self.questions.values()):
            scored.extras["by_type"] = scored.by_type(lambda kind: [kind])
            if self.is_yes_or_no:
                scored.extras["breakdown"] = _each_type(scored)
        if self.is_yes_or_no:
            scored.extras["replies"] = replies.count_unparsed(scored.items)
            scored.majority = replies.majority_statistic(scored.items)
            scored.majority_from = "references"
        if "IoU-1" in scored.statistics:
            self._add_whole_video(scored)

    def _add_whole_video(self, scored: Scored) -> None:
        """Add the scores of always predicting the whole video, which are above the published baseline's."""
        if self.durations is None:
            if scored.official and self.edition is EDITIONS[10]:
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
            count = sum(replies.truth_of(item.references) is not None for item in self.questions.values())
            if count == total:  # one reference is all that such a question has
                return []
            return [f"accuracy-of-yes-or-no:{count}-of-{total}", f"text-scores-of-the-other:{total - count}"]
        if self.most == 1:  # papers have six for an edition, and the user's own data has no papers
            return ["one-reference" if self.edition is PLAIN else "one-reference:not-comparable-with-papers"]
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


def _without_yes_or_no(measure: Measure, items: Sequence[Item]) -> dict[str, Statistic]:
    """A metric of text on the other questions alone, if there are any. A right "yes" says nothing of captions."""
    others = [index for index, item in enumerate(items) if replies.truth_of(item.references) is None]
    if not others:
        return measure(items)
    statistics = {}
    for name, statistic in measure([items[index] for index in others]).items():
        rows = np.zeros((len(items), statistic.rows.shape[1]))
        rows[others] = statistic.rows
        statistics[name] = statistic._replace(rows=rows)
    return statistics


def _each_type(scored: Scored) -> dict[str, float]:
    """What AVHBench reports for each task of yes or no, beside its accuracy."""
    is_yes_or_no = scored.statistics["Accuracy"].counted()
    scores = {}
    for kind, members in scored.groups(lambda item: item.kind).items():
        if is_yes_or_no[members].any():
            for name in ("Precision", "Recall", "F1", "Yes_share"):
                scores[f"{name}, type {kind}"] = scored.statistics[name].score(members)
    return scores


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
