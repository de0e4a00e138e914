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
from playwright.sync_api import sync_playwright

from avdialog.data.extracted import read_record
from avdialog.demo.clips import NEW_CLIP, NEW_FACTS, TOPICS, write_clip
from tests.app.test_page import Tab
from tests.helpers import BROWSER, browser_of, help_example
from tests.media import write_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("video demo")]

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
    command = [sys.executable, "-m", "avdialog", *help_example("serve"), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert f"http://127.0.0.1:{port}" in server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.skipif(not BROWSER, reason="needs chromium or google-chrome on the PATH")
def test_the_page_answers_rightly_about_each_tabs_clip(address):
    write_clip(Path("other.mp4"), OTHER_FACTS, np.random.default_rng(1))
    with sync_playwright() as playwright:
        browser = browser_of(playwright)
        first, second = Tab(browser, address), Tab(browser, address)
        first.upload(NEW_CLIP)
        second.upload("other.mp4")
        assert first.ask("What colour is it?") == "It is yellow."
        assert second.ask("What colour is it?") == "It is blue."
        assert first.ask("What can you hear?") == "I hear a high tone."
        first.page.screenshot(path="page.png")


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
