"""Streams of a user's own are whitened and told their rows' times. The published ones are left as they are."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from avdialog import Run, load_settings
from avdialog.config.settings import StreamSettings
from avdialog.data.vocabulary import TokenDialog
from avdialog.models.mst_mixer import StreamProjection
from tests.helpers import QUICK, spec_of, split_of

pytestmark = pytest.mark.usefixtures("workspace")


def test_only_the_published_streams_are_projected_as_they_are():
    for preset in ("mixer", "mixer_base", "mixer_nextqa", "mixer_official"):
        assert not any(s.standardize or s.time_embedding for s in load_settings(preset).streams.values())
    own = [*load_settings("mixer_clips").streams.values(), load_settings("mixer", ["streams.a.width=3"]).streams["a"]]
    assert all(stream.standardize and stream.time_embedding for stream in own)


def test_rows_come_out_centred_decorrelated_and_the_size_of_tokens():
    torch.manual_seed(0)
    table = torch.nn.Embedding(500, 64, _weight=0.05 * torch.randn(500, 64))
    rows = 40 + 30 * torch.randn(2000, 1) + 10 * torch.randn(2000, 32)
    rows[:, 0] = 7  # a column that never varies
    projection = StreamProjection(StreamSettings(width=32, time_embedding=False), table)
    projection.fit(rows)
    white = (rows - projection.mean) @ projection.whitening
    variances = torch.linalg.eigvalsh(white.T.cov())
    assert white.mean(0).abs().max() < 1e-3 and white.square().mean() == pytest.approx(1, abs=0.01)
    assert variances[-1] / variances.sum() < 0.3  # that direction has 90% of the rows' own variance
    assert 0.02 < projection(rows, torch.zeros(2000)).std() < 0.05


def test_a_run_keeps_the_statistics_of_its_training_videos_alone(cli):
    own = "streams.sam.standardize=true", "dataset.holdout=3"
    held_out = split_of(spec_of(*own)).videos
    for video in held_out:
        np.save(f"data/features/sam/{video}.npy", np.full((8, 16), 1000.0))
    cli("train", "--tag", "a", *QUICK, *own, "train.max_steps=1")
    dataset = split_of(spec_of(*own), "train")
    rows = np.concatenate([dataset.store.rows(video)[2] for video in dataset.videos])
    assert_close(Run("models/a").load().projections[2].mean, torch.from_numpy(rows.mean(0)))
    assert len(held_out) == 3 and rows.max() < 10


def test_a_rows_time_is_its_place_in_its_own_stream():
    spec = spec_of("streams.sam.time_embedding=true", "streams.vggish.time_embedding=true")
    dialog, model = TokenDialog([[9]], [[9]], [], []), spec.build()
    examples = [
        spec.layout.encode(
            dialog, [0], [np.ones((count, stream.width), np.float32) for stream in spec.settings.streams.values()]
        )
        for count in (2, 6)
    ]
    batch = spec.layout.collate(examples)
    assert batch.times[3].tolist() == pytest.approx([1 / 4, 3 / 4, *np.arange(1, 12, 2) / 12])
    untimed, timed = (model.embed(batch)[batch.slots[stream]] for stream in (2, 3))
    assert len(untimed.unique(dim=0)) == 1 and torch.cdist(timed, timed).topk(2, largest=False).indices[0].sum() == 3


def test_streams_are_dropped_at_random_in_training_only():
    spec = spec_of("input.stream_drop_rate=0.25")
    dataset = split_of(spec)
    present = np.array(
        [[len(rows) > 0 for rows in dataset.example(0, np.random.default_rng(n)).streams] for n in range(400)]
    )
    assert present.mean(0) == pytest.approx([0.75] * 4, abs=0.07) and present.all(1).mean() == pytest.approx(
        0.32, abs=0.07
    )
    assert all(map(len, dataset.example(0).streams))
