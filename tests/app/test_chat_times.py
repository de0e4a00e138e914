"""`avdialog chat` and the page's server give each question its time."""

import io
from pathlib import Path

import pytest

from avdialog.app.page import ChatServer
from tests.app.stand_in import StandIn
from tests.media import write_video

CHAT = "chat", "--pretrained", "any", "--video", "a.mp4"


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("avdialog.cli.chat.chosen_assistant", lambda _: StandIn())
    Path("a.mp4").touch()


def flags(*questions):
    return [word for question in questions for word in ("--question", question)]


def test_a_time_stays_in_force_until_another_is_given(cli, monkeypatch):
    lines = ["When?", "@1:23.5 When?", "When?", "@ 1:00:00", "When?", "@All When?", "When?", "@0 When?"]
    answers = cli(*CHAT, "--time", "0:07", *flags(*lines)).out.splitlines()
    assert [answer.split()[1] for answer in answers] == ["7.0", "83.5", "83.5", "3600.0", "None", "None", "0.0"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert cli(*CHAT, "--time", "7").out.splitlines() == answers


@pytest.mark.parametrize("question", ["3:30 is on the clock. When?", "@anna: When?", "@allen When?", "Is @1:23 When?"])
def test_an_ordinary_question_gives_no_time(cli, question):
    assert cli(*CHAT, *flags(question)).out == f"{question} None after []\n"


def test_only_a_lines_first_time_is_one(cli):
    assert cli(*CHAT, *flags("@all @2x When?")).out == "@2x When? None after []\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--time", "soon"], "--time: 'soon' is no time"),
        (flags("What?", "@1:75 What?"), "'1:75' is no time"),
        (flags("@-5 What?"), "'-5' is no time"),
        (flags("@1:23What?"), "'1:23What?' is no time"),
    ],
)
def test_a_time_that_cannot_be_read_is_refused_before_the_model_is_loaded(cli, monkeypatch, arguments, message):
    monkeypatch.setattr("avdialog.cli.chat.chosen_assistant", lambda _: pytest.fail("it was loaded"))
    assert message in cli.refuses(*CHAT, *arguments)


def test_a_terminal_shows_the_time_in_force_and_goes_on_after_a_bad_one(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("@83\n@1:75 When?\nWhen?\n@all\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    result = cli(*CHAT)
    assert result.out == "> at 1:23> at 1:23> When? 83.0 after []\nat 1:23> > "
    assert "@1:23" in result.err and "'1:75' is no time" in result.err
    assert "attended to 1:21.5 to 1:23)" in result.err


@pytest.fixture
def reply(tmp_path):
    server = ChatServer(StandIn(), tmp_path.resolve(), 1_000_000)
    message = {"video": str(write_video("a.mp4")), "question": "When?", "history": []}
    return lambda **changes: server.reply(message | changes)


def test_the_server_takes_each_messages_own_times(reply):
    assert reply(time=2, history=[["A?", "a", None], ["B?", "b", 1.5]])["text"] == "When? 2.0 after [None, 1.5]"
    assert reply(time=None)["text"] == "When? None after []"


@pytest.mark.parametrize("time", [-1, 1e9, "soon", True, [1], {}])
def test_the_server_refuses_what_is_no_time(reply, time):
    assert reply(time=time)["problem"].startswith("The question's time: ")
    assert reply(history=[["A?", "a", 1], ["B?", "b", time]])["problem"].startswith("Round 2 of the history: ")


@pytest.mark.parametrize("history", [None, "abc", ["abc"], [["A?", "a"]], [["A?", 3, 1]], [["A?", "a", 1, ["x"]]]])
def test_the_server_refuses_a_history_of_another_form(reply, history):
    assert "Reload the page" in reply(history=history)["problem"]
