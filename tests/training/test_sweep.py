"""A sweep trains each combination once, evaluates it, and ends in the ordinary table."""

import csv
import io
import logging
import threading
from pathlib import Path

import pytest

import avdialog
from avdialog import Run, UserError
from avdialog.cli.sweep import varied_values
from avdialog.errors import Interrupted
from avdialog.files.atomic import locked
from avdialog.scoring.scored import Metric
from avdialog.scoring.statistics import mean_of
from avdialog.training import sweep as sweeping
from avdialog.training.grid import Grid
from avdialog.training.sweep import SweepError, Work, sweep
from tests.config.notebooks import Notebook
from tests.helpers import TRAIN_FILE, read, write
from tests.runs.test_carried_code import MODULE

pytestmark = pytest.mark.usefixtures("workspace")

TINY = ["wandb.mode=disabled", "train.effective_batch=8", "train.max_steps=1", "train.samples=0"]
TINY += ["dataset.max_val_examples=8", "decode.max_length=3"]


def planned(vary, overrides=(), seeds=(), tag=None):
    runs = Grid("mixer", vary, seeds, overrides, None, None, tag).runs()
    return {run.tag: len(run.combinations) for run in runs}


def test_values_keep_the_commas_in_their_brackets_and_quotes():
    flags = [
        "optim.lr=1e-4, 3e-4",
        "optim.betas=[0.9,0.99],[0.8,0.9]",
        'pretrained.instruction="a, \\"b,",c',
        "a.b={x=1,y=2},null",
    ]
    assert varied_values(flags) == {
        "optim.lr": [1e-4, 3e-4],
        "optim.betas": [[0.9, 0.99], [0.8, 0.9]],
        "pretrained.instruction": ['a, "b,', "c"],
        "a.b": [{"x": 1, "y": 2}, None],
    }


def test_a_setting_that_only_changes_answers_trains_once():
    vary = {"decode.history": ["gold", "own"], "top_k": [2, 3], "decode.beams": [1, 2]}
    assert planned(vary, seeds=[1]) == {"mixer-mixer.top_k=2-seed=1": 4, "mixer-mixer.top_k=3-seed=1": 4}
    assert planned({"decode.max_length": [4, 8]}) == planned({"dataset.dstc": [7, 8]}) == {"mixer": 2}


def test_a_way_of_decoding_that_training_reads_trains_again():
    assert len(planned({"decode.choices": ["letter", "likelihood"]})) == 2
    assert len(planned({"decode.max_length": [4, 8]}, ["train.objective=grpo", "rewards.a=CIDEr"])) == 2
    assert planned({}, {"train.select_by": "CIDEr", "decode.beams": 2}) == {
        "mixer-decode.beams=2-train.select_by=CIDEr": 1
    }


def test_another_test_file_or_more_workers_find_the_same_runs():
    later = ["train.epochs=2", "dataset.test=other.json", "train.workers=2", "decode.batch_size=5"]
    assert planned({}, later, [1]) == planned({"seed": [1]}, later[:1]) == {"mixer-train.epochs=2-seed=1": 1}
    assert list(planned({"model": ["mixer", "mixer_knn"]}, later, tag="t")) == ["t-mixer", "t-mixer_knn"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "optim.lr=1e-4,-1"], "With optim.lr=-1: "),
        (["--vary", "optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["--vary", "mixer.kind=mst,nnoe"], "With mixer.kind=nnoe: "),
        (["--vary", "losses.mine=null,nowhere.loss"], "cannot be imported"),
        (["--vary", "optim.lr=1e-4,0.0001"], "differ in nothing"),
        (["--vary", "train.workers=0,2"], "differ in nothing"),
        (["--vary", "optim.lr=1,2", "optim.lr=3"], "optim.lr is varied"),
        (["--vary", "optim.lr=1", "--vary", "optim.lr=2"], "given twice"),
        (["--vary", "optim.lr"], "a setting and its values"),
        (["--vary", "dataset.dstc=7,8"], "give --split test"),
        (["--seeds", "1", "2", "seed=3"], "seed is varied"),
        (["--seeds", "one"], "whole numbers"),
        (["--metric", "CIDER"], "no metric CIDER. Did you mean"),
        (["--job", "3/2"], "no job 3 of 2"),
        (["dataset.val=null"], "dataset.holdout"),
    ],
)
def test_a_mistake_is_found_before_anything_is_trained(cli, arguments, message):
    assert message in cli.refuses("sweep", *arguments)
    assert not list(Path("models").glob("*/"))


def test_one_value_is_a_list_of_one_and_no_value_is_refused():
    assert planned({"mixer.kind": "none"}, seeds=2) == {"mixer-mixer.kind=none-seed=2": 1}
    with pytest.raises(UserError, match="must be a list"):
        sweep("mixer", {"mixer.kind": []})


def test_a_fixed_way_of_decoding_is_the_runs_own_and_a_varied_one_is_not():
    (run,) = Grid("mixer", {"decode.beams": [2, 3]}, (), {"decode.max_length": 8}, None, None, None).runs()
    assert run.settings == avdialog.load_settings("mixer", {"decode.max_length": 8})
    assert run.tag == "mixer-decode.max_length=8"
    assert [each.settings.decode.beams for each in run.combinations] == [2, 3]


def test_real_metrics_and_the_parts_of_ones_own_pass_the_early_check():
    runs = Grid("mixer", {}, (), ["metrics.mine=ideas.mine"], None, None, None).runs()
    sweeping._check_metrics(["BLEU-4", "ROUGE_L", "mine", "mine_recall", "mine recall"], runs, "val")
    with pytest.raises(UserError, match="no metric miner"):
        sweeping._check_metrics(["miner"], runs, "val")


def test_jobs_share_out_every_run_once(monkeypatch):
    done = []
    monkeypatch.setattr(Work, "_train_and_evaluate", lambda _, run, title: done.append(run.settings.seed))
    for first in (0, 1):
        for index in range(first, first + 3):
            assert sweep("mixer", seeds=range(7), job=(index, 3)) is None
    assert sorted(done[:7]) == sorted(done[7:]) == list(range(7))


def test_a_run_that_another_copy_has_comes_last(monkeypatch):
    runs = Grid("mixer", {}, [1, 2, 3], (), None, None, None).runs()
    done = []
    others_are_done = threading.Event()

    def note(_, run, title):
        done.append(run.settings.seed)
        if len(done) == 2:
            others_are_done.set()

    monkeypatch.setattr(Work, "_train_and_evaluate", note)
    copy = threading.Thread(target=Work("val", ()).do, args=[runs], daemon=True)
    with locked(sweeping._claim(runs[0]), wait=False):
        copy.start()
        assert others_are_done.wait(60) and done == [2, 3]
    copy.join(60)
    assert done == [2, 3, 1]


def test_a_signal_stops_the_whole_sweep(monkeypatch):
    def interrupted(*_):
        raise Interrupted("Saved.", 15)

    monkeypatch.setattr(sweeping, "train", interrupted)
    with pytest.raises(Interrupted):
        sweep("mixer", seeds=[1, 2])


@pytest.mark.slow
def test_a_sweep_keeps_what_it_has_done_and_ends_in_the_ordinary_table(cli, monkeypatch):
    vary = {"mixer.kind": ["mst", "none"], "decode.beams": [1, 2]}
    train = sweeping.train

    def failing(settings, *more):
        if (settings.mixer.kind, settings.seed) == ("mst", 2):
            raise RuntimeError("out of luck")
        return train(settings, *more)

    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "train", failing)
        patch.setattr(logging.getLogger("avdialog"), "handlers", [])
        with pytest.raises(SweepError, match=r"2 of 8 combinations failed(.|\n)*mst-seed=2: RuntimeError") as failed:
            sweep("mixer", vary, seeds=[1, 2], overrides=TINY, tag="s")
    assert [each["runs"] for column in failed.value.table.results.values() for each in column["systems"].values()] == [
        1,
        1,
        2,
        2,
    ]

    Path("models/s-mixer.kind=none-seed=1/last.safetensors").unlink()
    written = {path: path.stat().st_mtime_ns for path in Path("models").glob("s-*/**/*.*")}
    command = "sweep", "--tag", "s", "--vary", "mixer.kind=mst,none", "--vary", "decode.beams=1,2", "--seeds", "1", "2"
    printed = cli(*command, *TINY, "--format", "csv", "--metric", "ROUGE-L")
    assert printed.err.count("Training models") == 1
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    records = [each for each in csv.DictReader(io.StringIO(printed.out)) if each["source"] == "measured"]
    assert [(each["system"], each["mixer.kind"], each["decode.beams"]) for each in records] == [
        ("s", kind, beams) for kind in ("mst", "none") for beams in "12"
    ]
    evaluations = [read(path) for path in Path("models").glob("*none*/*/scores.json")]
    with_two_beams = [
        each["scores"]["ROUGE_L"] for each in evaluations if each["changed_settings"].get("decode.beams") == 2
    ]
    assert float(records[3]["val ROUGE-L"]) == pytest.approx(50 * sum(with_two_beams), abs=1e-3)
    assert {each["split"] for each in evaluations} == {"val"} and len(evaluations) == 4
    assert Run("models/s-mixer.kind=none-seed=2").settings.seed == 2
    ordinary = avdialog.table(metrics=["ROUGE-L"], settings=list(vary))
    assert sorted(ordinary.render("csv").splitlines()) == sorted(printed.out.splitlines())
    refusal = cli.refuses(*command, *TINY, "train.epochs=3")
    assert "train.epochs was" in refusal and "another --tag" in refusal and "such as s-2" in refusal


@pytest.mark.slow
def test_a_finished_run_is_tested_on_the_file_that_its_benchmark_names_now(monkeypatch):
    def asked_videos(test):
        Path("config/mine.conf").write_text(
            f'mine.dataset {{ train = "{TRAIN_FILE}", holdout = 0.2, test = "{test}" }}'
        )
        vary = {"modules.shift": [notebook.names["Shift"]]}
        made = sweep("mixer", vary, overrides=TINY, benchmark="mine", split="test")
        (row,) = made.rows.values()
        assert (row.label.name, str(row.values["modules.shift.path"])) == ("mixer", "Shift")
        return {reply.video for reply in row.entries[0].evaluation.details().asked}

    notebook = Notebook(monkeypatch)
    notebook(MODULE)
    dialogs = read("data/raw/valid_set4DSTC7-AVSD.json")["dialogs"]
    for name, dialog in zip(("a.json", "b.json"), dialogs, strict=False):
        assert asked_videos(write(name, {"dialogs": [dialog]})) == {dialog["image_id"]}
    assert len(avdialog.list_runs()) == 1


def test_test_sets_that_are_varied_are_columns_of_one_row():
    made = sweep("mixer", {"dataset.dstc": [7, 8]}, overrides=TINY, split="test", tag="a", errors="none")
    header, row = csv.reader(io.StringIO(made.render("csv")))
    assert list(made.results) == ["dstc7", "dstc8"] and "dstc" not in header and row[0] == "a"


def test_a_judges_score_is_shown_unless_metrics_are_named():
    judge = Metric(lambda items: {"Correct": mean_of([1.0] * len(items))}, "judge:made-up")
    assert sweep("mixer", overrides=TINY, judges=judge).metrics == {"val": ["CIDEr", "Correct"]}
    assert sweep("mixer", overrides=TINY, judges=judge, metrics="Exact").metrics == {"val": ["Exact"]}


def test_answering_in_another_way_under_one_tag_is_not_sent_to_train_again(monkeypatch):
    sweep("mixer", overrides=TINY, tag="a")
    monkeypatch.setattr(sweeping, "train", None)
    with pytest.raises(UserError, match=r"another decode\.history\. .* among the varied settings"):
        sweep("mixer", overrides=[*TINY, "decode.history=own"], tag="a")
    assert list(sweep("mixer", {"decode.history": "own"}, overrides=TINY, tag="a").results) == ["val-own"]
