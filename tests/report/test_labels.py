"""Rows and columns have short labels that tell them apart, and settings can have columns. Nothing here trains."""

import csv
import io
import shutil
from pathlib import Path

import pytest

import avdialog
from avdialog import Run, UserError, change_settings, load_settings
from avdialog.files.formats import fingerprint
from avdialog.runs.evaluations import named_run
from avdialog.runs.names import default_tag
from avdialog.runs.run import write_with_experiment
from tests.helpers import ROOT, write
from tests.report.made_up import evaluation, rows_of
from tests.report.test_by_group import cells, everything, the_first_turn

LONG = "Answer in one short sentence, and say nothing of what you cannot see or hear."


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with(*overrides, tag=None):
    """A finished run under its default name, which no model has to be trained for."""
    stored = ROOT / "tests/stored/0.3.0/models/finished"
    record = Run(stored).record
    record.settings = change_settings(record.settings, overrides)
    folder = Path("models", tag or default_tag("mixer", overrides, record.settings))
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns("val"))
    write_with_experiment(folder, record)
    return folder


def evaluated(run, changes=None, is_right=everything, **facts):
    name = f"val-{fingerprint(changes, 6)}" if changes else "val"
    facts |= {"changed_settings": changes or {}, "seed": Run(run).settings.seed}
    return evaluation(run / name, is_right, pretrained=None, weights=None, checkpoint="best", **facts)


def baseline(folder, asked_with, changes=None, **facts):
    facts = {"changed_settings": asked_with | (changes or {}), "pretrained": "org/m", "weights": "w"} | facts
    return evaluation(f"models/pretrained-m/{folder}", everything, asked_with=asked_with, **facts)


def printed(*places, **options):
    made = avdialog.table(places, metrics=["Exact"], errors="none", **options)
    return cells(made.render()), "\n".join(made.notes)


def test_a_default_name_spells_out_its_overrides_and_two_commands_get_two():
    def tag(*overrides):
        return default_tag("mixer", overrides, load_settings("mixer"))

    assert tag() == "mixer"
    assert tag("seed=1", "train.epochs=2", "optim.lr=3e-4") == "mixer-optim.lr=0.0003-train.epochs=2-seed=1"
    assert tag("random_seed=1") == tag("seed=1", "runs=elsewhere") == "mixer-seed=1"
    values = ["1", '"1"', "null", '"null"', "a/b", "b/b", "a-c=d", "[1]", "x" * 300, "x" * 301]
    tags = {tag(f"losses.a.option={value}") for value in values}
    assert len(tags) == len(values) and all(len(each) < 40 and "/" not in each for each in tags)


def test_a_run_is_found_under_the_name_that_an_earlier_release_gave_it():
    overrides = ["optim.lr=0.5", "optim.backbone_lr=0.25", "optim.min_lr=0.125"]
    old = run_with(*overrides, tag="mixer-baf023")
    assert default_tag("mixer", overrides, Run(old).settings) == "mixer-baf023"


def test_a_presets_name_stands_for_a_run_with_spelled_out_overrides():
    folder = run_with("optim.lr=0.5", "dataset.test=a/b.json", "seed=1")
    assert named_run(Path("models/mixer")).folder == folder


def test_rows_of_one_preset_are_told_apart_by_their_settings():
    for rate in ("1e-4", "3e-4"):
        for seed in (42, 43):
            evaluated(run_with(f"optim.lr={rate}", f"seed={seed}", "wandb.mode=disabled"))
    for seed in (42, 43):
        evaluated(run_with("mixer.top_k=1", f"seed={seed}", tag=f"ours-{seed}"))
    lines, _ = printed()
    assert [line[0] for line in lines[1:]] == [
        "mixer (lr=0.0001, 2 seeds)",
        "mixer (lr=0.0003, 2 seeds)",
        "ours (2 seeds)",
    ]
    lines, _ = printed(*sorted(Path("models").glob("mixer*")), settings=["all"])
    assert lines == [
        ["system", "lr", "val Exact"],
        *(["mixer (2 seeds)", rate, "100.0"] for rate in ("0.0001", "0.0003")),
    ]


def test_a_benchmark_is_in_a_label_only_where_runs_differ_in_it():
    for preset, top_k in (("mixer", 1), ("other", 2)):
        evaluated(run_with("dataset.name=mine", f"mixer.top_k={top_k}", tag=f"{preset}-mine-seed=1"))
    assert [line[0] for line in printed()[0][1:]] == ["mixer", "other"]
    evaluated(run_with(tag="mixer"))
    assert [line[0] for line in printed()[0][1:]] == ["mixer", "mixer-mine", "other-mine"]


def test_a_tag_that_only_looks_like_an_override_stays_whole():
    for top_k in (1, 2):
        evaluated(run_with(f"mixer.top_k={top_k}", tag=f"ours-k={top_k}"))
    assert [line[0] for line in printed()[0][1:]] == ["ours-k=1", "ours-k=2"]


def test_nothing_is_bold_where_all_tie():
    for top_k in (1, 2):
        evaluated(run_with(f"mixer.top_k={top_k}"))
    assert "textbf" not in avdialog.table(metrics=["Exact"]).render("latex")
    evaluated(run_with("mixer.top_k=3"), is_right=the_first_turn)
    assert avdialog.table(metrics=["Exact"]).render("latex").count("textbf") == 2


def test_hashed_names_are_told_apart_by_what_differs():
    evaluated(run_with(tag="mixer-aaaaa1"))
    evaluated(run_with("streams.vggish=null", tag="mixer-aaaaa2"))
    lines, notes = printed()
    assert [line[0] for line in lines[1:]] == ["mixer (streams.vggish=yes)", "mixer (streams.vggish=none)"]
    assert "mixer (streams.vggish=none): models/mixer-aaaaa2" in notes


def test_a_changed_evaluation_is_a_column_or_with_its_setting_a_row():
    run = run_with("decode.beams=1", tag="a")
    evaluated(run)
    changed = evaluated(run, {"decode.beams": 5}, the_first_turn)
    assert printed()[0] == [["system", "val Exact", "val (beams=5) Exact"], ["a", "100.0", "33.3"]]
    for name in (changed.name, "val (beams=5)"):
        assert printed(on=[name])[0] == printed(changed)[0] == [["system", "val (beams=5) Exact"], ["a", "33.3"]]
    rows = [["system", "beams", "val Exact"], ["a", "1", "100.0"], ["a", "5", "33.3"]]
    assert printed(settings=["decode.beams"])[0] == printed(settings=["all"], on=["val"])[0] == rows
    with pytest.raises(UserError, match=r"Did you mean decode\.beams"):
        printed(settings=["decode.beam"])


def test_every_format_has_the_settings_and_names_on_the_left():
    for kind in ("mst", "none"):
        evaluated(run_with(f"mixer.kind={kind}"))
    made = avdialog.table(settings=["mixer.kind"], by="type", metrics=["Exact"])
    assert r"\begin{tabular}{lllrr}" in made.render("latex")
    assert made.render("markdown").splitlines()[1].count("|:-") == 3
    in_a_notebook = made._repr_markdown_()
    assert in_a_notebook.startswith(made.render("markdown")) and r"\|n:" in in_a_notebook
    records = list(csv.DictReader(io.StringIO(made.render("csv"))))
    assert [list(each.values())[:5] for each in records[:2]] == [
        ["mixer", kind, "heard", "24", "measured"] for kind in ("mst", "none")
    ]
    compared = avdialog.compare(sorted(Path("models").glob("mixer*")), meteor=False, by="type")
    assert r"\begin{tabular}{llr" in compared.render("latex")


def test_long_settings_go_into_the_notes():
    baseline("val-aaaaaa", {"pretrained.instruction": LONG, "pretrained.frames": 8})
    baseline("val-bbbbbb", {"pretrained.instruction": LONG, "pretrained.frames": 16})
    lines, notes = printed()
    assert [line[0] for line in lines[1:]] == ["m (frames=8)", "m (frames=16)"] and LONG in notes
    baseline("val-cccccc", {"pretrained.instruction": "Be brief.", "pretrained.frames": 16})
    lines, notes = printed()
    labels = ["m (instruction=Be brief., frames=16)", "m (variant 1)", "m (variant 2)"]
    assert sorted(line[0] for line in lines[1:]) == labels
    assert f'models/pretrained-m/val-bbbbbb, with pretrained.instruction="{LONG}", pretrained.frames=16' in notes
    lines, notes = printed(settings=["pretrained.instruction", "pretrained.frames"])
    assert ["m", "Be brief.", "16", "100.0"] in lines and f'{lines[1][1]}: pretrained.instruction="{LONG}"' in notes


def test_a_baseline_on_two_files_has_columns_named_by_them():
    baseline("two-aaaaaa", {}, {"dataset.test": "data/a.json"}, split="two")
    baseline("two-ee7faa", {}, {"dataset.test": "data/b.json"}, split="two", rows=rows_of(videos=5))
    assert printed()[0] == [["system", "two (test=a.json) Exact", "two (test=b.json) Exact"], ["m", "100.0", "100.0"]]


def test_a_baseline_on_one_file_as_two_splits_is_one_row():
    baseline("test-aaaaaa", {}, split="test")
    baseline("val-aaaaaa", {})
    assert printed()[0] == [["system", "test Exact", "val Exact"], ["m", "100.0", "100.0"]]


def test_windows_that_differ_in_a_column_are_shown():
    evaluated(run_with(tag="a"), marks=["window:60s"])
    assert printed()[0][0] == ["system", "val Exact"]
    baseline("val-aaaaaa", {}, marks=["window:all"])
    assert printed()[0] == [["system", "window", "val Exact"], ["a", "60s", "100.0"], ["m", "all", "100.0"]]


def test_a_shown_setting_that_changes_the_questions_splits_the_column():
    for videos in (6, 12):
        evaluated(run_with(f"dataset.holdout={videos}"), rows=rows_of(videos))
    header, *lines = printed(settings=["dataset.holdout"])[0]
    assert header[2:] == ["val (holdout=6) Exact", "val (holdout=12) Exact"] and all("–" in line for line in lines)
    with pytest.raises(UserError, match="different references"):
        printed()


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0.dev0"])
def test_a_run_and_its_export_are_one_row(release):
    from avdialog.report.export import export

    run = shutil.copytree(ROOT / "tests/stored" / release / "video/models/finished", Path("models/finished"))
    shutil.copytree(run / "val", export(Run(run), Path("models/shared")) / "val")
    assert list(avdialog.table().rows) == ["finished"]


def test_one_file_evaluated_as_two_splits_keeps_both():
    def answer(question):
        return "rain"

    overrides = {"dataset.reader": "table", "dataset.test": write("rows.json", rows_of()), "dataset.val": "rows.json"}
    for split in ("test", "val"):
        avdialog.evaluate(answer, split=split, overrides=overrides, meteor=False, report=False)
    assert printed()[0] == [["system", "test Exact", "val Exact"], [f"{__name__}.answer", "100.0", "100.0"]]


def test_two_seeds_get_a_note_and_three_do_not():
    for seed in range(3):
        evaluated(run_with(f"seed={seed}"))
        assert any("two seeds" in note for note in avdialog.table().notes) == (seed == 1)


def test_only_the_runs_that_lack_a_column_are_named():
    evaluated(run_with(tag="done"))
    run_with("seed=1", tag="abandoned")
    with pytest.raises(UserError, match="models/abandoned has none") as refusal:
        avdialog.table(on="val")
    assert "models/done" not in str(refusal.value)
    with pytest.raises(UserError, match="Only a shell expands"):
        avdialog.table("models/d*")
