"""A model's losses and scores on a split."""

from collections import Counter

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog.config.settings import Settings
from avdialog.data.dataset import DialogDataset
from avdialog.evaluation.answerer import ModelAnswerer
from avdialog.evaluation.answering import answer_all
from avdialog.evaluation.exam import Exam
from avdialog.models.losses import count, means
from avdialog.models.model import Model
from avdialog.progress import progress_bar


@torch.no_grad()
def measure_losses(model: Model, dataset: DialogDataset, batch_size: int, accelerator: Accelerator) -> dict[str, float]:
    """Cross-entropy for each label token of the split, and the other losses as means over its examples."""
    rank, processes = accelerator.process_index, accelerator.num_processes
    order = np.argsort(-dataset.lengths, kind="stable")
    results = []
    for start in progress_bar("Validating", "batch", range(0, len(order), batch_size * processes)):
        mine = order[start : start + batch_size * processes][rank::processes]
        # A sharded model needs every process in every pass, even one with nothing left to do.
        batch = model.layout.collate([dataset.example(index) for index in (mine if len(mine) else order[-1:])])
        losses, _ = model(batch.to(model.device))
        if len(mine):
            results.append(({name: loss.item() for name, loss in losses.items()}, *count([batch])))
    sums, tokens, examples = zip(*gather_object(results), strict=True)
    total: Counter[str] = Counter()
    for part in sums:
        total.update(part)
    return means(total, sum(tokens), sum(examples))


def measure_scores(
    model: Model, dataset: DialogDataset, settings: Settings, accelerator: Accelerator
) -> dict[str, float]:
    """The scores of beam search's answers, without METEOR."""
    exam = Exam.of(dataset, settings)
    answerer = ModelAnswerer(model, settings.decode.model_copy(update={"method": "beam"}), settings.seed)
    return exam.score(answer_all(answerer, exam.questions, accelerator), meteor=False).scores
