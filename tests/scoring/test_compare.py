import csv
import json

import numpy as np
import pytest

from avdialog.cli.arguments import print_notes
from avdialog.report.render import Table, render
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistics import mean_of
from tests.helpers import write
from tests.scoring.test_scoring import ANSWERS, REFERENCES, TRUTH, as_coco, as_dialogs


def scored(values, per_video=1):
    items = [Item(str(n // per_video), "0", "", "", []) for n in range(len(values))]
    return Scored("plain", items, {"CIDEr": mean_of(values)}, "1")


def test_hear_beats_the_baseline_and_ties_with_itself(testdata, cli):
    baseline, hear = (testdata / f"checks/scoring/dstc8_{name}.json" for name in ("baseline", "hear"))
    arguments = "--references", testdata / REFERENCES["dstc8"], "--no-meteor", "--published"
    systems = json.loads(cli("compare", baseline, hear, baseline, *arguments, "--json").out)["systems"]
    better, same = (systems[name]["difference"]["CIDEr"] for name in ("dstc8_hear", "dstc8_baseline (again)"))
    assert better["p"] < 0.001 and 0.6 < better["interval"][0] < better["value"] < better["interval"][1] < 0.8
    assert same == {"value": 0, "interval": [0, 0], "p": 1}
    assert r"V2Dial (2025), published & 47.5 & 62.1 & 135.7 & -- \\" in " ".join(
        cli("compare", hear, *arguments, "--format", "latex").out.split()
    )


def test_false_positives_and_coverage_are_near_the_stated_level():
    """Two equally good systems, with skewed scores that are alike within a video."""
    rng, trials, positives, covered = np.random.default_rng(0), 500, 0, 0
    for trial in range(trials):
        difficulty = rng.exponential(size=300)
        first, second = (scored(difficulty + rng.exponential(size=150).repeat(2), per_video=2) for _ in range(2))
        result = compare_scores({"a": [first], "b": [second]}, seed=trial)["systems"]["b"]
        positives += result["difference"]["CIDEr"]["p"] < 0.05
        covered += result["intervals"]["CIDEr"][0] < 2 < result["intervals"]["CIDEr"][1]
    assert 0.03 <= positives / trials <= 0.075 and 0.92 <= covered / trials <= 0.975


def test_seeds_give_a_mean_and_a_spread_that_widens_the_interval():
    values = np.random.default_rng(0).normal(size=200)
    steady, unsteady = ([scored(values + 0.1 + shift * n) for n in (-1, 0, 1)] for shift in (0.001, 0.5))
    systems = compare_scores({"base": [scored(values)], "steady": steady, "unsteady": unsteady})["systems"]
    assert systems["unsteady"]["spread"]["CIDEr"] == pytest.approx(0.5)
    assert systems["unsteady"]["scores"] == pytest.approx(systems["steady"]["scores"])
    assert systems["steady"]["difference"]["CIDEr"]["p"] < 0.01 < 0.2 < systems["unsteady"]["difference"]["CIDEr"]["p"]


def test_intervals_are_seeded():
    result = scored(np.arange(50.0))
    assert result.summary(1)["intervals"] == result.summary(1)["intervals"] != result.summary(2)["intervals"]


def test_the_command_groups_seeds_and_writes_csv(tmp_path, cli):
    first, second = (
        write(tmp_path / "a.json", as_dialogs(ANSWERS)),
        write(tmp_path / "b.json", as_dialogs(ANSWERS | {"C": "two men"})),
    )
    arguments = "--references", write(tmp_path / "dstc8.json", as_coco(TRUTH)), "--no-meteor"
    rows = list(
        csv.DictReader(
            cli("compare", first, "--system", "mine", first, second, *arguments, "--format", "csv").out.splitlines()
        )
    )
    assert [(row["system"], row["runs"]) for row in rows] == [("a", "1"), ("mine", "2")]
    assert float(rows[1]["CIDEr"]) - float(rows[0]["CIDEr"]) == pytest.approx(
        float(rows[1]["CIDEr difference"]), abs=0.01
    )
    assert "official references" in cli.refuses("compare", first, second, *arguments, "--published")


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("csv", "'=a_b|<i>&\\x,-1.5"),
        ("markdown", r"| =a\_b\|\<i\>\&\\x | -1.5 |"),
        ("latex", r"=a\_b\textbar{}\ensuremath{<}i\ensuremath{>}\&\textbackslash{}x & -1.5 \\"),
    ],
)
def test_names_stay_text_in_every_format(style, expected):
    lines = render(Table(["system", "score"], [["=a_b|<i>&\\x", "-1.5"]]), style).splitlines()
    assert expected in [" ".join(line.split()) for line in lines]


def test_a_note_stays_text_in_markdown(capsys):
    print_notes(["*mine* is <b>models/a_b_c</b>."], "markdown")
    assert capsys.readouterr().out.strip() == r"\*mine\* is \<b\>models/a\_b\_c\</b\>."
