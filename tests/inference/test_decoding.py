import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from avdialog.config.load import change_settings
from avdialog.config.settings import DecodeSettings
from avdialog.inference.decoding import Consensus, beam_search, log_likelihoods, sample
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.migrate import NO_REWARD
from tests.helpers import chat_backbone, random_example, spec_of, split_of, t5_backbone

END, UNKNOWN, WORDS = 0, 1, (2, 3, 4)


def log_probs(seed, prefix):
    return torch.tensor(2 * np.random.default_rng([seed, len(prefix), *prefix]).normal(size=5)).log_softmax(0)


class TableDecoder:
    """A made-up model for each example's seed."""

    def __init__(self, seeds, model=log_probs):
        self.seeds, self.prefixes, self.model, self.sizes = seeds, [[()] for _ in seeds], model, []
        self.predict()

    def predict(self):
        rows = zip(self.seeds, self.prefixes, strict=True)
        self.log_probs = torch.stack([torch.stack([self.model(seed, prefix) for prefix in row]) for seed, row in rows])
        self.sizes.append(self.log_probs[..., 0].numel())

    def extend(self, parents, tokens):
        rows = zip(self.prefixes, parents.tolist(), tokens.tolist(), strict=True)
        self.prefixes = [[(*row[p], t) for p, t in zip(ps, ts, strict=True)] for row, ps, ts in rows]
        self.predict()

    def keep(self, examples):
        self.seeds, self.prefixes = ([values[n] for n in examples] for values in (self.seeds, self.prefixes))


def log_probability(seed, tokens):
    return sum(float(log_probs(seed, tuple(tokens[:n]))[token]) for n, token in enumerate(tokens))


seeds = st.lists(st.integers(0, 10**6), min_size=1, max_size=3)
rewards = st.sampled_from([-1.0, NO_REWARD, 0.3, 2.0])


@given(seeds, rewards, st.integers(0, 2))
def test_a_wide_beam_equals_exhaustive_search(seeds, reward, least):
    settings = DecodeSettings(beams=27, max_length=4, min_length=least, length_reward=reward)
    answers = [list(words) for length in range(least, 4) for words in itertools.product(WORDS, repeat=length)]
    expected = [max(answers, key=lambda a: log_probability(seed, [*a, END]) + reward * (len(a) + 1)) for seed in seeds]
    assert [ids for ids, _ in beam_search(TableDecoder(seeds), settings, END, [UNKNOWN])] == expected


@given(seeds, rewards, st.integers(1, 4))
def test_a_narrow_beam_equals_the_procedure_without_early_stopping(seeds, reward, beams):
    def by_hand(seed):
        live, finished = [[]], []
        for length in range(6):
            finished += [(log_probability(seed, [*a, END]) + reward * (length + 1), a) for a in live if length]
            live = sorted(([*a, word] for a in live for word in WORDS), key=lambda a: -log_probability(seed, a))[:beams]
        return max(finished)[1]

    settings = DecodeSettings(beams=beams, max_length=6, length_reward=reward)
    assert [ids for ids, _ in beam_search(TableDecoder(seeds), settings, END, [UNKNOWN])] == list(map(by_hand, seeds))


def test_answers_stop_at_the_limit_and_finished_examples_are_let_go():
    def model(seed, prefix):  # example 0 ends at once; example 1 wants <unk>, and ends ever more readily
        return torch.tensor(
            [50.0 if seed == 0 and prefix else len(prefix) - 60, 9, 8 + 50 * (seed == 0 and not prefix), 0, 0.0]
        ).log_softmax(0)

    decoder = TableDecoder([0, 1], model)
    assert beam_search(decoder, DecodeSettings(beams=2, max_length=20, length_reward=1), END, [UNKNOWN]) == [
        ([2], False),
        ([2] * 19, True),
    ]
    assert decoder.sizes[:3] == [2, 4, 2]


def test_samples_follow_the_model_and_share_their_prefixes():
    decoder, uniforms = TableDecoder([5]), torch.tensor(np.random.default_rng(0).random((1, 4000, 3)))
    (drawn,) = sample(decoder, uniforms, DecodeSettings(max_length=3, epsilon=0), END, [UNKNOWN])
    assert decoder.sizes == [1, 3]
    for answer, count in Counter(map(tuple, drawn)).items():
        first, second = log_probs(5, ()).exp(), log_probs(5, answer[:1]).exp()
        expected = first[answer[0]] / first[2:].sum() * second[(*answer, END)[1]] / (1 - second[UNKNOWN])
        assert count / 4000 == pytest.approx(float(expected), abs=0.025)


@pytest.mark.parametrize("greedy", [{"epsilon": 0.9}, {"temperature": 0.001, "epsilon": 0}])
def test_epsilon_and_temperature_sharpen_the_samples(greedy):
    (drawn,) = sample(TableDecoder([5]), torch.rand(1, 50, 5), DecodeSettings(max_length=5, **greedy), END, [UNKNOWN])
    assert len(set(map(tuple, drawn))) == 1


@pytest.mark.parametrize("metric", ["CIDEr", "Bleu_4", "ROUGE_L"])
def test_consensus_picks_the_central_candidate_which_may_be_the_beams(metric):
    consensus = Consensus(metric, ["no he is not", "yes he is", "it is a cat"])
    samples = ["he reads a red book", "he reads a book now", "she reads a book", "a dog barks"]
    assert consensus.choose("he reads a book", samples) == "he reads a book"
    assert consensus.choose("no", [*samples, "he reads a book"]) == "he reads a book"


@pytest.mark.parametrize("family", ["bart", "llama", "mistral", "qwen2", "qwen3"])
@torch.no_grad()
def test_cached_decoding_equals_uncached(workspace, family):
    spec = spec_of(*([] if family == "bart" else chat_backbone(family)))
    model, layout = spec.build().double(), spec.layout
    full = [random_example(spec, seed) for seed in range(4)]
    expected = [model(layout.collate([example])).logits.log_softmax(-1) for example in full]
    labels = [[label for label in example.labels if label >= 0] for example in full]

    decoder = model.start(layout.collate([random_example(spec, seed, answer=False) for seed in range(4)]))
    owners, seat = [0, 1, 2, 3], 0  # each example's own answer changes places with a hypothesis of other tokens
    for step in range(max(map(len, labels))):
        ours = decoder.log_probs[:, seat]
        assert_close(ours, torch.stack([expected[owner][step] for owner in owners]), atol=1e-6, rtol=0)
        if going := [n for n, owner in enumerate(owners) if step + 1 < len(labels[owner])]:
            decoder.keep(torch.tensor(going))
            owners, parents, seat = [owners[n] for n in going], torch.full((len(going), 3), seat), (seat + 1) % 3
            tokens = torch.full_like(parents, 77)
            tokens[:, seat] = torch.tensor([labels[owner][step] for owner in owners])
            decoder.extend(parents, tokens)


@pytest.mark.parametrize("method", ["beam", "sample", "consensus"])
@pytest.mark.parametrize("family", ["bart", "llama"])
def test_an_answer_does_not_depend_on_its_batch(workspace, method, family):
    spec = spec_of(
        *([] if family == "bart" else chat_backbone(family)),
        "backbone.config.init_std=0.5" if family == "bart" else "seed=1",
    )
    model, questions = (
        spec.build().double(),
        questions_of(split_of(spec, "test"), spec.settings).questions[:6],
    )
    decode = f"decode.method={method}", "decode.max_length=5", "decode.samples=6", "decode.epsilon=0"
    alone, together = (
        Generator(model, change_settings(spec.settings, [*decode, f"gen_batch_size={size}"]), ["a b", "c"]).answer(
            questions
        )
        for size in (1, 6)
    )
    assert alone == together and len(set(alone)) > 1


@pytest.mark.parametrize("family", ["bart", "t5", "llama"])
@pytest.mark.parametrize("per_token", [False, True])
def test_the_chosen_option_is_the_one_with_the_least_loss(workspace, family, per_token):
    overrides = {"bart": [], "t5": t5_backbone(), "llama": [*chat_backbone("llama"), "input.one_pass=false"]}[family]
    spec = spec_of(*overrides, f"decode.per_token={str(per_token).lower()}")
    model, questions = spec.build().double(), questions_of(split_of(spec), spec.settings).questions[:6]
    pool = ["it is the hall .", "it is the attic .", "it is", "red", "they move left .", "blue", "a cup", "yes , jo ."]
    for n, question in enumerate(questions):
        turn = question.dialog.last._replace(options=tuple(pool[n : n + 2 + n % 3]))
        questions[n] = replace(question, dialog=question.dialog.with_last(turn))
    answerer = Generator(model, spec.settings)

    def loss(question, option):
        batch = spec.layout.collate([answerer.example(question, option)])
        return model(batch).losses["gen_loss"].item() / (len(batch.label_slots) if per_token else 1)

    expected = [min(question.options, key=lambda option: loss(question, option)) for question in questions]
    assert [answer.text for answer in answerer.answer(questions)] == expected


@given(seeds)
def test_candidates_get_their_log_probabilities_and_share_their_beginnings(seeds):
    candidates = [[2, 3, END], [2, 3, 4, END], [2, END], [4, END]]
    padded, decoder = torch.tensor([[*each, -1, -1][:4] for each in candidates]), TableDecoder(seeds)
    expected = [[log_probability(seed, each) for each in candidates] for seed in seeds]
    assert_close(log_likelihoods(decoder, padded.expand(len(seeds), -1, -1)).tolist(), expected)
    assert max(decoder.sizes) == 2 * len(seeds)
