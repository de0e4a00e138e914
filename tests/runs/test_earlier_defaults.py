"""A stored run keeps the defaults that it began with."""

import gzip
import json
import os
import re
import signal
from pathlib import Path

import pytest

import avdialog
from avdialog import Run
from avdialog.cli.main import run
from avdialog.config.hocon import Layer
from avdialog.config.load import resolve
from avdialog.config.scopes import Scope, diff
from avdialog.migrate import NO_REWARD, as_in_format, as_it_began
from tests.helpers import ROOT, at_step, last, read, same_weights, write

PRESET = """own {
  backbone { name = "backbone", pretrained = false }
  streams = null
  train { effective_batch = 4, max_steps = 3, samples = 0, precision = float32 }
  wandb.mode = disabled
}"""
EARLIER_DEFAULTS = [
    "input={alignment = shortest, history = 3, max_length = 256}",
    "decode={beams = 5, max_length = 20, length_reward = 0.3}",
    *("train.select_by=gen_loss", "dataset.test_turns=last"),
]
GRPO = ["train.objective=grpo", "rewards.r=ROUGE_L", "grpo.group_size=2"]


@pytest.fixture(autouse=True)
def preset(workspace):
    Path("config/own.conf").write_text(PRESET)


def as_format(version, tag):
    folder = Path("models", tag)
    record = read(folder / "run.json")
    kept = {key: record[key] for key in ("format", "settings", "versions", "git_commit", "origins", "saw_captions")}
    write(folder / "run.json", kept | {"version": version})
    (folder / "seen_videos.json").unlink()


@pytest.mark.parametrize("more", [[], GRPO])
def test_the_command_that_began_a_stopped_run_resumes_it(cli, monkeypatch, more):
    command = "train", "--model", "own", *more
    cli(*command, "--tag", "whole", *EARLIER_DEFAULTS)
    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run([*command, "--tag", "stopped", *EARLIER_DEFAULTS]) == 143
    assert "input.history was 3" in cli.refuses(*command, "--tag", "stopped")  # today's run was given those values

    as_format(3, "stopped")
    assert "input.history was 3" in cli.refuses(*command, "--tag", "stopped", "input.history=null")
    assert "after step 2" in cli(*command, "--tag", "stopped").err
    assert same_weights(last("stopped"), last("whole"))
    assert Run("models/stopped").settings.decode == Run("models/whole").settings.decode
    assert Run("models/stopped").checkpoints == ["best", "last"]


def test_a_stored_run_with_no_length_reward_keeps_the_published_search(cli):
    command = "train", "--model", "own", "--tag", "a", *EARLIER_DEFAULTS, "decode.length_reward=0"
    cli(*command)
    as_format(3, "a")
    assert Run("models/a").settings.decode.length_reward == NO_REWARD
    assert "is finished" in cli(*command).err


@pytest.mark.parametrize("objective", [GRPO, ["train.objective=dpo"]])
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.slow
def test_rewards_and_preferences_keep_their_last_checkpoint(cli, objective, is_stored):
    quick = "train.max_steps=2", "train.validate_every=1", "decode.max_length=4", "train.effective_batch=4"
    cli("train", "--tag", "a", *quick, "wandb.mode=disabled", *(["train.select_by=gen_loss"] if is_stored else []))
    if is_stored:
        as_format(3, "a")
    cli("train", "--continue-from", "models/a", "--tag", "b", *objective)
    assert Run("models/b").checkpoints == ["last"]
    assert avdialog.evaluate("models/b", split="val", meteor=False, report=False)[1]["checkpoint"] == "last"
    refusal = cli.refuses("train", "--continue-from", "models/a", "--tag", "c", *objective, "train.patience=1")
    assert "train.patience needs train.select_by" in refusal


def test_a_stored_run_reads_its_own_doubtful_table_as_it_did_and_no_other(cli, monkeypatch):
    for name in ("train", "test", "other"):
        write(f"{name}.json", [{"video": name, "question": "which ?", "options": ["a", "b", "c"], "answer": 1}])
    tables = "dataset={reader = table, train = train.json, val = null, test = test.json}"
    command = "train", "--model", "own", "--tag", "a", tables
    assert "answer_style" in cli.refuses(*command)
    assert "cannot be chosen" in cli.refuses(*command, "dataset.guess=true")
    monkeypatch.setattr("avdialog.training.loop.refuse_stored_only", lambda _: None)  # to make such a run
    cli(*command, "dataset.guess=true")
    description = read("models/a/run.json")
    del description["settings"]["dataset"]["guess"]
    write("models/a/run.json", description)
    as_format(3, "a")
    assert "is finished" in cli(*command).err
    cli("evaluate", "--no-report")
    assert "answer_style" in cli.refuses("evaluate", "dataset.test=other.json")
    assert "answer_style" in cli.refuses("train", "--continue-from", "models/a")


def test_what_is_new_about_a_stored_run_gets_todays_defaults(cli):
    for name, edition in {"own": 7, "other": 8}.items():
        dialogs = read(f"data/raw/test_set4DSTC{edition}-AVSD.json")["dialogs"][:1]
        turns = [{"question": f"what is {place} ?", "answer": "red"} for place in ("first", "last")]
        write(f"{name}.json", {"dialogs": [dialogs[0] | {"dialog": turns}]})
    unpublished = "input.alignment=per_stream", "train.max_steps=1"
    cli("train", "--model", "own", "--tag", "a", *EARLIER_DEFAULTS, *unpublished, "dataset.test=own.json")
    as_format(3, "a")
    evaluate = "evaluate", "--run", "models/a", "--no-meteor", "--no-report"
    assert re.search(r"\|n:1\|.*\|last-turns-only\|", cli(*evaluate).out)
    assert "|n:2|" in cli(*evaluate, "dataset.test=other.json").out
    assert "|n:1|" in cli(*evaluate, "dataset.test=other.json", "dataset.test_turns=last").out
    cli("train", "--continue-from", "models/a", "--tag", "b")
    decode = Run("models/b").settings.decode
    assert (decode.length_reward, decode.max_length) == (0, None)


def test_each_released_preset_still_names_its_stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # away from the demo's presets
    released = json.loads(gzip.decompress((ROOT / "tests/stored/presets-0.3.0.json.gz").read_bytes()))
    assert len(released) > 30
    for name, settings in released.items():  # as run.json has them
        stored = as_in_format(resolve([Layer("run.json", settings)]), 3)
        today = avdialog.load_settings(name)
        assert diff(stored, as_it_began(today, stored, 3, given=()), Scope.ALL) == {}, name
        if name in ("mixer", "bart", "mixer_base", "mixer_dstc10", "mixer_official", "mixer_nextqa", "mixer_knn"):
            assert diff(stored, today, Scope.ALL) == {}, "the published recipe has changed"


def whole_and_stopped(cli, monkeypatch, command, version):
    """Train `whole`, and stop `old` after two steps, as a run in that format that names no columns. Give its record."""
    cli(*command, "--tag", "whole")
    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run([*command, "--tag", "old"]) == 143
    as_format(version, "old")
    record = read("models/old/run.json")
    record["settings"]["dataset"]["columns"] = {}
    write("models/old/run.json", record)
    return record


def test_a_stopped_run_of_format_2_goes_on_without_its_tables_options(cli, monkeypatch):
    rows = [{"question": f"what {n} ?", "type": "t", "options": ["red", "blue"], "answer": "B"} for n in range(9)]
    command = "train", "--model", "own", f"dataset={{reader = table, train = {write('t.json', rows)}, val = null}}"
    as_read_then = 'dataset.columns={options = "", id = "", type = ""}'
    record = whole_and_stopped(cli, monkeypatch, [*command, as_read_then], version=2)
    cli(*command, "--tag", "old")
    assert same_weights(last("old"), last("whole"))

    record["settings"]["dataset"] |= {"val": "t.json", "allow_overlap": True}
    write("models/old/run.json", record)
    evaluate = "evaluate", "--run", "models/old", "--split", "val", "--no-meteor", "--no-report", "decode.max_length=4"
    assert "choices:" not in cli(*evaluate).out
    assert "choices:letter" in cli(*evaluate, f"dataset.val={write('other.json', rows)}").out


@pytest.mark.slow
def test_a_stopped_run_goes_on_without_its_tables_times(cli, monkeypatch):
    rows = [{"question": f"what {n} ?", "answer": "red", "time": n, "start_frame": 0} for n in range(9)]
    tables = f"dataset={{reader = table, train = {write('t.json', rows)}, val = null, test = t.json}}"
    command = "train", "--model", "own", tables, "dataset.allow_overlap=true"
    as_read_then = 'dataset.columns={time = "", start = "", end = ""}'
    whole_and_stopped(cli, monkeypatch, [*command, as_read_then], version=3)
    assert "after step 2" in cli(*command, "--tag", "old").err
    assert same_weights(last("old"), last("whole"))

    evaluate = "evaluate", "--run", "models/old", "--no-meteor", "--no-report", "decode.max_length=4"
    assert "|times-ignored|" in cli(*evaluate).out
    assert "start_frame counts frames" in cli.refuses(*evaluate, f"dataset.test={write('other.json', rows)}")
    assert "start_frame counts frames" in cli.refuses("train", "--continue-from", "models/old")
