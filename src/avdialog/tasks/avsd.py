"""AVSD: the dialogs of DSTC7, 8 and 10, scored as the organisers do, but paired by video instead of by position."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import DatasetSettings, Split
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.tables import is_table
from avdialog.files.text import as_text, read_json
from avdialog.files.videos import video_key
from avdialog.scoring.meteor import meteor_statistic, why_unavailable
from avdialog.scoring.metrics import Sentence, exact_statistic, text_statistics
from avdialog.scoring.spans import read_durations, span_statistics
from avdialog.scoring.statistics import Item, Scored
from avdialog.scoring.tokenizer import tokenize
from avdialog.tasks.avsd_format import UNDISCLOSED, LastTurn, dialog_entries, format_dialogs, parse_records
from avdialog.tasks.base import NAME_A_SPLIT, Answer, Dialog, Scorer, Task, Turn

log = logging.getLogger(__name__)


WHERE_TO_GET = (
    "The dialogs, the I3D and VGGish features and the references are linked from these GitHub repositories: "
    "hudaAlamri/DSTC7-Audio-Visual-Scene-Aware-Dialog-AVSD-Challenge, dialogtekgeek/DSTC8-AVSD_official and "
    "dialogtekgeek/AVSD-DSTC10_Official. Put dialogs in data/raw/ and features in data/features/ (see docs/data.md). "
    "To try avdialog with no data, run `avdialog demo`."
)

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

# Question types by keyword, a rough guide for reports. The first that matches wins.

QUESTION_TYPES = {
    "sound": r"\b(hear|heard|sounds?|audio|noises?|music|say|says|said|talk\w*|speak\w*)\b",
    "count": r"\bhow many\b",
    "colour": r"\bcolou?rs?\b",
    "order and time": r"\b(how long|when|before|after|next|then|first|last|start\w*|begin\w*|end|ends|suddenly)\b",
    "movement": r"\b(move\w*|moving|walk\w*|direction|which way)\b",
    "place": r"\b(where|room)\b",
    "person": r"\b(who|name|how old|(man|male) or|(woman|female) or)\b",
    "object": r"\b(hold\w*|wear\w*|objects?|items?|carry\w*)\b",
    "action": r"\bwhat\b.*\b(do|doing|happen\w*)\b",
    "yes or no": r"^(\w+ , |so |and )?(is|are|was|were|do|does|did|can|could|has|have|any)\b",
}


def question_type(question: str) -> str:
    return next((kind for kind, words in QUESTION_TYPES.items() if re.search(words, question.lower())), "other")


class Edition(NamedTuple):
    """An edition of the benchmark. They differ in the words that they remove before tokenising."""

    name: str
    removes: Callable[[str], bool]
    videos: str = ""  # fingerprints of the official reference file
    references: str = ""

    def words(self, text: str, remove: bool = True) -> list[str]:
        return tokenize(" ".join(word for word in text.split() if not (remove and self.removes(word))))


def _is_lone_stop(word: str) -> bool:
    return word in (",", ".")


# DSTC7's rule is an accident of an unescaped regular expression, but every published figure has it.
EDITIONS = {
    7: Edition("dstc7", lambda word: len(word) == 1, "fc7df78b", "8507ff35"),
    8: Edition("dstc8", _is_lone_stop, "4c4bdc05", "702dfd84"),
    10: Edition("dstc10", _is_lone_stop, "764b0bd9", "b5e8d9e0"),
}
PLAIN = Edition("plain", _is_lone_stop)  # for validation dialogs and other datasets


class DialogTask(Task):
    """Dialogs from any reader function, answered in AVSD's layout and scored by its metrics."""

    metrics = ("CIDEr", "Bleu_4", "ROUGE_L", "Exact")

    def __init__(self, settings: DatasetSettings, split: Split, reader: Any = None) -> None:
        super().__init__(settings, split)
        self.reader = reader

    def read(self, source: Path) -> Iterable[Dialog]:
        return self.reader(source, self.file_split, self.settings)

    def exists(self) -> bool:
        """Any source but AVSD's default files counts, as it may be a dataset's name instead of a file."""
        return super().exists() or (self.source is not None and not self.has_default_source)

    @property
    def has_default_source(self) -> bool:
        return self.source == DatasetSettings(dstc=self.settings.dstc).source(self.file_split)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        return format_dialogs(dialogs, answers)

    def own_references(self, dialogs: Sequence[Dialog]) -> Any:
        content = super().own_references(dialogs)
        for dialog, entry in zip(dialogs, content["dialogs"], strict=True):
            answers = self.own_answers(dialog)
            if len(answers) > 1:
                entry["dialog"][-1]["answer"] = answers
                content["edition"] = PLAIN.name  # or several references would be taken for DSTC's
        return content

    def scorer(self, dialogs: Sequence[Dialog], dstc: int | None = None) -> Scorer:
        if self.references:
            return AvsdScorer(read_json(self.references), self.references, dstc, self.durations_table())
        scorer = AvsdScorer(self.own_references(dialogs), self.source or Path())
        scorer.references_used = {"file": None}  # an evaluation writes them as own_references.json
        return scorer


class AvsdTask(DialogTask):
    """The organisers' dialog files. In a test file only the last turn is asked."""

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        super().__init__(settings, split)
        self.is_edition = split == "test" and not settings.test
        self.name = f"dstc{settings.dstc}{'-1ref' * settings.one_reference}" if self.is_edition else split
        self.wants_spans = split == "test" and settings.dstc == 10

    def read(self, source: Path) -> Iterable[Dialog]:
        if self.is_edition and is_table(self.settings.train) and not source.exists():
            raise UserError(f"There is no test split. {NAME_A_SPLIT['test']}")
        return read_dialog_file(source, self.file_split)

    def exists(self) -> bool:
        return Task.exists(self)

    def editions(self) -> list[Task]:
        others = [edition for edition in EDITIONS if self.is_edition and edition != self.settings.dstc]
        return [self, *(type(self)(self.settings.model_copy(update={"dstc": dstc}), "test") for dstc in others)]

    @property
    def references(self) -> Path | None:
        """The file that the settings name, or else one beside the test file or in the organisers' package there."""
        source = self.source
        if self.split != "test" or source is None or (self.settings.references and not self.settings.one_reference):
            return super().references
        folders = [source.parent, *sorted(source.parent.glob("dstc*avsd_eval/data"))]
        if self.settings.one_reference:
            own = [path for path in [self.settings.references] if path and "multiref" not in path.name]
            labelled = own or [folder / f"lbl_{source.name}" for folder in folders]
            return next(filter(Path.exists, labelled), labelled[0])
        found = [path for folder in folders for path in sorted(folder.glob("[!.]*multiref*.json*"))]
        named = [path for path in found if path.name.startswith(f"{source.name.partition('.')[0]}_")]
        edition = re.compile(rf"dstc{self.settings.dstc}\D", re.IGNORECASE)
        own_file = self.settings.test and not source.is_dir() and not edition.search(source.name)
        return next(iter(named or [path for path in found if edition.search(path.name) and not own_file]), None)

    def scorer(self, dialogs: Sequence[Dialog], dstc: int | None = None) -> Scorer:
        scorer = super().scorer(dialogs, self.settings.dstc if self.is_edition else None)
        if self.settings.one_reference and isinstance(scorer, AvsdScorer) and scorer.most > 1:
            raise UserError(f"dataset.one_reference is set, but {scorer.path} has {scorer.most} for a question.")
        return scorer


def read_dialog_file(source: Path, split: Split) -> Iterator[Dialog]:
    if not source.exists():
        raise UserError(f"The {split} dialogs {source} do not exist. {NAME_A_SPLIT[split]} {WHERE_TO_GET}")
    blank = 0
    for place, video, fields, entries in dialog_entries(read_json(source), source):
        turns = [_turn(entry, f"{place}, turn {number}") for number, entry in enumerate(entries, 1)]
        spoken = tuple(turn for turn in turns if turn.question or turn.answer != "")
        blank += len(turns) - len(spoken)
        if any(turn.answer is None for turn in spoken[:-1]):
            raise UserError(f"{place}: only the last answer can be {UNDISCLOSED}.")
        if split == "test" and not (spoken and spoken[-1].question):
            raise UserError(f"{place} does not end with a question.")
        caption, summary = (as_text(fields.get(key), f"{place}: {key}").strip() for key in ("caption", "summary"))
        if spoken:
            yield Dialog(video, spoken, caption, summary, first_asked=len(spoken) - 1 if split == "test" else 0)
    if blank:
        log.info("%s: left out %d turns that have neither question nor answer.", source, blank)


def _turn(entry: dict[str, Any], place: str) -> Turn:
    if entry and "question" not in entry:
        raise UserError(f'{place} has no "question"; its keys are {", ".join(entry)}.')
    if isinstance(entry.get("answer"), list):
        raise UserError(f"{place} has a list of answers: this is a file of references, not of dialogs.")
    question, answer = (as_text(entry.get(key), f"{place}: {key}").strip() for key in ("question", "answer"))
    return Turn(question, None if answer == UNDISCLOSED else answer)


class AvsdScorer:
    """References in the dialog layout or in COCO's, with their edition's rules."""

    def __init__(self, content: Any, path: Path, dstc: int | None = None, durations: Path | None = None) -> None:
        self.path = path
        self.references_used: dict[str, Any] = {
            "file": str(path),
            "dstc": dstc,
            "durations": durations and str(durations),
        }
        self.references = parse_records(content, path)
        self.durations = read_durations(durations) if durations else None
        self.fingerprint = fingerprint(sorted((video_key(r.name), sorted(r.texts)) for r in self.references), 8)
        self.most = max(len(reference.texts) for reference in self.references)
        is_plain = isinstance(content, dict) and content.get("edition") == PLAIN.name and not dstc
        self.edition = PLAIN if is_plain else self._edition(dstc)
        one_for_each_video = len({video_key(reference.name) for reference in self.references}) == len(self.references)
        self.by_turn = self.edition is EDITIONS[10] or not one_for_each_video
        _refuse_repeats(self.references, self._key, path)
        # DSTC7's and DSTC8's references are used as stored.
        remove = self.edition not in (EDITIONS[7], EDITIONS[8]) or self.most == 1
        self.sentences = [[Sentence(self.edition.words(text, remove)) for text in r.texts] for r in self.references]
        if len(self.references) == 1:
            log.warning("CIDEr needs more than one question, as it weighs n-grams by how many have them. Here it is 0.")

    def score(self, content: Any, path: Path, meteor: bool = True) -> Scored:
        answers, marks = self._pair(parse_records(content, path, self.references), path)
        if self.fingerprint == ONE_REFERENCE:
            marks.append("one-reference:not-comparable-with-six")
        elif self.most == 1:
            marks.append("one-reference:not-comparable-with-papers")
        elif self.fingerprint != self.edition.references:
            marks.append("unofficial-references:not-comparable-with-papers")
        sentences = [Sentence(self.edition.words(answer.texts[0])) for answer in answers]
        statistics = text_statistics(sentences, self.sentences)
        statistics["Exact"] = exact_statistic(
            [answer.texts[0] for answer in answers], [r.texts for r in self.references]
        )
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
        items = []
        for ours, answer in zip(self.references, answers, strict=True):
            question, turn = answer.question or ours.question, ours.turns or 1
            items.append(
                Item(ours.video, str(turn - 1), question, answer.texts[0], ours.texts, question_type(question), turn)
            )
        signed, official = f"{self.most}:{self.fingerprint}", self.fingerprint == self.edition.references
        return Scored(
            self.edition.name, items, statistics, signed, marks, extras, official, published=self._published()
        )

    def _published(self) -> dict[str, dict[str, float]]:
        """The published scores by the same protocol."""
        if self.fingerprint != self.edition.references:
            return PUBLISHED_WITH_ONE if self.fingerprint == ONE_REFERENCE else {}
        return {
            system: {name: value / 100 for name, value in zip(PUBLISHED_METRICS, values, strict=True) if value}
            for system, rows in PUBLISHED.items()
            for edition, values in zip(EDITIONS.values(), rows, strict=False)
            if edition is self.edition
        }

    def _key(self, record: LastTurn) -> Hashable:
        return (video_key(record.name), record.turns) if self.by_turn else video_key(record.name)

    def _pair(self, answers: list[LastTurn], path: Path) -> tuple[list[LastTurn], list[str]]:
        if several := sum(len(answer.texts) > 1 for answer in answers):
            raise UserError(f"{path}: {several} questions have several answers. Is it a file of references?")
        _refuse_repeats(answers, self._key, path)
        given = {self._key(answer): answer for answer in answers}
        wanted = {self._key(reference) for reference in self.references}
        videos = {video_key(reference.name) for reference in self.references}
        unknown = [answer.name for answer in answers if video_key(answer.name) not in videos]
        other_turn = [a.name for a in answers if video_key(a.name) in videos and self._key(a) not in wanted]
        missing = [reference.name for reference in self.references if self._key(reference) not in given]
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
        return paired, [f"missing:{len(missing)}"] * bool(missing) + self._check_dialogs(paired, path)

    def _check_dialogs(self, answers: list[LastTurn], path: Path) -> list[str]:
        """Refuse answers to other questions about the same videos, and mark those that answer earlier turns too."""
        pairs = list(zip(self.references, answers, strict=True))
        longest = max(answer.turns or 1 for answer in answers)  # a submission may cut the history short, or omit it

        def differ(first: str, second: str) -> bool:
            return bool(first and second) and re.sub(r"\W", "", first.lower()) != re.sub(r"\W", "", second.lower())

        other = [
            ours.name
            for ours, answer in pairs
            if differ(ours.question, answer.question)
            or (ours.turns and answer.turns and answer.turns != min(ours.turns, longest))
        ]
        if 2 * len(other) > len(pairs):
            raise UserError(
                f"{path} does not match the references {self.path}: {len(other)} of {len(pairs)} answers are to other "
                f"questions or turns of the same videos ({some_of(other, 3)}). Are they for another edition?"
            )
        earlier = sum(differ(*both) for o, a in pairs for both in zip(o.history[::-1], a.history[::-1], strict=False))
        if earlier:
            log.warning(
                "%s: only each dialog's last turn is scored, but %d earlier answers differ from the references' too. "
                "To score every turn, end a dialog at each one, as `evaluate --split val` does.",
                *(path, earlier),
            )
        return ["last-turns-only"] * bool(earlier)

    def _edition(self, dstc: int | None) -> Edition:
        videos = fingerprint(sorted(video_key(reference.name) for reference in self.references), 8)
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
        if unknown := [r.name for r in self.references if video_key(r.name) not in self.durations]:
            raise UserError(f"The table of durations lacks {len(unknown)} videos: {some_of(unknown)}.")
        whole = [[(0.0, self.durations[video_key(reference.name)])] for reference in self.references]
        statistics = span_statistics(whole, [reference.spans for reference in self.references])
        return {"whole_video": {name: statistic.score() for name, statistic in statistics.items()}}


def _refuse_repeats(records: list[LastTurn], key: Callable[[LastTurn], Hashable], path: Path) -> None:
    counts = Counter(map(key, records))
    if repeated := list(dict.fromkeys(record.name for record in records if counts[key(record)] > 1)):
        raise UserError(f"{path}: {len(repeated)} videos are repeated ({some_of(repeated)}).")
