"""A model on a whole split: its answers, their scores and its losses, with the work shared among processes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog.config.settings import PluginSettings
from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.files.atomic import append_lines, read_lines
from avdialog.inference.answerer import Answerer, ModelAnswerer, Question, check_finite, questions_of
from avdialog.models.mst_mixer import Model, mean_losses
from avdialog.progress import progress_bar
from avdialog.scoring.statistics import Scored
from avdialog.tasks import own_metrics
from avdialog.tasks.base import Answer, Dialog, Scorer, Task

log = logging.getLogger(__name__)


class SplitScorer:
    """Scores answers to a split's questions: by its references, or else by the answers that its dialogs have."""

    def __init__(self, task: Task, dialogs: Sequence[Dialog], metrics: Mapping[str, PluginSettings] = {}) -> None:
        self.task, self.dialogs, self.metrics = task, dialogs, own_metrics(metrics)
        self.scored = [index for index, dialog in enumerate(dialogs) if task.references or dialog.turns[-1].answer]
        self.scorer: Scorer | None = task.scorer([dialogs[index] for index in self.scored]) if self.scored else None

    def __bool__(self) -> bool:
        return self.scorer is not None

    def __call__(self, answers: Sequence[Answer], meteor: bool = False) -> Scored:
        if self.scorer is None:
            raise UserError(f"There are no references for {self.task.source}. Name them with --references.")
        scored = self.scorer.score(self._formatted(answers), self.task.source or Path(), meteor)
        if unscored := len(self.dialogs) - len(self.scored):
            scored.marks.append(f"without-reference:{unscored}")
        return scored.add_metrics(self.metrics)

    def dry_run(self) -> Scored | None:
        """Score empty answers, to find out now, not after an hour of answering, whether the references fit."""
        empty = self._formatted([Answer("")] * len(self.dialogs))
        return self.scorer.score(empty, self.task.source or Path(), False) if self.scorer else None

    def own_references(self) -> Any:
        """The dialogs' own answers in the official format, where those are what is scored against."""
        if self.scorer and not self.scorer.references_used["file"]:
            return self.task.own_references([self.dialogs[index] for index in self.scored])
        return None

    def _formatted(self, answers: Sequence[Answer]) -> Any:
        return self.task.format_answers([self.dialogs[n] for n in self.scored], [answers[n] for n in self.scored])


def answer_all(
    answerer: Answerer,
    questions: Sequence[Question],
    accelerator: Accelerator,
    notes: Path | None = None,
    title: str = "Answering",
) -> list[Answer]:
    """Answer the questions, and give every process all answers. The folder `notes` keeps them, to resume from."""
    rank = accelerator.process_index
    noted = [record for path in notes.glob("*.jsonl") for record in read_lines(path)] if notes else []
    answers = {index: Answer(text, span and tuple(span)) for index, text, span in gather_object(noted)}
    if answers:
        log.info("Going on from %d answers that an interrupted evaluation left.", len(answers))
    mine = [index for index in range(len(questions)) if index not in answers][rank :: accelerator.num_processes]

    with progress_bar(title, "question", total=len(mine)) as bar:

        def note(made: dict[int, Answer]) -> None:
            if notes:
                notes.mkdir(parents=True, exist_ok=True)
                append_lines(notes / f"{rank}.jsonl", [[mine[index], *answer] for index, answer in made.items()])
            bar.update(len(made))

        made = answerer.answer([questions[index] for index in mine], note)
    answers |= dict(gather_object(list(zip(mine, made, strict=True))))
    return [answers[index] for index in range(len(questions))]


def measure_losses(model: Model, dataset: DialogDataset, batch_size: int, accelerator: Accelerator) -> dict[str, float]:
    """The cross-entropy for each label token of the split, and the other losses as means over its examples."""
    rank, processes = accelerator.process_index, accelerator.num_processes
    order = np.argsort(-dataset.lengths, kind="stable")
    batches = []
    for start in progress_bar("Validating", "batch", range(0, len(order), batch_size * processes)):
        mine = order[start : start + batch_size * processes][rank::processes]
        # A sharded model needs every process in every pass, even one with nothing left to do.
        batch = model.layout.collate([dataset.example(index) for index in (mine if len(mine) else order[-1:])])
        losses = model(batch.to(model.device)).losses
        if len(mine):
            batches.append((mine, len(batch.label_slots), losses))
    on_host = [
        (mine, tokens, {name: loss.tolist() for name, loss in losses.items()}) for mine, tokens, losses in batches
    ]
    indices, tokens, each = zip(*gather_object(on_host), strict=True)
    values = {name: np.concatenate([losses[name] for losses in each]) for name in each[0]}
    failed = np.concatenate(indices)[~np.isfinite(list(values.values())).all(0)]
    check_finite(dataset.store.dialogs[dataset.items[index][0]].video for index in failed)
    return mean_losses({name: float(value.sum()) for name, value in values.items()}, sum(tokens), len(order))


def measure_scores(answerer: ModelAnswerer, dataset: DialogDataset, accelerator: Accelerator) -> dict[str, float]:
    """The scores of a split's answers, without METEOR."""
    questions, dialogs, _ = questions_of(dataset, answerer.settings)
    scorer = SplitScorer(dataset.task, dialogs, answerer.settings.metrics)
    return scorer(answer_all(answerer, questions, accelerator)).scores
