import base64
import html
import io
import json
import re
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from avdialog import evaluate
from avdialog.files.videos import video_key
from avdialog.report.figures import training_curves
from avdialog.report.html import _length
from avdialog.scoring.scored import Item
from avdialog.scoring.spans import read_durations
from tests.helpers import QUICK, read, write

TEST_FILE = "data/raw/test_set4DSTC7-AVSD.json"
HOSTILE = "is <script>window.hit=1</script><img src=x onerror='window.hit=1'> {{ 7*7 }} there ?"
LONG_WORD = "long" * 30
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def report(corpus, trained_once, tmp_path_factory):
    """The report of a run with awkward text in its questions and its metrics."""
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("report") / "work space")
    run = shutil.copytree(trained_once, folder / "models/small")
    content = read(folder / TEST_FILE)
    content["dialogs"][0]["dialog"][-1]["question"] = HOSTILE
    content["dialogs"][1]["dialog"][-1]["question"] = f"is it {LONG_WORD} ?"
    write(folder / TEST_FILE, content)
    with (run / "metrics.jsonl").open("a") as file:
        for step, answers in [(30, ["no", HOSTILE]), (40, ["red", LONG_WORD])]:
            samples = [{"question": "which ?", "answer": answer, "reference": "blue"} for answer in answers]
            print(json.dumps({"step": step, f"val/{HOSTILE}/{LONG_WORD}": 1, "samples": samples}), file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        evaluate(run, out="out", blind=True, meteor=False, pictured=["TE0000"])
    return folder / "out/report.html"


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def cells(page, modality):
    return page.locator(f".example dt:text-is('{modality}') + dd").first.locator(".cell").all_text_contents()


def svg_of(image):
    return base64.b64decode(image.partition(",")[2]).decode()


def test_the_report_in_a_browser(browser, report):
    page = browser.new_page()
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert {"Scores", "CIDEr by group", "Blind tests", "Training", "Questions"} < set(texts(page, "h2"))
    assert set(page.evaluate("[...document.images].map(image => image.naturalWidth > 100)")) == {True}
    assert page.locator(".example .node").count() == 6 * 3
    rows = page.locator("#questions tbody tr:visible")
    page.click("#sort")
    scores = [float(text) for text in rows.locator("td:last-child").all_inner_texts()]
    assert len(scores) == 14 and scores == sorted(scores)
    page.fill("#search", "<SCRIPT>")
    assert rows.count() == 1 and HOSTILE in rows.inner_text()
    assert page.evaluate("window.hit") is None and not errors


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_nothing_runs_off_the_page(show, report, width):
    page = show(report, viewport={"width": width, "height": 800})
    outside = """[...document.querySelectorAll("body *")]
        .filter(element => element.getBoundingClientRect().right > innerWidth).map(element => element.outerHTML)"""
    assert page.evaluate(outside) == [] and page.evaluate("document.documentElement.scrollWidth") == width


def test_on_a_phone_plots_are_readable_and_the_table_still_works(show, report):
    page = show(report, viewport=PHONE)
    plots = page.evaluate("[...document.images].map(image => [image.height, image.width / image.naturalWidth])")
    assert len(plots) > 8 and all(height > 200 and zoom >= 1 for height, zoom in plots)
    assert page.locator("#sort").is_visible()
    page.fill("#search", "<script>")
    assert page.locator("#questions tbody tr:visible").count() == 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_plots_stand_out_in_each_style(show, report, scheme):
    page = show(report, viewport=PHONE, color_scheme=scheme)
    for selector in ("h1", "p.note", "#sort", "#curves img", ".example img"):
        shot = page.locator(selector).first.screenshot()
        grey = np.array(Image.open(io.BytesIO(shot)).convert("L"), float)
        paper = np.median(grey)
        assert (paper < 60 if scheme == "dark" else paper > 200) and np.abs(grey - paper).max() > 120, selector


def test_intervals_are_written_out(show, report):
    rows = texts(show(report), "tr:has(.bar)")
    assert len(rows) > 3 and all(re.search(r"\[[\d.]+, [\d.]+\]", row) for row in rows)


def test_an_example_explains_itself(show, report):
    page = show(report)
    assert texts(page, ".example dt")[-2:] == ["caption and history", "question"]
    caption = read(report.parents[1] / TEST_FILE)["dialogs"][0]["caption"]
    assert "".join(cells(page, "caption and history")).startswith(f"◆{caption}")
    assert not re.search(r"<s\d>|</s>", page.inner_text(".example"))
    titles = [text.partition(": ")[0] for text in texts(page, ".example figcaption")]
    assert titles == ["Local posterior", "Local prior", "Global posterior", "Global prior"]
    assert "A cell is the weight" in page.inner_text(".example")


def test_rows_have_seconds_where_answers_have_no_spans(show, report):
    page, folder = show(report), report.parents[1]
    duration = read_durations(folder / "data/raw")[video_key("TE0000")]
    seconds = [float(text.removesuffix(" s")) for text in cells(page, "i3d_rgb")]
    assert (
        seconds == sorted(seconds) and 0 <= seconds[0] < 0.2 * duration < 0.8 * duration < seconds[-1] < duration + 0.1
    )
    assert cells(page, "sam")[:2] == ["#1", "#2"]  # its rows are not in time
    assert "reason" not in (folder / "out/answers.json").read_text() and "time span" not in texts(page, "th")


@pytest.mark.parametrize("table", [None, "TE0000,-1"])
def test_an_unknown_duration_is_said(cli, trained, table):
    Path("data/raw/test_set4DSTC7-AVSD_multiref.json").unlink()  # scoring would refuse a broken table
    path = Path("data/raw/duration_demo.csv")
    path.write_text(table) if table else path.unlink()
    printed = cli("evaluate", "--no-meteor", "--out", "out", "--picture", "TE0000", "streams.vggish.row_seconds=null")
    page = Path("out/report.html").read_text()
    assert "duration is not known" in page and " s</span>" not in page
    assert ("have no seconds" in printed.err) == bool(table)


@pytest.mark.parametrize("with_references", [True, False])
def test_each_row_of_dstc10_has_its_own_time_span(cli, trained, show, with_references):
    (references,) = Path("data/raw").glob("*DSTC10*multiref*")
    content = read(references)
    write(references, content | {"dialogs": content["dialogs"][::-1]})
    if not with_references:
        references.unlink()
    cli("evaluate", "--dstc", 10, "--no-meteor", "--out", "out", "--picture", "TE0000")
    page = show("out/report.html")
    shown = zip(texts(page, "[data-label=video]"), texts(page, "[data-label='time span']"), strict=True)
    assert dict(shown) == {
        dialog["image_id"]: "{:.1f} to {:.1f} s".format(*dialog["dialog"][-1]["reason"][0]["timestamp"])
        for dialog in read("out/answers.json")["dialogs"]
    }
    assert texts(page, ".example dt")[-2] == "history"  # DSTC10 has no captions


def test_samples_show_how_each_answer_changed(show, report):
    *own, first, second = (t.locator("td").all_inner_texts() for t in show(report).locator("#samples table").all())
    assert [cells[1] for cells in own] == ["step 12"] * 3  # the run's own three questions, from its first validation
    assert first == ["which ?", "step 30", "no", "step 40", "red", "reference", "blue"]
    assert second == ["which ?", "step 30", HOSTILE, "step 40", LONG_WORD, "reference", "blue"]


def test_curves_show_every_number_under_a_readable_title():
    numbers = {"gen_loss": 2, "my_loss_1": 0.5, "aux/gen_loss": 1, "lr": 1e-3, "backbone_lr": 1e-4, "grad_norm": 3.0}
    others = {"epoch": 0.1, "speed/examples_per_second": 9, "note": "1", "flag": True, "samples": [], "nan": np.nan}
    validated = {"val/gen_loss": 1.5, "val/_mine/gen_loss": 1.7, "val/Bleu_1": 0.4, "grad_norm": None}
    plots = training_curves([{"step": 1} | numbers | others, {"step": 2} | numbers | validated])
    assert {plot.title: list(plot.legend) for plot in plots} == {
        "cross-entropy of the answers": ["training", "validation", "validation on _mine"],
        "my loss 1": ["training"],
        "aux/gen loss": ["training"],
        "learning rate": ["training"],
        "learning rate of the backbone": ["training"],
        "gradient norm": ["training"],
        "BLEU-1 × 100": ["validation"],
    }
    assert ">40</text>" in svg_of(plots[-1].image)


def test_users_names_stay_plain_text_in_every_plot(cli, workspace, monkeypatch, recwarn):
    Path("config/dollar.conf").write_text(r"""dollar {
      extends = mixer
      streams { "声_1" { width = 16, path = "data/features/vggish", test_path = "data/features/vggish_testset" } }
      mixture { "$\\foo$" { train = "data/raw/valid_set4DSTC7-AVSD.json", val = "data/raw/valid_set4DSTC7-AVSD.json" } }
    }""")
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    cli("train", "--model", "dollar", "--tag", "dollar", *QUICK, "dataset.allow_overlap=true", "train.max_steps=2")
    cli("evaluate", "--no-meteor", "--out", "out", "--picture", "TE0000")
    page = Path("out/report.html").read_text()
    assert re.search(r"validation on \$\\+foo\$", page)
    assert ">声_1</text>" in svg_of(re.findall(r'<img src="(.*?)"', page)[-1])
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_an_examples_tokens_join_up_to_its_text(trained, cli):
    question = "a café in 東京 , <s4>"
    content = read(TEST_FILE)
    content["dialogs"][0]["dialog"][-1]["question"] = question
    write(TEST_FILE, content)
    Path("data/raw/test_set4DSTC7-AVSD_multiref.json").unlink()
    cli("evaluate", "--out", "out", "--picture", "TE0000")
    tokens = re.findall(r'<span class="cell.*?>(.*?)</span>', Path("out/report.html").read_text())
    assert question in html.unescape("".join(tokens))


@pytest.mark.parametrize(
    ("answer", "group"), [("it is a dog .", "0–4"), ("no , he doesn't sit !", "0–4"), ("it is 2 big dogs.", "5–8")]
)
def test_punctuation_is_not_a_word(answer, group):
    assert _length(Item("video", "0", "what ?", answer, [])).strip() == group
