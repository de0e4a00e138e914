"""Tables, listings, cards and exports say only what is so."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import avdialog
from avdialog.report.render import Table, render
from tests.helpers import QUICK, TRAIN_FILE, pretrained_bart, read, write
from tests.training import stateful
from tests.training.test_state import PLUGINS, stop_at

pytestmark = pytest.mark.usefixtures("workspace")

TINY = [*QUICK, "train.max_steps=1", "train.samples=0", "dataset.max_val_examples=8", "decode.beams=1"]
VAL = ["--split", "val", "--no-meteor", "--no-report"]


def evaluated(cli, tag, *settings):
    cli("train", "--tag", tag, *TINY, *settings)
    cli("evaluate", "--run", f"models/{tag}", *VAL)


def change_an_answer():
    content = read(TRAIN_FILE)
    content["dialogs"][0]["dialog"][0]["answer"] = "something else"
    write(TRAIN_FILE, content)


def change_features():
    for path in Path("data/features/vggish").glob("TR*.npy"):
        np.save(path, 2 * np.load(path))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (change_an_answer, "training data"),
        (change_features, "training data"),
        (lambda: pretrained_bart(seed=1), "backbone's weights"),
    ],
)
@pytest.mark.slow
def test_runs_are_seeds_only_if_all_else_was_the_same(cli, change, reason):
    base = pretrained_bart()
    evaluated(cli, "m-1", *base, "seed=1")
    evaluated(cli, "m-2", *base, "seed=2")
    change()
    evaluated(cli, "m-3", *base, "seed=3")
    printed = cli("table")
    assert [line.split("  ")[0] for line in printed.out.splitlines()[1:3]] == ["m (2 seeds)", "m-3"]
    assert f"are not taken as seeds of one system: they differ in their {reason}" in printed.err
    named = cli("table", "--system", "All", "models")
    assert "All (3 runs)" in named.out and reason in named.err


def test_no_run_is_dropped_or_counted_twice(cli):
    evaluated(cli, "m-1", "seed=1")
    evaluated(cli, "m-2", "seed=2")
    shutil.copytree("models/m-1", "copy")
    assert "Ours (2 seeds)" in cli("table", "--system", "Ours", "models/m-1", "--system", "Ours", "models/m-2").out
    assert "X (2 seeds)" in cli("table", "--system", "X", "models/m-1", "./models/../models/m-1", "models", "copy").out
    assert len(avdialog.table(["models/m-1"], {"m-1": ["models/m-2"]}).rows) == 2
    compared = avdialog.compare({"X": ["models/m-1", "models/m-1/val", "copy", "models/m-2"]}, meteor=False)
    assert compared.results["systems"]["X"]["runs"] == 2


def test_a_metric_with_other_options_is_not_averaged(cli, ideas):
    for seed in (1, 2):
        cli("train", "--tag", f"m-{seed}", *TINY, f"seed={seed}")
        cli("evaluate", "--run", f"models/m-{seed}", *VAL, "metrics.m=ideas.brevity", f"metrics.m.target={seed}")
    assert "m is left out, as it was measured in several ways" in cli.refuses("table", "--metric", "m")


def test_scores_of_an_earlier_checkpoint_are_not_shown_as_the_finished_runs(cli):
    settings = ["--tag", "a", *TINY, "train.max_steps=4", "train.validate_every=1", f"callbacks.s={PLUGINS}.Stop"]
    stop_at(2, *settings)
    cli("evaluate", *VAL)
    assert json.loads(cli("runs", "--json").out)[0]["scores"]
    cli("train", *settings)

    listed = cli("runs", "--json")
    assert json.loads(listed.out)[0]["scores"] == {} and "models/a/val is left out" in listed.err
    assert "models/a has none" in cli.refuses("table")
    assert "weights that models/a no longer has" in cli.refuses("compare", "models/a", "--no-meteor")
    cli("export", "--run", "models/a", "--out", "shared")
    assert "Not evaluated." in Path("shared/README.md").read_text()


def test_a_second_evaluation_keeps_the_first_ones_metrics(cli, trained, ideas):
    cli("evaluate", *VAL, "metrics.brevity=ideas.brevity")
    first = read(trained / "val/scores.json")
    cli("evaluate", *VAL)
    second = read(trained / "val/scores.json")
    assert second["scores"] == first["scores"] and second["intervals"]["brevity"] == first["intervals"]["brevity"]
    assert "val brevity" in cli("table", "--metric", "brevity").out


def test_the_report_is_a_step_of_its_own(cli, trained):
    cli("evaluate", "--split", "val", "--no-meteor")
    drawn = (trained / "val/report.html").read_text()
    cli("evaluate", *VAL)
    assert not (trained / "val/report.html").exists()
    shutil.move("models", "moved")
    cli("report", "moved/small/val")
    assert Path("moved/small/val/report.html").read_text() == drawn


def test_runs_table_compare_and_report_import_no_torch(cli, trained):
    cli("evaluate", *VAL)
    commands = [["runs"], ["table"], ["compare", str(trained), "--no-meteor"], ["report", str(trained / "val")]]
    program = (
        "import sys; from avdialog.cli.main import run\n"
        f"assert not any(map(run, {commands}))\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_export_keeps_text_that_looks_like_a_path_and_no_path(cli, workspace):
    Path("text.py").write_text(
        "def first(hidden, batch, attention, k, text, file):\n  return batch.starts[..., None].expand(-1, -1, k)"
    )
    private = [
        f'dataset.train="{TRAIN_FILE.resolve()}"',
        f'dataset.val="data/../../{workspace.name}/data/raw/valid_set4DSTC7-AVSD.json"',
        f'backbone.name="{Path("backbone").resolve()}"',
        f'mixer.selector.file="{Path("text.py").resolve()}"',
    ]
    texts = [
        'pretrained.instruction="/no_think yes/no"',
        'mixer.selector.text="~/a/b"',
        'dataset.columns.answer="/a/b"',
    ]
    cli("train", "--tag", "a", *TINY, "mixer.selector=text.first", *private, *texts)
    cli("export", "--run", "models/a", "--out", "<b>mine")

    settings = avdialog.Run("<b>mine").settings
    assert settings.pretrained.instruction == "/no_think yes/no" and settings.dataset.columns.answer == "/a/b"
    assert settings.mixer.selector_options == {"text": "~/a/b", "file": "text.py"}
    for path in Path("<b>mine").rglob("*.*"):
        assert workspace.name.encode() not in path.read_bytes(), path
    card = Path("<b>mine/README.md").read_text()
    assert "# \\<b\\>mine" in card and "but none of its weights" in card


def test_a_trusted_export_finds_its_plugin_in_its_own_folder(cli):
    Path("inside.py").write_text(Path(stateful.__file__).read_text())
    cli("train", "--tag", "a", *TINY, "mixer.gnn=inside.UnseededGnn")
    cli("evaluate", *VAL)
    cli("export", "--run", "models/a", "--out", "shared")
    shutil.move("inside.py", "shared")
    del sys.modules["inside"]
    cli("evaluate", "--run", "shared", "--trust-code", *VAL, "--out", "out")
    assert read("out/scores.json")["gen_loss"] == read("models/a/val/scores.json")["gen_loss"]


def test_latex_keeps_every_name_text():
    drawn = render(Table(["a ⟦ b"], [["[x] 5% {\\} ⟧"]], {(0, 0)}), "latex")
    assert "a ⟦ b" in drawn and r"\textbf{{}[x] 5\% \{\textbackslash{}\} ⟧}" in drawn


def test_a_run_is_tested_on_another_benchmark(cli, trained, ideas):
    Path("quiz.txt").write_text("TE0000|is it red ?|yes\nTE0001|is it red ?|no\nTE0002|is it red ?|no")
    cli("evaluate", "--no-report", "--out", "out", "dataset.reader=ideas.Quiz", "dataset.test=quiz.txt")
    majority = read("out/scores.json")["floor"]
    assert (majority["from"], majority["score"]) == ("references", pytest.approx(2 / 3))


def test_evaluate_says_how_many_answers_were_cut_off(cli, trained):
    assert "cut off" not in cli("evaluate", *VAL, "decode.max_length=40").err
    printed = cli("evaluate", *VAL, "--json", "decode.max_length=2")
    cut = json.loads(printed.out)["truncated"]
    assert cut > 10 and f"{cut} of 24 answers were cut off at decode.max_length = 2" in printed.err
