"""What the report and the page of differences say is true: their ticks, their videos and their search."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import avdialog
from avdialog.report.differences import write_differences
from avdialog.report.html import _replies
from avdialog.runs.evaluations import Reply
from avdialog.scoring.scored import Item, Metric
from avdialog.scoring.statistics import mean_of
from tests.helpers import read, write, write_csv
from tests.inference.test_chat import filmed, filmed_once  # noqa: F401
from tests.media import write_video
from tests.report.test_report import texts

REPORT = "models/mixer/dstc7/report.html"
COMPARE = "compare", "models/mixer/dstc7", "--system", "other", "other", "--no-meteor"

# A video, its reference, and two systems' answers.
HEARD = [
    ("both_wrong", "i hear a fire crackling", "i hear a dog crackling", "silence"),
    ("1", "i hear a rooster", "I hear a rooster.", "i hear a dog"),
    ("11", "it shows nine", "it shows two", "it shows nine"),
    ("my clip", "waves break on the shore", "the sea", "waves break on the roof"),
    ("same", "it rains", "it snows", "It snows."),
]


@pytest.fixture
def heard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("t.csv", [{"video": video, "question": "what is it?", "answer": right} for video, right, *_ in HEARD])
    write("a.json", {number: row[2] for number, row in enumerate(HEARD)})
    write("b.json", {number: row[3] for number, row in enumerate(HEARD)})
    return "compare", "a.json", "b.json", "--references", "t.csv", "--no-meteor"


@pytest.fixture
def evaluated(filmed, cli):  # noqa: F811
    """A run on extracted features, and in `other`, an evaluation with other answers."""
    cli("evaluate", "--no-meteor")
    cli("evaluate", "--no-meteor", "--no-report", "--out", "other", "decode.max_length=3")


def marks(page):
    """For each video, the signs before both systems' answers."""
    found = {}
    for row in page.locator("#questions tbody tr").all():
        video, _, _, *answers, _ = row.locator("td").all_inner_texts()
        found[video] = "".join(answer[0] if answer[0] in "✓✗" else "-" for answer in answers)
    return found


def wins(page):
    return texts(page, "#to-kinds ~ .table tbody tr:first-child td")[-2:]


def found_by(page, search):
    page.fill("#search", search)
    return {text.removeprefix("▶ ") for text in texts(page, "#questions tbody tr:visible td:first-child")}


def second_at_which_it_plays(page, button):
    page.evaluate("document.addEventListener('playing', event => window.began ??= event.target.currentTime, true)")
    button.click()
    page.wait_for_function("window.began !== undefined")
    return page.evaluate("window.began")


def moved_notice(page):
    expect(page.locator("#moved")).to_have_attribute("data-checked", "true", timeout=60_000)
    return page.locator("#moved:visible").all_inner_texts()


def test_shared_words_earn_no_tick_and_no_win(heard, cli, show):
    assert "d.html" in cli(*heard, "--html", "d.html").err
    page = show("d.html")
    assert marks(page) == {"1": "✓-", "11": "-✓", "both_wrong": "--", "my clip": "--"} and wins(page) == ["1", "1"]
    page.get_by_label("Winner").select_option(label="neither wins")
    assert found_by(page, "") == {"both_wrong", "my clip"}


@pytest.mark.parametrize(
    ("judge", "unsure", "expected", "won"),
    [("Correct", 0.6, "✓-", ["1", "1"]), ("Judge_accuracy", 0, "✓✗", ["2", "1"])],
)
def test_a_judge_ticks_only_what_it_finds_right(heard, show, judge, unsure, expected, won):
    values = {"the sea": 1, "i hear a dog crackling": unsure, "waves break on the roof": unsure}
    metric = Metric(lambda items: {judge: mean_of([values.get(item.answer, 0) for item in items])}, "judge:made-up")
    write_differences(Path("d.html"), avdialog.compare(["a.json", "b.json"], "t.csv", meteor=False, metrics=[metric]))
    page = show("d.html")
    assert marks(page) == {"1": "✓✗", "11": "✗✓", "my clip": expected, "both_wrong": expected[1] + "✗"}
    assert wins(page) == won


def test_of_several_runs_most_must_be_right(heard, cli, show):
    write("c.json", read("b.json") | {"1": "i hear a rooster", "2": "it shows six"})
    cli("compare", "a.json", "--system", "seeds", "b.json", "c.json", *heard[3:], "--html", "d.html")
    page = show("d.html")
    assert marks(page)["11"] == "--" and wins(page) == ["1", "0"]
    assert "1 of 2 runs ticked" in page.locator("#questions tr", has_text="shows nine").inner_text()


def test_a_files_name_finds_just_its_video(heard, cli, show):
    cli(*heard, "--html", "d.html")
    page = show("d.html")
    for search, videos in [
        ("1.mp4", {"1"}),
        ("001.MOV", {"1"}),
        ("/data/v1.0/11.jpg", {"11"}),
        (r'"C:\clips\both_wrong.mp4"', {"both_wrong"}),
        ("my clip.webm", {"my clip"}),
        ("rooster 1.mp4", {"1"}),
        ("nine 1.mp4", set()),
        ("absent.mp4", set()),
    ]:
        assert found_by(page, search) == videos, search


def test_compare_plays_the_videos_that_it_is_given(heard, cli, show):
    write_video("my #1 videos/11.mp4")
    assert "goes with --html" in cli.refuses(*heard, "--videos", "my #1 videos")
    assert "does not exist" in cli.refuses(*heard, "--html", "d.html", "--videos", "absent")
    assert "inputs" in cli.refuses("compare", "a.json", "--system", "b", "b.json", *heard[3:], "--html", "b.json")
    cli(*heard, "--html", "pages/d.html", "--videos", "my #1 videos")
    page = show("pages/d.html")
    assert second_at_which_it_plays(page, page.locator(".play")) < 1 and not moved_notice(page)


def test_compare_plays_the_videos_that_the_evaluations_know(evaluated, cli, show):
    cli(*COMPARE, "--html", "pages/d.html")
    page = show("pages/d.html")
    assert page.locator(".play").count() == page.locator("#questions tbody tr").count() > 0
    assert second_at_which_it_plays(page, page.locator(".play").first) < 1 and not moved_notice(page)


def test_a_report_on_own_clips_has_the_spans_of_a_chat_and_its_answers_have_none(evaluated, show):
    assistant = avdialog.load_run("models/mixer")
    spans = []
    for dialog in read("models/mixer/dstc7/answers.json")["dialogs"]:
        *history, last = dialog["dialog"]
        chat = assistant.open(f"data/videos/{dialog['image_id']}.mp4")
        chat.history += [(turn["question"], turn["answer"]) for turn in history]
        spans.append(chat.ask(last["question"]).span)
        assert "reason" not in last
    page = show(REPORT)
    assert texts(page, "[data-label='time span']") == ["{:.1f} to {:.1f} s".format(*span) for span in spans]
    latest = spans.index(max(spans))
    assert second_at_which_it_plays(page, page.locator(".play").nth(latest)) == pytest.approx(max(spans)[0], abs=0.5)
    page.get_by_role("button", name="Close").click()
    assert found_by(page, "TE0001.mp4") == {"TE0001"}


def test_a_question_that_is_asked_twice_keeps_each_span():
    asked = [Reply("a", "and?", text, (n, n + 1)) for n, text in enumerate(["no", "yes", "no", "B"])]
    items = [Item("a.mp4", "", "and?", text, []) for text in ["yes", "no", "no", "B | C"]]
    assert [reply.span for reply in _replies(items, asked)] == [(1, 2), (0, 1), (2, 3), (3, 4)]


def test_a_page_that_is_opened_after_its_videos_have_moved_says_so(evaluated, cli, show):
    cli(*COMPARE, "--html", "d.html")
    assert not moved_notice(show(REPORT))
    Path("data/videos").rename("elsewhere")
    for path in (REPORT, "d.html"):
        page = show(path)
        (notice,) = moved_notice(page)
        assert "moved" in notice and "--videos" in notice
        page.locator(".play").first.click()
        expect(page.locator("#player p")).to_contain_text("has probably moved")


def test_a_page_that_is_written_after_videos_have_moved_says_so(evaluated, cli, show):
    Path("elsewhere").mkdir()
    shutil.move("data/videos/TE0001.mp4", "elsewhere")
    redraw = "report", "models/mixer/dstc7"
    for command, path in [
        (redraw, REPORT),
        ((*COMPARE, "--html", "d.html"), "d.html"),
        (["evaluate", "--no-meteor"], REPORT),
    ]:
        printed = cli(*command).err
        assert "1 of the 3 videos have moved" in printed and "TE0001.mp4" in printed
        page = show(path)
        assert "1 of the 3 videos have moved" in moved_notice(page)[0] and "▶ TE0001" not in texts(page, ".play")

    assert "moved" not in cli(*redraw, "--videos", "elsewhere").err
    page = show(REPORT)
    assert not moved_notice(page) and len(set(texts(page, ".play"))) == 3


def test_a_file_that_the_browser_cannot_play_has_not_moved(heard, cli, show):
    write_video("videos/11.avi")
    cli(*heard, "--html", "d.html", "--videos", "videos")
    page = show("d.html")
    page.locator(".play").click()
    expect(page.locator("#player p")).to_have_text("This browser cannot play videos/11.avi.")
    assert not moved_notice(page)
