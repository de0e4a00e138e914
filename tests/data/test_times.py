"""Reading a time, and the stretch and the history that follow from it."""

import numpy as np
import pytest

from avdialog import Dialog, Turn, UserError
from avdialog.dialog.time import (
    Stretch,
    as_clock,
    read_time,
    sparse_frames,
    stretch_of,
    with_history_timed,
    with_times_read,
    without_the_future,
)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(7, 7), (7.5, 7.5), (np.float32(2.5), 2.5), (np.int64(3), 3), ("7", 7), (" 7.25 ", 7.25), ("7 s", 7), (0, 0)],
        *[("1:05", 65), ("01:05.5", 65.5), ("75:00", 4500), ("1:02:03", 3723), ("00:00:01,500", 1.5)],
        *[("\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH COLON}30", 90), (None, None), ("  ", None)],
    ],
)
def test_a_time_is_read(value, seconds):
    assert read_time(value, "here") == seconds


@pytest.mark.parametrize(
    "value", [-1, "-1", float("nan"), float("inf"), True, "1:75", "1:61:00", "1:2:3:4", "soon", "1,500", [3], 10**400]
)
def test_anything_else_is_refused_by_its_place(value):
    with pytest.raises(UserError, match=r"row 3: .* is no time"):
        read_time(value, "row 3")


def test_a_time_is_read_back_from_its_clock():
    for seconds in [0, 59.9996, 3600, *np.random.default_rng(0).uniform(0, 86_000, 200)]:
        assert read_time(as_clock(seconds), "") == pytest.approx(seconds, abs=6e-4)


def test_a_stretch_cannot_begin_after_its_end_or_its_question():
    for times in ({"start": "0:09", "end": 8}, {"start": 9, "time": 8}):
        with pytest.raises(UserError, match="start, 0:09, lies after"):
            with_times_read(Turn("?", **times), "here")


@pytest.mark.parametrize(
    ("times", "window", "stretch"),
    [
        ({}, 10, (0, 40, False)),
        ({"time": 25}, None, (0, 25, True)),
        ({"time": 25}, 10, (15, 25, True)),
        ({"time": 4}, 10, (0, 4, True)),
        ({"time": 42}, 10, (30, 40, True)),
        ({"start": 5, "end": 30}, 10, (5, 30, False)),
        ({"start": 5}, 10, (5, 40, False)),
        ({"start": 5, "end": 30, "time": 20}, None, (5, 20, True)),
        ({"start": 5, "end": 10, "time": 30}, 10, (5, 10, False)),
    ],
)
def test_what_a_question_is_given_of_forty_seconds(times, window, stretch):
    assert stretch_of(Dialog("v", (Turn("?", **times),)), 40, window) == stretch


def test_a_time_far_past_the_end_is_refused():
    with pytest.raises(UserError, match="v lasts 0:40, and a question's time, 1:40, lies far past its end"):
        stretch_of(Dialog("v", (Turn("?", time=100),)), 40, None)


def test_the_last_frame_of_a_question_that_is_asked_now_is_the_present():
    assert Stretch(10, 18).frame_times(4).tolist() == [11, 13, 15, 17]
    now = Stretch(10, 18, ends_now=True).frame_times(4)
    assert now == pytest.approx([12, 14, 16, 18], abs=1e-3) and now[-1] < 18
    assert [len(Stretch(0, seconds).frame_times(8, fps=0.5)) for seconds in (0, 6, 600)] == [1, 3, 8]
    assert sparse_frames(Stretch(0, 600), 2) and not sparse_frames(Stretch(540, 600), 4)


def test_no_turn_that_knew_of_later_seconds_stays_in_the_history():
    turns = [Turn("early", time=3), Turn("late", time=9), Turn("whole"), Turn("about", start=1, end=5)]
    turns += [Turn("about, asked late", time=9, end=2), Turn("now", time=5)]
    kept = without_the_future(Dialog("v", tuple(turns)))
    assert [turn.question for turn in kept.turns] == ["early", "about", "now"]
    untimed = Dialog("v", (*turns, Turn("all")))
    assert without_the_future(untimed) == untimed


def test_history_with_no_time_sees_no_further_than_the_next_that_has_one():
    dialog = Dialog("v", (Turn("a"), Turn("b", time=5), Turn("c"), Turn("d", time=9), Turn("e")))
    assert [turn.time for turn in with_history_timed(dialog.until(4)).turns] == [5, 5, 9, 9, None]
    assert with_history_timed(dialog) == dialog  # as all its turns are asked
