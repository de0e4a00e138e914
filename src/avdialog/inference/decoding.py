"""From next-token probabilities to answers: beam search, sampling, consensus, and choosing among given answers.

Shapes: E examples that are still being decoded, B hypotheses of each, S samples of each.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from avdialog.config.settings import DecodeSettings
from avdialog.models.decoder import Decoder
from avdialog.scoring.metrics import NGramWeights, Sentence, agreement
from avdialog.scoring.tokenizer import tokenize

NO_TOKEN = -1


def beam_search(decoder: Decoder, settings: DecodeSettings, end_id: int, banned: Sequence[int]) -> list[list[int]]:
    """Each example's best finished hypothesis, without its end token, by beam search with an additive length reward.

    At step t, every live hypothesis, which has t tokens, also yields a finished one that scores
    log p(hypothesis) + log p(end) + reward · (t + 1). The live set then becomes the best extensions by log-probability.
    """
    examples, device, reward = len(decoder.log_probs), decoder.log_probs.device, settings.length_reward
    never = _token_bias(decoder.log_probs, [end_id, *banned])
    active = torch.arange(examples, device=device)
    scores = torch.zeros(examples, 1, dtype=torch.float64, device=device)  # [E, B]
    tokens = torch.full((examples, 1, settings.max_length), NO_TOKEN, device=device)  # [E, B, max_length]
    best, best_scores = tokens[:, 0].clone(), torch.full_like(scores[:, 0], -torch.inf)  # of all examples

    for length in range(settings.max_length):
        if length >= settings.min_length:
            finished, which = (scores + decoder.log_probs[..., end_id] + reward * (length + 1)).max(1)
            better = finished > best_scores[active]
            best_scores[active] = torch.where(better, finished, best_scores[active])
            best[active] = torch.where(
                better[:, None], tokens.take_along_dim(which[:, None, None], 1)[:, 0], best[active]
            )
        if length + 1 == settings.max_length:
            break

        extensions, words = decoder.log_probs.add_(never).topk(min(settings.beams, len(never)))
        candidates = (scores[..., None] + extensions).flatten(1)
        scores, chosen = candidates.topk(min(settings.beams, candidates.shape[1]))
        parents, words = chosen // extensions.shape[-1], words.flatten(1).gather(1, chosen)
        tokens = tokens.take_along_dim(parents[..., None], 1)
        tokens[..., length] = words

        # Log-probabilities only fall, so this is the most that a live hypothesis can still score.
        hopeful = scores[:, 0] + max(reward * settings.max_length, reward * (length + 2)) >= best_scores[active]
        remaining = int(hopeful.sum())  # the one value that a step reads from the device
        if not remaining:
            break
        if (kept := _worth_keeping(decoder, hopeful, remaining)) is not None:
            active, scores, tokens, parents, words = (part[kept] for part in (active, scores, tokens, parents, words))
        decoder.extend(parents, words)
    return [[token for token in answer if token != NO_TOKEN] for answer in best.tolist()]


def sample(
    decoder: Decoder, uniforms: Tensor, settings: DecodeSettings, end_id: int, banned: Sequence[int]
) -> list[list[list[int]]]:
    """Each example's samples, without their end token. Samples that agree so far are one hypothesis to the model.

    `uniforms` [E, S, max_length] decide every draw, so an example's samples do not depend on its batch.
    """
    device, vocabulary = decoder.log_probs.device, decoder.log_probs.shape[-1]
    uniforms = uniforms.to(device)
    drawn = torch.full_like(uniforms, NO_TOKEN, dtype=torch.long)
    active = torch.arange(len(uniforms), device=device)
    hypotheses = torch.zeros_like(drawn[..., 0])  # [E, S]: the one that each sample is on
    going = torch.ones_like(hypotheses, dtype=torch.bool)

    for length in range(settings.max_length - 1):
        bias = _token_bias(decoder.log_probs, [*banned, *[end_id] * (length < settings.min_length)])
        words = _draw(decoder.log_probs.add_(bias), hypotheses, uniforms[active, :, length], settings)
        going = going & (words != end_id)
        drawn[active, :, length] = torch.where(going, words, NO_TOKEN)
        remaining = int(going.any(1).sum())
        if not remaining or length + 2 == settings.max_length:
            break
        extensions = torch.where(going, hypotheses * vocabulary + words, 0)
        extensions = torch.where(going, extensions, extensions.amax(1, keepdim=True))  # finished ones add none
        if (kept := _worth_keeping(decoder, going.any(1), remaining)) is not None:
            active, going, extensions = active[kept], going[kept], extensions[kept]
        distinct, hypotheses = _unique_in_rows(extensions)
        decoder.extend(distinct // vocabulary, distinct % vocabulary)
    return [[[token for token in answer if token != NO_TOKEN] for answer in row] for row in drawn.tolist()]


def log_likelihoods(decoder: Decoder, candidates: Tensor) -> Tensor:
    """The log-probability [E, S] of each of `candidates` [E, S, length], which `NO_TOKEN` pads.

    The input is encoded once for all, and candidates that begin alike are one hypothesis for as long as they agree.
    """
    vocabulary = decoder.log_probs.shape[-1]
    scores = torch.zeros_like(candidates[..., 0], dtype=torch.float64)
    hypotheses = torch.zeros_like(candidates[..., 0])
    for length, words in enumerate(candidates.unbind(-1), 1):
        extensions = hypotheses * vocabulary + words.clamp_min(0)
        scores += torch.where(words != NO_TOKEN, decoder.log_probs.flatten(1).gather(1, extensions), 0)
        if length < candidates.shape[-1]:
            distinct, hypotheses = _unique_in_rows(torch.where(candidates[..., length] != NO_TOKEN, extensions, 0))
            decoder.extend(distinct // vocabulary, distinct % vocabulary)
    return scores


def _token_bias(log_probs: Tensor, banned: list[int]) -> Tensor:
    bias = log_probs.new_zeros(log_probs.shape[-1])
    bias[banned] = -torch.inf
    return bias


def _worth_keeping(decoder: Decoder, unfinished: Tensor, count: int) -> Tensor | None:
    """Drop the finished examples once they are a quarter of the batch, as that copies the cache. Gives those kept."""
    if count > 0.75 * len(unfinished):
        return None
    kept = torch.nonzero_static(unfinished, size=count)[:, 0]
    decoder.keep(kept)
    return kept


def _unique_in_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's distinct values, padded with 0, and where in them each of its values is."""
    ordered, order = values.sort(1)
    ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) > 0).cumsum(1)
    distinct = values.new_zeros(len(values), int(ranks.max()) + 1).scatter_(1, ranks, ordered)
    return distinct, torch.empty_like(ranks).scatter_(1, order, ranks)


def _draw(log_probs: Tensor, hypotheses: Tensor, uniforms: Tensor, settings: DecodeSettings) -> Tensor:
    """One token for each sample, by inverting its hypothesis's cumulative distribution."""
    probabilities = (log_probs / settings.temperature).softmax(-1)
    # At most 1 / epsilon tokens can reach epsilon.
    most = int(1 / settings.epsilon) if settings.epsilon else probabilities.shape[-1]
    probabilities, words = probabilities.topk(min(most, probabilities.shape[-1]))
    probabilities[..., 1:] *= probabilities[..., 1:] >= settings.epsilon
    cumulative = probabilities.double().cumsum(-1)
    # Adding each hypothesis's number makes one ascending sequence of them all, so that none is copied for each sample.
    ladder = cumulative / cumulative[..., -1:] + torch.arange(words.shape[1], device=words.device)[:, None]
    return words.flatten(1).gather(1, torch.searchsorted(ladder.flatten(1), hypotheses + uniforms.double(), right=True))


class Consensus:
    """Minimum-Bayes-risk decoding: answer with the candidate that agrees best with the model's samples."""

    def __init__(self, metric: str, training_answers: Sequence[str]) -> None:
        self.metric = metric
        self.weights = NGramWeights([_sentence(text)] for text in training_answers) if metric == "CIDEr" else None

    def choose(self, beam: str, samples: Sequence[str]) -> str:
        """The best of the samples and the beam's answer, which wins a tie. Only the samples serve as references."""
        drawn = Counter(samples)
        candidates = list(dict.fromkeys([beam, *samples]))
        scores = agreement([_sentence(text) for text in candidates], self.metric, self.weights)
        judges = np.tile([float(drawn[text]) for text in candidates], (len(candidates), 1))
        judges[1:, 1:] -= np.eye(len(candidates) - 1)  # a sample does not judge itself
        return candidates[int(((scores * judges).sum(1) / np.maximum(judges.sum(1), 1)).argmax())]


def _sentence(text: str) -> Sentence:
    return Sentence(tokenize(text))
