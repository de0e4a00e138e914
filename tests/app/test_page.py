"""`avdialog serve --run`, in a browser."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from PIL import Image
from playwright.sync_api import expect

import avdialog
from avdialog.dialog.question import Answer
from tests.helpers import read, write
from tests.inference.test_chat import filmed_once  # noqa: F401
from tests.media import tone, write_sound, write_video

pytestmark = pytest.mark.xdist_group("page")
expect.set_options(timeout=60_000)

SOUND = tone(3, 48000)[None]
TOO_LONG = "decode.min_length=7"  # no answer ends before the limit


class Server:
    def __init__(self, folder, temporary):
        self.folder, self.temporary = folder, temporary
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"

    def start(self, run, *overrides):
        serve = "serve", "--run", run, "--port", str(self.port), "--max-upload", "1", *overrides
        environment = os.environ | {"TMPDIR": str(self.temporary)}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "avdialog", *serve], cwd=self.folder, env=environment, stdout=subprocess.PIPE
        )
        assert self.address in self.process.stdout.readline().decode()

    def stop(self):
        self.process.terminate()
        self.process.communicate()

    def uploads(self):
        return list(self.temporary.glob("avdialog-*/*/*"))


class Tab:
    def __init__(self, browser, address, width=1100):
        self.page, self.requests, self.errors = browser.new_page(viewport={"width": width, "height": 720}), [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(address)
        self.questions, self.answers = self.page.locator(".question"), self.page.locator(".answer")
        self.box, self.caption = self.page.get_by_label("Question"), self.page.get_by_label("Caption")
        self.problem, self.warnings = self.page.locator("#problem"), self.page.locator("#warnings")
        self.player = self.page.locator("video")

    def choose(self, path):
        self.page.get_by_label("Video, up to").set_input_files(path)

    def upload(self, path):
        self.choose(path)
        expect(self.page.locator("#loading")).to_be_hidden()
        expect(self.player).to_be_visible()

    def send(self, question):
        self.box.fill(question)
        self.page.get_by_role("button", name="Send").click()

    def said(self, count):
        """The answers without their marks, once there are so many."""
        expect(self.answers).to_have_count(count)
        return self.answers.evaluate_all("all => all.map(a => a.firstChild?.nodeValue ?? '')")

    def ask(self, question):
        count = self.answers.count()
        self.send(question)
        return self.said(count + 1)[-1]


@pytest.fixture(scope="module")
def captioned(filmed_once, tmp_path_factory):  # noqa: F811
    """The tiny run, marked as trained with captions, which the video demo lacks."""
    folder = shutil.copytree(filmed_once, tmp_path_factory.mktemp("page") / "work space")
    write(folder / "models/mixer/run.json", read(folder / "models/mixer/run.json") | {"saw_captions": True})
    return folder


@pytest.fixture(scope="module")
def assistant(captioned):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(captioned)
        yield avdialog.load_run("models/mixer")


@pytest.fixture(scope="module")
def server(browser, captioned, tmp_path_factory):
    server = Server(captioned, tmp_path_factory.mktemp("temporary"))
    try:
        server.start("models/mixer")
        yield server
    finally:
        server.stop()


@pytest.fixture
def tab(browser, server):
    tab = Tab(browser, server.address)
    yield tab
    tab.page.close()
    assert not tab.errors and all(url.startswith((server.address, "data:", "blob:")) for url in tab.requests)


@pytest.fixture
def clip(request, tmp_path):
    """A real clip, if the test data is there."""
    if os.environ.get("AVDIALOG_TESTDATA"):
        return request.getfixturevalue("testdata") / "data/real_clips/videos/F1N01.mp4"
    return write_video(tmp_path / "clip.mp4", sound=SOUND)


def test_each_tab_gets_the_answers_of_its_own_conversation(browser, server, tab, assistant, clip):
    narrow, markup = Tab(browser, server.address, 390), "<img src=x onerror='window.hit=1'> **b** $$x$$ {{y}} ${z}"
    tab.upload(clip), narrow.upload(clip)
    first, second = assistant.open(clip), assistant.open(clip)
    assert tab.ask("What is it?") == first.ask("What is it?").text
    assert narrow.ask("x" * 90) == second.ask("x" * 90).text
    answer = first.ask(markup)
    assert tab.ask(markup) == answer.text
    expect(tab.questions).to_have_text(["What is it?", markup])
    assert ("Cut off" in tab.answers.last.inner_text()) == answer.truncated
    expect(tab.answers.last.get_by_role("figure")).to_contain_text("{:.1f} to {:.1f} s".format(*answer.span))
    tab.answers.last.get_by_role("button", name="Play from").click()
    tab.page.wait_for_function(f"document.querySelector('video').currentTime > {answer.span[0]}")
    assert narrow.page.locator("#page").evaluate(
        "page => page.scrollWidth <= page.clientWidth && page.clientWidth < 390"
    )
    narrow.page.close()

    tab.page.get_by_role("button", name="New conversation").click()
    tab.page.get_by_label("Ask about all of it").check()
    assert tab.ask("What is it?") == first.history[0].answer


def test_an_edited_caption_keeps_the_history_and_a_new_clip_keeps_neither(tab, assistant, clip):
    tab.caption.fill("a dog runs")
    tab.upload(clip)
    before, after = (assistant.open(clip, caption=caption) for caption in ("a dog runs", "a man sits down"))
    assert tab.ask("What?") == before.ask("What?").text
    tab.caption.fill("a man sits down")
    after.history = list(before.history)
    assert tab.ask("Why?") == after.ask("Why?").text != before.ask("Why?").text

    tab.upload("new_clip.mp4")
    expect(tab.caption).to_have_value("")
    expect(tab.questions).to_have_count(0)
    assert tab.ask("What?") == assistant.open("new_clip.mp4").ask("What?").text


def test_what_is_typed_while_an_answer_is_pending_or_offline_is_kept(tab, assistant, clip):
    tab.upload(clip)
    tab.page.context.set_offline(True)
    tab.send("What?"), tab.send("Why?"), tab.box.fill("And th")
    expect(tab.problem).to_contain_text("cannot be reached")
    tab.page.context.set_offline(False)
    chat = assistant.open(clip)
    assert tab.said(2) == [chat.ask("What?").text, chat.ask("Why?").text]
    expect(tab.box).to_have_value("And th")
    expect(tab.player).to_be_visible()
    expect(tab.problem).to_be_hidden()


def test_warnings_about_the_sound_reach_the_page(tab, tmp_path):
    tab.upload(write_video(tmp_path / "silent.webm"))
    tab.ask("What can you hear?")
    expect(tab.warnings).to_contain_text("silent has no rows of sound")

    tab.upload(write_video(tmp_path / "muted.mp4", sound=0 * SOUND))
    expect(tab.warnings).to_contain_text("muted has no sound")

    path = write_video(tmp_path / "unknown.mkv", sound=SOUND)
    path.write_bytes(path.read_bytes().replace(b"A_FLAC", b"A_NONE"))
    tab.upload(path)
    tab.ask("What can you hear?")
    assert tab.warnings.inner_text().startswith("unknown.mkv: its sound track cannot be decoded")

    tab.upload(write_video(tmp_path / "good.mp4", sound=SOUND))
    tab.caption.fill("a tone")
    tab.ask("What can you hear?")
    expect(tab.warnings).to_be_hidden()


def test_an_avi_is_shown_by_a_frame_and_can_be_asked_about(tab, assistant, tmp_path):
    tab.upload(path := write_video(tmp_path / "old.avi"))
    expect(tab.page.get_by_text("cannot play the video, but you can ask")).to_be_visible()
    assert tab.player.get_attribute("poster").startswith("data:image/jpeg")
    assert tab.ask("What?") == assistant.open(path).ask("What?").text
    expect(tab.problem).to_be_hidden()
    expect(tab.page.get_by_role("button", name="Play from")).to_be_hidden()


def test_a_sound_file_plays_and_is_answered_from_its_sound(tab, assistant, tmp_path):
    tab.upload(path := write_sound(tmp_path / "song.wav", SOUND))
    assert tab.ask("What can you hear?") == assistant.open(path).ask("What can you hear?").text
    expect(tab.warnings).to_contain_text("song.wav is sound with no pictures")
    tab.page.get_by_role("button", name="Play from").click()
    expect(tab.player).to_have_js_property("paused", False)
    expect(tab.page.locator("#unplayable, #problem, #chat img").locator("visible=true")).to_have_count(0)


def test_a_still_picture_is_shown_as_one_and_has_no_seconds(tab, clip, tmp_path):
    Image.new("RGB", (64, 48), "red").save(tmp_path / "still.png")
    tab.upload(clip)
    tab.choose(tmp_path / "still.png")
    expect(tab.page.get_by_alt_text("The picture")).to_have_js_property("naturalWidth", 64)
    tab.ask("What is it?")
    expect(tab.page.locator("video, #unplayable, figure").locator("visible=true")).to_have_count(0)
    tab.upload(clip)
    expect(tab.page.get_by_alt_text("The picture")).to_be_hidden()


def test_mistakes_are_named_and_the_question_stays(tab, server, tmp_path):
    tab.send("What?")
    expect(tab.page.get_by_role("alert")).to_have_text("Upload a video first.")
    expect(tab.box).to_have_value("What?")

    (tmp_path / "large.mp4").write_bytes(large := bytes(1_100_000))
    tab.choose(tmp_path / "large.mp4")
    expect(tab.problem).to_have_text("large.mp4 is larger than 1 MB.")
    files = {"files": {"name": "large.mp4", "mimeType": "video/mp4", "buffer": large}}
    assert tab.page.request.post(f"{server.address}/gradio_api/upload", multipart=files).status == 413

    tab.choose(write(tmp_path / "notes.mp4", "no video"))
    expect(tab.problem).to_contain_text("notes.mp4 is damaged, or is not a video")
    tab.box.press("Enter")
    expect(tab.problem).to_have_text("Upload a video first.")
    expect(tab.box).to_have_value("What?")


def test_only_uploads_are_read(tab, server, clip):
    with tab.page.expect_request(
        lambda request: "component_server" in request.url and "video" in request.post_data_json["data"]
    ) as sent:
        tab.upload(clip)
    body = sent.value.post_data_json | {"data": {"video": str(clip)}}
    assert tab.page.request.post(sent.value.url, data=body).json()["absent"]


def test_an_open_tab_goes_on_after_a_restart_with_another_run(browser, server, tab, assistant, clip, filmed_once):  # noqa: F811
    """The last test to use the server, as it leaves that other run in place."""
    tab.upload(clip)
    before, after = assistant.open(clip), avdialog.load_run("models/mixer", [TOO_LONG]).open(clip)
    assert tab.ask("What?") == before.ask("What?").text and server.uploads()
    server.stop()
    assert not server.uploads()
    tab.send("Why?")
    expect(tab.problem).to_contain_text("cannot be reached")
    server.start(shutil.copytree(filmed_once / "models/mixer", server.temporary / "plain"), TOO_LONG)
    after.history = list(before.history)
    assert tab.said(2) == [before.history[0].answer, after.ask("Why?").text]
    expect(tab.answers.last).to_contain_text("Cut off")
    expect(tab.page.get_by_role("heading")).to_have_text("plain")
    expect(tab.problem).to_be_hidden()

    fresh = Tab(browser, server.address)
    expect(fresh.box).to_be_visible()
    expect(fresh.caption).to_be_hidden()  # this run was trained with none


def test_whether_a_model_reads_a_caption(assistant):
    assert assistant.reads_caption and avdialog.load_pretrained("llava", ["extract.transcript=null"]).reads_caption
    assert not avdialog.load_run("models/mixer", ["input.caption=sum"]).reads_caption


def test_the_command_marks_an_answer_that_was_cut_off(assistant, cli, monkeypatch):
    asking = "chat", "--video", "new_clip.mp4", "--question", "What?"
    result = cli(*asking, TOO_LONG)
    assert "cut off" in result.err and "cut off" not in result.out
    monkeypatch.setattr(avdialog.Conversation, "ask", lambda *_, **__: Answer("It is whole."))
    assert "cut off" not in cli(*asking).err
