"""The layers compute the real tokens alone, and give what padded ones give."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from avdialog.data.batch import IGNORED, Rounding
from avdialog.data.packing import Ladder, pack
from avdialog.data.sampler import StepSampler
from avdialog.models import attention
from avdialog.models.cpu_attention import attention_with_dropout
from avdialog.runtime.execution import fast_kernels
from tests.helpers import chat_backbone, random_example, spec_of, split_of, summed_losses, t5_backbone

pytestmark = pytest.mark.usefixtures("workspace")

WIDE = Rounding(Ladder(100, 400, 1.5), Ladder(10, 50, 1.5))
BACKBONES = {"bart": list, "t5": t5_backbone, "llama": lambda: chat_backbone("llama")}


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.sampled_from([None, Ladder(), Ladder(30, 100, 1.4)]))
def test_a_packing_gives_each_token_one_row_and_its_bounds_cover_all(lengths, ladder):
    packing = pack(lengths, ladder)
    rows = torch.arange(len(packing.places))
    assert packing.mask.sum(1).tolist() == lengths
    assert packing.rows[packing.mask].tolist() == list(range(sum(lengths)))
    assert packing.unpad(packing.rows).equal(rows)
    sizes = packing.bounds.diff()
    assert sizes[: len(lengths)].tolist() == lengths and sizes.sum() == len(rows)
    assert sizes.max() <= packing.mask.shape[1]


def test_rounding_stops_at_the_longest_that_a_model_reads():
    assert [Ladder(longest=196).sizes([length, 3])[0] for length in (194, 196, 199)] == [196, 196, 199]


def gradients(model, batch):
    model.zero_grad()
    losses = summed_losses(model, batch)
    sum(losses.values()).backward()
    return losses, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("family", BACKBONES)
def test_the_gradient_is_that_of_each_example_alone_however_far_sizes_are_rounded(family):
    spec = spec_of(*BACKBONES[family]())
    model, examples = spec.build().double(), [random_example(spec, seed) for seed in range(5)]
    alone = [gradients(model, spec.layout.collate([example]))[1] for example in examples]
    expected = {name: sum(each[name] for each in alone) for name in alone[0]}
    for rounding in (None, WIDE):
        batch = spec.layout.collate(examples, rounding)
        assert (len(batch.inputs.places) > batch.mask.sum()) == bool(rounding)
        assert_close(gradients(model, batch)[1], expected, atol=2e-4, rtol=1e-4)  # some norms compute in float32


def test_bart_has_the_librarys_logits_and_gradient():
    spec = spec_of("mixer.kind=none")
    model = spec.build().double()
    batch = spec.layout.collate([random_example(spec, seed) for seed in range(4)], WIDE)
    losses, ours = gradients(model, batch)

    model.zero_grad()
    model.backbone.set_attn_implementation("eager")
    embeddings = batch.inputs.pad(model.embed(batch))
    theirs = model.backbone(inputs_embeds=embeddings, attention_mask=batch.mask, labels=batch.labels)
    loss = F.cross_entropy(theirs.logits.flatten(0, 1), batch.labels.flatten(), reduction="sum")
    loss.backward()
    assert_close(losses["gen_loss"], loss)
    assert_close(ours, {name: model.get_parameter(name).grad for name in ours}, atol=1e-9, rtol=0)


@pytest.mark.parametrize("speedups", [False, True])
def test_attention_with_dropout_is_the_formula_with_its_gradient(speedups):
    torch.manual_seed(0)
    query, key = torch.randn(2, 2, 3, 40, 8, dtype=torch.float64).unbind()
    value = torch.eye(40, dtype=torch.float64).repeat(2, 3, 1, 1)  # so the output shows what was dropped
    mask = torch.randn(2, 1, 1, 40, dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (query, key, value, mask)]
    with fast_kernels(speedups):
        ours = attention_with_dropout(*inputs, scaling=0.3, rate=0.25)
    assert (ours == 0).double().mean() == pytest.approx(0.25, abs=0.015)
    plain = ((0.3 * query @ key.mT + mask).softmax(-1) * (ours != 0) / 0.75) @ value
    assert_close(ours, plain)
    direction = torch.randn_like(ours)
    assert_close(torch.autograd.grad(ours, inputs, direction), torch.autograd.grad(plain, inputs, direction))


def plain_varlen_attention(query, key, value, query_bounds, key_bounds, longest_query, longest_key, scale, window_size):
    """What torch documents of its kernel."""
    outputs = []
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.diff().max() <= longest_query and key_bounds.diff().max() <= longest_key
    for queries, keys in zip(*map(itertools.pairwise, (query_bounds, key_bounds)), strict=True):
        parts = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        heads = [part.transpose(0, 1) for part in parts]
        outputs.append(F.scaled_dot_product_attention(*heads, is_causal=window_size == (-1, 0), scale=scale))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize(("family", "calls"), [("bart", 3), ("t5", 0), ("llama", 1)])
def test_the_kernel_for_unequal_lengths_is_asked_for_the_same_attention(family, calls, monkeypatch):
    spec = spec_of(*BACKBONES[family]())
    model = spec.build().double()
    batch = spec.layout.collate([random_example(spec, seed) for seed in range(5)], WIDE)
    expected = gradients(model, batch)

    asked = []

    def kernel(*arguments, **options):
        asked.append(options)
        return plain_varlen_attention(*arguments, **options)

    monkeypatch.setattr(attention, "has_varlen_kernel", lambda query: True)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    assert_close(gradients(model, batch), expected, atol=1e-5, rtol=1e-5)
    assert len(asked) == calls  # all but the layer whose attention the mixer reads, and those with a bias


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_of_real_turns_computes_hardly_any_padding(testdata, compiled):
    real = f"dataset.train={testdata}/data/avsd/valid_set4DSTC7-AVSD.json", "dataset.max_examples=3000"
    sizes = "train.effective_batch=96", "train.batch_size=96", f"train.compile={str(compiled).lower()}"
    spec = spec_of(*real, *sizes, "streams=null", "mixer.kind=none", "backbone.config.max_position_embeddings=2048")
    sampler = StepSampler([split_of(spec, "train")], spec.settings)
    batches = [sampler[step][0] for step in range(20, 60)]
    if compiled:
        shapes = {(b.ids.shape, b.labels.shape, len(b.inputs.places), len(b.answers.places)) for b in batches}
        assert len(shapes) <= 2

    model, rows = spec.build(), []
    for stack in (model.layers, model.decoder_layers):
        stack[0].fc1.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    with torch.no_grad():
        model(batches[0])
    assert rows == [len(batches[0].inputs.places), len(batches[0].answers.places)]
    assert sum(len(b.inputs.places) for b in batches) <= 1.1 * sum(b.mask.sum() for b in batches)
    assert sum(len(b.answers.places) for b in batches) <= 1.3 * sum((b.labels != IGNORED).sum() for b in batches)
