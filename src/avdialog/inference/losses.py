"""A model's losses on a whole split, with the work shared among processes."""

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog.data.dataset import DialogDataset
from avdialog.inference.generator import check_finite
from avdialog.models.mst_mixer import Model, mean_losses
from avdialog.progress import progress_bar


def measure_losses(model: Model, dataset: DialogDataset, batch_size: int, accelerator: Accelerator) -> dict[str, float]:
    """The cross-entropy for each label token of the split, and the other losses as means over its examples."""
    torch.manual_seed(0)  # the ablation with random graphs then gives the same weights the same loss
    rank = accelerator.process_index
    processes = accelerator.num_processes
    order = np.argsort(-dataset.lengths, kind="stable")
    batches = []
    for start in progress_bar("Validating", "batch", range(0, len(order), batch_size * processes)):
        indices = order[start : start + batch_size * processes][rank::processes]
        # A sharded model needs every process in every pass, even one with nothing left to do.
        examples = [dataset.example(index) for index in (indices if len(indices) else order[-1:])]
        batch = model.layout.collate(examples)
        losses = model(batch.to(model.device)).losses
        if len(indices):
            batches.append((indices, len(batch.label_slots), losses))

    on_host = []  # read only now, so that the device is never waited for between batches
    for indices, tokens, losses in batches:
        on_host.append((indices, tokens, {name: loss.tolist() for name, loss in losses.items()}))
    all_indices, all_tokens, all_losses = zip(*gather_object(on_host), strict=True)
    values = {name: np.concatenate([losses[name] for losses in all_losses]) for name in all_losses[0]}

    is_finite = np.isfinite(list(values.values())).all(0)
    check_finite(dataset.video_of(index) for index in np.concatenate(all_indices)[~is_finite])
    sums = {name: float(value.sum()) for name, value in values.items()}
    return mean_losses(sums, sum(all_tokens), len(order))
