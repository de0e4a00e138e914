"""Scoring answers to DSTC7, 8 and 10 as the organisers do, but paired by video instead of by position."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.files.dialogs import video_key
from avdialog.files.formats import fingerprint
from avdialog.scoring.editions import EDITIONS, PLAIN, Edition
from avdialog.scoring.meteor import meteor_statistic, why_unavailable
from avdialog.scoring.metrics import Sentence, text_statistics
from avdialog.scoring.records import Record, parse_records
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.spans import WHOLE_VIDEO_ON_DSTC10, read_durations, span_statistics

log = logging.getLogger(__name__)


class AvsdScorer:
    def __init__(self, content: Any, path: Path, dstc: int | None = None, durations: Path | None = None) -> None:
        self.path = path
        self.references = parse_records(content, path)
        self.durations = read_durations(durations) if durations else None
        self.fingerprint = fingerprint(sorted((video_key(r.video), sorted(r.texts)) for r in self.references), 8)
        self.most = max(len(reference.texts) for reference in self.references)
        self.edition = self._edition(dstc)
        one_for_each_video = len({video_key(reference.video) for reference in self.references}) == len(self.references)
        self.by_turn = self.edition is EDITIONS[10] or not one_for_each_video
        _refuse_repeats(self.references, self._key, path)
        # DSTC7's and DSTC8's references are used as stored.
        remove = self.edition not in (EDITIONS[7], EDITIONS[8]) or self.most == 1
        self.sentences = [[Sentence(self.edition.words(text, remove)) for text in r.texts] for r in self.references]

    def score(self, content: Any, path: Path, meteor: bool = True) -> Scored:
        answers, marks = self._pair(parse_records(content, path), path)
        if self.most == 1:
            marks.append("one-reference:not-comparable-with-papers")
        elif self.fingerprint != self.edition.references:
            marks.append("unofficial-references:not-comparable-with-papers")
        sentences = [Sentence(self.edition.words(answer.texts[0])) for answer in answers]
        statistics = text_statistics(sentences, self.sentences)
        if meteor and (reason := why_unavailable()):
            log.info(reason)
        elif meteor:
            references = [[sentence.words for sentence in theirs] for theirs in self.sentences]
            statistics["METEOR"] = meteor_statistic([sentence.words for sentence in sentences], references)

        extras = {}
        gold = [reference.spans for reference in self.references]
        if any(gold) and any(answer.spans for answer in answers):
            statistics |= span_statistics([answer.spans for answer in answers], gold)
            extras = self._whole_video()
            if 2 * sum(bool(theirs) and a.spans == theirs for a, theirs in zip(answers, gold, strict=True)) > len(gold):
                log.warning("%s: most time spans equal the gold ones. Were they copied from the test file?", path)
                marks.append("gold-spans-copied")
        items = [
            Item(ours.video, str((ours.turns or 1) - 1), answer.question or ours.question, answer.texts[0], ours.texts)
            for ours, answer in zip(self.references, answers, strict=True)
        ]
        return Scored(self.edition.name, items, statistics, f"{self.most}:{self.fingerprint}", marks, extras)

    def _key(self, record: Record) -> Hashable:
        return (video_key(record.video), record.turns) if self.by_turn else video_key(record.video)

    def _pair(self, answers: list[Record], path: Path) -> tuple[list[Record], list[str]]:
        if several := sum(len(answer.texts) > 1 for answer in answers):
            raise UserError(f"{path}: {several} questions have several answers. Is it a file of references?")
        _refuse_repeats(answers, self._key, path)
        given = {self._key(answer): answer for answer in answers}
        wanted = {self._key(reference) for reference in self.references}
        videos = {video_key(reference.video) for reference in self.references}
        unknown = [answer.video for answer in answers if video_key(answer.video) not in videos]
        other_turn = [a.video for a in answers if video_key(a.video) in videos and self._key(a) not in wanted]
        missing = [reference.video for reference in self.references if self._key(reference) not in given]
        if unknown or other_turn or (missing and self.edition is not EDITIONS[10]):
            problems = {
                "answers are for unknown videos": unknown,
                "answers have another number of turns, which these references need in full": other_turn,
                "questions have no answer": missing,
            }
            found = "; ".join(f"{len(names)} {what} ({some_of(names, 3)})" for what, names in problems.items() if names)
            hint = " Are they for another edition?" if unknown else ""
            raise UserError(f"{path} does not match the {self.edition.name} references {self.path}: {found}.{hint}")
        if missing:
            log.warning(
                "%s: %d questions have no answer, and score as empty (%s).", path, len(missing), some_of(missing)
            )
        paired = [given.get(self._key(ours), ours._replace(texts=[""], spans=[])) for ours in self.references]
        return paired, [f"missing:{len(missing)}"] if missing else []

    def _edition(self, dstc: int | None) -> Edition:
        videos = fingerprint(sorted(video_key(reference.video) for reference in self.references), 8)
        known = next((number for number, edition in EDITIONS.items() if edition.videos == videos), None)
        if known and dstc and known != dstc:
            raise UserError(f"{self.path} holds the references of DSTC{known}, not of DSTC{dstc}.")
        if number := known or dstc:
            return EDITIONS[number]
        if self.most == 1:
            return PLAIN
        if named := re.search(r"dstc(7|8|10)", self.path.name, re.IGNORECASE):
            return EDITIONS[int(named[1])]
        if any(reference.spans for reference in self.references):
            return EDITIONS[10]
        log.warning("%s is no known edition's, so it is scored by DSTC8's rules. --dstc picks others.", self.path)
        return EDITIONS[8]

    def _whole_video(self) -> dict[str, dict[str, float]]:
        """The scores of always predicting the whole video, which are above the published baseline's."""
        if self.durations is None:
            return {"whole_video_quoted": WHOLE_VIDEO_ON_DSTC10} if self.fingerprint == EDITIONS[10].references else {}
        if unknown := [r.video for r in self.references if video_key(r.video) not in self.durations]:
            raise UserError(f"The table of durations lacks {len(unknown)} videos: {some_of(unknown)}.")
        whole = [[(0.0, self.durations[video_key(reference.video)])] for reference in self.references]
        statistics = span_statistics(whole, [reference.spans for reference in self.references])
        return {"whole_video": {name: statistic.score() for name, statistic in statistics.items()}}


def _refuse_repeats(records: list[Record], key: Callable[[Record], Hashable], path: Path) -> None:
    counts = Counter(map(key, records))
    if repeated := list(dict.fromkeys(record.video for record in records if counts[key(record)] > 1)):
        raise UserError(f"{path}: {len(repeated)} videos are repeated ({some_of(repeated)}).")
