"""Tables, listings and cards say only what is so, also of copies, exports, averages and chosen checkpoints."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import read, write
from tests.report.test_what_tables_say import TINY, VAL, evaluated

pytestmark = pytest.mark.usefixtures("workspace")


def row_names(printed):
    lines = printed.out.splitlines()[1:]
    return [line.split("  ")[0] for line in lines if "  " in line]


def test_a_copy_makes_no_row_of_its_own(cli):
    evaluated(cli, "m-1", "seed=1")
    evaluated(cli, "m-2", "seed=2")
    shutil.copytree("models/m-1", "models/m-1-backup")
    shutil.copytree("models/m-2", "models/spare")
    assert row_names(cli("table")) == ["m (2 seeds)"]


def test_runs_on_another_configuration_of_the_backbone_are_not_seeds(cli):
    evaluated(cli, "m-1", "seed=1")
    write("backbone/config.json", read("backbone/config.json") | {"encoder_ffn_dim": 8})
    evaluated(cli, "m-2", "seed=2")
    printed = cli("table")
    assert row_names(printed) == ["m-1", "m-2"]
    assert "their backbones differ in encoder_ffn_dim" in printed.err


def test_exports_are_seeds_only_if_their_runs_are(cli):
    for seed, momentum in [(1, 0.9), (2, 0.9), (3, 0.0)]:
        optimizer = ["optim.optimizer=torch.optim.SGD", f"optim.optimizer.momentum={momentum}"]
        cli("train", "--tag", f"m-{seed}", *TINY, *optimizer, f"seed={seed}")
        cli("export", "--run", f"models/m-{seed}", "--out", f"shared/m-{seed}")
        cli("evaluate", "--run", f"shared/m-{seed}", *VAL)
    assert row_names(cli("table", "shared")) == ["m (2 seeds)", "m-3"]


def test_a_run_and_its_export_count_once(cli, ideas):
    evaluated(cli, "a", "losses.probe=ideas.Probe")
    cli("export", "--run", "models/a", "--out", "shared")
    cli("evaluate", "--run", "shared", *VAL)
    assert row_names(cli("table", "--system", "X", "models/a", "shared")) == ["X"]


def test_another_checkpoints_scores_are_named_so_in_any_folder(cli, trained):
    cli("evaluate", *VAL, "--checkpoint", "epoch-2", "--out", "models/small/val")
    assert list(json.loads(cli("runs", "--json").out)[0]["scores"]) == ["val-epoch-2"]
    assert "is of the checkpoint epoch-2" in cli("compare", "models/small", "--no-meteor").err


def test_a_card_says_what_was_averaged_and_what_an_evaluation_changed(cli):
    cli("train", "--tag", "a", *TINY, "train.max_steps=3", "dataset.max_examples=8", "train.keep_epochs=3")
    cli("average", "--run", "models/a", "epoch-1", "epoch-2")
    cli("evaluate", *VAL, "--checkpoint", "average", "decode.beams=2")
    cli("export", "--run", "models/a", "--checkpoint", "average", "--out", "shared")
    card = Path("shared/README.md").read_text()
    assert "These are the mean of the weights after steps 1, 2." in card
    assert "with other settings than the model's own: `decode.beams`." in card


def test_an_export_has_no_path_of_a_file_that_is_gone(cli, tmp_path):
    Path("noting.py").write_text(
        "import torch\n"
        "def first(hidden, batch, attention, k, notes='', word=''):\n"
        "    return batch.starts[..., None] + torch.arange(k)\n"
    )
    options = f'mixer.selector_options={{notes = "{tmp_path}/notes.txt", word = "/no_think"}}'
    cli("train", "--tag", "a", *TINY, "mixer.selector=noting.first", options)
    cli("export", "--run", "models/a", "--out", "shared")
    assert read("shared/run.json")["settings"]["mixer"]["selector_options"] == {
        "notes": "notes.txt",
        "word": "/no_think",
    }
