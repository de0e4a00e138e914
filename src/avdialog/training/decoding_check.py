"""Trying a backbone that we have no code for. It may ignore a mask, read ahead, or fail to reorder its cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from avdialog.data.batch import Example
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import TokenDialog
from avdialog.errors import UserError, first_line
from avdialog.models.backbones.library import LibraryModel
from avdialog.models.mst_mixer import Model
from avdialog.runtime.execution import HALF_TYPES


@torch.no_grad()
def check_decoding(model: Model) -> None:
    """Refuse a backbone that decodes two short prompts with other probabilities than it is trained on."""
    layout = model.layout
    settings = layout.settings
    is_unproved = isinstance(model, LibraryModel) or settings.backbone.family
    if not is_unproved or model.tracker:  # a mixer may be random even when it answers
        return
    name = settings.backbone.label
    words = layout.vocabulary.encode("yes , there is a man in the room and he is not alone")
    answers = [words[:2], words[2:4]]
    prompts = [bare_prompt(layout, words[:1]), bare_prompt(layout, words)]
    is_half = any(weight.dtype in HALF_TYPES.values() for weight in model.parameters())
    with _refusing_failure(f"{name} cannot be run as a backbone", "backbone.dtype=float32" if is_half else ""):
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
    tolerance = (0.05 if is_half else 1e-3) * float(trained.nan_to_num(0, 0, 0).std())
    if not torch.allclose(decoder.log_probs.flip(1), trained[:, :, 2], rtol=0, atol=tolerance):
        hint = f" If its cache is the cause, set {remedy}." if remedy else ""
        raise UserError(f"{name} would answer with other probabilities than it is trained on.{hint}")


def bare_prompt(layout: Layout, question: list[int]) -> Example:
    """A question with no streams, caption or history."""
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
