"""Scoring AVSD as the organisers do, but with answers paired by video instead of by position."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.videos import video_key
from avdialog.scoring import yes_no
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.spans import read_durations, span_statistics
from avdialog.scoring.statistics import Statistic
from avdialog.tasks.avsd_editions import (
    EDITIONS,
    ONE_REFERENCE,
    PLAIN,
    WHOLE_VIDEO_ON_DSTC10,
    Edition,
    published_scores,
)
from avdialog.tasks.avsd_format import LastTurn, parse_records
from avdialog.tasks.question_types import one_spelling, question_type
from avdialog.tasks.scorer import EXACT, References, Scorer

log = logging.getLogger(__name__)


class AvsdScorer(Scorer):
    """References in the dialog layout or in COCO's, with their edition's rules."""

    def __init__(self, references: References, content: Any, path: Path) -> None:
        """`content` holds the references, and `path` names their file in messages."""
        self.references = references
        self.path = path
        self.records = parse_records(content, path)
        self.durations = read_durations(references.durations) if references.durations else None
        self.fingerprint = fingerprint(sorted((video_key(r.name), sorted(r.texts)) for r in self.records), 8)
        self.most = max(len(record.texts) for record in self.records)  # references of one question
        self.edition = self._edition(content)
        self.videos = {video_key(record.name) for record in self.records}
        self.by_turn = self.edition is EDITIONS[10] or len(self.videos) < len(self.records)
        self.is_yes_or_no = self.edition is PLAIN and yes_no.is_yes_or_no([record.texts for record in self.records])
        self._refuse_repeats(self.records, path)
        if len(self.records) == 1:
            log.warning("CIDEr needs more than one question, as it weighs n-grams by how many have them. Here it is 0.")

    def match(self, answers: Any, path: Path) -> Scored:
        paired, caveats = self._pair(parse_records(answers, path, self.records), path)
        caveats += self._check_dialogs(paired, path)
        caveats += self._caveats_of_references()
        items = [_item(reference, answer) for reference, answer in zip(self.records, paired, strict=True)]
        kinds = one_spelling(item.kind for item in items)
        items = [item._replace(kind=kind) for item, kind in zip(items, kinds, strict=True)]
        copied = sum(bool(item.spans) and item.spans == item.reference_spans for item in items)
        if copied > len(items) / 2 and self.edition is not PLAIN:  # of templated spans, a model may get all right
            log.warning("%s: most time spans equal the gold ones. Were they copied from the test file?", path)
            caveats.append("gold-spans-copied")
        return Scored(
            self.edition.name,
            items,
            statistics={},
            references=f"{self.most}:{self.fingerprint}",
            caveats=caveats,
            main_metric="Accuracy" if self.is_yes_or_no else "CIDEr",
            official=self.fingerprint == self.edition.references,
            published=published_scores(self.edition, self.fingerprint),
        )

    def metrics(self, meteor: bool) -> list[Metric]:
        metrics = [Metric(self.edition.overlap), EXACT, Metric(_span_scores)]
        if self.is_yes_or_no:
            metrics.append(Metric(yes_no.yes_no_statistics))
        if meteor:
            metrics.append(Metric(self.edition.meteor))
        return metrics

    def add_extras(self, scored: Scored) -> None:
        if any(record.kind for record in self.records):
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
        unknown = [record.video for record in self.records if video_key(record.video) not in self.durations]
        if unknown:
            raise UserError(f"The table of durations lacks {len(unknown)} videos: {some_of(unknown)}.")
        whole = [[(0.0, self.durations[video_key(record.video)])] for record in self.records]
        statistics = span_statistics(whole, [record.spans for record in self.records])
        scored.extras["whole_video"] = {name: statistic.score() for name, statistic in statistics.items()}

    def _edition(self, content: Any) -> Edition:
        """The edition whose videos these are, or else the one that the user, the file's name or its spans point to."""
        asked = self.references.dstc
        videos = fingerprint(sorted(video_key(record.name) for record in self.records), 8)
        for number, edition in EDITIONS.items():
            if edition.videos != videos:
                continue
            if asked not in (None, number):
                raise UserError(f"{self.path} holds the references of DSTC{number}, not of DSTC{asked}.")
            return edition
        if asked:
            return EDITIONS[asked]
        if self.most == 1 or (isinstance(content, dict) and content.get("edition") == PLAIN.name):
            return PLAIN
        named = re.search(r"dstc(7|8|10)", self.path.name, re.IGNORECASE)
        if named:
            return EDITIONS[int(named[1])]
        if any(record.spans for record in self.records):
            return EDITIONS[10]
        log.warning("%s is no known edition's, so it is scored by DSTC8's rules. --dstc picks others.", self.path)
        return EDITIONS[8]

    def _caveats_of_references(self) -> list[str]:
        if self.fingerprint == ONE_REFERENCE:
            return ["one-reference:not-comparable-with-six"]
        if self.is_yes_or_no:
            count = sum(yes_no.truth_of(record.texts) is not None for record in self.records)
            if count == len(self.records):  # one reference is all that such a question has
                return []
            return [f"accuracy-of-yes-or-no:{count}-of-{len(self.records)}", "text-scores-not-comparable-with-papers"]
        if self.most == 1:
            return ["one-reference:not-comparable-with-papers"]
        if self.fingerprint != self.edition.references:
            return ["unofficial-references:not-comparable-with-papers"]
        return []

    def _key(self, record: LastTurn) -> Hashable:
        """What an answer and its references have in common."""
        if self.by_turn:
            return video_key(record.name), record.turns
        return video_key(record.name)

    def _refuse_repeats(self, records: list[LastTurn], path: Path) -> None:
        counts = Counter(map(self._key, records))
        repeated = dict.fromkeys(record.name for record in records if counts[self._key(record)] > 1)
        if repeated:
            problem = f"{path}: {len(repeated)} videos are repeated ({some_of(repeated)})."
            if path != self.path and not self.by_turn:
                problem += " If it answers every turn, score it against the own_references.json of `evaluate`."
            raise UserError(problem)

    def _pair(self, answers: list[LastTurn], path: Path) -> tuple[list[LastTurn], list[str]]:
        """The answers in the order of the references, and a caveat if DSTC10's rules let some be missing."""
        several = sum(len(answer.texts) > 1 for answer in answers)
        if several:
            raise UserError(f"{path}: {several} questions have several answers. Is it a file of references?")
        self._refuse_repeats(answers, path)

        given = {self._key(answer): answer for answer in answers}
        wanted = {self._key(record) for record in self.records}
        unwanted = [answer.name for answer in answers if self._key(answer) not in wanted]
        missing = [record.name for record in self.records if self._key(record) not in given]
        if unwanted or (missing and self.edition is not EDITIONS[10]):
            raise self._mismatch(path, unwanted, missing)

        paired = [given.get(self._key(record), record._replace(texts=[""], spans=[])) for record in self.records]
        if not missing:
            return paired, []
        log.warning("%s: %d questions have no answer, and score as empty (%s).", path, len(missing), some_of(missing))
        return paired, [f"missing:{len(missing)}"]

    def _mismatch(self, path: Path, unwanted: list[str], missing: list[str]) -> UserError:
        unknown = [name for name in unwanted if video_key(name) not in self.videos]
        other_turn = [name for name in unwanted if video_key(name) in self.videos]
        problems = {
            "answers are for unknown videos": unknown,
            "answers have another number of turns, which these references need in full": other_turn,
            "questions have no answer": missing,
        }
        found = "; ".join(f"{len(names)} {what} ({some_of(names, 3)})" for what, names in problems.items() if names)
        hint = " Are they for another edition?" if unknown else ""
        return UserError(f"{path} does not match the {self.edition.name} references {self.path}: {found}.{hint}")

    def _check_dialogs(self, answers: list[LastTurn], path: Path) -> list[str]:
        """Refuse answers to other questions about the same videos. Answers to earlier turns too get a caveat."""
        longest = max(answer.turns or 1 for answer in answers)  # a submission may cut the history short, or omit it
        to_other_questions = []
        other_history = 0
        for reference, answer in zip(self.records, answers, strict=True):
            other_turn = reference.turns and answer.turns and answer.turns != min(reference.turns, longest)
            if other_turn or _differ(reference.question, answer.question):
                to_other_questions.append(reference.name)
            for (_, expected), (_, given) in zip(reversed(reference.history), reversed(answer.history), strict=False):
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


def _item(reference: LastTurn, answer: LastTurn) -> Item:
    question = answer.question or reference.question
    turn = reference.turns or 1
    return Item(
        video=reference.video,
        key=reference.id or str(turn - 1),
        question=question,
        answer=answer.texts[0],
        references=reference.texts,
        kind=reference.kind or question_type(question),
        turn=turn,
        history=reference.history or answer.history,
        spans=tuple(answer.spans),
        reference_spans=tuple(reference.spans),
    )


def _span_scores(items: Sequence[Item]) -> dict[str, Statistic]:
    """DSTC10's IoU-1 and IoU-2, if both the answers and the references have time spans."""
    predicted = [item.spans for item in items]
    gold = [item.reference_spans for item in items]
    return span_statistics(predicted, gold) if any(predicted) and any(gold) else {}


def _differ(first: str, second: str) -> bool:
    """Whether two texts are both given, and differ in more than case, spacing and punctuation."""
    if not first or not second:
        return False
    return re.sub(r"\W", "", first.lower()) != re.sub(r"\W", "", second.lower())
