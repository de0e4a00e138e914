"""The supervised objective, of which every other is a subclass."""

from collections.abc import Generator

import torch
from torch import Tensor

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import StepSampler
from avdialog.models.mst_mixer import Model, mean_losses
from avdialog.models.outputs import Losses
from avdialog.runtime.memory import Batching

Counts = dict[str, int]  # such as the label tokens and the examples of a step


class Objective:
    """It makes each step's batches and gives their losses. The trainer weights and sums those, whatever they are.

    As it stands it trains on the dialogs' own answers: their cross-entropy, the mixer's losses, and any of the user's.
    """

    makes_examples = False  # whether it makes its own, from single questions, in place of the dataset's
    reads_rewards = False  # whether `rewards` are used
    reads_rejected = False  # whether `dataset.columns.rejected` is

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler) -> None:
        self.model = model
        self.settings = settings
        self.sampler = sampler
        self.kept: dict[str, Tensor] = {}  # tensors that checkpoints hold, so that a resumed run has them again
        self.decode_batching = Batching.for_decoding(settings.decode, model.device)  # for samples, and for validation

    def steps(self, start: int, device: torch.device) -> Generator[list[Batch], None, None]:
        """This process's batches of each step, from the one that follows `start` finished ones."""
        return self.sampler.load_from(start, device)

    def cut_again(self, step: int) -> list[Batch]:
        """The same examples as the step had, in batches of `sampler.batch_size`, which may just have been lowered."""
        return self.sampler[step]

    def completed(self, batches: list[Batch]) -> list[Batch]:
        """The batches with whatever needs passes of its own before the step's, such as another model's outputs."""
        return batches

    def counts(self, batches: list[Batch]) -> Counts:
        """How many the batches have of each thing that a loss is a mean over."""
        return {
            "tokens": sum(len(batch.label_slots) for batch in batches),
            "examples": sum(len(batch) for batch in batches),
        }

    def losses(self, batch: Batch, totals: Counts) -> Losses:
        """The batch's part of each of the step's losses. `totals` are the counts of all batches and processes.

        A value whose name has a slash is logged, and is no part of the loss.
        """
        sums = {name: values.sum() for name, values in self.model(batch).losses.items()}
        return mean_losses(sums, totals["tokens"], totals["examples"])

    def largest(self, dataset: DialogDataset, index: int) -> list[Example]:
        """The most that one of the dataset's examples can become in a batch, for `check` to count memory."""
        return [dataset.example(index)]
