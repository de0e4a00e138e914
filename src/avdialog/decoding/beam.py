"""Beam search with an additive reward for each token."""

from collections.abc import Sequence

import torch

from avdialog.config.settings import DecodeSettings
from avdialog.models.model import Decoder


def beam_search(
    decoder: Decoder, examples: int, settings: DecodeSettings, end_id: int, banned: Sequence[int]
) -> list[list[int]]:
    """Each example's best finished hypothesis, without its end token. `decoder` starts with one for each example.

    At every step each live hypothesis also yields a finished one, scored log p + reward · (its tokens + 1), and the
    live set becomes the best extensions by log-probability alone. Shapes: A examples still active, B live hypotheses.
    """
    log_probs = decoder.step(None)
    device, reward = log_probs.device, settings.length_reward
    active = torch.arange(examples, device=device)
    scores = torch.zeros(examples, 1, dtype=torch.float64, device=device)  # [A, B]
    tokens = torch.zeros(examples, 1, 0, dtype=torch.long, device=device)  # [A, B, length]
    best_scores = torch.full((examples,), -torch.inf, dtype=torch.float64, device=device)
    best = torch.full((examples, settings.max_length), -1, device=device)

    for length in range(settings.max_length):
        live = scores.shape[1]
        log_probs = log_probs.view(len(active), live, -1)
        if length >= settings.min_length:
            finished, which = (scores + log_probs[..., end_id] + reward * (length + 1)).max(1)
            better = finished > best_scores[active]
            best_scores[active[better]] = finished[better]
            best[active[better], :length] = tokens[better, which[better]]
        if length + 1 == settings.max_length:
            break

        log_probs[..., [end_id, *banned]] = -torch.inf
        extensions, words = log_probs.topk(min(settings.beams, log_probs.shape[-1]))
        candidates = (scores[..., None] + extensions).flatten(1)
        scores, chosen = candidates.topk(min(settings.beams, candidates.shape[1]))
        parents = chosen // extensions.shape[-1] + live * torch.arange(len(active), device=device)[:, None]
        words = words.flatten(1).gather(1, chosen)
        tokens = torch.cat([tokens.flatten(0, 1)[parents], words[..., None]], dim=-1)

        # Log-probabilities only fall, so this is the most that a live hypothesis can still score.
        hopeful = scores[:, 0] + max(reward * settings.max_length, reward * (length + 2)) >= best_scores[active]
        if not hopeful.any():
            break
        active, scores, tokens = active[hopeful], scores[hopeful], tokens[hopeful]
        decoder.select(parents[hopeful].flatten())
        log_probs = decoder.step(words[hopeful].flatten())
    return [[token for token in answer if token >= 0] for answer in best.tolist()]
