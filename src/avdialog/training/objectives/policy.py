"""What rewards and preferences share: several answers after one prompt, and the model as it was at the start."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from avdialog.config.settings import GENERATION_LOSS, Settings
from avdialog.data.batch import Batch, Example
from avdialog.data.sampler import Draw, StepSampler
from avdialog.dialog.question import Question
from avdialog.inference.generator import inference
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Losses, Outputs
from avdialog.runs.weights import saved_buffers
from avdialog.runtime.devices import release_root
from avdialog.runtime.execution import choose_precision
from avdialog.training.objectives.supervised import Counts, Objective


class PolicyObjective(Objective, ABC):
    """It trains on log-probabilities of whole answers, against those of the reference model.

    The reference is the model at the run's start. Only buffers and the weights that train are kept twice, so with LoRA
    it costs about one more set of adapters. Both models run as they do when they answer, and so begin equal.
    """

    makes_examples = True
    temperature = 1.0
    needs_reference = True

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler) -> None:
        super().__init__(model, settings, sampler)
        self._groups: list[list[Example]] = []
        self._seed = settings.seed  # of the step's passes
        turn_off_dropout(model)

    @abstractmethod
    def make_examples(self, draws: list[Draw]) -> list[list[Example]]:
        """For each question, the examples that must share a batch."""

    def steps(self, start: int, device: torch.device) -> Generator[list[Batch], None, None]:
        for step in range(start, len(self.sampler)):
            self._seed = (self.settings.seed + step) % 2**32
            set_seed(self._seed)  # for a plugin or an ablation that draws random numbers
            self._groups = self.make_examples(self.sampler.draws(step))
            yield self.cut_again(step)

    def cut_again(self, step: int) -> list[Batch]:
        return self.sampler.in_batches(self._groups)

    def completed(self, batches: list[Batch]) -> list[Batch]:
        """The batches, with each label's log-probability under the reference as the target `reference`."""
        if not self.needs_reference:
            return batches
        completed = []
        with self._reference_weights(), self._reference_buffers(), self.without_gradients():
            for batch in batches:
                reference = self.log_probs(self._seeded_pass(batch.to(self.model.device)))
                completed.append(replace(batch, targets=batch.targets | {"reference": reference}))
        return completed

    def policy_outputs(self, batch: Batch) -> Outputs:
        """The pass that is trained on."""
        _train_as_in_answering(self.model)
        return self._seeded_pass(batch)

    def _seeded_pass(self, batch: Batch) -> Outputs:
        """A layer that is random even when it answers draws the same numbers for the policy and the reference."""
        set_seed(self._seed)
        return self.model(batch)

    def prompt(self, question: Question, draw: Draw) -> Example:
        """The question with no answer. Inputs are dropped as in training, but the first nodes are those of decoding."""
        example = self.model.layout.example(question, rng=draw.rng)
        return replace(example, noise=None, targets=draw.dataset.targets(draw.number, draw.rng))

    def log_probs(self, outputs: Outputs) -> Tensor:
        """The log-probability of each label, [T]."""
        return -F.cross_entropy(outputs.logits / self.temperature, outputs.labels, reduction="none")

    def other_losses(self, outputs: Outputs, totals: Counts) -> Losses:
        """The losses of the mixer, the time spans and the user, which go on as in supervised training."""
        losses = {name: loss for name, loss in outputs.losses.items() if name != GENERATION_LOSS}
        return {name: loss.sum() / totals["examples"] for name, loss in losses.items()}

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Passes in the precision of training, so that their probabilities are those that are trained on."""
        precision = choose_precision(self.settings.train.precision, self.model.device)
        with (
            torch.compiler.set_stance("force_eager"),
            inference(self.model.eval(), precision, self.settings.cpu_speedups),
        ):
            yield
        release_root(self.model)

    @contextmanager
    def _reference_weights(self) -> Iterator[None]:
        weights = dict(self.model.named_parameters())
        for name, weight in weights.items():
            if weight.requires_grad and name not in self.kept:  # before its first update, also if unfrozen later
                self.kept[name] = weight.detach().clone()
        self._exchange(weights)
        try:
            yield
        finally:
            release_root(self.model)
            self._exchange(weights)

    @contextmanager
    def _reference_buffers(self) -> Iterator[None]:
        """Buffers are copied in and not exchanged, since a layer may change its own in any pass."""
        current = {name: buffer.detach().clone() for name, buffer in saved_buffers(self.model).items()}
        self.kept = current | self.kept  # the first are the reference's
        _load_buffers(self.model, self.kept)
        try:
            yield
        finally:
            _load_buffers(self.model, current)

    @torch.no_grad()
    def _exchange(self, weights: dict[str, nn.Parameter]) -> None:
        """Put the kept weights into the model, and keep the model's. A second call undoes it."""
        for name, weight in weights.items():
            if name in self.kept:
                current = weight.clone()
                weight.copy_(self.kept[name])
                self.kept[name] = current


def branch_of_labels(batch: Batch) -> Tensor:
    """For each label [T], the number of its answer among its example's, from 0."""
    assert batch.branches is not None
    return batch.at_labels(batch.branches) - 1


@torch.no_grad()
def _load_buffers(model: Model, values: dict[str, Tensor]) -> None:
    for name, buffer in saved_buffers(model).items():
        buffer.copy_(values[name])


def _train_as_in_answering(model: Model) -> None:
    """Put all that the probabilities depend on in evaluation mode: no layer drops, and a batch norm stands still."""
    model.eval()
    model.training = True  # which the losses are told
    model.losses.train()
    for module in model.modules():
        # Activation checkpointing needs the flag, and so does cuDNN's backward pass. Their parts do not get it.
        if isinstance(module, GradientCheckpointingLayer | nn.RNNBase):
            module.training = True


def turn_off_dropout(model: nn.Module) -> None:
    """Set every rate to 0, for the modules that must stay in training mode."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        for name, value in vars(module).items():
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
