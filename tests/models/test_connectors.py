"""Connectors: an MLP, and a user's module that changes the number of rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from avdialog.data.batch import Rounding
from tests.helpers import chat_backbone, last, random_example, read, same_weights, spec_of, split_of
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")


class Halve(nn.Module):
    def __init__(self, features, width, by=2):
        super().__init__()
        self.linear = nn.Linear(features, width)
        self.by = by

    def forward(self, rows):
        return self.linear(F.avg_pool1d(rows.mT, self.by, ceil_mode=True).mT)


class Misshapen(Halve):
    def forward(self, rows):
        return rows[:, 0]


CONNECTORS = [
    "streams.i3d_rgb.projection=mlp",
    f"streams.vggish.projection={__name__}.Halve",
    "streams.vggish={standardize = true, time_embedding = true, projection.by = 3}",
]


@pytest.mark.parametrize("family", ["bart", "llama"])
def test_an_example_gets_the_same_losses_in_any_batch_and_a_silent_batch_has_gradients(family):
    spec = spec_of(*CONNECTORS, *(chat_backbone("llama") if family == "llama" else []))
    model = spec.build().double()
    examples = [random_example(spec, seed) for seed in range(12)]
    assert {(len(each.streams[3]), each.modalities[3][2]) for each in examples} >= {(0, 0), (5, 2), (8, 3)}
    alone = [model(spec.layout.collate([example])).losses for example in examples]
    for name, loss in model(spec.layout.collate(examples, Rounding())).losses.items():
        assert_close(loss, torch.cat([each[name] for each in alone]), atol=1e-5, rtol=0)
    silent = next(losses for losses, example in zip(alone, examples, strict=True) if not len(example.streams[3]))
    (gradient,) = torch.autograd.grad(silent["gen_loss"], model.projections[3].module.linear.weight)
    assert not gradient.any()


@pytest.mark.slow
def test_such_a_run_resumes_reports_spans_and_is_exported_behind_trust(cli):
    settings = [*SHORT, *CONNECTORS, "backbone.lora.rank=2"]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole"))
    cli("export", "--run", "models/whole", "--out", "exported")
    dstc10 = "--dstc", 10, "--no-meteor"
    assert "streams.vggish.projection" in cli.refuses("evaluate", "--run", "exported", *dstc10)
    cli("evaluate", "--run", "exported", "--trust-code", *dstc10, "--out", "theirs")
    cli("evaluate", "--run", "models/whole", *dstc10, "--out", "own")
    assert read("theirs/answers.json") == read("own/answers.json") and "IoU-1" in read("own/scores.json")["scores"]
    started = cli("train", "--tag", "linear", *SHORT, "backbone.lora.rank=2", "train.init_from=models/whole").err
    assert "New weights: projections.0.weight, projections.0.bias, projections.3.weight" in started


def test_a_wrong_connector_is_refused(cli):
    assert "and for one video gave [1, 16]" in cli.refuses("train", f"streams.vggish.projection={__name__}.Misshapen")
    assert "expected linear, mlp, a dotted path" in cli.refuses("train", "streams.vggish.projection=mpl")


def test_a_batch_says_which_examples_share_a_video():
    spec = spec_of()
    dataset = split_of(spec)
    videos = spec.layout.collate([dataset.example(index) for index in range(len(dataset))]).videos
    names = [dataset.video_of(index) for index in range(len(dataset))]
    assert (videos[:, None] == videos).tolist() == [[one == other for other in names] for one in names]
