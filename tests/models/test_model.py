from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from torch.testing import assert_close

from avdialog import Run
from avdialog.models.mst_mixer import elbo_global, elbo_local, total_loss
from avdialog.runs.run import create_run
from avdialog.runs.weights import saved_tensors, write_checkpoint
from tests import plain_mixer
from tests.helpers import random_example, spec_of, summed_losses

pytestmark = pytest.mark.usefixtures("workspace")


def batch_of(spec, seeds, **options):
    return spec.layout.collate([random_example(spec, seed, **options) for seed in seeds])


@pytest.mark.parametrize("mlp_layers", [1, 2])
def test_the_batched_mixer_equals_the_plain_equations(mlp_layers):
    spec = spec_of("top_k=6", f"mlp_layers={mlp_layers}")
    tracker = spec.build().double().tracker
    batch = batch_of(spec, range(8))
    assert {0, 1, 2} <= set(batch.counts.flatten().tolist())
    hidden = torch.randn(*batch.ids.shape, 48, dtype=torch.float64) * batch.mask[..., None]
    flat = batch.inputs.unpad(hidden)
    chosen = tracker.track(flat, batch, None)
    mixed = tracker.mix(chosen, True)
    rewritten = batch.inputs.pad(tracker.write_back(flat, batch, chosen, mixed.nodes))
    outputs = SimpleNamespace(last_call=(chosen, mixed))
    for row in range(8):
        nodes = [
            (start + np.round(np.linspace(0, count - 1, min(6, count)))).astype(int).tolist()
            for start, count in zip(batch.starts[row].tolist(), batch.counts[row].tolist(), strict=True)
        ]
        ours = rewritten[row], elbo_local(batch, outputs)[row], elbo_global(batch, outputs)[row]
        assert_close(
            ours, plain_mixer.rewrite(tracker.mixer, hidden[row], batch.states[row], nodes), atol=1e-10, rtol=0
        )


def test_later_layers_track_what_the_state_tokens_attended_to():
    spec = spec_of()
    model, batch = spec.build(), batch_of(spec, [3])
    attention, inputs = model.layers[0].self_attn, []
    attention.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    call = model(batch, trace=True).encoded.calls[1][0]
    query, key = (layer(inputs[0]).view(-1, 4, 12).transpose(0, 1) for layer in (attention.q_proj, attention.k_proj))
    probabilities = (query @ key.mT / 12**0.5).softmax(-1).mean(0)
    for m, (state, start, count) in enumerate(zip(batch.states[0], batch.starts[0], batch.counts[0], strict=True)):
        expected = start + probabilities[state, start : start + count].topk(min(3, count)).indices
        assert call.positions[0, m][call.mask[0, m]].tolist() == expected.tolist()


def test_training_draws_distinct_first_nodes_at_random():
    spec = spec_of()
    batch = batch_of(spec, range(20), training=True)
    _, positions, mask, _ = spec.build()(batch, trace=True).encoded.calls[0][0]
    offsets = positions - batch.starts[..., None]
    assert ((offsets >= 0) & (offsets < batch.counts[..., None]))[mask].all()
    assert all(len(set(chosen)) == 3 for chosen in offsets[:, 4][mask[:, 4].all(1)].tolist())
    assert len({tuple(chosen) for chosen in offsets[:, 4].tolist()}) > 15


def test_losses_and_gradients_do_not_depend_on_the_batch():
    spec = spec_of("top_k=5")
    model = spec.build().double()

    def run(batches):
        results = [summed_losses(model, batch) for batch in batches]
        losses = {name: sum(result[name] for result in results) for name in results[0]}
        return losses, torch.autograd.grad(total_loss(losses, {}), list(model.parameters()))

    @examples(max_examples=8)
    @given(st.lists(st.integers(0, 10**6), min_size=2, max_size=5), st.booleans())
    def check(seeds, training):
        alone = run([batch_of(spec, [seed], training=training) for seed in seeds])
        assert_close(run([batch_of(spec, seeds, training=training)]), alone, atol=1e-9, rtol=0)

    check()


@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
def test_every_weight_gets_a_finite_gradient_even_with_streams_absent_or_zero(precision):
    spec = spec_of("mixer.dropout=0.1", "mlp_layers=2", "backbone.config.attention_dropout=0.1")
    model = spec.build().train()
    for seeds in (range(12), [next(s for s in range(99) if not len(random_example(spec, s).streams[0]))]):
        model.zero_grad()
        batch = batch_of(spec, seeds, training=True)
        batch.streams[1].zero_()
        with torch.autocast("cpu", precision, enabled=precision is not None):
            losses = summed_losses(model, batch)
        total_loss(losses, spec.settings.loss_weights).backward()
        assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())
        if len(seeds) > 1 and precision is None:
            assert [
                name
                for name, w in model.named_parameters()
                if not w.grad.any() and "k_proj.bias" not in name and "projections.1" not in name
            ] == []


def test_without_a_mixer_it_is_the_librarys_bart():
    spec = spec_of("mixer.kind=none", "streams=null")
    model, batch = spec.build(), batch_of(spec, range(4))
    ours = model(batch).losses["gen_loss"].sum() / (batch.labels >= 0).sum()
    model.backbone.set_attn_implementation("eager")
    assert_close(ours, model.backbone(batch.ids, batch.mask, labels=batch.labels).loss)


def test_the_attention_with_dropout_is_the_fused_one_when_nothing_drops():
    spec = spec_of("backbone.config.attention_dropout=1e-9")
    model, batch = spec.build().double(), batch_of(spec, range(4))
    assert_close(model.train()(batch).losses, model.eval()(batch).losses)


def test_a_saved_run_reloads_to_the_same_logits_from_anywhere(tmp_path):
    spec = spec_of()
    model, batch = spec.build(), batch_of(spec, range(3))
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    run = create_run(tmp_path / "run", spec)
    write_checkpoint(run.path("best"), saved_tensors(model))
    (tmp_path / "work space/backbone").rename(tmp_path / "gone")
    loaded = Run(run.folder.rename(tmp_path / "moved")).load()
    assert torch.equal(loaded(batch).logits, model(batch).logits)


def test_new_weights_start_as_specified():
    model = spec_of().build()
    table, added = model.backbone.get_input_embeddings().weight, model.layout.vocabulary.added_ids
    assert 0.015 < (table[added] - table[: added[0]].mean(0)).std() < 0.025
    mixer = model.tracker.mixer
    for small, usual in [
        (mixer.global_prior.gnn.lin2, mixer.local_prior.gnn.lin2),
        (mixer.global_prior.mlp[0], mixer.local_prior.mlp[0]),
    ]:
        assert 0.09 < small.weight.std() / usual.weight.std() < 0.11


def test_the_whole_model_equals_the_plain_equations_around_the_librarys_layers():
    """One example at a time, with the library's eager attention deciding the nodes, against a padded batch."""
    spec = spec_of("backbone.config.encoder_layers=4", "mixer.every=2", "backbone.config.init_std=0.3")
    model, examples = spec.build().double(), [random_example(spec, seed) for seed in range(4)]
    ours = model(spec.layout.collate(examples)).losses
    bart, encoder = model.backbone, model.backbone.model.encoder
    bart.set_attn_implementation("eager")
    for index, example in enumerate(examples):
        ids, labels = torch.tensor([example.ids]), torch.tensor([example.labels])
        embeddings = encoder.embed_tokens(ids)[0]
        for (_, start, count), rows, linear in zip(
            example.modalities, example.streams, model.projections, strict=False
        ):
            embeddings[start : start + count] = torch.tensor(rows).double() @ linear.weight.T + linear.bias
        hidden, attention = encoder.layernorm_embedding(embeddings + encoder.embed_positions(ids)[0]), None
        for number, layer in enumerate(encoder.layers):
            if number in (0, 2, 3):
                nodes = [
                    [start + round(place) for place in np.linspace(0, count - 1, min(3, count))]
                    if attention is None
                    else (start + attention[state, start : start + count].topk(min(3, count)).indices).tolist()
                    for state, start, count in example.modalities
                ]
                states = [state for state, _, _ in example.modalities]
                hidden, *elbos = plain_mixer.rewrite(model.tracker.mixer, hidden, states, nodes)
            attention = layer.self_attn(hidden[None])[1][0].mean(0)
            hidden = layer(hidden[None], None)[0]
        expected = bart(encoder_outputs=(hidden[None],), labels=labels).loss * labels.numel(), *elbos
        assert_close(tuple(losses[index] for losses in ours.values()), expected, atol=1e-9, rtol=0)
