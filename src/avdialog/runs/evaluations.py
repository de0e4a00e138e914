"""The record of an evaluation, the same for a run and a baseline. Tables, listings, cards and reports read only this.

answers.json          the answers, in the benchmark's official format
own_references.json   the references, where they are the split's own answers
scores.json           the scores with their intervals, and which weights, data, settings and protocol gave them
details.json          each question with what every metric found, and traces of a few answers
questions.jsonl       the same values, a line for each question, for other programs
report.html           drawn from the files above
"""

import json
import logging
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from avdialog.dialog.trace import Trace
from avdialog.errors import UserError, first_line
from avdialog.files.atomic import write_text
from avdialog.files.formats import check_stamp, fingerprint, read_stamped, stamp
from avdialog.files.text import read_json
from avdialog.runs.checkpoints import weights_fingerprint
from avdialog.runs.run import Run, is_run
from avdialog.scoring.meteor import meteor_from_counts
from avdialog.scoring.metrics import ORDERS, bleu_from_counts
from avdialog.scoring.scored import METRIC_ORDER, Item, Metric, Scored
from avdialog.scoring.spans import Span
from avdialog.scoring.statistics import Statistic, mean_from_sums, mean_of
from avdialog.tasks import TASKS, get_task, open_scorer
from avdialog.tasks.avsd_editions import BY_NAME
from avdialog.tasks.scorer import References, Scorer
from avdialog.tasks.splits import asked_dialogs

log = logging.getLogger(__name__)

ANSWERS = "answers.json"
OWN_REFERENCES = "own_references.json"
SCORES = "scores.json"
DETAILS = "details.json"
QUESTIONS = "questions.jsonl"
REPORT = "report.html"
OWN_SCORES = "own_scores.json"  # 0.2.0 kept the values of the user's own metrics here
SETTINGS_HASH = re.compile(r"-[0-9a-f]{6}$")  # ends the name of a folder whose evaluation changed some settings
FILES = (ANSWERS, OWN_REFERENCES, OWN_SCORES, SCORES, DETAILS, QUESTIONS, REPORT)

# How a score follows from the sums of its statistics, where it is not their mean.
FORMULAS: dict[str, Any] = {f"Bleu_{order}": partial(bleu_from_counts, order=order) for order in range(1, ORDERS + 1)}
FORMULAS["METEOR"] = meteor_from_counts


class Asked(NamedTuple):
    """A question as the model got it, with its answer."""

    video: str
    question: str
    answer: str
    span: Span | None


class StoredScores(BaseModel):
    """A `Scored` as JSON."""

    benchmark: str
    items: list[Item]
    statistics: dict[str, list[list[float]]]
    references: str
    caveats: list[str]
    extras: dict[str, dict[str, float]]
    official: bool
    main_metric: str
    published: dict[str, dict[str, float]]
    majority: list[list[float]] | None
    majority_from: str
    metric_signatures: dict[str, str]

    @classmethod
    def of(cls, scored: Scored) -> "StoredScores":
        statistics = {name: statistic.rows.tolist() for name, statistic in scored.statistics.items()}
        majority = scored.majority.rows.tolist() if scored.majority else None
        return cls(**vars(scored) | {"statistics": statistics, "majority": majority})

    def restored(self) -> Scored:
        statistics = {}
        for name, rows in self.statistics.items():
            statistics[name] = Statistic(np.array(rows), FORMULAS.get(name, mean_from_sums))
        majority = Statistic(np.array(self.majority), mean_from_sums) if self.majority else None
        fields: dict[str, Any] = dict(self) | {"statistics": statistics, "majority": majority}
        return Scored(**fields)


class Details(BaseModel):
    """The content of `details.json`."""

    title: str
    run: Path | None  # the way from the evaluation to its run, whose training curves belong in the report
    unfinished: str | None  # how far its training had got, if it had not ended
    answers: str  # a fingerprint of answers.json, to notice if that is edited
    asked: list[Asked]
    scores: StoredScores | None  # None without references
    traces: list[Trace]
    streams: dict[str, str] = {}  # what each is, in words
    videos: dict[str, Path] = {}  # the way from the evaluation to each video's file, where that is known

    def per_question(self) -> list[dict[str, Any]]:
        if self.scores:
            return self.scores.restored().per_question()
        return [Item(each.video, "", each.question, each.answer, []).as_line() for each in self.asked]

    def write(self, folder: Path) -> None:
        write_text(folder / DETAILS, json.dumps(stamp("details") | self.model_dump(mode="json")))


class Evaluation(NamedTuple):
    """Where an evaluation's files are, and its scores."""

    folder: Path
    summary: dict[str, Any] | None  # as in scores.json; None without references, and in all processes but the first

    @classmethod
    def open(cls, folder: Path) -> "Evaluation":
        has_scores = (folder / SCORES).exists()
        return cls(folder, read_stamped(folder / SCORES, "scores") if has_scores else None)

    def fact(self, name: str) -> Any:
        """An entry of `scores.json`, or None if it has no such entry."""
        return (self.summary or {}).get(name)

    @property
    def benchmark(self) -> str:
        return self.fact("signature").partition("|")[0]

    @property
    def references(self) -> str:
        """The signature's questions, references and protocol. Scores are comparable where these are equal."""
        parts = self.fact("signature").split("|")
        return "|".join(parts[:3] + [part for part in parts if part.startswith("choices:")])

    @property
    def split(self) -> str:
        """Such as `val` or `dstc7`."""
        return self.fact("split") or SETTINGS_HASH.sub("", self.folder.name)

    @property
    def identity(self) -> Any:
        """What is equal for two records of one measurement, as in a copy of a run's folder."""
        if not self.fact("weights"):
            return self.folder.resolve()
        return self.fact("weights"), fingerprint(read_json(self.folder / ANSWERS))

    @property
    def main_metric(self) -> str:
        scores = self.fact("scores")
        return self.fact("main_metric") or ("CIDEr" if "CIDEr" in scores else next(iter(scores)))

    def details(self) -> Details | None:
        """None for an evaluation from before 0.3.0."""
        path = self.folder / DETAILS
        if not path.exists():
            return None
        content = read_json(path)
        check_stamp(content, "details", path)
        try:
            return Details(**content)
        except ValidationError as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Evaluate again.") from error

    def scored(self, meteor: bool = False, scorer: Scorer | None = None) -> Scored:
        """Its table of questions, with METEOR only if asked for. `scorer` scores it against other references."""
        scored = self.recorded_or_scored_again(scorer)
        scored.folder = self.folder
        if not meteor:
            scored.statistics.pop("METEOR", None)
        elif "METEOR" not in scored.statistics and scored.benchmark in BY_NAME:
            scored.add(Metric(BY_NAME[scored.benchmark].meteor))
        return scored

    def recorded_or_scored_again(self, scorer: Scorer | None = None) -> Scored:
        """Its recorded table of questions. Where that is absent or out of date, the answers are scored again."""
        answers = read_json(self.folder / ANSWERS)
        details = self.details()
        if not (details and details.scores):
            return self._scored_again(answers, scorer)
        if details.answers != fingerprint(answers):
            log.warning("%s has been edited, so it is scored again.", self.folder / ANSWERS)
            return self._scored_again(answers, scorer)
        recorded = details.scores.restored()
        if scorer is None:
            return recorded
        scored = self._scored_again(answers, scorer)
        if scored.items == recorded.items:
            scored.keep_metrics_of(recorded, but=METRIC_ORDER)  # the scorer may follow another edition's rules
        return scored

    def _scored_again(self, answers: Any, scorer: Scorer | None) -> Scored:
        own = read_json(self.folder / OWN_SCORES) if (self.folder / OWN_SCORES).exists() else {}
        if scorer:
            scored = scorer.score(answers, self.folder / ANSWERS, meteor=False)
        elif own and self._references().own_task:  # no table imports the user's code
            scored = Scored(own["benchmark"], [Item(*item) for item in own["items"]], {}, own["references"])
            scored.main_metric = own["main_metric"]
            scored.majority = mean_of(own["floor"])
            scored.majority_from = own["floor_from"]
        elif self._references().own_task:
            raise UserError(f"{self.folder} was scored by a task of your own. Name it with --task and --references.")
        else:
            scored = open_scorer(self._references(), answers).score(answers, self.folder / ANSWERS, meteor=False)

        if own.get("references") == scored.references:
            for name, values in own["values"].items():
                scored.statistics.setdefault(name, mean_of(values))
        scored.caveats += [caveat for caveat in self.fact("marks") or () if caveat not in scored.caveats]
        return scored

    def _references(self) -> References:
        recorded = self.fact("references")
        if recorded:
            references = References(**recorded | {"file": recorded["file"] or self.folder / OWN_REFERENCES})
            references.own_task = references.reader not in (None, *TASKS)  # the file's own word is not enough
            return references
        found = self._references_of_first_release() if self.summary else None
        if found is None:
            raise UserError(f"{self.folder} records no references. Name them with --references, or evaluate again.")
        return found

    def _references_of_first_release(self) -> References | None:
        """0.1.0 recorded only their fingerprint. They are the split's own answers, or those that its run finds."""
        if (self.folder / OWN_REFERENCES).exists():
            return References(file=self.folder / OWN_REFERENCES)
        if not is_run(self.folder.parent):
            return None
        dataset = Run(self.folder.parent).settings.dataset
        if dataset.reader not in TASKS:  # no table imports the user's code
            return None
        for task in [*get_task(dataset, "test").editions(), get_task(dataset, "val")]:
            if task.name == self.split and task.exists():
                scorer = task.scorer(asked_dialogs(task.dialogs(), task))
                matched = scorer.match(read_json(self.folder / ANSWERS), self.folder / ANSWERS)
                return scorer.references if self.references.endswith(matched.references) else None
        return None


def way_from(folder: Path, target: Path) -> Path:
    """A relative path, which stays true when both are moved together."""
    return Path(os.path.relpath(target.resolve(), folder.resolve()))


def evaluations_in(folder: Path) -> list[Evaluation]:
    """The evaluations with scores in a run's or a baseline's folder."""
    return [Evaluation.open(path.parent) for path in sorted(folder.glob(f"*/{SCORES}"))]


def by_split(baseline: Path) -> dict[str, Evaluation]:
    """A baseline's evaluations by their splits' names, or where several share one, by their folders'."""
    evaluations = evaluations_in(baseline)
    splits = [evaluation.split for evaluation in evaluations]
    return {each.split if splits.count(each.split) == 1 else each.folder.name: each for each in evaluations}


def is_baseline(folder: Path) -> bool:
    """Whether the folder holds a pretrained model's evaluations, and is no run."""
    return not is_run(folder) and any(evaluation.fact("pretrained") for evaluation in evaluations_in(folder))


def current_evaluations(run: Run) -> list[Evaluation]:
    """The run's evaluations whose weights it still has. A warning names the others."""
    current = []
    for evaluation in evaluations_in(run.results):
        if is_current(evaluation, run):
            current.append(evaluation)
        else:
            log.warning("%s is left out: its scores are not of the weights that the run has now.", evaluation.folder)
    return current


def is_current(evaluation: Evaluation, run: Run) -> bool:
    """Whether the checkpoint that was evaluated is still as it was then."""
    if evaluation.fact("pretrained"):  # a baseline's, which --out has put here
        return False
    checkpoint = evaluation.fact("checkpoint")
    if evaluation.fact("weights") and checkpoint in run.checkpoints:
        return evaluation.fact("weights") == weights_fingerprint(run.path(checkpoint))
    # With nothing to compare, they are the same if training has not gone on since.
    return evaluation.fact("unfinished") == run.unfinished()
