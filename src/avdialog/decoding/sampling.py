"""Sampling many answers cheaply: samples that agree so far are one hypothesis to the model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avdialog.config.settings import DecodeSettings
from avdialog.models.model import Decoder


def sample(
    decoder: Decoder, uniforms: Tensor, settings: DecodeSettings, end_id: int, banned: Sequence[int]
) -> list[list[list[int]]]:
    """For each example, its samples without their end token. `decoder` starts with one hypothesis for each example.

    `uniforms` [examples, samples, max_length] decide every draw, so an example's samples do not depend on its batch.
    """
    log_probs = decoder.step(None)
    examples, samples, _ = uniforms.shape
    uniforms = uniforms.flatten(0, 1).to(log_probs.device)
    drawn = torch.full_like(uniforms, -1, dtype=torch.long)
    open_samples = torch.arange(examples * samples, device=log_probs.device)
    hypotheses = open_samples // samples  # the hypothesis that each open sample is on

    for length in range(settings.max_length - 1):
        log_probs[:, [*banned, *([end_id] if length < settings.min_length else [])]] = -torch.inf
        words = _draw(log_probs, hypotheses, uniforms[open_samples, length], settings)
        going = words != end_id
        open_samples, hypotheses, words = open_samples[going], hypotheses[going], words[going]
        drawn[open_samples, length] = words
        if not len(open_samples) or length + 2 == settings.max_length:
            break
        vocabulary = log_probs.shape[1]
        extensions, hypotheses = (hypotheses * vocabulary + words).unique(return_inverse=True)
        decoder.select(extensions // vocabulary)
        log_probs = decoder.step(extensions % vocabulary)
    answers = [[token for token in answer if token >= 0] for answer in drawn.tolist()]
    return [answers[start : start + samples] for start in range(0, len(answers), samples)]


def _draw(log_probs: Tensor, hypotheses: Tensor, uniforms: Tensor, settings: DecodeSettings) -> Tensor:
    """One token for each sample, by inverting its hypothesis's cumulative distribution."""
    probabilities = (log_probs / settings.temperature).softmax(-1)
    # At most 1 / epsilon tokens can reach epsilon.
    most = int(1 / settings.epsilon) if settings.epsilon else probabilities.shape[1]
    probabilities, words = probabilities.topk(min(most, probabilities.shape[1]))
    probabilities[:, 1:] *= probabilities[:, 1:] >= settings.epsilon
    cumulative = probabilities.double().cumsum(-1)
    # Adding each row's number makes one ascending sequence of all rows, so that no row is copied for each sample.
    ladder = cumulative / cumulative[:, -1:] + torch.arange(len(words), device=words.device)[:, None]
    return words.flatten()[torch.searchsorted(ladder.flatten(), hypotheses + uniforms.double(), right=True)]
