"""What a step trains on, and its losses. A new objective is a subclass here and an entry in `OBJECTIVES`."""

from abc import ABC, abstractmethod
from collections.abc import Generator

import torch

from avdialog.config.plugins import plugin
from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError
from avdialog.models.mst_mixer import Model, mean_losses
from avdialog.models.outputs import Losses

Counts = dict[str, int]  # such as the label tokens and the examples of a step


class Objective(ABC):
    """It makes each step's batches and gives their losses. The trainer weights and sums those, whatever they are."""

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler) -> None:
        self.model = model
        self.settings = settings
        self.sampler = sampler

    def steps(self, start: int, device: torch.device) -> Generator[list[Batch], None, None]:
        """This process's batches of each step, from the one that follows `start` finished ones."""
        return self.sampler.load_from(start, device)

    def cut_again(self, step: int) -> list[Batch]:
        """The same examples as the step had, in batches of `sampler.batch_size`, which has just been lowered."""
        return self.sampler[step]

    @abstractmethod
    def counts(self, batches: list[Batch]) -> Counts:
        """How many the batches have of each thing that a loss is a mean over."""

    @abstractmethod
    def losses(self, batch: Batch, totals: Counts) -> Losses:
        """The batch's part of each of the step's losses. `totals` are the counts of all batches and processes."""


class Supervised(Objective):
    """The dialogs' own answers: their cross-entropy, the mixer's losses, and those that `losses.NAME` adds."""

    def counts(self, batches: list[Batch]) -> Counts:
        return {
            "tokens": sum(len(batch.label_slots) for batch in batches),
            "examples": sum(len(batch) for batch in batches),
        }

    def losses(self, batch: Batch, totals: Counts) -> Losses:
        sums = {name: values.sum() for name, values in self.model(batch).losses.items()}
        return mean_losses(sums, totals["tokens"], totals["examples"])


OBJECTIVES = {"supervised": Supervised}


def objective_class(settings: Settings) -> type[Objective]:
    """The objective that `train.objective` names."""
    found = plugin("train.objective", settings.train.objective, OBJECTIVES)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"train.objective = {settings.train.objective!r} must name a subclass of Objective.")
    return found
