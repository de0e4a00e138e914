"""A conversation's questions at a moment of the video."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog import Turn, UserError
from avdialog.inference.conversation import FUTURE_LEFT_OUT
from tests.inference.test_chat import filmed, filmed_once  # noqa: F401
from tests.media import write_video
from tests.mock_server import MockServer, parts_of

SEEING = ["pretrained.sound=none", "pretrained.frames=2", 'pretrained.instruction=""']
SECONDS = 120


def clock_face(time):
    """Its grey level is twice the second."""
    return np.full((48, 64, 3), 2 * int(time), np.uint8)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "long.mp4", np.arange(SECONDS), clock_face)


@pytest.fixture
def server():
    with MockServer() as server:
        yield server


@pytest.fixture
def open_chat(server, video):
    return lambda *overrides: avdialog.load_pretrained("m", [*SEEING, *overrides], url=server.url).open(video)


def seconds_shown(request):
    files = [io.BytesIO(base64.b64decode(part["url"].partition(",")[2])) for part in parts_of(request, "image_url")]
    return pytest.approx([np.mean(Image.open(file)) / 2 for file in files], abs=1.1)


def questions_in(request):
    return [line for text in parts_of(request, "text") for line in text.splitlines() if line.endswith("?")]


def test_a_question_gets_the_frames_of_its_time_and_keeps_it_in_the_history(open_chat, server):
    chat = open_chat("input.window=20")
    chat.ask("Now?", time="1:00.5")
    assert seconds_shown(server.requests[-1]) == [50, 60]
    chat.ask("Then?", start=10, end="0:30")
    assert seconds_shown(server.requests[-1]) == [15, 25]
    chat.ask("All?")
    assert seconds_shown(server.requests[-1]) == [30, 89]
    assert chat.history == [Turn("Now?", "A", time=60.5), Turn("Then?", "A", start=10, end=30), Turn("All?", "A")]


def test_after_a_jump_back_later_rounds_are_left_out_until_their_time_has_come(open_chat, server):
    chat = open_chat()
    chat.history.append(Turn("Early?", "yes", time="0:05"))
    chat.ask("Late?", time=30)
    assert FUTURE_LEFT_OUT not in chat.warnings
    chat.ask("All?")
    chat.ask("Back?", time=10)
    assert questions_in(server.requests[-1]) == ["Early?", "Back?"]
    chat.ask("Late again?", time=30)
    assert questions_in(server.requests[-1]) == ["Early?", "Late?", "Back?", "Late again?"]
    assert chat.warnings.count(FUTURE_LEFT_OUT) == 1


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"time": "soon"}, "time: 'soon' is no time"),
        ({"end": -1}, "end: '-1' is no time"),
        ({"start": 20, "time": 10}, "start, 0:20, lies after time, 0:10"),
        ({"time": "10:00"}, "10:00, lies far past"),
    ],
)
def test_a_refused_time_leaves_the_history_as_it_was(open_chat, server, times, message):
    chat = open_chat()
    chat.ask("First?", time=1)
    with pytest.raises(UserError, match=message):
        chat.ask("Second?", **times)
    assert chat.history == [Turn("First?", "A", time=1)] and len(server.requests) == 1


def test_too_few_frames_are_warned_of_once_and_only_if_a_question_may_get_them(open_chat, caplog):
    def of_frames(warnings):
        return [warning for warning in warnings if "2 frames of" in warning]

    chat = open_chat("input.window=20")
    chat.ask("Now?", time=100)
    assert not of_frames(chat.warnings) and not of_frames(caplog.messages)
    for time in (90, 100):
        chat.ask("So far?", start=0, time=time)
    (warning,) = of_frames(chat.warnings)
    assert "1:30" in warning and of_frames(caplog.messages) == [warning]
    assert of_frames(open_chat().warnings)


@pytest.mark.usefixtures("filmed")
def test_a_runs_span_lies_in_the_window_and_is_in_the_whole_videos_time(video):
    chat = avdialog.load_run("models/mixer", ["input.window=3"]).open(video)
    chat.ask("At the very start?", time=0)
    start, end = chat.ask("What?", time="1:30").span
    assert 87 <= start < end <= 90
    assert [turn.time for turn in chat.history] == [0, 90]
