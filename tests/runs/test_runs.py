"""Keeping track of many runs, and sharing one."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from avdialog import Run, UserError, score
from avdialog.cli.main import run
from avdialog.files.atomic import locked
from tests.helpers import QUICK, TRAIN_FILE, at_step, logged, read, write
from tests.test_offline import Hub

pytestmark = pytest.mark.usefixtures("ideas")

REFERENCES = "data/raw/test_set4DSTC7-AVSD_multiref.json"
SHORT = [*QUICK, "train.max_steps=2", "dataset.max_val_examples=8", "train.samples=0"]


def test_runs_are_listed_with_what_differs(cli, monkeypatch):
    cli("train", "--tag", "a", *SHORT)
    cli("evaluate", "--no-meteor")
    at_step(monkeypatch, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run(["train", "--tag", "=b", *SHORT, "top_k=2"]) == 143
    stopped, finished = json.loads(cli("runs", "--json").out)
    assert stopped == {
        "run": "models/=b",
        "state": "stopped",
        "step": 1,
        "steps": 2,
        "best": {},
        "scores": {},
        "settings": {"mixer.top_k": 2},
    }
    assert finished["best"] == {"gen_loss": logged("a")[-1]["val/gen_loss"]} and finished["state"] == "finished"
    assert finished["scores"] == {"dstc7": {"CIDEr": read("models/a/dstc7/scores.json")["scores"]["CIDEr"]}}
    with locked(Path("models/=b"), wait=False):
        rows = list(csv.DictReader(cli("runs", "--csv").out.splitlines()))
    assert [(row["state"], row["mixer.top_k"]) for row in rows] == [("running", "2"), ("finished", "3")]
    assert "is not a run" in cli.refuses("runs", "data")

    cli("train", "--tag", "c", *SHORT, "top_k=4", "streams=null", "train.max_steps=1")
    everything = json.loads(cli("runs", "--json").out)[0]["settings"]
    shown = {}
    for width in (40, 160, 100_000):
        monkeypatch.setenv("COLUMNS", str(width))
        header, *lines = cli("runs").out.splitlines()
        shown[width] = [name for name in header.split() if name in everything]
        assert not shown[width] or max(map(len, [header, *lines])) <= width
        hidden = len(everything) - len(shown[width])
        assert lines[-1].startswith(f"There is no room for {hidden} differing") == (hidden > 0)
    assert shown[160][:2] == ["mixer.top_k", "train.max_steps"]
    assert 0 == len(shown[40]) < len(shown[160]) < len(shown[100_000]) == len(everything)


def test_a_presets_name_stands_for_its_only_run(cli):
    first = cli("train", *SHORT).out.strip()
    assert f"Using {first}" in cli("evaluate", "--run", "models/mixer", "--split", "val", "--no-meteor").err
    second = cli("train", *SHORT, "seed=2").out.strip()
    refusal = cli.refuses("evaluate", "--run", "models/mixer")
    assert first in refusal and second in refusal


def test_a_run_from_the_hub_cannot_bring_held_out_videos(trained, cli, monkeypatch):
    cli("export", "--run", trained, "--out", "shared")
    monkeypatch.setattr("avdialog.runs.run.download_folder", lambda *_: Path("shared"))
    assert "held-out videos" in cli.refuses("train", *SHORT, "train.init_from=lab/tiny", "dataset.holdout=2")


@pytest.mark.slow
def test_compare_and_table_take_runs(trained, cli):
    for seed in (1, 2):
        cli("train", "--tag", f"short-{seed}", *SHORT, f"seed={seed}", "dataset.max_val_examples=null")
    assert "do not share any evaluation" in cli.refuses("table")
    scores = {}
    for tag, right in (("short-1", 2), ("short-2", 5), ("small", 9)):
        cli("evaluate", "--run", f"models/{tag}", "--no-meteor")
        answers = read(path := f"models/{tag}/dstc7/answers.json")  # runs this short get none right by themselves
        truth = {item.video: item.references[0] for item in score(path, REFERENCES, meteor=False).items}
        for ours in answers["dialogs"][:right]:
            ours["dialog"][-1]["answer"] = truth[ours["image_id"]]
        scores[tag] = score(write(path, answers), REFERENCES, meteor=False).scores["ROUGE_L"]
    systems = json.loads(cli("compare", "models/short-1", "models/small", "--no-meteor", "--json").out)["systems"]
    assert {name: system["scores"]["ROUGE_L"] for name, system in systems.items()} == {
        t: scores[t] for t in ("short-1", "small")
    }

    table = cli("table", "--metric", "ROUGE_L", "--format", "latex").out
    _, short, small = (" ".join(line.split()) for line in table.splitlines() if "&" in line)
    assert short.startswith(f"short (2 seeds) & {50 * (scores['short-1'] + scores['short-2']):.1f} [")
    assert small.startswith(f"small & \\textbf{{{100 * scores['small']:.1f} [")

    for tag in ("short-1", "small"):
        cli("evaluate", "--run", f"models/{tag}", "--no-meteor", "--split", "val")
    assert "Choose one with --on: dstc7, val" in cli.refuses("compare", "models/short-1", "models/small")
    assert "val Exact" in cli("table", "models/short-1", "models/small", "--metric", "Exact").out
    assert "Did you mean Exact? They have BLEU-1, " in cli.refuses("table", "--metric", "exact")
    assert cli("table", "--metric", "BLEU-4").out == cli("table", "--metric", "Bleu_4").out


def test_a_comparison_keeps_an_evaluations_caveats(cli, monkeypatch):
    at_step(monkeypatch, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    run(["train", "--tag", "a", *SHORT])
    cli("evaluate", "--no-meteor")
    by_file = "compare", "models/a/dstc7/answers.json", "--references", "data/raw/test_set4DSTC7-AVSD_multiref.json"
    assert "|unfinished|" in cli("table").out and "|unfinished|" in cli(*by_file, "--no-meteor").out


def test_an_export_answers_alike_and_holds_nothing_of_the_machine(workspace, cli):
    paths = [
        f"{key}={workspace / path}"
        for key, path in [("backbone.name", "backbone"), ("dataset.train", TRAIN_FILE), ("processed", "p")]
    ]
    paths.append(f"streams.sam.path={workspace / 'data/features/sam'}")
    cli("train", "--tag", "a", *SHORT, *paths, "losses.probe=ideas.Probe", "callbacks.mean=ideas.RunningMean")
    cli("evaluate", "--no-meteor")
    cli("export", "--run", "models/a", "--out", "shared")
    files = [path for path in Path("shared").rglob("*") if path.is_file()]
    assert not any(
        word in path.read_bytes() for path in files for word in (os.fsencode(workspace.parent), b"ideas", b"optimizer/")
    )
    card = Path("shared/README.md").read_text()
    assert (
        read("models/a/dstc7/scores.json")["signature"] in card
        and "train\\_set4DSTC7" in card
        and "avdialog chat" in card
    )
    assert "after step 2" in card and "own: probe" in card and "--video VIDEO_NAME --features" in card
    assert Run("shared").settings.streams["sam"].path == "{features}/sam"
    shutil.rmtree("backbone")
    cli("evaluate", "--run", "shared", "--no-meteor")
    assert read("shared/dstc7/answers.json") == read("models/a/dstc7/answers.json")
    assert "already exists" in cli.refuses("export", "--run", "models/a", "--out", "shared")


@pytest.mark.parametrize("setting", ["mixer.selector=named.shifted", "dataset.transform=named.same"])
def test_an_export_imports_no_code_unless_it_is_trusted(cli, setting):
    Path("named.py").write_text("from ideas import shifted\nsame = lambda dialog: dialog\nopen('imported', 'w')\n")
    sys.modules.pop("named", None)
    cli("train", "--tag", "a", *SHORT, setting)
    cli("export", "--run", "models/a", "--out", "shared")
    del sys.modules["named"]
    Path("imported").unlink()
    chat = "chat", "--video", "TE0000", "--features", "data/features", "--question", "what ?"
    (package,) = Path("shared").glob("code_*")
    for command in (["evaluate"], chat):
        assert f"{setting.replace('=', f' = {package.name}.')}. If you trust it" in cli.refuses(
            *command, "--run", "shared"
        )
    assert "--trust-code" in cli.refuses("train", "--continue-from", "shared")
    with pytest.raises(UserError, match="names code"):
        Run("shared").load()
    assert "exported" in cli("runs", "shared").out and not Path("imported").exists()
    cli("evaluate", "--run", "shared", "--trust-code", "--no-meteor")
    assert Path("imported").exists() and "--trust-code" in Path("shared/README.md").read_text()


@pytest.mark.slow
def test_a_run_is_opened_by_its_name_on_the_hub(trained, cli, tmp_path):
    cli("export", "--run", trained, "--out", "shared")
    cli("evaluate", "--no-meteor")
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Exports", (Hub,), {"folder": Path("shared")})) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        command = [sys.executable, "-m", "avdialog", "evaluate", "--run", "lab/tiny", "--no-meteor"]
        subprocess.run(command, env=environment, check=True, timeout=300)
        server.shutdown()
    assert read("models/lab--tiny/dstc7/answers.json") == read("models/small/dstc7/answers.json")


def test_a_table_says_which_setting_keeps_a_run_out_of_a_column_and_how_it_gets_in(trained, cli):
    cli("train", "--tag", "other", *SHORT)
    cli("evaluate", "--run", trained, "--no-meteor", "--no-report")
    changed = "--run", "models/other", "--no-meteor", "--no-report", "decode.beams=1"
    cli("evaluate", *changed)
    assert "(with another decode.beams)" in cli.refuses("table", "--on", "dstc7")
    cli("evaluate", *changed, "--out", "models/other/dstc7")
    assert [line.split()[0] for line in cli("table", "--on", "dstc7").out.splitlines()[1:3]] == ["other", "small"]
