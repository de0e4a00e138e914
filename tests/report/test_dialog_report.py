"""The report on dialogs: where they first went wrong, and what own history costs."""

import shutil
from pathlib import Path

import pytest

from avdialog.report.dialogs import command_for_gold, find_mistakes, history_cost
from avdialog.report.html import redraw_sibling, write_report
from avdialog.runs.evaluations import Evaluation
from avdialog.runs.siblings import sibling_of
from avdialog.scoring.scored import Metric
from avdialog.scoring.statistics import mean_of
from tests.helpers import ROOT
from tests.report.made_up import evaluation, rows_of, scored_rows

HOSTILE = "<img src=x onerror='window.hit=1'>"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything(video, turn):
    return True


def some(video, turn):
    """Of every four videos, one is right throughout, and one first wrong at each turn."""
    return video % 4 == 0 or turn < video % 4


def test_dialogs_are_counted_at_their_first_wrong_turn_alone():
    scored = scored_rows(rows_of(), some)
    mistakes = find_mistakes(scored)
    assert mistakes.by_turn == [(1, 12, 3), (2, 9, 3), (3, 6, 3)]
    assert mistakes.right_throughout / mistakes.dialogs == scored.scores["Dialog_Exact"] == 0.25

    scored.add(Metric(lambda items: {"Correct": mean_of([item.turn < 3 for item in items])}, "judge:a"))
    scored.dialogs[0].append(None)
    assert find_mistakes(scored).by_turn == [(1, 11, 0), (2, 11, 0), (3, 11, 11)]


def test_the_cost_is_the_same_from_both_sides():
    gold = Evaluation(evaluation("a/val", everything))
    own = Evaluation(evaluation("a/val-own", some, history="own"))
    cost = history_cost(own, own.scored())
    assert cost.sibling == "val" and cost.tables == history_cost(gold, gold.scored()).tables
    exact = [[*row[:4], row[4].split()[0]] for row in cost.tables[1].rows]
    assert exact == [
        ["1", "12", "100.0", "75.0", "-25.0"],
        ["2", "12", "100.0", "50.0", "-50.0"],
        ["3", "12", "100.0", "25.0", "-75.0"],
        ["all", "36", "100.0", "50.0", "-50.0"],
        ["whole dialogs", "12", "100.0", "25.0", "-75.0"],
    ]


@pytest.mark.parametrize(
    "difference",
    [
        {"weights": "other"},
        {"data": "other"},
        {"changed_settings": {"decode.beams": 2}},
        {"rows": rows_of(turns=2)},
        {"history": "own"},
    ],
)
def test_a_sibling_differs_in_its_history_alone(difference):
    own = Evaluation(evaluation("a/val-own", everything, history="own", data="same"))
    evaluation("a/other", everything, **{"data": "same"} | difference)
    Path("a/damaged").mkdir()
    Path("a/damaged/scores.json").write_text("{")
    assert sibling_of(own) is None
    assert sibling_of(Evaluation(evaluation("a/val", everything, data="same"))) is not None


def test_a_report_with_no_sibling_says_how_to_make_one_and_is_drawn_again_then():
    shutil.copytree(ROOT / "tests/stored/0.3.0/models/finished", "my run", ignore=shutil.ignore_patterns("val"))
    own = Evaluation(evaluation("my run/val-own", some, history="own"))
    assert command_for_gold(own) == "avdialog evaluate --run 'my run' --split val decode.history=gold"
    page = write_report(own)
    assert "decode.history=gold" in page.read_text() and "own − gold" not in page.read_text()

    redraw_sibling(Evaluation(evaluation("my run/val", everything)))
    assert "decode.history=gold" not in page.read_text() and "own − gold" in page.read_text()
    redraw_sibling(own)
    assert not Path("my run/val/report.html").exists()  # it was not asked for


@pytest.mark.parametrize("width", [390, 1280])
def test_a_first_wrong_turn_leads_to_its_dialog_in_order(show, width):
    rows = rows_of(videos=4, dialogs=2, types=(HOSTILE, "shown"))
    evaluation("a/val", everything, rows)
    report = write_report(Evaluation(evaluation("a/val-own", some, rows, history="own")))
    page = show(report, viewport={"width": width, "height": 800})
    asked = page.locator("#questions tr:visible [data-label=asked]")
    page.click("#sort")
    page.select_option("[data-filter]", label="first wrong turns")
    assert asked.count() == 6
    page.get_by_role("button", name="turn 2").first.click()
    assert asked.all_text_contents() == ["turn 1 at 0:30 ✓", "turn 2 at 1:00 first wrong", "turn 3 at 1:30"]
    page.click("#all-dialogs")
    assert asked.count() == 6 and not page.locator("#all-dialogs").is_visible()
    assert HOSTILE in page.inner_text("body") and page.evaluate("window.hit") is None
    assert page.evaluate("document.documentElement.scrollWidth") == width
