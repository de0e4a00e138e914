"""Finding, before training, a module or a model of the user's that would compute something else in answering.

In training an input holds its answers and lies among others. In answering it ends at the token that is being written.
So a module must give each position the same values in both cases, whatever its weights will be.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from avdialog.data.arrays import row_indices
from avdialog.data.batch import IGNORED, Example, Rounding, Sequences
from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.models.backbones.own import OwnModel
from avdialog.models.build import ModelSpec
from avdialog.models.modules import Modules, call_module
from avdialog.training.counting import without_weights
from avdialog.training.decoding_check import bare_prompt
from avdialog.training.objectives.policy import turn_off_dropout

TOLERANCE = 3e-5  # of the outputs' spread. Rounding in float32 stays well below it
NOISES = (0.5, 0.1, 0.02)  # the largest that leaves the outputs finite is added to the weights


@torch.no_grad()
def check_modules(spec: ModelSpec, datasets: Sequence[DialogDataset]) -> None:
    """Try new instances of the modules on a few examples of each dataset."""
    if not (spec.settings.modules or issubclass(spec.family, OwnModel)):
        return
    examples = [dataset.example(index) for dataset in datasets for index in _telling_indices(dataset)]
    batch = spec.layout.collate(examples, Rounding()).sequences()
    bare = spec.layout.collate([bare_prompt(spec.layout, spec.vocabulary.encode("what ?"))]).sequences()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        modules, width = _new_modules(spec)
        hidden = torch.randn(*batch.ids.shape, width)
        for name, module in modules.items():
            Trial(name, module.float(), hidden, batch, examples).run()
            _check_finite_without_inputs(name, module.eval(), torch.randn(*bare.ids.shape, width), bare)


def _new_modules(spec: ModelSpec) -> tuple[dict[str, nn.Module], int]:
    """The modules by what errors call them, and their width."""
    if issubclass(spec.family, OwnModel):
        own = spec.build().backbone.own
        return {spec.settings.backbone.label: own}, own.embeddings.embedding_dim
    model = without_weights(spec)
    width = model.backbone.get_input_embeddings().embedding_dim
    modules = Modules(spec.settings, width, len(model.layers))
    return {f"modules.{name}": module for name, module in modules.items()}, width


def _check_finite_without_inputs(name: str, module: nn.Module, hidden: Tensor, bare: Sequences) -> None:
    if not call_module(name, module, hidden, bare).isfinite().all():
        raise UserError(
            f"{name} gives values that are not finite for a question with no streams, caption or history, which blind "
            "tests take away. Divide a mean by at least 1, and mask a softmax with -1e4."
        )


def _telling_indices(dataset: DialogDataset) -> list[int]:
    """A few examples: the shortest, in which one token counts most, and one that trains on the most answers."""
    most_answers = max(range(len(dataset)), key=lambda index: len(dataset.items[index][1]))
    return list({int(dataset.lengths.argmin()), most_answers, *row_indices(len(dataset), 1)})


class Trial:
    """One module on random hidden states [E, L, d] for some examples."""

    def __init__(self, name: str, module: nn.Module, hidden: Tensor, batch: Sequences, examples: list[Example]) -> None:
        self.name = name
        self.module = module
        self.hidden = hidden
        self.batch = batch
        self.examples = examples

    def run(self) -> None:
        turn_off_dropout(self.module)
        self.module.eval()
        if not self._together().isfinite().all():
            raise UserError(
                f"{self.name} gives values that are not finite, as a mean or a softmax over no positions does. "
                "Even at padding they would spoil its gradient. Mask with -1e4, and divide by at least 1."
            )
        for _ in self._with_other_weights():
            self.module.eval()
            self._check_each_alone()
            self._check_without_the_future()
            self._as_in_training()
            self._check_without_the_future()

    def _with_other_weights(self) -> Iterator[None]:
        """Move the weights one way and then the other, as a gate that is shut at first would hide what is read."""
        gates = [buffer for buffer in self.module.buffers() if buffer.is_floating_point() and buffer.numel() == 1]
        weights = [*self.module.parameters(), *gates]
        starts = [weight.clone() for weight in weights]
        directions = [_noise_for(weight) for weight in weights]
        for sign in (1, -1):
            for noise in (*NOISES, 0):
                for weight, start, direction in zip(weights, starts, directions, strict=True):
                    weight.copy_(start + sign * noise * direction)
                self.module.eval()
                if self._together().isfinite().all():
                    break
            yield

    def _as_in_training(self) -> None:
        """A module that is random even without its dropout cannot be compared. Its norms still can."""
        self.module.train()
        length = len(self.examples[0].ids)
        if _differ(self._alone(0, length), self._alone(0, length)):
            for layer in self.module.modules():
                layer.training = hasattr(layer, "track_running_stats")

    def _check_each_alone(self) -> None:
        together = self._together()
        for index, example in enumerate(self.examples):
            length = len(example.ids)
            if _differ(together[index, :length], self._alone(index, length)):
                raise UserError(
                    f"{self.name} gives an example other values in a batch than alone, so answers would "
                    "depend on their batch. It must read no other example, and no position where batch.mask is false."
                )

    def _check_without_the_future(self) -> None:
        reads_later_turns = False
        for index, example in enumerate(self.examples):
            answers = example.texts[2::2]
            if len(answers) < len(example.texts[1::2]):  # an encoder's input has no answer to its last question
                continue
            last_answer_start, _ = answers[-1]
            whole = self._alone(index, len(example.ids))
            for length in _lengths_in_answering(example):
                if not _differ(whole[:length], self._alone(index, length)):
                    continue
                if length >= last_answer_start:
                    raise UserError(
                        f"{self.name} lets a position read later tokens of the answer. Training would copy "
                        "them, and in answering they are not there. A position may read only those before it, or "
                        "those of the prompt."
                    )
                reads_later_turns = True
        if reads_later_turns:
            raise UserError(
                f"{self.name} lets a position read later turns, and so the answers that it is trained on. "
                "Set input.one_pass=false to train turn by turn, or let a position read only those before it."
            )

    def _together(self) -> Tensor:
        return call_module(self.name, self.module, self.hidden, self.batch)

    def _alone(self, index: int, length: int) -> Tensor:
        """The module's outputs for the start of one example."""
        start = self.batch.each(lambda values: values[index : index + 1, :length])
        return call_module(self.name, self.module, self.hidden[index : index + 1, :length], start)[0]


def _noise_for(weight: Tensor) -> Tensor:
    """Noise that changes a layer's outputs by about the size of its inputs."""
    inputs = weight.shape[-1] if weight.ndim > 1 else 1
    return torch.randn_like(weight) / inputs**0.5


def _lengths_in_answering(example: Example) -> list[int]:
    """Some lengths that the input has while its answers are written.

    They are those at the first, second and last token of the last answer, and at the first token of two earlier ones.
    """
    is_label = np.array([*example.labels, IGNORED]) != IGNORED
    *earlier, (start, end) = example.texts[2::2]
    trained_on = [first for first, _ in earlier if is_label[first - 1]]
    return sorted({*trained_on[:1], *trained_on[-1:], start, min(start + 1, end), max(start, end - 1)})


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first, second, rtol=0, atol=TOLERANCE * float(first.std()))
