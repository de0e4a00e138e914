"""Each ablation's preset trains, and differs from the full model in the way that it should."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from avdialog import Run
from avdialog.config.hocon import read_hocon
from avdialog.files.atomic import read_lines
from avdialog.models.mst_mixer import total_loss
from tests import plain_mixer
from tests.helpers import QUICK, ROOT, random_example, spec_of, summed_losses

pytestmark = pytest.mark.usefixtures("workspace")

ABLATIONS = ["bart", *read_hocon(ROOT / "config/ablations.conf")]
ELBOS = {"bart": [], "mixer_knn": [], "mixer_local": ["elbo_local"], "mixer_global": ["elbo_global"]}
X = torch.randn(1, 6, 7, 48, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = torch.ones(1, 6, 7, dtype=torch.bool)


def mixer_of(preset):
    return spec_of(preset=preset).build().double().tracker.mixer


@pytest.mark.parametrize("preset", ABLATIONS)
def test_it_trains_every_weight_and_ignores_its_batch(cli, preset):
    three_steps = "train.max_steps=3", "avsd_val=null", "optim.weight_decay=0"  # only a gradient moves a weight
    cli("train", "--model", preset, "--tag", "a", *QUICK, *three_steps)
    first, _, third = read_lines(Path("models/a/metrics.jsonl"))
    assert third["gen_loss"] < first["gen_loss"]
    assert [name for name in first if name.startswith("elbo")] == ELBOS.get(preset, ["elbo_local", "elbo_global"])

    spec = Run("models/a").model_spec()
    model, examples = Run("models/a").load().double(), [random_example(spec, seed) for seed in range(3)]
    together = summed_losses(model, spec.layout.collate(examples))
    total_loss(together, {}).backward()
    untrained = spec.build().double()
    for name, weight in model.named_parameters():
        assert weight.grad.isfinite().all(), name
        if not name.endswith("k_proj.bias"):  # it shifts all of a query's scores alike, which softmax undoes
            assert weight.grad.abs().max() > 1e-10, name
            assert not torch.equal(weight, untrained.get_parameter(name)), name
    if preset != "mixer_random":
        alone = [summed_losses(model, spec.layout.collate([example])) for example in examples]
        assert_close(together, {name: sum(losses[name] for losses in alone) for name in together}, atol=1e-9, rtol=0)


def test_knn_graphs_only():
    mixer, x = mixer_of("mixer_knn"), X.view(42, 48)
    assert {name.split(".")[0] for name, _ in mixer.named_parameters()} == {"gnn"}
    assert_close(mixer(X, MASK, True).nodes.view(42, 48), plain_mixer.appnp(mixer.gnn, 0, x, plain_mixer.knn(x)))


def test_local_only_writes_the_local_nodes_back():
    mixer, x = mixer_of("mixer_local"), X[0, 2]
    expected = (
        plain_mixer.network(mixer.local_posterior, 2, x, plain_mixer.knn(x))[1]
        + plain_mixer.network(mixer.local_prior, 2, x)[1]
    )
    assert_close(mixer(X, MASK, False).nodes[0, 2], expected / 2)


def test_global_only_starts_from_the_knn_graph_of_all_nodes():
    mixer, x = mixer_of("mixer_global"), X.view(42, 48)
    expected = plain_mixer.network(mixer.global_posterior, 0, x, plain_mixer.knn(x))[0]
    assert_close(mixer(X, MASK, True).graphs["global_posterior"][0, 0], expected)


def test_without_the_bias_the_initial_graph_is_not_added():
    def graph(preset):
        mixer = mixer_of(preset)
        for learner in (mixer.local_posterior.learner1, mixer.local_posterior.learner2):
            learner.w.data.zero_()
        return mixer(X, MASK, True).graphs["local_posterior"]

    assert not graph("mixer_no_bias").any() and graph("mixer").max() == 0.5


def test_random_graphs_are_rectified_noise():
    mixer = mixer_of("mixer_random")
    torch.manual_seed(0)
    first, second = (mixer(X, MASK, True).graphs["global_prior"] for _ in range(2))
    assert first.mean().item() == pytest.approx(0.399, abs=0.03) and not torch.equal(first, second)


def test_conditioning_averages_every_modalitys_network():
    mixer = mixer_of("mixer_conditioned")
    expected = torch.stack([plain_mixer.network(mixer.local_prior, j, X[0, 1])[0] for j in range(6)]).mean(0)
    assert_close(mixer(X, MASK, True).graphs["local_prior"][0, 1], expected)


@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
def test_other_gnns_follow_their_papers(name):
    gnn, x = mixer_of(f"mixer_{name}").global_prior.gnn, X[0, 0, :3]
    graph = torch.tensor([[0, 1, 0.5], [1, 0, 0], [0, 0, 0]], dtype=torch.float64)
    looped = graph + torch.eye(3)
    if name == "gcn":
        scale = looped.sum(1).diag().inverse().sqrt()
        expected = plain_mixer.linear(gnn.linear, 0, scale @ looped @ scale @ x)
    elif name == "sage":
        means = torch.stack([(x[1] + 0.5 * x[2]) / 1.5, x[0], 0 * x[0]])
        expected = plain_mixer.linear(gnn.own, 0, x) + plain_mixer.linear(gnn.neighbours, 0, means)
    else:
        h = plain_mixer.linear(gnn.linear, 0, x)
        weights = (
            looped
            * torch.nn.functional.leaky_relu(h @ gnn.attention[0, :, :1] + (h @ gnn.attention[0, :, 1:]).T, 0.2).exp()
        )
        expected = weights / weights.sum(1, keepdim=True) @ h
    assert_close(gnn(x[None, None], graph[None, None])[0, 0], expected)


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("mixer_k7", (6, 7)),
        ("mixer_k13", (6, 13)),
        ("mixer_k16", (6, 16)),
        ("mixer_no_sam", (5, 3)),
        ("mixer_no_sam_vggish", (4, 3)),
    ],
)
def test_modalities_and_nodes(preset, shape):
    spec = spec_of(preset=preset)
    trace = spec.build()(spec.layout.collate([random_example(spec, 1)]), trace=True)
    assert trace.encoded.calls[1][0].positions.shape[1:] == shape
