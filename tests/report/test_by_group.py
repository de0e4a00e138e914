"""Tables and comparisons by turn and by type, and with both histories."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest

import avdialog
from avdialog.report.groups import groups_of
from avdialog.runs.evaluations import Evaluation
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.scored import Item, Scored
from tests.helpers import ROOT
from tests.report.made_up import evaluation, rows_of

EXACT = "--metric", "Exact"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(text):
    """The cells of a table's lines, without the notes under it."""
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines() if "  " in line]


def everything(video, turn):
    return True


def the_first_turn(video, turn):
    return turn == 1


def test_each_turn_has_its_score_its_count_and_its_own_dagger(cli):
    rows = rows_of(turns=11)
    rows = [row for row in rows if row["question"] != "who, 10?" or row["video"] in ("v0", "v1")]
    evaluation("poor/val", the_first_turn, rows)
    evaluation("good/val", everything, rows)
    printed = cli("table", "poor", "good", "--by", "turn", *EXACT).out
    header, *lines = cells(printed)
    assert header == ["system", "turn", "n", "val Exact"]
    assert [line[1] for line in lines[::2]] == [str(turn) for turn in range(1, 12)]
    assert [line[2] for line in lines[::2]] == ["12"] * 10 + ["2"]
    assert [line[3].split()[0] for line in lines[:4]] == ["100.0", "100.0", "0.0", "100.0"]
    assert [line[1] for line in lines if "†" in line[3]] == [str(turn) for turn in range(2, 11)]
    assert "fewer than 10 videos" in printed


def test_a_wide_table_has_the_same_cells_side_by_side_and_those_of_all_questions(cli):
    rows = rows_of(types=("all", "plain"))
    evaluation("poor/val", the_first_turn, rows)
    evaluation("good/val", everything, rows)
    table = "table", "poor", "good", *EXACT
    for by, titles in (("turn", ["turn 1", "turn 2", "turn 3", "all"]), ("type", ["all", "plain", "overall"])):
        header, *lines = cells(cli(*table, "--by", by, "--wide").out)
        assert header == ["system", *(f"{title} Exact" for title in titles)]
        long = cells(cli(*table, "--by", by).out)[1:]
        for line, (system, overall) in zip(lines, cells(cli(*table).out)[1:], strict=True):
            assert line == [system, *(each[3] for each in long if each[0] == system), overall]
    assert r"\textbf{100.0" in cli(*table, "--by", "type", "--wide", "--format", "latex").out
    records = list(csv.DictReader(io.StringIO(cli(*table, "--by", "turn", "--wide", "--format", "csv").out)))
    assert [float(each["turn 2 Exact"]) for each in records] == [0, 100]
    assert "needs --by" in cli.refuses(*table, "--wide")


def test_a_group_has_the_intervals_that_its_questions_alone_would_have():
    folders = [
        evaluation(f"s{seed}/val", lambda video, turn, seed=seed: (video * turn) % 5 > seed, seed=seed, pretrained=None)
        for seed in range(3)
    ]
    compared = avdialog.compare({"one": folders[:1], "three": folders}, meteor=False, by="type")
    shown = compared.results["groups"]["shown"]["systems"]["three"]
    alone = [Evaluation(folder).scored().only(range(1, 36, 3)) for folder in folders]
    expected = compare_scores({"three": alone})["systems"]["three"]
    assert all(shown[key] == expected[key] for key in ("scores", "intervals", "spread"))
    assert shown["difference"]["Exact"]["untested"] == "one seed"


def test_every_format_keeps_a_types_name_as_text(cli):
    rows = rows_of(types=("=a|b_$", "plain"))
    evaluation("poor/val", the_first_turn, rows)
    evaluation("good/val", everything, rows)
    made = avdialog.table(["poor", "good"], by="type", metrics=["Exact"], latex_names=["good"])
    assert r"=a\|b\_\$" in made.render("markdown") and made.render("markdown").count("**100.0") == 2
    latex = made.render("latex")
    assert r"=a\textbar{}b\_\$" in latex and latex.count(r"\midrule") == latex.count("{}good") == 2
    records = list(csv.DictReader(io.StringIO(made.render("csv"))))
    found = [(each["system"], each["type"], each["n"], each["val Exact"]) for each in records]
    assert found[:3] == [
        ("poor", "'=a|b_$", "24", "50"),
        ("good", "'=a|b_$", "24", "100"),
        ("poor", "plain", "12", "0"),
    ]
    assert float(records[-1]["val Exact p"]) < 0.05 and "guess" not in " ".join(made.notes)


def test_multiple_choice_has_turns_and_a_majority_baseline_in_each(cli):
    evaluation("a/val", the_first_turn, rows_of(turns=2, options=["rain", "wind"]))
    lines = cells(cli("table", "a", "--by", "turn", "--errors", "none").out)
    assert [line[1:] for line in lines[1:]] == [
        ["1", "12", "100.0"],
        ["1", "12", "100.0"],
        ["2", "12", "0.0"],
        ["2", "12", "100.0"],
    ]


def test_guessed_types_say_so(cli):
    evaluation("a/val", everything, rows_of(types=()))
    printed = cli("table", "a", "--by", "type").out
    assert cells(printed)[0][1] == "type (guessed)" and "no type for 36 questions" in printed
    assert "guess" not in cli("table", "a", "--by", "turn").out


def test_types_count_in_a_benchmarks_wider_ones_too():
    items = [Item("v", "", "", "", [], kind) for kind in ("CW", "CH", "TN")]
    assert groups_of(Scored("nextqa", items, {}, ""), "type") == {
        "C": [0, 1],
        "CH": [1],
        "CW": [0],
        "T": [2],
        "TN": [2],
    }


def test_a_grouping_that_a_benchmark_lacks_is_refused(cli):
    evaluation("a/val", everything, rows_of(turns=1, types=(), options=["rain", "wind"]))
    assert "no scores by turn for val" in cli.refuses("table", "a", "--by", "turn")
    assert "no question has a type" in cli.refuses("compare", "a/val", "--by", "type")
    assert "--published cannot go" in cli.refuses("table", "a", "--by", "type", "--published")
    with pytest.raises(avdialog.UserError, match="by must be one of turn, type"):
        avdialog.table(["a"], by="kind")

    evaluation("a/test", everything, split="test")
    printed = cli("table", "a", "--by", "turn")
    assert cells(printed.out)[0][3:] == ["test CIDEr"] and "no scores by turn: val" in printed.err
    assert "no scores by turn for val" in cli.refuses("table", "a", "--by", "turn", "--on", "val", "--on", "test")


def test_columns_with_other_groups_have_their_own_counts(cli):
    evaluation("a/val", everything, rows_of(turns=2))
    evaluation("a/test", everything, rows_of(videos=5), split="test")
    lines = cells(cli("table", "a", "--by", "turn", *EXACT, "--errors", "none").out)
    assert lines[0][2:] == ["test n", "val n", "test Exact", "val Exact"]
    assert lines[-1] == ["a", "3", "5", "0", "100.0", "–"]


def test_a_metric_counts_only_in_the_groups_that_it_scores(cli):
    rows = [row | {"answer": "yes"} if row["type"] == "heard" else row for row in rows_of()]
    folder = evaluation("a/val", everything, rows)
    lines = cells(cli("table", "a", "--by", "type", "--metric", "Accuracy", *EXACT, "--errors", "none").out)
    assert lines[1::2] == [["a", "heard", "24", "24", "0.0", "0.0"], ["a", "shown", "0", "12", "–", "100.0"]]
    for style in ("text", "csv"):
        assert "shown" in cli("compare", folder, folder, "--by", "type", "--no-meteor", "--format", style).out


def test_a_score_of_dialogs_is_in_tables_and_at_a_turn_counts_all_before_it(cli):
    evaluation("a/val", lambda video, turn: video >= 6 or turn != 2)
    options = "--metric", "Dialog_Exact", "--errors", "none"
    printed = cli("table", "a", *options).out
    assert cells(printed) == [["system", "val Dialog Exact"], ["a", "50.0"]] and "every scored turn" in printed
    assert [line[-1] for line in cells(cli("table", "a", *options, "--by", "turn").out)[1:]] == [
        "100.0",
        "50.0",
        "50.0",
    ]
    assert "several types" in cli.refuses("table", "a", *options, "--by", "type")


def test_each_history_has_its_column_and_a_baseline_one_row(cli):
    evaluation("a/val-123abc", everything)
    evaluation("a/hidden", the_first_turn, history="own", split="val")
    printed = cli("table", "a", "--on", "val", "--on", "val-own", "--by", "turn", *EXACT, "--errors", "none").out
    assert cells(printed)[0] == ["system", "turn", "n", "val Exact", "val-own Exact"]
    assert cells(printed)[2] == ["a", "2", "12", "100.0", "0.0"] and "Own history in val-own" in printed
    assert "hidden-own" in json.loads(cli("runs", "a", "--json").out)[0]["scores"]


def test_runs_with_one_folders_name_and_both_histories_get_two_columns(cli):
    for name, history in (("a", "gold"), ("b", "own")):
        shutil.copytree(ROOT / "tests/stored/0.3.0/models/finished", name, ignore=shutil.ignore_patterns("val"))
        evaluation(f"{name}/val", everything, history=history, pretrained=None, weights=None, checkpoint="best")
    results = avdialog.table(systems={"a": ["a"], "b": ["b"]}).results
    assert {column: list(each["systems"]) for column, each in results.items()} == {"val": ["a"], "val-own": ["b"]}
    assert "val-own CIDEr" in cli("runs", "b").out


def test_compare_gives_the_paired_cost_of_own_history(cli):
    gold = evaluation("run/val", everything)
    own = evaluation("run/val-own", the_first_turn, history="own")
    printed = cli("compare", gold, own, "--no-meteor", "--by", "turn", "--html", "page.html").out
    header, *lines = cells(printed)
    costs = [line[header.index("Exact")].split()[0] for line in lines if line[0] == "val-own − val"]
    assert costs == ["+0.0", "-100.0", "-100.0"] and lines[1][0] == "val-own (own history)"
    assert "The histories differ" in printed and "The histories differ" in Path("page.html").read_text()
    assert "histories differ" not in cli("compare", own, own, "--no-meteor").out
    assert "Make a system of each kind" in cli.refuses("compare", "--system", "both", gold, own, "--no-meteor")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_an_old_evaluation_has_groups_and_no_new_score(release, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / release, "stored"))
    by_turn = avdialog.table(["models/finished"], by="turn").results["val"]
    counts = [group["questions"]["CIDEr"] for group in by_turn["groups"].values()]
    scores = [group["systems"]["finished"]["scores"]["CIDEr"] for group in by_turn["groups"].values()]
    overall = by_turn["systems"]["finished"]["scores"]
    weighted = sum(count * score for count, score in zip(counts, scores, strict=True)) / sum(counts)
    assert len(counts) > 1 and weighted == pytest.approx(overall["CIDEr"]) and "Dialog_Exact" not in overall
    assert "type (guessed)" in avdialog.table(["models/finished"], by="type").render()
