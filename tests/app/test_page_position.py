"""The chat page asks at the player's position. A stand-in answers "When?" with the times that it was given."""

import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.app.test_page_states import choose, open_tab, send, server  # noqa: F401
from tests.media import tone, write_sound, write_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("page position")]


@pytest.fixture
def page(open_tab, tmp_path):  # noqa: F811
    """A tab with a video of 70 seconds."""
    page = open_tab()
    choose(page, write_video(tmp_path / "long.mp4", times=np.arange(700) / 10))
    expect(page.locator("video")).to_have_js_property("duration", 70)
    return page


def move_to(page, seconds):
    page.locator("video").evaluate(f"video => {{ video.currentTime = {seconds} }}")
    expect(page.locator("video")).to_have_js_property("seeking", False)


def expect_times(page, text):
    expect(page.locator("#chat .pending")).to_have_count(0)
    expect(page.locator(".answer").last).to_contain_text(f"When? {text}")


def test_a_question_is_asked_where_the_player_is_and_leads_back_there(page):
    box, player = page.get_by_label("Question"), page.locator("video")
    expect(box).to_have_accessible_description("whole video")
    send(page, "When?")
    expect_times(page, "None after []")

    move_to(page, 62.745)
    expect(box).to_have_accessible_description("at 1:02")
    send(page, "When?")
    expect_times(page, "62.745 after [None]")
    expect(page.locator("figcaption").last).to_have_text("Attended to 1:01.2 to 1:02.7")

    page.get_by_label("Ask about all of it").press("Space")
    expect(box).to_have_accessible_description("whole video")
    send(page, "When?")
    expect_times(page, "None after [None, 62.745]")
    page.get_by_label("Ask about all of it").uncheck()

    move_to(page, 69.8)
    player.evaluate("video => video.play()")
    expect(player).to_have_js_property("ended", True)
    expect(box).to_have_accessible_description("whole video")

    page.get_by_role("button", name="at 1:02").press("Enter")
    expect(box).to_have_accessible_description("at 1:02")
    send(page, "When?")
    expect_times(page, "62.745 after [None, 62.745, None]")
    expect(page.locator(".question")).to_have_text(["When?", "When?at 1:02"] * 2)


def test_a_question_keeps_its_time_while_it_waits_and_is_sent_again(page):
    page.context.set_offline(True)
    for seconds in (5, 9):
        move_to(page, seconds)
        send(page, "When?")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    page.locator("video").evaluate("video => video.play()")
    expect(page.locator("#when")).to_have_text(re.compile(r"at 0:[1-5]\d"))
    page.context.set_offline(False)
    expect_times(page, "9.0 after [5.0]")


def test_only_a_file_that_is_open_and_can_be_played_has_a_position(page, server, tmp_path):  # noqa: F811
    when, whole = page.locator("#when"), page.get_by_label("Ask about all of it")
    move_to(page, 2)
    choose(page, write_video(tmp_path / "unwelcome.mp4"))
    expect(page.get_by_role("alert")).to_contain_text("has no features")
    expect(when).to_have_text("at 0:02")

    with server.holding("video"):
        choose(page, write_video(tmp_path / "old.avi"))
        expect(when).to_have_text("whole video")
        send(page, "When?")
    expect_times(page, "None after []")
    expect(page.locator("#unplayable")).to_be_visible()
    expect(when).to_have_text("whole video")
    expect(whole).to_be_hidden()

    choose(page, write_sound(tmp_path / "song.wav", tone(3, 48000)[None]))
    expect(when).to_have_text("whole sound")
    expect(whole).to_be_visible()
    move_to(page, 2)
    send(page, "When?")
    expect_times(page, "2.0 after []")

    Image.new("RGB", (64, 48), "red").save(tmp_path / "still.png")
    choose(page, tmp_path / "still.png")
    expect(page.get_by_alt_text("The picture")).to_be_visible()
    expect(when).to_be_hidden()
    expect(whole).to_be_hidden()
    send(page, "When?")
    expect_times(page, "None after []")
