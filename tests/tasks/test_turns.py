"""A turn holds its own facts: transforms keep them, and no question shows them."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate import Accelerator

from avdialog import Dialog, QuestionTask, Reference, Turn, UserError
from avdialog.config.settings import DatasetSettings
from avdialog.dialog.question import Answer, make_question
from avdialog.evaluation.answering import answer_all
from avdialog.tasks import get_task
from avdialog.tasks.task import asked_dialogs
from tests.helpers import scored_on, write

COLUMNS = {"dialog": "video", "span": "when", "rejected": "worse"}
ROWS = [
    {"video": "a", "question": "Who?", "answer": ["he", "a man"], "type": "x", "when": [1, 2], "worse": "she"},
    {"video": "a", "question": "Why?", "answer": ["fun", "joy"], "type": "y", "when": [3, 4], "worse": "no"},
]


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    """The module `mine`, for a test to put its functions in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace())
    return sys.modules["mine"]


def turns_of(content, **settings):
    (dialog,) = get_task(DatasetSettings(train=write("t.json", content), **settings), "train").dialogs()
    return list(dialog.turns)


def test_a_tables_turn_has_all_that_its_row_says():
    first, _ = turns_of(ROWS, reader="table", columns=COLUMNS)
    assert first == Turn("Who?", "he", "0", other_answers=("a man",), spans=((1, 2),), rejected="she", kind="x")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda turn: turn._replace(question=turn.question.lower()),
        lambda turn: Turn(turn.question.lower(), turn.answer, turn.id),
        lambda turn: (turn.question.lower(), turn.answer),
    ],
)
def test_a_transform_loses_nothing_however_it_rewrites_a_turn(plugins, rewrite):
    plugins.lower = lambda dialog: Dialog(dialog.video, tuple(map(rewrite, dialog.turns)))
    spoken = [{"question": "Who?", "answer": "he", "reason": [{"timestamp": [n, 9]}]} for n in (1, 2)]
    for content, settings in [
        (ROWS, {"reader": "table", "columns": COLUMNS}),
        ([{"video": "a", "question": "Who?", "options": ["he", "she"], "answer": "B"}], {"reader": "table"}),
        ([{"image_id": "a", "dialog": spoken}], {}),
    ]:
        expected = [turn._replace(question=turn.question.lower()) for turn in turns_of(content, **settings)]
        assert turns_of(content, transform="mine.lower", **settings) == expected
    assert [turn.spans for turn in expected] == [((1, 9),), ((2, 9),)]  # equal rounds keep their own


def test_a_transform_may_add_or_reorder_turns_but_not_hide_where_one_came_from(plugins):
    plugins.greet = lambda each: replace(each, turns=(Turn("Hi", "hi"), *(Turn(*t[:2]) for t in each.turns[::-1])))
    plugins.merge = lambda each: replace(each, turns=(Turn("Who, and why?", "he"),))
    table = {"reader": "table", "columns": COLUMNS}
    assert turns_of(ROWS, transform="mine.greet", **table) == [Turn("Hi", "hi"), *turns_of(ROWS, **table)[::-1]]
    with pytest.raises(UserError, match="'Who, and why\\?' of a cannot be traced"):
        turns_of(ROWS, transform="mine.merge", **table)


def test_a_transform_may_not_move_the_right_option(plugins):
    plugins.flip = lambda each: each.with_last(each.last._replace(options=each.last.options[::-1]))
    rows = [{"video": "a", "question": "Who?", "options": ["he", "she"], "answer": "B"}]
    with pytest.raises(UserError, match="has moved the right option"):
        turns_of(rows, reader="table", transform="mine.flip")


def test_a_question_shows_nothing_that_scores_it():
    full = Turn(*Turn._fields)  # each field holds its name
    question = make_question(Dialog("a", (full, full)), media=None)
    earlier, asked = ({value for value in turn if value} for turn in question.dialog.turns)
    assert asked == {"question", "id", "options", "time", "start", "end"}
    assert earlier == asked | {"answer"}


def test_an_unreadable_reason_is_kept_for_a_run_that_needs_spans():
    content = [{"image_id": "a", "dialog": [{"question": "Who?", "answer": "he", "reason": "I saw him"}]}]
    task = get_task(DatasetSettings(train=write("t.json", content)), "train")
    assert task.dialogs() == [Dialog("a", (Turn("Who?", "he"),))]
    assert 'turn 1: "reason" must be' in task.unread["spans"]


def test_rows_without_ids_are_scored_under_their_numbers():
    rows = [{"video": "a", "question": "Who?", "answer": answer} for answer in ("he", "", "he")]
    task = get_task(DatasetSettings(reader="table", val=write("t.json", rows)), "val")
    scored = scored_on(task, asked_dialogs(task.dialogs(), task), [Answer("he"), Answer("she")])
    assert [(line["id"], line["Exact"]) for line in scored.per_question()] == [("0", 1), ("2", 0)]


def test_a_users_task_is_scored_on_the_answers_that_it_writes(plugins):
    class FirstWord(QuestionTask):
        @classmethod
        def read_references(cls, path):
            yield Reference(1, "a", "Is it?", "yes", turn=3)

        def format_answers(self, dialogs, answers):
            return {"1": answers[0].text.split()[0]}

    plugins.FirstWord = FirstWord
    task = get_task(DatasetSettings(reader="mine.FirstWord", val=write("t.json", [])), "val")
    scored = scored_on(task, task.dialogs(), [Answer("yes it is")])
    assert (scored.scores["Accuracy"], scored.items[0].turn) == (1, 3)


def test_a_failed_answer_equals_no_good_one():
    assert Answer("", failure="timed out") != Answer("")


def test_kept_answers_come_back_whole_also_with_few_fields():
    made = Answer("b", (1.0, 2.5), truncated=True, option=1, replies=("B",), tokens={"reply": 1})
    questions = [make_question(Dialog("a", (Turn(text),)), media=None) for text in ("Who?", "Why?")]
    kept = Path("kept")
    kept.mkdir()
    (kept / "0.jsonl").write_text(json.dumps([0, {"text": "a", "span": None}]) + "\n")

    def answer(asked, keep):
        keep(dict(enumerate([made] * len(asked))))
        return [made] * len(asked)

    assert answer_all(answer, questions, Accelerator(cpu=True), kept) == [Answer("a"), made]
    assert answer_all(lambda *_: [], questions, Accelerator(cpu=True), kept) == [Answer("a"), made]
