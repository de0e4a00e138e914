"""Finding, before training, a module or a model that would compute something else in answering.

In training an input holds its answers and lies among others. In answering it ends at the token that is being written.
So a module must give each position the same values in both cases, whatever its weights will be.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from avdialog.data.arrays import row_indices
from avdialog.data.batch import IGNORED, Example, Sequences
from avdialog.data.dataset import DialogDataset
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import TokenDialog
from avdialog.errors import UserError, first_line
from avdialog.models.backbones.library import LibraryModel
from avdialog.models.backbones.own import OwnModel
from avdialog.models.modules import call_module
from avdialog.models.mst_mixer import Model
from avdialog.runtime.execution import HALF_TYPES

TOLERANCE = 3e-5  # of the outputs' spread. Rounding in float32 stays well below it


@torch.no_grad()
def check_modules(model: Model, datasets: list[DialogDataset]) -> None:
    backbone = model.layout.settings.backbone
    modules = {f"modules.{name}": module for name, module in model.inserted.items()}
    if isinstance(model, OwnModel):
        modules[backbone.label] = model.backbone.own
    if modules:
        _try_modules(modules, model, datasets)
    # A mixer may be random even when it answers.
    if isinstance(model, LibraryModel) or (backbone.family and not model.tracker):
        check_decoding(model)


def _try_modules(modules: dict[str, nn.Module], model: Model, datasets: list[DialogDataset]) -> None:
    examples = [dataset.example(index) for dataset in datasets for index in _telling_indices(dataset)]
    batch = model.layout.collate(examples).sequences()
    width = model.backbone.get_input_embeddings().embedding_dim
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hidden = torch.randn(*batch.ids.shape, width)
        for name, module in modules.items():
            trial = Trial(name, module, hidden, batch)
            trial.check_each_alone(examples)
            trial.check_without_the_future(examples)


def _telling_indices(dataset: DialogDataset) -> list[int]:
    """A few examples: the shortest, in which one token counts most, and one that trains on the most answers."""
    most_answers = max(range(len(dataset)), key=lambda index: len(dataset.items[index][1]))
    return list({int(dataset.lengths.argmin()), most_answers, *row_indices(len(dataset), 2)})


class Trial:
    """A copy of a module with other weights, as those that start at 0 would hide what it reads."""

    def __init__(self, name: str, module: nn.Module, hidden: Tensor, batch: Sequences) -> None:
        self.name = name
        self.hidden = hidden
        self.batch = batch
        self.module = copy.deepcopy(module).cpu().float().eval()
        for weight in self.module.parameters():
            inputs = weight.shape[-1] if weight.ndim > 1 else 1
            weight.add_(torch.randn_like(weight), alpha=0.5 / inputs**0.5)

    def check_each_alone(self, examples: list[Example]) -> None:
        together = call_module(self.name, self.module, self.hidden, self.batch)
        if not together[self.batch.mask].isfinite().all():
            raise UserError(f"{self.name} gives values that are not finite, as from a mean over no positions.")
        for index, example in enumerate(examples):
            length = len(example.ids)
            if _differ(together[index, :length], self._outputs(index, length)):
                raise UserError(
                    f"{self.name} gives an example other values in a batch than alone, so answers would "
                    "depend on their batch. It must read no other example, and no position where batch.mask is false."
                )

    def check_without_the_future(self, examples: list[Example]) -> None:
        for layer in self.module.modules():  # in training, their statistics are over all positions
            layer.train(layer.training or isinstance(layer, nn.modules.batchnorm._BatchNorm))
        reads_later_turns = False
        for index, example in enumerate(examples):
            answer_starts = [start for start, _ in example.texts[2::2]]
            has_own_answer = len(example.texts) % 2 == 1 and len(answer_starts) > 0  # an encoder never reads it
            if not has_own_answer:
                continue
            whole = self._outputs(index, len(example.ids))
            for length in _lengths_in_answering(example):
                if not _differ(whole[:length], self._outputs(index, length)):
                    continue
                if length >= answer_starts[-1]:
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

    def _outputs(self, index: int, length: int) -> Tensor:
        """The module's outputs for the start of one example."""
        start = self.batch.each(lambda values: values[index : index + 1, :length])
        return call_module(self.name, self.module, self.hidden[index : index + 1, :length], start)[0]


def _lengths_in_answering(example: Example) -> list[int]:
    """Some lengths that the input has while its answers are written: at the first, second and last token of each."""
    is_label = np.array([*example.labels, IGNORED]) != IGNORED
    lengths = set()
    for start, end in example.texts[2::2]:
        if is_label[start - 1]:
            lengths |= {start, min(start + 1, end), max(start, end - 1)}
    return sorted(lengths)


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first, second, rtol=0, atol=TOLERANCE * float(first.std()))


# A backbone that we have no code for may ignore a mask, read ahead, or have a cache that cannot be reordered.


@torch.no_grad()
def check_decoding(model: Model) -> None:
    """Refuse a backbone that decodes two short prompts with other probabilities than it is trained on."""
    layout = model.layout
    settings = layout.settings
    name = settings.backbone.label
    words = layout.vocabulary.encode("yes , there is a man in the room and he is not alone")
    answers = [words[:2], words[2:4]]
    prompts = [_prompt(layout, words[:1]), _prompt(layout, words)]
    is_small = any(weight.dtype in HALF_TYPES.values() for weight in model.parameters())
    with _refusing_failure(f"{name} cannot be run as a backbone", "backbone.dtype=float32" if is_small else ""):
        batch = layout.collate([layout.with_answers(prompt, [[*each, 0] for each in answers]) for prompt in prompts])
        _, logits, _ = model.predict(batch.to(model.device), trace=False)
        trained = logits.log_softmax(-1).view(2, 2, 3, -1)  # [prompts, answers, tokens, vocabulary]

    uses_cache = isinstance(model, LibraryModel) and model.uses_cache
    remedy = "backbone.config.use_cache=false, which is slower" if uses_cache else ""
    with _refusing_failure(f"{name} cannot decode", remedy):
        decoder = model.start(layout.collate(prompts).to(model.device))
        tokens = torch.tensor([answers, answers], device=model.device)
        decoder.extend(torch.zeros_like(tokens[..., 0]), tokens[..., 0])
        # The two hypotheses change places, as they do in beam search.
        decoder.extend(tokens.new_tensor([[1, 0], [1, 0]]), tokens[..., 1].flip(1))
    tolerance = (0.05 if is_small else 1e-3) * float(trained.std())
    if not torch.allclose(decoder.log_probs.flip(1), trained[:, :, 2], rtol=0, atol=tolerance):
        hint = f" If its cache is the cause, set {remedy}." if remedy else ""
        raise UserError(f"{name} would answer with other probabilities than it is trained on.{hint}")


def _prompt(layout: Layout, question: list[int]) -> Example:
    no_rows = [np.zeros((0, stream.width), np.float32) for stream in layout.settings.streams.values()]
    return layout.encode(TokenDialog([question], [None], [], []), [0], no_rows)


@contextmanager
def _refusing_failure(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each family has errors of its own
        hint = f" Try {remedy}." if remedy else ""
        raise UserError(f"{problem}: {first_line(error).rstrip('.')}.{hint}") from error
