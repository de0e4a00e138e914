"""A sweep: training and evaluating every combination of some values and seeds, and the table of them."""

import logging
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, get_args

import torch

from avdialog.config.load import Overrides, refuse_stored_only
from avdialog.config.plugins import plugin, refuse_edited_since_import
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import Settings, Split
from avdialog.errors import Interrupted, UserError, first_line, place_in_plugin, some_of, suggestion
from avdialog.evaluation.evaluate import evaluate
from avdialog.evaluation.folder import default_folder
from avdialog.evaluation.job import Job
from avdialog.files.atomic import locked
from avdialog.inference.answerers.answerer import ModelChoice
from avdialog.lists import OneOrMore, as_list
from avdialog.migrate import as_it_began
from avdialog.models.build import ModelSpec
from avdialog.report.paper import PaperTable, check_options, table
from avdialog.report.render import LABELS, label_of
from avdialog.runs.evaluations import SCORES, Evaluation
from avdialog.runs.run import FINISHED, Run, is_run
from avdialog.runtime.devices import release_memory
from avdialog.scoring.dialogs import DIALOG_SCORES, JUDGES
from avdialog.scoring.scored import METRIC_ORDER, Metric
from avdialog.tasks import get_task
from avdialog.tasks.task import NAME_A_SPLIT
from avdialog.training.counting import without_weights
from avdialog.training.grid import Combination, Grid, PlannedRun, shapes_training
from avdialog.training.loop import train
from avdialog.training.objectives import objective_class
from avdialog.training.start import check_finished_with_same_code, earlier_run

log = logging.getLogger(__name__)


class SweepError(UserError):
    """Some combinations have failed. `table` has the others, if there are any."""

    def __init__(self, message: str, table: PaperTable | None) -> None:
        super().__init__(message)
        self.table = table


def sweep(
    model: str,
    vary: Mapping[str, OneOrMore[Any]] | None = None,
    *,
    seeds: OneOrMore[int] = (),
    overrides: Overrides = (),
    benchmark: str | None = None,
    config: str | Path | None = None,
    tag: str | None = None,
    split: Split = "val",
    judges: OneOrMore[Metric] = (),
    job: tuple[int, int] | None = None,
    metrics: OneOrMore[str] = (),
    errors: str = "intervals",
    by: str | None = None,
    published: bool = False,
) -> PaperTable | None:
    """Train and evaluate the preset `model` with every combination of the values in `vary` and of the `seeds`.

    What is done already is not done again, and copies that run at once share the work. With `job=(i, n)`, only the
    i-th of n shares is done, and there is no table. The last four arguments are those of `table`.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A sweep takes no launcher. Start a copy of it for each GPU, and they share the runs.")
    if split not in get_args(Split):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    check_options(errors, by, published)
    judges = as_list(judges)
    metrics = as_list(metrics)
    grid = Grid(model, vary or {}, seeds, overrides, benchmark, config, tag)
    everything = grid.runs()
    runs = _share_of(everything, job) if job else everything
    _check(grid, everything, split)
    if not judges:  # whose scores have names only once they are measured
        _check_metrics(metrics, everything, split)

    work = Work(split, judges)
    work.do(runs)
    folders = [folder for run in runs for folder in work.evaluations.get(run.tag, [])]
    made = None
    if folders and not job:
        if judges and not metrics:
            record = Evaluation(folders[0]).record
            metrics = [record.main_metric, *(name for name in JUDGES if name in record.scores)]
        options: dict[str, Any] = {"metrics": metrics, "errors": errors, "by": by, "published": published}
        made = table(folders, settings=grid.varied_settings, **options)
    if work.failures:
        total = sum(len(run.combinations) for run in runs)
        summary = f"{total - len(folders)} of {total} combinations failed."
        if made:
            made.notes.insert(0, f"Incomplete: {summary}")
        raise SweepError("\n".join([f"{summary} The same command tries only these again.", *work.failures]), made)
    return made


def _share_of(runs: list[PlannedRun], job: tuple[int, int]) -> list[PlannedRun]:
    """Every n-th run. Jobs may be numbered from 0 or from 1, as 0 is the same as n."""
    index, count = job
    if not (count > 0 and 0 <= index <= count):
        raise UserError(f"There is no job {index} of {count}. Number them from 1 to {count}, or from 0.")
    return runs[(index - 1) % count :: count]


# What can be known to fail, before anything is trained.


def _check(grid: Grid, runs: Sequence[PlannedRun], split: Split) -> None:
    first_seed = grid.axes.get("seed", [None])[0]
    for run in runs:
        is_finished = _finished(run) is not None
        if not is_finished:
            _check_folder(run, grid.tag)
        for combination in run.combinations:
            if combination.values.get("seed") != first_seed:
                continue
            try:
                _check_split(combination, split)
                if not is_finished:
                    _check_model(combination)
            except UserError as error:
                raise UserError(f"With {combination}: {error}" if combination.values else str(error)) from error


def _check_metrics(asked: Sequence[str], runs: Sequence[PlannedRun], split: Split) -> None:
    """Refuse a name that no score can have. Only the table can tell whether these answers get that score."""
    if not asked or any((run.folder / FINISHED).exists() for run in runs):  # its evaluations may have had a judge
        return
    every_settings = [combination.settings for run in runs for combination in run.combinations]
    own = {name for settings in every_settings for name in settings.metrics}
    known = {*METRIC_ORDER, *DIALOG_SCORES, *LABELS, "Precision", "Recall", "F1", *own}
    for settings in every_settings:
        known.update(get_task(settings.dataset, split).metrics)
    known |= set(map(label_of, known))
    for metric in asked:
        is_part_of_own = any(metric.startswith((f"{name}_", f"{label_of(name)} ")) for name in own)
        if metric not in known and not is_part_of_own:
            raise UserError(f"There is no metric {metric}.{suggestion(metric, known)}")


def _check_folder(run: PlannedRun, tag: str | None) -> None:
    """Refuse a folder that holds something else."""
    try:
        earlier_run(run.folder, run.settings, run.given)
    except UserError as error:
        if not tag:
            raise
        changes = _changes_in_answering(run)
        if changes:
            raise UserError(
                f"{run.folder} began with another {some_of(changes)}. For the same runs to answer in this way, give it "
                "among the varied settings (--vary, or in Python `vary`), where one value will do."
            ) from error
        raise UserError(
            f"{error} A sweep's tag stands for all that it does not vary, so take one such as {tag}-2. With no tag, "
            "the runs' names have the overrides."
        ) from error


def _changes_in_answering(run: PlannedRun) -> list[str]:
    """The settings that differ from those of the run in its folder, if none of them needs another training."""
    if not is_run(run.folder):
        return []
    changes = diff(Run(run.folder).settings, run.settings, Scope.STORE | Scope.LEARNING)
    for name, change in changes.items():
        if not name.startswith("decode.") or shapes_training({name: change.after}, run.settings):
            return []
    return list(changes)


def _check_split(combination: Combination, split: Split) -> None:
    settings = combination.settings
    task = get_task(settings.dataset, split)
    if task.source is None:
        raise UserError(f"There is no {split} split to evaluate on. {NAME_A_SPLIT[split]}")
    if not task.exists():
        task.dialogs()  # whose error says where to get them
    for name, value in combination.values.items():
        if split != "test" and name.startswith("dataset.") and not shapes_training({name: value}, settings):
            raise UserError(f"{name} is a setting of the test split. To vary it, give --split test.")


def _check_model(combination: Combination) -> None:
    settings = combination.settings
    if not settings.train.init_from:
        refuse_stored_only(settings)
    for setting, path in settings.named_code().items():
        plugin(setting, path)
    objective_class(settings)
    without_weights(ModelSpec(settings).unquantised())


def _finished(planned: PlannedRun) -> Run | None:
    """The run, if it is finished and has the planned settings. Its last checkpoint may be gone, to save space."""
    if not (planned.folder / FINISHED).exists():
        return None
    run = Run(planned.folder)
    if diff(run.settings, planned.settings, Scope.STORE | Scope.LEARNING):
        return None
    check_finished_with_same_code(run)
    refuse_edited_since_import(run.settings.named_code().values())
    run.trusted = True  # the sweep names the same code
    return run


class Work:
    """Training and evaluating runs one after another, whatever becomes of each."""

    def __init__(self, split: Split, judges: Sequence[Metric]) -> None:
        self.split = split
        self.judges = judges
        self.evaluations: dict[str, list[Path]] = {}  # by each run's tag
        self.failures: list[str] = []

    def do(self, runs: Sequence[PlannedRun]) -> None:
        """First the runs that no other copy has taken. Then wait for the rest, and take over any that was left."""
        titles = {run.tag: f"Run {number} of {len(runs)}" for number, run in enumerate(runs, start=1)}
        taken = []
        for run in runs:
            with ExitStack() as stack:
                try:
                    stack.enter_context(locked(_claim(run), wait=False))
                except UserError:
                    taken.append(run)
                    continue
                self._train_and_evaluate(run, titles[run.tag])
        for run in taken:
            with locked(_claim(run), wait=True):
                self._train_and_evaluate(run, titles[run.tag])

    def _train_and_evaluate(self, planned: PlannedRun, title: str) -> None:
        is_trained = (planned.folder / FINISHED).exists()
        log.info("%s: %s%s", title, planned.folder, " is trained already." if is_trained else "")
        run = None
        with self._noting_failure(str(planned.folder)):
            run = _finished(planned) or train(planned.settings, planned.tag, planned.given)
        if planned.settings.train.compile:
            torch.compiler.reset()  # or the runs together would reach torch's limit of compiling again
        if run is None:
            return
        for combination in planned.combinations:
            with self._noting_failure(f"Evaluating {planned.folder} with {str(combination) or 'its settings'}"):
                # Not the run's own settings, as its preset may name another test file or decoding by now.
                settings = as_it_began(
                    combination.settings, run.settings, run.record.began_in_format, combination.given
                )
                folder = self._evaluate(run, settings)
                self.evaluations.setdefault(planned.tag, []).append(folder)

    def _evaluate(self, run: Run, settings: Settings) -> Path:
        current = self._current_evaluation(run, settings)
        if current:
            return current
        # A table adds METEOR if it is asked for.
        folder, record = evaluate(run, settings, split=self.split, meteor=False, metrics=self.judges)
        if record is None:
            raise UserError(f"The answers are in {folder}, but have no references. Name them with dataset.references.")
        return folder

    def _current_evaluation(self, run: Run, settings: Settings) -> Path | None:
        """The evaluation that has the same weights, data, decoding and metrics, if there is one."""
        if not any(run.results.glob(f"*/{SCORES}")):
            return None
        job = Job(ModelChoice(settings, run), self.split, (), self.judges)
        folder = default_folder(job.answerer, job.split, job.changes, None, job.id)
        if not (folder / SCORES).exists():
            return None
        record = Evaluation(folder).record
        wanted = {metric.signature for metric in [*job.own_metrics, *self.judges]}
        return folder if record.id == job.id and wanted <= set(record.metric_signatures.values()) else None

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            raise
        except UserError as error:
            self.failures.append(f"{what}: {error}{place_in_plugin(error)}")
            log.warning("%s", self.failures[-1])
        except Exception as error:
            self.failures.append(f"{what}: {type(error).__name__}: {first_line(error)}{place_in_plugin(error)}")
            log.warning("%s failed.\n%s", what, traceback.format_exc())
        release_memory()


def _claim(run: PlannedRun) -> Path:
    """What a copy locks while it trains and evaluates the run, each of which takes a lock of its own."""
    return run.folder.with_name(f"{run.tag}.sweep")
