"""The pages that show what went wrong, and the table for a paper."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import avdialog
from avdialog.report.html import confusion_matrices
from tests.helpers import QUICK, write, write_csv
from tests.media import write_video
from tests.report.test_report import HOSTILE, LONG_WORD, texts

pytestmark = pytest.mark.usefixtures("workspace")

OUTSIDE = "document.documentElement.scrollWidth - innerWidth"
QUESTIONS = [
    ("sound", "Is it a man's voice?"),
    ("sound", HOSTILE),
    ("sight", "Is the t-shirt red?"),
    ("sight", LONG_WORD),
]


@pytest.fixture
def two_systems():
    rows = [
        {"video": f"v{n}", "type": kind, "question": text, "answer": ("Yes", "No")[n % 2]}
        for n, (kind, text) in enumerate(QUESTIONS)
    ]
    write_csv("t.csv", rows)
    write("base.json", {0: "No", 1: "Yes", 2: "Yes, it is.", 3: "No"})
    write("ours.json", {0: "Yes", 1: "No", 2: "hm", 3: "No"})


def test_confusions_count_each_right_answers_answers(two_systems):
    (matrix,) = confusion_matrices(avdialog.score("ours.json", "t.csv", meteor=False))
    assert (matrix.labels, matrix.counts) == (["No", "Yes"], [[2, 0, 0], [0, 1, 1]])
    write_csv("t.csv", [{"question": "what?", "answer": f"thing {n}"} for n in range(4)])
    assert not confusion_matrices(avdialog.score("ours.json", "t.csv", meteor=False))


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1280, "light")])
def test_the_page_of_differences(two_systems, cli, show, width, scheme):
    cli(
        "compare",
        "base.json",
        "--system",
        "<b>ours",
        "ours.json",
        "--references",
        "t.csv",
        "--no-meteor",
        "--html",
        "d.html",
    )
    page = show("d.html", viewport={"width": width, "height": 800}, color_scheme=scheme)
    kinds = page.locator("#to-kinds ~ .table tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    assert kinds == [
        ["all", "4", "50.0", "75.0", "1", "2"],
        ["sight", "2", "100.0", "50.0", "1", "0"],
        ["sound", "2", "0.0", "100.0", "0", "2"],
    ]

    def shown():
        return page.locator("#questions tbody tr:visible td:first-child").all_text_contents()

    assert shown() == ["v0", "v1", "v2"] and page.evaluate(OUTSIDE) == 0 and page.evaluate("window.hit") is None
    for words, found in [
        ("VOICE, man 's", ["v0"]),
        ("red tshirt", ["v2"]),
        ("shirt t?", ["v2"]),
        ("red voice", []),
        ("", ["v0", "v1", "v2"]),
    ]:
        page.fill("#search", words)
        assert shown() == found, words
    page.get_by_label("Winner").select_option(label="<b>ours wins")
    assert shown() == ["v0", "v1"]
    page.get_by_label("Kind of question").select_option("sight")
    assert shown() == [] and texts(page, "#shown") == ["0 of 3 questions"]
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert paper == ("rgb(20, 24, 31)" if scheme == "dark" else "rgb(255, 255, 255)")


def test_a_report_links_its_sections_names_its_streams_and_plays_a_video(trained, cli, show):
    write_video("my #1 videos?/TE0000.mp4", times=np.arange(60))
    Path("my #1 videos?/TE0001.avi").write_text("no video")
    cli("evaluate", "--dstc", 10, "--no-meteor", "--videos", "my #1 videos?")
    moved = shutil.copytree(Path(), "../moved")
    shutil.rmtree("my #1 videos?")
    page = show(f"{moved}/{trained}/dstc10/report.html", viewport={"width": 390, "height": 800}, color_scheme="dark")
    assert texts(page, "nav a") == texts(page, "h2") and "objects, by Segment Anything" in texts(page, "#streams dd")
    page.get_by_role("link", name="Questions").click()
    assert abs(page.locator("#to-questions").bounding_box()["y"]) < 2

    row = page.locator("#questions tr", has_text="TE0000")
    start = float(row.locator("[data-label='time span']").text_content().split()[0])
    page.evaluate("document.addEventListener('playing', event => window.began ??= event.target.currentTime, true)")
    row.get_by_role("button").click()
    page.wait_for_function("window.began !== undefined")
    assert page.evaluate("window.began") == pytest.approx(start, abs=0.5) and page.evaluate(OUTSIDE) == 0
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="TE0001").click()
    page.get_by_text("This browser cannot play").wait_for()
    assert page.locator("#questions .play").count() == 2


def test_the_table_has_booktabs_a_choice_of_errors_and_names_in_latex(cli):
    for seed in (1, 2):
        cli("train", "--tag", f"m_{seed}", *QUICK, "train.max_steps=1", f"seed={seed}", "train.samples=0")
        cli("evaluate", "--run", f"models/m_{seed}", "--no-meteor", "--no-report", "decode.beams=1")
    ours = r"\textsc{Ours}$_2$"
    command = "table", "--system", "[a_b] 5% & $x^2$ #~", "models/m_1", "--system", ours, "models", "--latex-name", ours
    command += "--metric", "ROUGE-L", "--format", "latex"
    result = avdialog.table().results.popitem()[1]["systems"]["m"]
    mean, spread = (f"{100 * result[key]['ROUGE_L']:.1f}" for key in ("scores", "spread"))

    drawn = {errors: cli(*command, "--errors", errors).out for errors in ("intervals", "deviation", "none")}
    row = {errors: next(line for line in text.splitlines() if ours in line) for errors, text in drawn.items()}
    assert f"{mean} [" in row["intervals"] and rf"{mean} $\pm$ {spread}" in row["deviation"]
    assert mean in row["none"] and "[" not in row["none"] and "pm" not in row["none"]
    assert (
        r"{}[a\_b] 5\% \& \$x\^{}2\$" in drawn["none"]
        and r"\toprule" in drawn["none"]
        and r"\hline" not in drawn["none"]
    )
    assert "No row is named x" in cli.refuses("table", "--latex-name", "x")
    if shutil.which("pdflatex"):
        tables = "\n\n".join(drawn.values())
        Path("t.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], check=True, stdin=subprocess.DEVNULL)
