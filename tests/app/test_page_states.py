"""The chat page says what is going on. A stand-in answers, so that each wait lasts as long as the test wants."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.app.stand_in import ONLY_SPEECH
from tests.helpers import ROOT
from tests.media import write_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("page states")]
expect.set_options(timeout=60_000)


class StandInServer:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self, megabytes=5, name="stand-in"):
        command = [sys.executable, "-m", "tests.app.stand_in", str(self.port), str(megabytes), name]
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE)
        assert b"in a browser" in self.process.stdout.readline()

    def stop(self):
        self.process.terminate()
        self.process.communicate()

    @contextmanager
    def holding(self, step):
        """The assistant does not finish reading a "video", or an "answer", until the block ends."""
        file = self.folder / f"hold {step}"
        file.touch()
        try:
            yield
        finally:
            file.unlink()


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    server = StandInServer(tmp_path_factory.mktemp("server"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def open_tab(browser, server):
    context = browser.new_context(viewport={"width": 1100, "height": 720})
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))

    def open_tab():
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{server.port}")
        return page

    yield open_tab
    context.close()
    assert not errors


@pytest.fixture
def page(open_tab, tmp_path):
    """A tab with one answer about first.mp4."""
    page = open_tab()
    choose(page, write_video(tmp_path / "first.mp4"))
    send(page, "What?")
    expect_answers(page, "Answer 1 about first.mp4")
    return page


def choose(page, path):
    page.get_by_label("Video, up to").set_input_files(path)


def send(page, question):
    page.get_by_label("Question").fill(question)
    page.get_by_role("button", name="Send").click()


def expect_answers(page, *texts):
    expect(page.locator(".answer")).to_have_text([re.compile(f"^{text}Attended") for text in texts])


def test_an_upload_and_the_reading_of_a_video_show_progress(open_tab, server, tmp_path):
    page = open_tab()
    path = write_video(tmp_path / "long.mp4")
    path.write_bytes(path.read_bytes() + bytes(2_000_000))
    loading = page.locator("#loading")
    expect(page.get_by_label("Question")).to_be_visible()
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    slow_line = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 500_000}
    network.send("Network.emulateNetworkConditions", slow_line)
    with server.holding("video"):
        choose(page, path)
        expect(loading).to_contain_text(re.compile(r"Uploading the video… [1-9]\d%"))
        expect(loading).to_contain_text("Reading the video")
        expect(loading.get_by_role("progressbar")).to_be_visible()
    expect(loading).to_be_hidden()
    expect(page.locator("video")).to_be_visible()


def test_an_answer_and_a_wait_for_the_model_show_progress(page, open_tab, server, tmp_path):
    other = open_tab()
    choose(other, write_video(tmp_path / "other.mp4"))
    expect(other.locator("video")).to_be_visible()
    with server.holding("answer"):
        send(page, "Why?")
        send(page, "How?")
        expect(page.locator("#chat .pending")).to_have_text([re.compile(r"Answering… \d+ s"), "Waiting for its turn…"])
        send(other, "Who?")
        expect(other.locator("#chat .pending")).to_contain_text("Waiting for the model")
    expect_answers(other, "Answer 1 about other.mp4")
    expect_answers(page, *(f"Answer {number} about first.mp4" for number in (1, 2, 3)))
    expect(page.get_by_role("progressbar")).to_have_count(0)


def test_an_answers_words_are_shown_as_they_come(page, server):
    with server.holding("answer"):
        send(page, "Think aloud")
        expect(page.locator("#chat .pending")).to_have_text("Well, it…")
    expect_answers(page, *(f"Answer {number} about first.mp4" for number in (1, 2)))


def test_the_chat_follows_the_words_unless_its_reader_has_scrolled_back(page, server):
    chat = page.locator("#chat")

    def below_the_view_once_it_has_grown():
        height = chat.evaluate("chat => chat.scrollHeight")
        page.wait_for_function(f"document.querySelector('#chat').scrollHeight > {height + 400}")
        return chat.evaluate("chat => chat.scrollHeight - chat.scrollTop - chat.clientHeight")

    with server.holding("answer"):
        send(page, "Go on and on")
        assert below_the_view_once_it_has_grown() < 2
        chat.evaluate("chat => { chat.scrollTop = 0 }")
        assert below_the_view_once_it_has_grown() > 400
        chat.evaluate("chat => { chat.scrollTop = chat.scrollHeight }")
        assert below_the_view_once_it_has_grown() < 2


def test_an_empty_question_and_an_empty_answer_get_a_word(page):
    send(page, "  ")
    expect(page.get_by_role("alert")).to_have_text("Type a question first.")
    send(page, "Say nothing")
    expect(page.locator(".answer").last).to_have_text("The model gave an empty answer.")
    expect(page.locator("#problem")).to_be_hidden()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.mp4", b"no video", "notes.mp4 is damaged"),
        ("empty.mp4", b"", "empty.mp4"),
        ("large.mp4", 5_000_001, "large.mp4 is larger than 5 MB."),
        ("unwelcome.mp4", None, "unwelcome.mp4 has no features."),
    ],
)
def test_a_file_that_is_refused_changes_nothing(page, tmp_path, name, content, message):
    path = write_video(tmp_path / name)
    if content is not None:
        path.write_bytes(bytes(content))
    page.get_by_label("Caption").fill("a cat")
    choose(page, path)
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("video")).to_be_visible()
    expect(page.locator("#warnings")).to_have_text(ONLY_SPEECH)
    assert page.locator("#file").evaluate("chooser => chooser.files[0].name") == "first.mp4"
    send(page, "Why?")
    expect_answers(page, "Answer 1 about first.mp4", "Answer 2 about first.mp4 a cat")


def test_a_question_about_a_file_that_is_then_refused_is_not_asked_of_the_old_video(page, server, tmp_path):
    with server.holding("video"):
        choose(page, write_video(tmp_path / "unwelcome.mp4"))
        send(page, "Why?")
    expect(page.locator("#chat .problem")).to_have_text("Not asked, as unwelcome.mp4 was not opened.")
    expect_answers(page, "Answer 1 about first.mp4")


@pytest.mark.parametrize(("name", "new_caption"), [("second.mp4", ""), ("third.mp4", "a dog")])
def test_a_new_video_takes_over_once_it_is_open(page, server, tmp_path, name, new_caption):
    player = page.locator("video")
    player.evaluate("video => { video.loop = true; return video.play() }")
    page.get_by_label("Caption").fill("a cat")
    with server.holding("video"):
        choose(page, write_video(tmp_path / name))
        if new_caption:
            page.get_by_label("Caption").fill(new_caption)
        send(page, "Why?")
        expect(player).to_be_visible()
        expect_answers(page, "Answer 1 about first.mp4")
    expect_answers(page, f"Answer 1 about {name} {new_caption}".strip())
    expect(page.locator(".question")).to_have_text(["Why?"])
    expect(player).to_have_js_property("paused", True)


def test_warnings_are_shown_before_the_first_question_and_as_they_arise(open_tab, tmp_path):
    page = open_tab()
    choose(page, write_video(tmp_path / "silent.mp4"))
    expect(page.locator("#warnings")).to_have_text(f"{ONLY_SPEECH} silent.mp4 has no sound.")
    send(page, "Warn me")
    expect(page.locator("#warnings")).to_have_text(f"{ONLY_SPEECH} silent.mp4 has no sound. The history is too long.")


def test_each_answer_keeps_its_own_seconds(page):
    send(page, "Why?")
    send(page, "How?")
    answers = page.locator(".answer")
    expect(answers).to_contain_text(["0.0 to 0.5 s", "1.0 to 1.5 s", "2.0 to 2.5 s"])
    assert len({picture.get_attribute("src") for picture in answers.locator("img").all()}) == 3
    page.locator("video").evaluate("video => { video.playbackRate = 0 }")
    answers.nth(1).get_by_role("button", name="Play from").click()
    expect(page.locator("video")).to_have_js_property("currentTime", 1)
    expect(page.locator("video")).to_have_js_property("paused", False)


def test_a_server_that_fails_is_not_called_unreachable_for_ever(page):
    send(page, "Break the reply")
    expect(page.locator("#chat .problem")).to_contain_text("The server did not take the request")
    expect(page.locator("#problem")).to_be_hidden()


def test_after_a_restart_the_notice_goes_before_the_answer_comes_though_the_file_has_moved(page, server, tmp_path):
    server.stop()
    (tmp_path / "first.mp4").rename(tmp_path / "moved.mp4")
    send(page, "Why?")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    with server.holding("answer"):
        server.start(name="another")
        expect(page.locator("#chat .pending")).to_contain_text("Answering")
        expect(page.locator("#problem")).to_be_hidden()
        expect(page.get_by_role("heading")).to_have_text("another")
    expect_answers(page, "Answer 1 about first.mp4", "Answer 2 about first.mp4")


def test_a_restart_with_a_lower_limit_is_explained(page, server):
    """The last test, as it leaves that limit in place."""
    server.stop()
    server.start(megabytes=0.001)
    send(page, "Why?")
    expect(page.locator("#chat .problem")).to_have_text("first.mp4 is larger than 0.001 MB.")
    expect(page.get_by_label("Video, up to 0.001 MB")).to_be_visible()
