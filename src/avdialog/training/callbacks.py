"""What happens beside the steps: the user's callbacks, early stopping, sample answers and checkpoints."""

import logging
import math
from typing import Any

from torch import nn

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import PluginSettings, Settings
from avdialog.data.arrays import row_indices
from avdialog.data.dataset import DialogDataset
from avdialog.dialog.question import Answer
from avdialog.errors import UserError, suggestion
from avdialog.evaluation.answering import agenda_of, answer_agenda
from avdialog.files.atomic import write_text
from avdialog.inference.generator import measure_losses
from avdialog.inference.loaders import QuestionSet
from avdialog.inference.stream_loader import questions_of
from avdialog.runs.run import FINISHED
from avdialog.runtime.memory import Batching
from avdialog.tasks.own_metrics import own_metrics
from avdialog.tasks.score import pair_answers, scorer_of
from avdialog.training.state import TrainingState
from avdialog.training.step import Metrics

log = logging.getLogger(__name__)


class Callback:
    """Something that the training loop calls, in every process. Its `state_dict()` survives a resume."""

    def on_start(self, state: TrainingState) -> None:
        """Before the first step, and again whenever the run resumes."""

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        """After each step. The losses are still on the device, and reading one waits for it. Added keys are logged."""

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        """After each validation, with its metrics and those of the step before."""

    def on_end(self, state: TrainingState) -> None:
        """When the loop ends, finished or not."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: by default, the attributes whose names do not start with an underscore."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave, when the run resumes and before `on_start`."""
        vars(self).update(state)


def own_callbacks(settings: Settings) -> dict[str, Callback]:
    """The callbacks that the settings ask for, by name."""
    callbacks = {name: _build(f"callbacks.{name}", named) for name, named in settings.callbacks.items()}
    if settings.train.patience:
        callbacks["early stopping"] = EarlyStopping(settings.train.patience)
    return callbacks


def _build(setting: str, named: PluginSettings) -> Callback:
    found = plugin(setting, named.path)
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise UserError(f"{setting} = {named.path!r} must name a subclass of avdialog.Callback.")
    for method in dir(found):
        if method.startswith("on_") and not hasattr(Callback, method):
            raise UserError(f"{setting} has {method}, which is never called.{suggestion(method, vars(Callback))}")
    if found.state_dict is nn.Module.state_dict:
        raise UserError(f"{setting} must name Callback before nn.Module as its bases, or its attributes would be lost.")
    if (found.state_dict is Callback.state_dict) != (found.load_state_dict is Callback.load_state_dict):
        raise UserError(f"{setting} must have both state_dict and load_state_dict, or neither.")
    return with_options(setting, found, named.options, positional=0)()


class EarlyStopping(Callback):
    """Ends the run after so many validations in a row that are no better than the best."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.waited = 0

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        self.waited = 0 if state.progress.best_step == state.step else self.waited + 1
        if self.waited >= self.patience:
            state.stop()

    def on_end(self, state: TrainingState) -> None:
        if self.waited >= self.patience:
            log.info("Stopped early: the best validation was after step %d.", state.progress.best_step)


class SampleAnswers(Callback):
    """Answers the same few validation questions at each validation."""

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        settings = state.trainer.settings
        dataset = state.validation.get("dataset")
        if not (dataset and settings.train.samples) or state.trainer.sharded:  # decoding needs the whole model
            return
        asked = questions_of(dataset, settings)
        chosen = row_indices(len(asked.questions), min(settings.train.samples, len(asked.questions)))
        dialogs = [asked.dialogs[index] for index in chosen]
        few = asked._replace(questions=[asked.questions[index] for index in chosen], dialogs=dialogs)
        metrics["samples"] = []
        for dialog, answer in zip(dialogs, _answers(state, dataset, few), strict=True):
            turn = dialog.last
            shown = answer.text or answer.reply
            metrics["samples"].append({"question": turn.question, "answer": shown, "reference": turn.answer})


class Checkpointer(Callback):
    """Saves `last` to resume from, `best`, and the epochs that `train.keep_epochs` keeps."""

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        if state.step == 1:
            state.callback_states({})  # one that cannot be saved fails now, not hundreds of steps later
        if state.saves_now:
            state.save("last", with_optimizer=True)

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        progress = state.progress
        if progress.best_step == progress.step:
            state.save("best")
        if state.trainer.settings.train.keep_epochs and state.trainer.sampler.ends_epoch(progress.step):
            self._keep_epoch(state)
        state.save("last", with_optimizer=not progress.finished)
        if progress.finished and state.is_main_process:
            write_text(state.run.folder / FINISHED, f"{progress.step} steps\n")

    def _keep_epoch(self, state: TrainingState) -> None:
        epoch = math.floor(state.trainer.sampler.epochs_after(state.step - 1)) + 1
        state.save(f"epoch-{epoch}")
        if state.is_main_process:
            too_old = epoch - state.trainer.settings.train.keep_epochs
            state.run.path(f"epoch-{too_old}").unlink(missing_ok=True)


# Measuring a run in progress on its validation splits, and noting when it is at its best.


def measure_validation(state: TrainingState) -> Metrics:
    """Each dataset's losses, as `val/gen_loss` or `val/NAME/gen_loss`, and its scores if any is needed."""
    state.model.step = state.step
    metrics: Metrics = {}
    for name, dataset in state.validation.items():
        values = _losses(state, dataset)
        train = state.trainer.settings.train
        if train.selects_by_score or (train.spans and dataset.has_spans):
            values |= _scores(state, dataset)
        prefix = "val/" if name == "dataset" else f"val/{name}/"
        metrics |= {prefix + key: value for key, value in values.items()}
    return metrics


def _losses(state: TrainingState, dataset: DialogDataset) -> dict[str, float]:
    trainer = state.trainer
    size = trainer.sampler.batch_size if trainer.fits_batch else trainer.settings.train.fixed_batch_size
    with trainer.evaluating() as model:
        return measure_losses(model, dataset, Batching(size, trainer.fits_batch), trainer.accelerator)


def _scores(state: TrainingState, dataset: DialogDataset) -> dict[str, float]:
    trainer = state.trainer
    asked = questions_of(dataset, trainer.settings)
    task = dataset.task
    metrics = own_metrics(trainer.settings.metrics, type(task).metrics)
    scorer = scorer_of(task, asked.dialogs)
    assert scorer is not None  # a validation split has its answers
    paired = pair_answers(task, scorer, asked.dialogs, _answers(state, dataset, asked))
    return scorer.measure(paired, meteor=False, own_metrics=metrics).scores


def _answers(state: TrainingState, dataset: DialogDataset, asked: QuestionSet) -> list[Answer]:
    """The model's answers to some of a dataset's questions, with the history that `decode.history` names."""
    trainer = state.trainer
    agenda = agenda_of(asked, trainer.settings)
    with trainer.evaluating(decoding=True):
        generator = state.generator(dataset)
        return answer_agenda(generator.answer, agenda, lambda: generator.dialogs_at_once, trainer.accelerator).answers


def update_best(state: TrainingState, metrics: Metrics) -> None:
    train = state.trainer.settings.train
    progress = state.progress
    if not train.criterion:
        return
    value = metrics.get(f"val/{train.criterion}")
    if value is None and "dataset" in state.validation:  # what a metric of the user's gives is known only now
        there = [name.removeprefix("val/") for name in metrics if name.startswith("val/")]
        raise UserError(f"train.select_by: validation gave no {train.select_by}, but {', '.join(there)}.")
    if value is None:
        return
    best = progress.best_value
    if best is None or (value > best if train.selects_by_score else value < best):
        progress.best_value = value
        progress.best_step = progress.step
