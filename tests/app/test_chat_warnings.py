"""`avdialog chat` shows a conversation's warnings."""

import logging

import pytest

from tests.app.stand_in import ONLY_SPEECH, StandIn


class LoggingStandIn(StandIn):
    def open(self, video, **descriptions):
        logging.getLogger("avdialog.inference").warning(ONLY_SPEECH)
        return super().open(video, **descriptions)


@pytest.mark.parametrize("assistant", [StandIn(), LoggingStandIn()])
def test_each_warning_is_shown_once(cli, monkeypatch, tmp_path, assistant):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("avdialog.cli.chat.chosen_assistant", lambda _: assistant)
    (tmp_path / "silent.mp4").touch()
    result = cli("chat", "--pretrained", "any", "--video", "silent.mp4", "--question", "Warn me", "--question", "Why?")
    warnings = [line.removeprefix("warning: ") for line in result.err.splitlines() if line.startswith("warning: ")]
    assert warnings == [ONLY_SPEECH, "silent.mp4 has no sound.", "The history is too long."]
    assert result.out.splitlines() == ["Answer 1 about silent.mp4", "Answer 2 about silent.mp4"]


def test_a_terminal_shows_the_words_so_far_and_then_the_answer_alone(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("avdialog.cli.chat.chosen_assistant", lambda _: StandIn())
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    (tmp_path / "a.mp4").touch()
    shown = cli("chat", "--pretrained", "any", "--video", "a.mp4", "--question", "Think aloud").out
    assert shown.split("\r\x1b[K") == ["", "Well, it", "Answer 1 about a.mp4\n"]
