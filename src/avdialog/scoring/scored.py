"""A system's answers with their scores, whatever the benchmark, and the summary of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, PlainSerializer, PlainValidator

from avdialog import __version__
from avdialog.files.formats import stamp
from avdialog.files.videos import video_key
from avdialog.scoring.dialogs import DIALOG_SCORES, Dialogs, right_throughout
from avdialog.scoring.error_bars import Interval, difference, interval
from avdialog.scoring.meteor import meteor_from_counts
from avdialog.scoring.overlap import ORDERS, bleu_from_counts
from avdialog.scoring.spans import Span
from avdialog.scoring.statistics import RESAMPLES, Estimate, Statistic, estimates, mean_from_sums

log = logging.getLogger(__name__)


class Protocol(BaseModel):
    """What scores must share to be compared. A table's column has one protocol."""

    benchmark: str  # whose rules apply
    count: int  # of the questions
    references: str  # how many there are for each question, and their fingerprint
    questions: str | None  # a fingerprint of their wording and options; a bare file of answers does not tell it
    choices: str | None  # how an option was chosen, in multiple choice
    history: str = "gold"  # whose answers the earlier turns had: the dataset's, or the model's `own`

    def asks_the_same(self, other: "Protocol") -> bool:
        """Whether both have the same references, and as far as is known, the same questions."""
        is_known = self.questions and other.questions
        return self.references == other.references and (not is_known or self.questions == other.questions)

    def matches(self, other: "Protocol") -> bool:
        rules = [(each.benchmark, each.choices, each.history) for each in (self, other)]
        return self.asks_the_same(other) and rules[0] == rules[1]

    def __str__(self) -> str:
        """The start of a signature."""
        text = f"{self.benchmark}|n:{self.count}|refs:{self.references}"
        if self.choices:
            text += f"|choices:{self.choices}"
        return text if self.history == "gold" else f"{text}|history:{self.history}"


class Summary(BaseModel):
    """The scores of a set of answers, on the official scale."""

    scores: dict[str, float]
    intervals: dict[str, Interval]
    bootstrap: dict[str, int | float]
    signature: str  # for people to quote; nothing reads it
    protocol: Protocol
    main_metric: str
    metric_signatures: dict[str, str] = {}  # of the judges' and the user's metrics
    without_value: dict[str, int] = {}  # how many answers those gave no value
    dialogs: dict[str, int] = {}  # how many there are in `total`, and how many have an `unanswered` turn

    # What some benchmarks report beside their scores.
    floor: dict[str, Any] = {}  # the majority baseline, and the lead over it
    by_type: dict[str, float] = {}
    breakdown: dict[str, float] = {}  # further scores of some questions, such as "Accuracy, duration short"
    standard_error: dict[str, float] = {}
    replies: dict[str, int] = {}  # how many there are in `total`, and how many are `unparsed`
    whole_video: dict[str, float] = {}  # the IoU of always guessing the whole video
    whole_video_quoted: dict[str, float] = {}

    def as_json(self) -> dict[str, Any]:
        """As in `scores.json`, which leaves out what does not apply."""
        return stamp("scores") | self.model_dump(mode="json", exclude_defaults=True)


METRIC_ORDER = [
    *("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr"),
    *("IoU-1", "IoU-2", "WUPS", "BLEU", "Accuracy", "Exact"),
]
JUDGE = "judge:"  # begins the signature of a judge's metrics, which is then part of the scores' signature

# How a score follows from the sums of its statistics, where it is not their mean.
FORMULAS: dict[str, Any] = {f"Bleu_{order}": partial(bleu_from_counts, order=order) for order in range(1, ORDERS + 1)}
FORMULAS["METEOR"] = meteor_from_counts


class Item(NamedTuple):
    """One question with its answer and references."""

    video: str
    key: str  # with the video, names the question: its turn from 0, or the benchmark's own id
    question: str
    answer: str
    references: list[str]
    kind: str = ""  # the type of question
    turn: int | None = None  # counted from 1, where questions come in dialogs
    spans: tuple[Span, ...] = ()  # the seconds that the answer rests on
    reference_spans: tuple[Span, ...] = ()
    option: int | None = None  # the number of the chosen option, counted from 0
    history: tuple[tuple[str, str], ...] = ()  # the earlier questions with their answers
    options: tuple[str, ...] = ()
    replies: tuple[str, ...] = ()  # what the model wrote, if it chose among them or wrote more than its answer

    def as_line(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("video", "question", "answer", "references", "kind", "turn")}
        if self.options:
            fields |= {"options": self.options, "option": self.option, "replies": self.replies}
        elif self.replies:
            fields["replies"] = self.replies
        return {"id": self.key} | fields


class Metric(NamedTuple):
    """A way to score answers. It is given all items at once, so it can batch and cache, and may give several scores."""

    measure: Callable[[Sequence[Item]], dict[str, Statistic]]
    signature: str = ""  # all that decides its values beside the items, such as its options


def _statistic(rows: list[list[float]], name: str = "") -> Statistic:
    return Statistic(np.array(rows, dtype=float), FORMULAS.get(name, mean_from_sums))


# In JSON, a statistic is its rows alone.
Mean = Annotated[Statistic, PlainValidator(lambda rows: _statistic(rows)), PlainSerializer(lambda s: s.rows.tolist())]
Statistics = Annotated[
    dict[str, Statistic],
    PlainValidator(lambda stored: {name: _statistic(rows, name) for name, rows in stored.items()}),
    PlainSerializer(lambda statistics: {name: each.rows.tolist() for name, each in statistics.items()}),
]


@dataclass
class Scored:
    """A table of questions: each one's answer and references, and what every metric found for it."""

    benchmark: str
    items: list[Item]
    statistics: Statistics  # by the score's name
    references: str  # how many there are for each question, and their fingerprint
    caveats: list[str] = field(default_factory=list)  # for the signature to print; nothing else reads them
    extras: dict[str, dict[str, float]] = field(default_factory=dict)  # by their names in a `Summary`
    official: bool = False  # whether the references are known to be the organisers'
    main_metric: str = "CIDEr"
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # each system's scores on this benchmark
    majority: Mean | None = None  # the main metric of the majority baseline
    majority_from: str = ""  # where its answers were counted: "training" or "references"
    metric_signatures: dict[str, str] = field(default_factory=dict)  # by the score's name, for those that have one
    dialogs: Dialogs = field(default_factory=list)  # empty unless several turns of a dialog are scored
    guessed_types: int = 0  # how many questions have their type from our keywords, and not from the data

    # What an evaluation knows of its answers, and a bare file does not tell.
    questions: str | None = None  # as in the `Protocol`
    choices: str | None = None
    history: str = "gold"
    leaked: bool = False  # whether the model was trained on these videos
    release: str = __version__  # of the avdialog that answered

    def add(self, metric: Metric) -> None:
        """Measure the items with one more metric."""
        for name, statistic in metric.measure(self.items).items():
            if name in self.statistics and name not in self.metric_signatures and metric.signature:
                log.warning("Your metric %s takes the place of the built-in one. Rename it to have both.", name)
            elif self.metric_signatures.get(name, metric.signature) != metric.signature:
                log.warning(
                    "%s is now measured by %s, and not by %s.", name, metric.signature, self.metric_signatures[name]
                )
            self.statistics[name] = statistic
            if metric.signature:
                self.metric_signatures[name] = metric.signature
        self.score_dialogs()

    def score_dialogs(self) -> None:
        """Bring the scores of whole dialogs up to date with the metrics that they follow from."""
        for name, metric in DIALOG_SCORES.items():
            self.statistics.pop(name, None)
            if self.dialogs and metric in self.statistics:
                statistic = right_throughout(self.dialogs, self.values(metric))
                if statistic.counted().any():
                    self.statistics[name] = statistic

    def keep_metrics_of(self, earlier: "Scored", but: Sequence[str] = ()) -> None:
        """Take over the scores that only `earlier` has, `but` not those named. It must have the same items."""
        for name, statistic in earlier.statistics.items():
            if name in self.statistics or name in but:
                continue
            self.statistics[name] = statistic
            if name in earlier.metric_signatures:
                self.metric_signatures[name] = earlier.metric_signatures[name]
        self.score_dialogs()

    def only(self, chosen: Sequence[int]) -> "Scored":
        """The table of the chosen questions, with the values that they have among all."""

        def part(statistic: Statistic) -> Statistic:
            return statistic._replace(rows=statistic.rows[chosen])

        return replace(
            self,
            items=[self.items[index] for index in chosen],
            statistics={name: part(each) for name, each in self.statistics.items() if name not in DIALOG_SCORES},
            majority=part(self.majority) if self.majority else None,
            extras={},
            published={},
            dialogs=[],
        )

    @property
    def metrics(self) -> list[str]:
        """The scores' names: the built-in ones in their usual order, and then the others."""
        built_in = [name for name in METRIC_ORDER if name in self.statistics]
        return built_in + [name for name in self.statistics if name not in METRIC_ORDER]

    @cached_property
    def videos(self) -> list[str]:
        """Each item's video, spelled one way."""
        spellings: dict[str, str] = {}
        return [spellings.setdefault(video_key(item.video), item.video) for item in self.items]

    @property
    def scores(self) -> dict[str, float]:
        return {name: self.statistics[name].score() for name in self.metrics}

    @property
    def protocol(self) -> Protocol:
        return Protocol(
            benchmark=self.benchmark,
            count=len(self.items),
            references=self.references,
            questions=self.questions,
            choices=self.choices,
            history=self.history,
        )

    @property
    def signature(self) -> str:
        parts = [str(self.protocol), *self.caveats]
        missing = self.without_value()
        for name, signature in self.metric_signatures.items():
            if signature.startswith(JUDGE):
                zeros = int(self.statistics[name].rows[:, 2:].sum())  # as `mean_with_zeros` marks them
                unparsed = missing.get(name, 0) + zeros
                parts.append(f"{signature}:unparsed:{unparsed}" if unparsed else signature)
        return "|".join([*dict.fromkeys(parts), f"avdialog:{self.release}"])

    def without_value(self) -> dict[str, int]:
        """For a judge's or the user's metrics, how many answers got no value, and so do not count."""
        counts = {name: int((~self.statistics[name].counted()).sum()) for name in self.metric_signatures}
        return {name: count for name, count in counts.items() if count}

    def values(self, metric: str) -> list[float | None]:
        """The metric's value for each item, or None where the item has no part in it."""
        statistic = self.statistics[metric]
        pairs = zip(statistic.each().tolist(), statistic.counted(), strict=True)
        return [value if counts else None for value, counts in pairs]

    def per_question(self) -> list[dict[str, Any]]:
        """Each item with every metric's value: the lines of `questions.jsonl`."""
        lines = [item.as_line() for item in self.items]
        for metric in self.metrics:
            name = f"{metric}_score" if metric in lines[0] else metric  # a metric of the user's may be named `kind`
            for line, value in zip(lines, self.values(metric), strict=True):
                line[name] = value
        return lines

    def groups(self, label: Callable[[Item], str]) -> dict[str, list[int]]:
        """The indices of the items with each label."""
        found: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            found.setdefault(label(item), []).append(index)
        return dict(sorted(found.items()))

    def by_type(self, groups: Callable[[str], list[str]]) -> dict[str, float]:
        """The main score of each group that `groups` puts a kind of question in."""
        members: dict[str, list[int]] = {}
        statistic = self.statistics[self.main_metric]
        for index in np.flatnonzero(statistic.counted()).tolist():
            for group in set(groups(self.items[index].kind)):
                members.setdefault(group, []).append(index)
        return {group: statistic.score(members[group]) for group in sorted(members)}

    def estimate(self, metric: str, chosen: Sequence[int]) -> Estimate:
        """A metric on the chosen items, for its error bars."""
        statistic = self.statistics[metric]
        part = statistic._replace(rows=statistic.rows[chosen])
        videos = self.videos
        return estimates({metric: part}, [videos[index] for index in chosen], seed=0)[metric]

    def summarise(self, seed: int = 0) -> Summary:
        """The scores with their intervals and signature."""
        found = estimates(self.statistics, self.videos, seed)
        return Summary(
            scores=self.scores,
            intervals={name: interval(found[name]) for name in self.metrics},
            bootstrap={"level": 0.95, "resamples": RESAMPLES, "seed": seed},
            signature=self.signature,
            protocol=self.protocol,
            main_metric=self.main_metric,
            metric_signatures=self.metric_signatures,
            without_value=self.without_value(),
            dialogs=self._count_dialogs(),
            floor=self._against_majority(self.majority, found[self.main_metric], seed) if self.majority else {},
            **self.extras,
        )

    def summary(self, seed: int = 0) -> dict[str, Any]:
        """The same as JSON."""
        return self.summarise(seed).as_json()

    def _count_dialogs(self) -> dict[str, int]:
        if not self.dialogs:
            return {}
        return {"total": len(self.dialogs), "unanswered": sum(None in dialog for dialog in self.dialogs)}

    def _against_majority(self, majority: Statistic, system: Estimate, seed: int) -> dict[str, Any]:
        """The majority baseline's score, and the system's lead over it on the same resamples."""
        floor = estimates({self.main_metric: majority}, self.videos, seed)[self.main_metric]
        lead = difference(system, floor)
        return {"score": floor.score, "interval": interval(floor), "from": self.majority_from, "lead": lead._asdict()}
