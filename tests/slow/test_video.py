"""From pixels and sound to answers, with the real pretrained encoders."""

import re
import shutil
import socket
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from avdialog.demo.clips import NEW_CLIP, NEW_FACTS, TOPICS, write_clip
from avdialog.files.extracted import read_record
from tests.helpers import BROWSER, browser_of, help_example
from tests.media import write_video

pytestmark = pytest.mark.slow

OTHER_FACTS = {"colour": "blue", "shape": "square", "movement": "left", "tone": "low"}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video") / "my demo"
    result = subprocess.run([sys.executable, "-m", "avdialog", "demo", "--video", "--out", folder], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield result.stdout.decode()


def test_the_demo_learns_sight_and_sound_and_chats_about_a_new_clip(demo):
    right, asked = map(int, re.search(r"Exactly right: (\d+) of (\d+)", demo).groups())
    assert right >= 0.85 * asked
    said = demo.partition("$ python -m avdialog chat")[2].splitlines()[1:5]
    assert said == [topic.answer.format(NEW_FACTS[key]) for key, topic in TOPICS.items()]


def test_the_examples_in_the_help_run(demo, cli):
    assert "1 extracted" in cli(*help_example("extract")).out
    assert cli(*help_example("chat")).out == "It is yellow.\n"


@pytest.fixture
def address(demo):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "avdialog", *help_example("serve"), "--port", str(port), "--max-upload", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert f"http://127.0.0.1:{port}" in server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


class Visitor:
    def __init__(self, browser, address, requests):
        self.page = browser.new_context(viewport={"width": 1100, "height": 720}).new_page()
        self.page.on("request", lambda request: requests.append(request.url))
        self.page.goto(address)
        self.answers, self.questions = (self.page.get_by_test_id(role) for role in ("bot", "user"))

    def upload(self, path):
        self.page.locator("#video input[type=file]").set_input_files(path)

    def ask(self, question):
        self.page.get_by_label("Question").fill(question)
        self.page.get_by_label("Question").press("Enter")


@pytest.mark.skipif(not BROWSER, reason="needs chromium or google-chrome on the PATH")
def test_two_visitors_upload_and_ask_in_a_browser(address):
    write_clip(Path("other.mp4"), OTHER_FACTS, np.random.default_rng(1))
    Path("large.mp4").write_bytes(bytes(1_100_000))
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser, requests = browser_of(playwright), []
        first, second = (Visitor(browser, address, requests) for _ in range(2))
        second.ask("What colour is it?")
        expect(second.page.get_by_label("Problem")).to_have_value("Upload a video first.")
        second.upload("large.mp4")
        expect(second.page.locator("#video")).to_contain_text(re.compile("Error.*up to 1 MB"))
        large = {"files": {"name": "large.mp4", "mimeType": "video/mp4", "buffer": Path("large.mp4").read_bytes()}}
        assert second.page.request.post(f"{address}/gradio_api/upload", multipart=large).status == 413

        first.upload(NEW_CLIP)
        expect(first.page.locator("#video video")).to_be_visible()
        first.ask("What colour is it?")
        expect(first.answers).to_have_text(["It is yellow."])

        second.page.reload()
        second.upload("other.mp4")
        expect(second.page.locator("#video video")).to_be_visible()
        second.ask("What colour is it?")
        expect(second.answers).to_have_text(["It is blue."])
        markup = "<img src=x onerror='window.hit=1'> **bold** $$x$$"
        second.ask(markup)
        expect(second.questions).to_have_text(["What colour is it?", markup])
        assert second.page.evaluate("window.hit") is None

        first.ask("What can you hear?")
        expect(first.answers).to_have_text(["It is yellow.", "I hear a high tone."])
        expect(first.page.locator("#moment img")).to_be_visible()
        first.page.screenshot(path="page.png")
        first.page.locator("#seek").click()
        first.page.wait_for_function("document.querySelector('#video video').currentTime > 0")
        assert all(url.startswith((address, "data:", "blob:")) for url in requests)


def test_sam_finds_the_shape_and_the_background(demo, cli):
    sam = "extract.objects.kind=objects", "extract.objects.model=facebook/sam-vit-base", "extract.objects.points=5"
    cli("extract", NEW_CLIP, "--out", "sam", "--streams", "objects", *sam)
    rows = np.load("sam/objects/new_clip.npz")["rows"]
    assert rows.shape[1] == 256 and 2 <= len(rows) <= 6


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_speech_is_transcribed_and_a_pretrained_model_sees_and_hears(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", "a.wav", "The name of my dog is Peter."], check=True)
    with wave.open("a.wav") as file:
        speech, rate = np.frombuffer(file.readframes(-1), "<i2").astype(np.float32) / 2**15, file.getframerate()
    red = np.full((96, 96, 3), (220, 20, 20), np.uint8)
    write_video("in/talk.mp4", draw=lambda _: red, sound=speech[None], rate=rate)
    write_video("in/quiet.mp4", sound=np.zeros((1, 48000), np.float32))
    cli("extract", "in", "--out", "out", "--streams", "transcript")
    assert "dog is peter" in read_record(Path("out/transcript/talk.json")).text.lower()
    assert read_record(Path("out/transcript/quiet.json")).text == ""

    questions = "--question", "What colour is the picture?", "--question", "What is the name of the dog?"
    model = "--pretrained", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "pretrained.frames=2"
    seen, heard = cli("chat", "--video", "in/talk.mp4", *model, *questions).out.lower().splitlines()
    assert "red" in seen and "peter" in heard
