"""Measuring a run in progress on its validation splits, and noting when it is at its best."""

from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.evaluation.answering import answer_all
from avdialog.evaluation.scoring import SplitScorer
from avdialog.inference.losses import measure_losses
from avdialog.inference.readers.streams import questions_of
from avdialog.training.state import TrainingState
from avdialog.training.step import Metrics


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
    batch_size = trainer.settings.train.fixed_batch_size
    if trainer.fits_batch:
        batch_size = min(batch_size, trainer.sampler.batch_size)
    with trainer.evaluating() as model:
        return measure_losses(model, dataset, batch_size, trainer.accelerator)


def _scores(state: TrainingState, dataset: DialogDataset) -> dict[str, float]:
    trainer = state.trainer
    asked = questions_of(dataset, trainer.settings)
    scorer = SplitScorer(dataset.task, asked.dialogs, trainer.settings.metrics)
    with trainer.evaluating(decoding=True):
        answers = answer_all(state.generator(dataset).answer, asked.questions, trainer.accelerator)
    return scorer.score(answers).scores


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
