import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from avdialog import Dialog, Turn, UserError, load_settings
from avdialog.data.batch import IGNORED, Rounding
from avdialog.data.packing import Ladder
from avdialog.data.sampler import StepSampler, effective_batch, mixture_shares, sample_step
from avdialog.data.store import StreamMedia
from avdialog.data.vocabulary import TokenDialog
from avdialog.dialog.question import make_question
from tests.helpers import random_example, spec_of, split_of

pytestmark = pytest.mark.usefixtures("workspace")

TURNS = Turn("10", "11"), Turn("12", "13"), Turn("14", "15"), Turn("16", "17 18")
DIALOG = Dialog("", TURNS, caption="20 21", summary="22")
STREAMS = [np.zeros((count, width), np.float32) for count, width in [(2, 32), (1, 32), (0, 16), (1, 16)]]


def spelled(*overrides, rng=None):
    spec = spec_of(*overrides)
    spec.vocabulary.encode = lambda text: [int(word) for word in text.split()]  # each word is its own id
    question = make_question(DIALOG, StreamMedia(dict(zip(spec.settings.streams, STREAMS, strict=True))))
    example = spec.layout.example(question, TURNS[-1].answer, rng=rng)
    names = spec.vocabulary.tokenizer.convert_ids_to_tokens
    return " ".join(str(t) if 10 <= t <= 22 else names(t) for t in example.ids).replace("<place_holder>", "_"), example


def test_the_layout():
    text, example = spelled()
    assert (
        text == "<s1> _ _ <s0> _ <s2> <s3> _ <s> <s4> 20 21 22 </s> </s> 12 </s> 13 </s> 14 </s> 15 </s> <s5> 16 </s>"
    )
    assert example.labels == [17, 18, 2]
    assert example.modalities == [(0, 1, 2), (3, 4, 1), (5, 6, 0), (6, 7, 1), (9, 9, 14), (23, 24, 2)]


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (["cap_sum=none", "n_history=0"], "<s> <s4> </s> <s5> 16 </s>"),
        (["cap_sum=sum", "n_history=0"], "<s> <s4> 22 </s> </s> <s5> 16 </s>"),
        (["bart_max_input_len=25"], "<s> <s4> 20 21 22 </s> </s> 14 </s> 15 </s> <s5> 16 </s>"),
        (["bart_max_input_len=17"], "<s> <s4> 20 21 </s> </s> <s5> 16 </s>"),
        (["bart_max_input_len=14"], "<s> <s4> </s> <s5> 16 </s>"),
        (["input.history_token=null"], "_ <s5> 16 </s>"),
        (["add_state_tokens=false", "mixer.kind=none", "n_history=0"], "_ _ _ _ <s> 20 21 22 </s> </s> 16 </s>"),
    ],
)
def test_what_is_left_out(overrides, text):
    assert spelled(*overrides)[0].endswith(text)


def test_the_question_is_never_cut():
    with pytest.raises(UserError, match="alone take 14 positions"):
        spelled("bart_max_input_len=13")


def test_captions_are_dropped_anew_and_in_training_only():
    layout = spec_of("caption_drop_rate=0.25").layout
    dialog = TokenDialog([[10]], [[11]], [20, 21], [22])
    kept = [20 in layout.encode(dialog, [0], STREAMS, np.random.default_rng(n)).ids for n in range(400)]
    assert 0.68 < np.mean(kept) < 0.82 and 20 in layout.encode(dialog, [0], STREAMS).ids


def test_text_that_spells_a_special_token_stays_text():
    vocabulary = spec_of().vocabulary
    text = "a <s5> </s> <place_holder> <pad> doesn 't ."
    assert not set(vocabulary.encode(text)) & {0, 1, 2, *vocabulary.added_ids}
    assert vocabulary.decode(vocabulary.encode(text)) == text


WIDE = Rounding(Ladder(100, 500, 1.5), Ladder(10, 50, 1.5))


def test_any_batch_holds_each_example_whole():
    spec = spec_of()

    @given(st.lists(st.integers(0, 10**6), min_size=1, max_size=6), st.sampled_from([None, Rounding(), WIDE]))
    def check(seeds, rounding):
        examples = [random_example(spec, seed, training=True) for seed in seeds]
        batch = spec.layout.collate(examples, rounding)
        assert batch.mask.sum() == sum(len(example.ids) for example in examples)
        assert (batch.ids[~batch.mask] == 1).all() and (batch.mask[:, :-1] >= batch.mask[:, 1:]).all()
        assert (batch.labels != IGNORED).sum() == sum(len(example.labels) for example in examples)
        for row, (example, states, starts) in enumerate(zip(examples, batch.states, batch.starts, strict=True)):
            assert batch.ids[row, states].tolist() == [spec.vocabulary.id(t) for t in spec.settings.state_tokens]
            assert batch.ids[row, states[0] : states[0] + len(example.ids)].tolist() == example.ids
            assert (starts - states[0]).tolist() == [start for _, start, _ in example.modalities]
        for index, (rows, slots) in enumerate(zip(batch.streams, batch.slots, strict=True)):
            assert np.array_equal(rows, np.concatenate([example.streams[index] for example in examples]))
            assert (batch.inputs.unpad(batch.ids)[slots] == spec.layout.placeholder_id).all()
        assert sum(map(len, batch.slots)) == (batch.ids == spec.layout.placeholder_id).sum()

    check()


def test_any_limit_keeps_the_question_and_is_met():
    spec = spec_of()
    layout = spec.layout

    @given(st.integers(0, 10**6), st.integers(48, 90))
    def check(seed, limit):
        layout.max_length = spec.settings.input.max_length
        whole = random_example(spec, seed)
        layout.max_length = limit
        cut = random_example(spec, seed)
        assert len(cut.ids) <= limit and cut.cut == (len(whole.ids) > limit)
        assert cut.ids[cut.modalities[-1][0] :] == whole.ids[whole.modalities[-1][0] :]

    check()


def test_steps_go_through_every_example_once_an_epoch_longest_first():
    lengths = np.random.default_rng(0).integers(10, 99, 30)
    steps = [sample_step(lengths, 1, step, 4) for step in range(15)]
    assert np.bincount(np.concatenate(steps)).tolist() == [2] * 30
    assert all((np.diff(lengths[step]) <= 0).all() for step in steps)
    assert sample_step(lengths, 1, 9, 4).tolist() == steps[9].tolist() != sample_step(lengths, 2, 9, 4).tolist()


def test_a_step_is_a_uniform_draw_whatever_the_lengths():
    counts = np.bincount(np.concatenate([sample_step(np.arange(20), seed, 1, 5) for seed in range(2000)]))
    assert counts.min() > 430 and counts.max() < 570


def test_a_mixture_follows_its_weights():
    shares = mixture_shares([90, 10], [1, 1])
    drawn = np.concatenate([sample_step(np.ones(100, int), 0, step, 10, shares) for step in range(90)])
    assert np.bincount(drawn).tolist() == [5] * 90 + [45] * 10


@pytest.mark.parametrize(("total", "size", "processes"), [(96, 16, 1), (96, 16, 8), (96, 16, 5), (7, 2, 2)])
def test_processes_share_a_step_exactly(total, size, processes):
    spec = spec_of(f"effective_batch={total}", f"batch_size={size}")
    datasets = [split_of(spec, "train")]
    shares = [StepSampler(datasets, spec.settings, rank, processes)[0] for rank in range(processes)]
    rows = [
        ids[mask].tolist()
        for share in shares
        for batch in share
        for ids, mask in zip(batch.ids, batch.mask, strict=True)
    ]
    assert sorted(rows) == sorted(example.ids for example in StepSampler(datasets, spec.settings).examples(0))
    assert len({len(share) for share in shares}) == 1 and all(0 < len(batch) <= size for s in shares for batch in s)


def test_an_override_of_the_accumulation_beats_the_presets_effective_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # away from the demo's presets
    assert effective_batch(load_settings("mixer", ["batch_multiply=2"]).train, 4) == 128
    assert effective_batch(load_settings("mixer", ["batch_multiply=2", "effective_batch=32"]).train, 1) == 32
    with pytest.raises(UserError, match="Set only one"):
        effective_batch(load_settings("mixer", ["batch_multiply=2", "effective_batch=96"]).train, 1)


def test_the_published_step_has_96_examples_on_any_number_of_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # away from the demo's presets
    mixer = load_settings("mixer")
    assert [effective_batch(mixer.train, processes) for processes in (1, 2, 7, 8)] == [96] * 4
