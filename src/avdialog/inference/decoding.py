"""From next-token probabilities to answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from avdialog.config.settings import DecodeSettings
from avdialog.models.attention import Decoder
from avdialog.scoring.overlap import NGramWeights, Sentence, agreement
from avdialog.scoring.tokenizer import tokenize

# What a pretrained model's own generation settings ask of a search, so that ours finds what `generate` would.


def end_turns_at(config: Any, tokenizer: Any) -> None:
    """Add the tokenizer's end token to a `generation_config`, whose own may end only a whole document."""
    ends = end_ids_of(config)
    if tokenizer.eos_token_id not in (*ends, None):
        config.eos_token_id = [*ends, tokenizer.eos_token_id]


def end_ids_of(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])


class GenerationRules:
    """A model's end tokens, suppressed tokens and penalties on repeats, for one batch of prompts."""

    def __init__(self, config: Any, prompts: Sequence[list[int]], added_ids: list[int], beams: int) -> None:
        """`config` is the model's `generation_config`, and `added_ids` are our tokens, which the model never had."""
        self.end_ids = end_ids_of(config)
        self.added_ids = added_ids
        self.suppressed: list[int] = config.suppress_tokens or []
        self.is_greedy = beams == 1
        self.penalties = LogitsProcessorList()
        if config.repetition_penalty not in (None, 1):
            self.penalties.append(RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
        if config.no_repeat_ngram_size:
            self.penalties.append(NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        longest = max(map(len, prompts))
        self.prompts = torch.tensor([added_ids[:1] * (longest - len(ids)) + ids for ids in prompts])

    def log_probs(self, decoder: Decoder, examples: Tensor, written: Tensor) -> Tensor:
        """The scores [E, B, vocabulary] of the next token, after the `written` ones [E, B, length] of some examples."""
        scores = decoder.log_probs + decoder.offsets
        scores[..., self.added_ids] = -torch.inf
        if not self.is_greedy:  # the library penalises logits in greedy decoding, and log-probabilities in a search
            scores = scores.log_softmax(-1)
        scores[..., self.suppressed] = -torch.inf
        if not self.penalties:
            return scores
        prompts = self.prompts.to(written.device)[examples, None].expand(-1, written.shape[1], -1)
        so_far: Any = torch.cat([prompts, written], -1).flatten(0, 1)
        flat: Any = scores.flatten(0, 1)
        return self.penalties(so_far, flat).view_as(scores)


# Beam search, sampling, consensus, and choosing among given answers.
#
# Shapes: E examples that are still being decoded, B hypotheses of each, S samples of each.

NO_TOKEN = -1


class Hypothesis(NamedTuple):
    """An answer that beam search found."""

    ids: list[int]  # without the end token
    truncated: bool  # whether it, or a longer one that was ahead of it, reached `decode.max_length`


Watcher = Callable[[list[int]], None]  # is shown the first example's leading hypothesis after each step


def beam_search(
    decoder: Decoder,
    settings: DecodeSettings,
    end_id: int,
    banned: Sequence[int],
    watch: Watcher | None = None,
    rules: GenerationRules | None = None,
) -> list[Hypothesis]:
    """Each example's best hypothesis. `banned` is for the published search, and `rules` for that of `transformers`."""
    if settings.length_reward:
        return _search_with_reward(decoder, settings, end_id, banned, watch)
    return _search_by_mean(decoder, settings, end_id, rules, watch)


def _search_by_mean(
    decoder: Decoder, settings: DecodeSettings, end_id: int, rules: GenerationRules | None, watch: Watcher | None
) -> list[Hypothesis]:
    """Beam search as `transformers` does it, which with one beam is greedy.

    A hypothesis ends only if its end token is among the B best extensions, and then scores its mean log-probability.
    An example is done once B have ended that all score above the best live one.
    """
    examples = len(decoder.log_probs)
    device = decoder.log_probs.device
    beams = settings.beams
    end_ids = sorted({end_id, *rules.end_ids}) if rules else [end_id]
    end_bias = _banning_bias(decoder.log_probs, end_ids)

    # Of the examples that are still in the decoder.
    active = torch.arange(examples, device=device)  # [E], each one's index in the batch
    is_open = torch.ones(examples, dtype=torch.bool, device=device)  # [E], whether it is not done yet
    scores = torch.zeros(examples, 1, dtype=torch.float64, device=device)  # [E, B], of the live hypotheses
    tokens = torch.full((examples, 1, settings.most_tokens), NO_TOKEN, device=device)  # [E, B, max_length]
    ended_scores = torch.full((examples, beams), -torch.inf, dtype=torch.float64, device=device)  # the best first
    # The best ended hypothesis so far, of every example.
    best = tokens[:, 0].clone()

    for length in range(1, settings.most_tokens + 1):
        log_probs = rules.log_probs(decoder, active, tokens[..., : length - 1]) if rules else decoder.log_probs
        if length <= settings.min_length:
            log_probs = log_probs + end_bias
        # So many candidates that B are left, even if every hypothesis offers every end token.
        scores, parents, words = _best_extensions(scores, log_probs, beams * (1 + len(end_ids)))
        is_end = end_bias[words].isinf()
        tokens = tokens.take_along_dim(parents[..., None], 1)
        tokens[..., length - 1] = words.masked_fill(is_end, NO_TOKEN)

        ends_here = (is_end | (length == settings.most_tokens)) & is_open[:, None]
        means = torch.where(ends_here, scores / length, -torch.inf)[:, :beams]
        best_mean, which = means.max(1)
        ended = tokens.take_along_dim(which[:, None, None], 1)[:, 0]
        best[active] = torch.where((best_mean > ended_scores[:, 0])[:, None], ended, best[active])
        ended_scores = torch.cat([ended_scores, means], 1).topk(beams).values

        scores, live = scores.masked_fill(is_end, -torch.inf).topk(min(beams, scores.shape[1]))
        tokens = tokens.take_along_dim(live[..., None], 1)
        parents = parents.gather(1, live)
        words = words.gather(1, live)
        is_open = is_open & (scores[:, 0] / length > ended_scores[:, -1])
        if watch:
            is_ahead = scores[0, 0] / length > ended_scores[0, 0]
            watch(*_without_padding([(tokens[0, 0] if is_ahead else best[0]).tolist()]))

        if length == settings.most_tokens:
            break
        remaining = int(is_open.sum())  # the one value that a step reads from the device
        if not remaining:
            break
        kept = _drop_finished(decoder, is_open, remaining)
        if kept is not None:
            active = active[kept]
            is_open = is_open[kept]
            scores = scores[kept]
            tokens = tokens[kept]
            ended_scores = ended_scores[kept]
            parents = parents[kept]
            words = words[kept]
        decoder.extend(parents, words)
    return [Hypothesis(ids, len(ids) == settings.most_tokens) for ids in _without_padding(best.tolist())]


def _search_with_reward(
    decoder: Decoder, settings: DecodeSettings, end_id: int, banned: Sequence[int], watch: Watcher | None
) -> list[Hypothesis]:
    """Beam search as the published program does it, with an additive length reward.

    At step t, every live hypothesis, which has t tokens, also yields a finished one that scores
    log p(hypothesis) + log p(end) + reward · (t + 1). The live set then becomes the best extensions by log-probability.
    """
    examples = len(decoder.log_probs)
    device = decoder.log_probs.device
    reward = settings.length_reward
    bias = _banning_bias(decoder.log_probs, [end_id, *banned])  # a live hypothesis never takes the end token

    # The live hypotheses, of the examples that are still being decoded.
    active = torch.arange(examples, device=device)  # [E], each one's index in the batch
    scores = torch.zeros(examples, 1, dtype=torch.float64, device=device)  # [E, B]
    tokens = torch.full((examples, 1, settings.most_tokens), NO_TOKEN, device=device)  # [E, B, max_length]
    # The best finished hypothesis so far, of every example.
    best = tokens[:, 0].clone()
    best_scores = torch.full_like(scores[:, 0], -torch.inf)
    truncated = torch.zeros(examples, dtype=torch.bool, device=device)

    for length in range(settings.most_tokens):
        if length >= settings.min_length:
            scores_if_ended = scores + decoder.log_probs[..., end_id] + reward * (length + 1)
            finished_scores, which = scores_if_ended.max(1)
            finished = tokens.take_along_dim(which[:, None, None], 1)[:, 0]
            better = finished_scores > best_scores[active]
            best_scores[active] = torch.where(better, finished_scores, best_scores[active])
            best[active] = torch.where(better[:, None], finished, best[active])
        if length + 1 == settings.most_tokens:
            going_on = scores + (decoder.log_probs + bias).amax(-1) + reward * (length + 2)
            truncated[active] = going_on.amax(1) > best_scores[active]
            break

        scores, parents, words = _best_extensions(scores, decoder.log_probs.add_(bias), settings.beams)
        tokens = tokens.take_along_dim(parents[..., None], 1)
        tokens[..., length] = words
        if watch:
            is_ahead = scores[0, 0] + reward * (length + 1) > best_scores[0]
            watch(*_without_padding([(tokens[0, 0] if is_ahead else best[0]).tolist()]))

        # Log-probabilities only fall, so a live hypothesis can gain no more than the reward, which may be negative.
        largest_reward = max(reward * settings.most_tokens, reward * (length + 2))
        can_improve = scores[:, 0] + largest_reward >= best_scores[active]
        remaining = int(can_improve.sum())  # the one value that a step reads from the device
        if not remaining:
            break
        kept = _drop_finished(decoder, can_improve, remaining)
        if kept is not None:
            active = active[kept]
            scores = scores[kept]
            tokens = tokens[kept]
            parents = parents[kept]
            words = words[kept]
        decoder.extend(parents, words)
    return list(map(Hypothesis, _without_padding(best.tolist()), truncated.tolist()))


def _best_extensions(scores: Tensor, log_probs: Tensor, beams: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best extensions by one token, best first: their scores, their parent hypotheses and their tokens [E, B]."""
    # No hypothesis can supply more than `beams` of them, so the rest of the vocabulary is dropped first.
    per_hypothesis = min(beams, log_probs.shape[-1])
    word_log_probs, words = log_probs.topk(per_hypothesis)
    candidates = (scores[..., None] + word_log_probs).flatten(1)
    best_scores, chosen = candidates.topk(min(beams, candidates.shape[1]))
    parents = chosen // per_hypothesis
    return best_scores, parents, words.flatten(1).gather(1, chosen)


def sample(
    decoder: Decoder,
    uniforms: Tensor,
    settings: DecodeSettings,
    end_id: int,
    banned: Sequence[int],
    whole: bool = False,
) -> list[list[list[int]]]:
    """Each example's samples, without their end token. Samples that agree so far are one hypothesis to the model.

    `uniforms` [E, S, max_length] decide every draw, so an example's samples do not depend on its batch. With `whole`
    they come from the whole distribution, whatever `settings.epsilon` is, which saves sorting it.
    """
    device = decoder.log_probs.device
    vocabulary = decoder.log_probs.shape[-1]
    uniforms = uniforms.to(device)
    drawn = torch.full_like(uniforms, NO_TOKEN, dtype=torch.long)
    active = torch.arange(len(uniforms), device=device)  # [E], each one's index in the batch
    hypotheses = torch.zeros_like(drawn[..., 0])  # [E, S], the hypothesis that each sample follows
    unfinished = torch.ones_like(hypotheses, dtype=torch.bool)  # [E, S]

    for length in range(settings.most_tokens - 1):  # the last place is the end token's
        banned_now = [*banned, end_id] if length < settings.min_length else list(banned)
        log_probs = decoder.log_probs.add_(_banning_bias(decoder.log_probs, banned_now))
        words = _draw(log_probs, hypotheses, uniforms[active, :, length], settings, whole)
        unfinished = unfinished & (words != end_id)
        drawn[active, :, length] = torch.where(unfinished, words, NO_TOKEN)
        has_unfinished = unfinished.any(1)
        remaining = int(has_unfinished.sum())
        if not remaining or length + 2 == settings.most_tokens:
            break

        extensions = torch.where(unfinished, hypotheses * vocabulary + words, 0)
        # A finished sample follows another one, so that it costs no hypothesis of its own.
        extensions = torch.where(unfinished, extensions, extensions.amax(1, keepdim=True))
        kept = _drop_finished(decoder, has_unfinished, remaining)
        if kept is not None:
            active = active[kept]
            unfinished = unfinished[kept]
            extensions = extensions[kept]
        hypotheses = _extend_distinct(decoder, extensions)
    return [_without_padding(samples) for samples in drawn.tolist()]


def log_likelihoods(decoder: Decoder, candidates: Tensor) -> Tensor:
    """The log-probability [E, S] of each of `candidates` [E, S, length], which `NO_TOKEN` pads.

    The input is encoded once for all, and candidates that begin alike are one hypothesis for as long as they agree.
    """
    vocabulary = decoder.log_probs.shape[-1]
    scores = torch.zeros_like(candidates[..., 0], dtype=torch.float64)
    hypotheses = torch.zeros_like(candidates[..., 0])
    length = candidates.shape[-1]
    for position in range(length):
        words = candidates[..., position]
        extensions = hypotheses * vocabulary + words.clamp_min(0)
        log_probs = decoder.log_probs.flatten(1).gather(1, extensions)
        scores += torch.where(words != NO_TOKEN, log_probs, 0)
        if position + 1 < length:
            goes_on = candidates[..., position + 1] != NO_TOKEN
            hypotheses = _extend_distinct(decoder, torch.where(goes_on, extensions, 0))
    return scores


def _without_padding(answers: list[list[int]]) -> list[list[int]]:
    unpadded = []
    for answer in answers:
        unpadded.append([token for token in answer if token != NO_TOKEN])
    return unpadded


def _banning_bias(log_probs: Tensor, banned: list[int]) -> Tensor:
    """What to add to log-probabilities to ban some tokens: -inf for those, and 0 for the rest."""
    bias = log_probs.new_zeros(log_probs.shape[-1])
    bias[banned] = -torch.inf
    return bias


def _drop_finished(decoder: Decoder, unfinished: Tensor, count: int) -> Tensor | None:
    """Drop the finished examples from the decoder, and give the indices of the `count` that are kept.

    Dropping copies the cache, so until a quarter of the examples have finished it does nothing, and gives None.
    """
    if count > 0.75 * len(unfinished):
        return None
    kept = torch.nonzero_static(unfinished, size=count)[:, 0]
    decoder.keep(kept)
    return kept


def _extend_distinct(decoder: Decoder, extensions: Tensor) -> Tensor:
    """Run each distinct one of `extensions` [E, S] once, and give the new hypothesis [E, S] that each became.

    An extension is one number: parent hypothesis · vocabulary + token.
    """
    vocabulary = decoder.log_probs.shape[-1]
    distinct, hypotheses = _unique_in_rows(extensions)
    decoder.extend(parents=distinct // vocabulary, tokens=distinct % vocabulary)
    return hypotheses


def _unique_in_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique(return_inverse=True)` for each row: its distinct values, padded with 0, and each value's index."""
    ordered, order = values.sort(1)
    is_new = ordered.diff(dim=1, prepend=ordered[:, :1]) > 0
    ranks = is_new.cumsum(1)
    distinct = values.new_zeros(len(values), int(ranks.max()) + 1).scatter_(1, ranks, ordered)
    inverse = torch.empty_like(ranks).scatter_(1, order, ranks)
    return distinct, inverse


def _draw(log_probs: Tensor, hypotheses: Tensor, uniforms: Tensor, settings: DecodeSettings, whole: bool) -> Tensor:
    """One token for each sample [E, S], by inverting its hypothesis's cumulative distribution."""
    probabilities = (log_probs / settings.temperature).softmax(-1)
    if whole:
        words = torch.arange(probabilities.shape[-1], device=probabilities.device).expand_as(probabilities)
    else:
        probabilities, words = _likely_enough(probabilities, settings.epsilon)
    cumulative = probabilities.double().cumsum(-1)
    cumulative = cumulative / cumulative[..., -1:]
    # Shifted by b, hypothesis b's distribution covers b to b + 1. All then form one ascending sequence, in which a
    # sample looks up b + its uniform number. So no distribution is copied for each sample.
    shifts = torch.arange(words.shape[1], device=words.device)[:, None]
    ascending = (cumulative + shifts).flatten(1)
    chosen = torch.searchsorted(ascending, hypotheses + uniforms.double(), right=True)
    return words.flatten(1).gather(1, chosen)


def _likely_enough(probabilities: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Epsilon sampling keeps the likeliest token, and the at most 1 / epsilon that reach epsilon."""
    top_k = probabilities.shape[-1]
    if epsilon:
        top_k = min(top_k, int(1 / epsilon))
    probabilities, words = probabilities.topk(top_k)
    probabilities[..., 1:] *= probabilities[..., 1:] >= epsilon
    return probabilities, words


class Consensus:
    """Minimum-Bayes-risk decoding: answer with the candidate that agrees best with the model's samples."""

    def __init__(self, metric: str, training_answers: Sequence[str]) -> None:
        self.metric = metric
        self.weights: NGramWeights | None = None
        if metric == "CIDEr":  # each training answer is a document of its own
            self.weights = NGramWeights([_sentence(text)] for text in training_answers)

    def choose(self, beam: str, samples: Sequence[str]) -> str:
        """The best of the samples and the beam's answer, which wins a tie. Only the samples serve as references."""
        candidates = list(dict.fromkeys([beam, *samples]))
        scores = agreement([_sentence(text) for text in candidates], self.metric, self.weights)
        # counts[i, j] is how often candidate j serves as a reference for candidate i.
        times_drawn = Counter(samples)
        counts = np.tile([float(times_drawn[text]) for text in candidates], (len(candidates), 1))
        counts[1:, 1:] -= np.eye(len(candidates) - 1)  # a sample is no reference for itself
        mean_scores = (scores * counts).sum(1) / np.maximum(counts.sum(1), 1)
        return candidates[int(mean_scores.argmax())]


def _sentence(text: str) -> Sentence:
    return Sentence(tokenize(text))
