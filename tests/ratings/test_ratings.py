import csv
import json
from pathlib import Path

import numpy as np
import pytest

from avdialog.ratings import krippendorff_alpha, pearson, ranks, read_rated
from avdialog.scoring.tokenizer import tokenize
from tests.helpers import write, write_csv

pytestmark = pytest.mark.usefixtures("workspace")


def test_the_correlations_are_the_textbooks():
    x, y = np.array([1.0, 2, 2, 5, 9]), np.array([2.0, 1, 4, 4, 7])
    assert pearson(x, y).score() == pytest.approx(np.corrcoef(x, y)[0, 1])
    assert ranks(x).tolist() == [1, 2.5, 2.5, 4, 5]


def test_alpha_is_that_of_krippendorffs_example():
    """Four observers and twelve units with missing values, from his "Computing Krippendorff's Alpha-Reliability"."""
    units = [
        [1, 1, 1],
        [2, 2, 3, 2],
        [3] * 4,
        [3] * 4,
        [2] * 4,
        [1, 2, 3, 4],
        [4] * 4,
        [1, 1, 2, 1],
        [2] * 4,
        [5] * 3,
        [1, 1],
        [3],
    ]
    assert krippendorff_alpha(units) == pytest.approx(0.849, abs=5e-4)


def test_cider_agrees_with_people_as_the_official_programs_values_do(testdata, cli):
    from pycocoevalcap.cider.cider import Cider

    path = testdata / "data/ratings/avsd_ratings.csv"
    rows = [{name: " ".join(tokenize(cell)) for name, cell in row.items()} for row in csv.DictReader(path.open())]
    references = {n: [row[f"reference{k}"] for k in range(1, 7)] for n, row in enumerate(rows)}
    _, values = Cider().compute_score(references, {n: [row["answer"]] for n, row in enumerate(rows)})
    expected = np.corrcoef(values, [float(row["scores"]) for row in rows])[0, 1]

    cider = json.loads(cli("correlate", path, "--no-meteor", "--json").out)["CIDEr"]["pearson"]
    assert cider["r"] == pytest.approx(expected, abs=1e-6)
    assert 0.5 < cider["interval"][0] < cider["r"] < cider["interval"][1] < 0.67


@pytest.fixture
def sheets(cli):
    """Sheets of two systems, of which one is always right, and the other only about every third video."""
    write_csv("t.csv", [{"video": f"v{n}", "question": "what?", "answer": f"thing {n} é"} for n in range(12)])
    write("good.json", {n: f"thing {n} é" for n in range(12)})
    write("poor.json", {n: "=nothing" if n % 3 else f"thing {n} é" for n in range(12)})
    cli("sheets", "good.json", "poor.json", "--references", "t.csv", "--out", "out", "--raters", 2)
    return [list(csv.DictReader(path.open(encoding="utf-8-sig"))) for path in sorted(Path("out/sheets").iterdir())]


def fill(name, rows, right="5", wrong="1"):
    filled = [row | {"rating": right if row["answer"] == row["references"] else wrong} for row in rows]
    write_csv(f"out/sheets/{name}.csv", sorted(filled, key=lambda row: row["id"]), delimiter=";")


def test_sheets_are_blinded_and_shuffled(sheets):
    first, second = sheets
    assert len(first) == 12 + 8 and first != second and sorted(map(str, first)) == sorted(map(str, second))
    assert "good" not in str(first) and "poor" not in str(first) and "'=nothing" in str(first)
    leading = {row["video"]: row["answer"] for row in reversed(first + second)}
    assert 0 < list(leading.values()).count("'=nothing") < 8


def test_filled_sheets_give_means_agreement_and_a_table_to_correlate(cli, sheets):
    assert "no question whose answers are all rated" in cli.refuses("sheets", "--read", "out")
    fill("rater-1", sheets[0])
    fill("rater-2", sheets[1], right="4,5", wrong="2")
    results = json.loads(cli("sheets", "--read", "out", "--json").out)
    assert results["systems"]["good"]["scores"] == {"Rating": 4.75}
    assert results["systems"]["poor"]["scores"]["Rating"] == pytest.approx((4.75 + 2 * 1.5) / 3)
    assert results["alpha"] == pytest.approx(krippendorff_alpha([[5, 4.5]] * 12 + [[1, 2]] * 8))
    assert "4.75 [3.33, 5.00]" in cli("sheets", "--read", "out").out
    correlations = json.loads(cli("correlate", "out/rated.csv", "--no-meteor", "--json").out)
    assert correlations["Exact"]["pearson"]["r"] == pytest.approx(1)

    fill("rater-2", sheets[1], right="7")
    assert "a rating is from 1 to 5, not 7" in cli.refuses("sheets", "--read", "out")
    fill("rater-2", [sheets[1][0] | {"id": "r0"}])
    assert "not of these sheets" in cli.refuses("sheets", "--read", "out")
    assert "already exists" in cli.refuses("sheets", "good.json", "--references", "t.csv", "--out", "out")


def test_references_go_by_their_numbers_whatever_the_columns_order():
    row = {"question": "what\N{NO-BREAK SPACE}?", "answer": "a", "reference10": "z", "reference2": "b", "rating": 1}
    write_csv("rated.csv", [row] * 3)
    item = read_rated(Path("rated.csv")).items[0]
    assert (item.question, item.references) == ("what ?", ["b", "z"])


def test_nan_in_a_sheet_is_no_rating(cli, sheets):
    fill("rater-1", sheets[0])
    fill("rater-2", sheets[1], right="NaN", wrong="NaN")
    assert json.loads(cli("sheets", "--read", "out", "--json").out)["raters"] == ["rater-1"]


@pytest.mark.parametrize("file", ["sheets/rater-2.txt", "sheets/rater-2.TXT", "rater-2.csv"])
def test_a_sheet_is_read_as_text_with_tabs_or_beside_its_folder(cli, sheets, file):
    fill("rater-1", sheets[0])
    write_csv(f"out/{file}", [row | {"rating": 1} for row in sheets[1]], delimiter="\t")
    Path("out/sheets/Thumbs.db").write_bytes(b"\0")
    results = json.loads(cli("sheets", "--read", "out", "--json").out)
    assert results["systems"]["good"]["scores"] == {"Rating": 3}


@pytest.mark.parametrize("name", ["rater-2.numbers", "rater-2.pdf", "rater-2", "back/rater-2.csv"])
def test_a_sheet_that_cannot_be_read_is_refused(cli, sheets, name):
    fill("rater-1", sheets[0])
    path = Path("out/sheets", name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"PK")
    assert f"{Path(name).parts[0]} cannot be read as a sheet" in cli.refuses("sheets", "--read", "out")
