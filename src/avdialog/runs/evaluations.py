"""An evaluation's folder, the same for a run and a baseline. Tables, listings, cards and reports read only this.

answers.json          the answers, in the benchmark's official format
own_references.json   the references, where they are the split's own answers
scores.json           the scores with their intervals, and which weights, data, settings and protocol gave them
details.json          each question with what every metric found, and traces of a few answers
questions.jsonl       the same values, a line for each question, for other programs
report.html           drawn from the files above
earlier/N/            the evaluations that stood here before, with other weights, data, answers or metrics
"""

import json
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, Field

from avdialog.dialog.question import Trace
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import write_text
from avdialog.files.formats import fingerprint
from avdialog.files.text import read_json
from avdialog.migrate import scores_of_own_code
from avdialog.records import Record
from avdialog.runs.run import Run, is_run, runs_in
from avdialog.runs.run_records import weights_fingerprint
from avdialog.scoring.scored import METRIC_ORDER, Item, Metric, Scored, Summary
from avdialog.scoring.spans import Span
from avdialog.tasks import TASKS
from avdialog.tasks.avsd_scores import BY_NAME
from avdialog.tasks.pairing import References, Scorer
from avdialog.tasks.score import open_scorer

log = logging.getLogger(__name__)

ANSWERS = "answers.json"
OWN_REFERENCES = "own_references.json"
SCORES = "scores.json"
DETAILS = "details.json"
QUESTIONS = "questions.jsonl"
REPORT = "report.html"
REDRAWN = "report-redrawn.html"  # where report.html shows traces that no other file has
FILES = (ANSWERS, OWN_REFERENCES, SCORES, DETAILS, QUESTIONS, REPORT, REDRAWN)
IN_SPLIT_NAME = ("decode.choices", "decode.history")  # the settings that a name such as `val-own` tells


class Identity(BaseModel):
    """Which model gave the answers: a run's checkpoint, or a pretrained model."""

    weights: str | None  # their id. This and any other id is None where it was not recorded

    checkpoint: str | None = None
    mean_of: list[str] = []  # the checkpoints that it is the average of
    seed: int | None = None  # that it was trained with
    unfinished: str | None = None  # how far its training had got, if it had not ended
    code: dict[str, str | None] = {}  # by their settings, the plugins that are no longer what it was trained with

    pretrained: str | None = None  # its name
    served: bool = False
    asked_with: dict[str, Any] = {}  # the changed settings that shape its prompt or its answers


class EvaluationRecord(Identity, Summary, Record):
    """The content of `scores.json`: the scores, and all that shaped them."""

    format: ClassVar[str] = "scores"

    id: str | None  # equal for evaluations of the same weights, data, protocol and decoding
    release: str  # of avdialog
    split: str  # such as `val` or `dstc7`
    limit: int | None = None  # if only its first so many dialogs were asked
    data: str | None  # the id of all that the model was shown
    changed_settings: dict[str, Any]  # those that are not the model's own
    references: References | None
    marks: list[str]  # the signature's caveats about how the model was asked
    leaked: bool
    streams: dict[str, str]  # what each is, in words

    truncated: int | None  # how many answers were cut off
    tokens: dict[str, int] = {}  # that a server counted
    gen_loss: float | None = None  # on the split's own answers
    auxiliary_losses: dict[str, float] = {}
    blind: dict[str, Any] = {}


class Reply(NamedTuple):
    """A question as the model got it, with its answer."""

    video: str
    question: str
    answer: str
    span: Span | None
    time: float | None = None  # when it was asked


class Details(Record):
    """The content of `details.json`, which an evaluation has even without references."""

    format: ClassVar[str] = "details"

    id: str | None  # the evaluation's
    title: str
    run: Path | None  # the way from the evaluation to its run, whose training curves belong in the report
    unfinished: str | None
    limit: int | None = None  # as in the record
    answers: str  # a fingerprint of answers.json
    asked: list[Reply]
    # By the index in `asked`, what the model wrote where that is more than its answer.
    replies: dict[int, tuple[str, ...]] = Field(default_factory=dict)
    # By the same index, with own history: the model's earlier answers, as it was given them.
    histories: dict[int, list[str]] = Field(default_factory=dict)
    scores: Scored | None  # None without references
    traces: list[Trace]
    streams: dict[str, str]
    videos: dict[str, Path]  # the way from the evaluation to each video's file, where that is known

    def per_question(self) -> list[dict[str, Any]]:
        if self.scores:
            return self.scores.per_question()
        items = [Item(each.video, "", each.question, each.answer, []) for each in self.asked]
        return [item._replace(replies=self.replies.get(index, ())).as_line() for index, item in enumerate(items)]

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.as_json()))  # on one line, as it is large


class Evaluation:
    """An evaluation's folder. One that had no references has no record, only answers and details."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.has_scores = (folder / SCORES).exists()
        if self.has_scores:
            self.record = EvaluationRecord.read(folder / SCORES)

    def details(self) -> Details | None:
        path = self.folder / DETAILS
        return Details.read(path) if path.exists() else None

    def measurement(self) -> Any:
        """What is equal for two copies of an evaluation: the weights and the answers."""
        if not (self.has_scores and self.record.weights):
            return self.folder.resolve()
        return self.record.weights, fingerprint(read_json(self.folder / ANSWERS))

    def scored(self, scorer: Scorer | None = None) -> Scored:
        """Its table of questions. `scorer` scores the answers against other references than its own."""
        answers = read_json(self.folder / ANSWERS)
        details = self.details()
        if scorer and details and details.limit:
            raise UserError(f"{self.folder} has only the first {details.limit} dialogs. Leave out --references.")
        recorded = self._recorded(details, answers)
        if scorer:
            scored = scorer.score(answers, self.folder / ANSWERS, meteor=False)
            if recorded and scored.items == recorded.items:
                scored.keep_metrics_of(recorded, but=METRIC_ORDER)  # the scorer may follow another edition's rules
        else:
            scored = recorded or self._scored_again(answers)

        # References do not show where a dialog's last turns went unanswered. Only the details do.
        known = details.scores if details else None
        if known and _questions(known) == _questions(scored):
            scored.dialogs = known.dialogs
        elif not scorer:
            scored.dialogs = []
        scored.score_dialogs()
        if scored.benchmark in BY_NAME and "by_type" not in scored.extras:  # 0.3.0 did not count them
            scored.guessed_types = len(scored.items)

        if self.has_scores:
            record = self.record
            # A mark stays as it was recorded, also where an earlier release gave it a suffix.
            found = [each for each in scored.caveats if not any(mark.startswith(f"{each}:") for mark in record.marks)]
            scored.caveats = list(dict.fromkeys(found + record.marks))
            scored.questions = None if scorer else record.protocol.questions
            scored.choices = record.protocol.choices
            scored.history = record.protocol.history
            scored.leaked = record.leaked
            scored.release = record.release
        return scored

    def _recorded(self, details: Details | None, answers: Any) -> Scored | None:
        if details and details.answers != fingerprint(answers):
            log.warning("%s has been edited, so it is scored again.", self.folder / ANSWERS)
            return None
        return details.scores if details else None

    def _scored_again(self, answers: Any) -> Scored:
        references = self.record.references if self.has_scores else None
        if references is None:
            raise UserError(f"{self.folder} records no references. Name them with --references, or evaluate again.")
        scored = None
        if references.reader in (None, *TASKS) and not references.own_task:  # no table imports the user's code
            references = references.model_copy(update={"file": references.file or self.folder / OWN_REFERENCES})
            scored = open_scorer(references, answers).score(answers, self.folder / ANSWERS, meteor=False)
            if scored.references != self.record.protocol.references:
                raise UserError(f"{references.file} has changed since {self.folder} was scored. Evaluate again.")
        scored = scores_of_own_code(self.folder, scored)
        if scored is None:
            raise UserError(f"{self.folder} was scored by a task of your own. Name it with --task and --references.")
        return scored


def _questions(scored: Scored) -> list[tuple[str, str]]:
    return [(item.video, item.key) for item in scored.items]


def with_meteor(scored: Scored, is_wanted: bool) -> Scored:
    """The table of questions with METEOR, if that is wanted and the benchmark has it, and else without."""
    if not is_wanted:
        scored.statistics.pop("METEOR", None)
    elif "METEOR" not in scored.statistics and scored.benchmark in BY_NAME:
        scored.add(Metric(BY_NAME[scored.benchmark].meteor))
    return scored


def way_from(folder: Path, target: Path) -> Path:
    """A relative path, which stays true when both are moved together."""
    return Path(os.path.relpath(target.resolve(), folder.resolve()))


def evaluations_in(folder: Path) -> list[Evaluation]:
    """The evaluations with scores in a run's or a baseline's folder."""
    return [Evaluation(path.parent) for path in sorted(folder.glob(f"*/{SCORES}"))]


def by_split(baseline: Path) -> dict[str, Evaluation]:
    """A baseline's evaluations by their splits' names, or where several share one, by their folders'."""
    evaluations = evaluations_in(baseline)
    splits = [each.record.split for each in evaluations]
    named = zip(splits, evaluations, strict=True)
    return {split if splits.count(split) == 1 else each.folder.name: each for split, each in named}


def is_baseline(folder: Path) -> bool:
    """Whether the folder holds a pretrained model's evaluations, and is no run."""
    return not is_run(folder) and any(each.record.pretrained for each in evaluations_in(folder))


def current_evaluations(run: Run) -> list[Evaluation]:
    """The run's evaluations whose weights it still has. A warning names the others."""
    current = []
    for evaluation in evaluations_in(run.results):
        if is_current(evaluation.record, run):
            current.append(evaluation)
        else:
            log.warning("%s is left out: its scores are not of the weights that the run has now.", evaluation.folder)
    return current


def is_current(model: Identity, run: Run) -> bool:
    """Whether the checkpoint that was evaluated is still as it was then."""
    if model.pretrained:  # a baseline's, which --out has put here
        return False
    if model.weights and model.checkpoint in run.checkpoints:
        return model.weights == weights_fingerprint(run.path(model.checkpoint))
    # With nothing to compare, they are the same if training has not gone on since.
    return model.unfinished == run.unfinished()


def is_one_seed(evaluations: list[Evaluation]) -> bool:
    """Whether all are of weights that were trained with the same seed, and so cannot show the luck of training."""
    seeds = {_seed_of(evaluation) for evaluation in evaluations}
    return len(seeds) == 1 and None not in seeds


def _seed_of(evaluation: Evaluation) -> int | Path | None:
    """None for a pretrained model. Where the seed was not recorded, the evaluation's folder stands in."""
    if not evaluation.has_scores:
        details = evaluation.details()
        return evaluation.folder if details and details.run else None
    if evaluation.record.pretrained:
        return None
    return evaluation.folder if evaluation.record.seed is None else evaluation.record.seed


# Finding the run that a command means.


def named_run(folder: Path) -> Run:
    """The run in the folder. A preset's name also stands for its only run, whose tag goes on with its overrides."""
    tag = re.compile(re.escape(folder.name) + r"-([0-9a-f]{6}(-seed=\d+)?|[\w.]+=.+)")
    found = [run for run in runs_in(folder.parent) if tag.fullmatch(run.name)]
    if folder.exists() or len(found) != 1:
        return Run(folder)
    log.info("Using %s, the only run of %s.", found[0], folder.name)
    return Run(found[0])


def only_run(root: Path) -> Run:
    folders = runs_in(root)
    if not folders:
        raise UserError(f"There is no run in {root}. Train one, name one with --run, or try `avdialog demo`.")
    if len(folders) > 1:
        raise UserError(f"There are several runs; choose one with --run: {some_of(folders, 30)}.")
    return Run(folders[0])


def runs_and_baselines(places: Iterable[Path]) -> tuple[list[Run], list[Path]]:
    """The runs and the baselines' folders that the places are or hold. One that is named twice comes once."""
    folders = []
    for place in places:
        baselines = [folder for folder in sorted(place.glob("pretrained-*")) if is_baseline(folder)]
        inside = [] if is_run(place) else runs_in(place) + baselines
        folders += inside or [place]
    runs = []
    baselines = []
    for folder in each_once(folders):
        if is_baseline(folder):
            baselines.append(folder)
        else:
            runs.append(Run(folder))
    return runs, baselines


def name_with_checkpoint(evaluation: Evaluation, run: Run) -> str:
    """The name of an evaluation's folder, with its checkpoint if that is an unusual one which --out has hidden."""
    name = evaluation.folder.name
    checkpoint = evaluation.record.checkpoint
    usual = [None, "best"]  # even if its file has since been deleted
    if "best" not in run.checkpoints:
        usual.append("last")
    if checkpoint in usual or f"-{checkpoint}-" in f"-{name}-":
        return name
    return f"{name}-{checkpoint}"


def name_with_history(name: str, evaluation: Evaluation) -> str:
    """A name of the evaluation, which ends in `-own` if it had its own history and --out has hidden that."""
    is_own = evaluation.record.protocol.history == "own"
    return f"{name}-own" if is_own and "-own-" not in f"{name}-" else name


def name_with_limit(name: str, evaluation: Evaluation) -> str:
    """A name of the evaluation, which ends as in `-first10` if it had a limit and --out has hidden that."""
    limit = evaluation.record.limit
    return f"{name}-first{limit}" if limit and f"-first{limit}-" not in f"{name}-" else name


def each_once(paths: Iterable[Path]) -> list[Path]:
    """The paths, without those that lead to the same place as an earlier one."""
    found: dict[Path, Path] = {}
    for path in paths:
        found.setdefault(path.resolve(), path)
    return list(found.values())
