"""A table that can be read in two ways is refused, and one that cannot is read."""

import json
from pathlib import Path

import pytest

import avdialog
from avdialog import UserError
from avdialog.config.settings import DatasetSettings
from avdialog.tasks import get_task
from tests.helpers import write, write_csv

pytestmark = pytest.mark.usefixtures("workspace")

OPTIONS = ("rain", "a dog", "a bell")
INSIDE = "What is it? A. rain B. a dog C. a bell"


def read(rows, split="test", **settings):
    """Each row's question, options and answer."""
    dataset = DatasetSettings(reader="table", **{split: Path(write("t.json", rows))}, **settings)
    task = get_task(dataset, split)
    return [(each.last.question, each.last.options, each.last.answer) for each in task.dialogs()]


@pytest.mark.parametrize(
    ("options", "answers", "styles"),
    [
        (OPTIONS, [1, 2], {"from_0": "a dog", "from_1": "rain"}),
        (("B", "A", "C"), ["A", "C"], {"text": "A", "letter": "B"}),
        (("3", "1", "2"), [1, 3], {"text": "1", "from_1": "3"}),
    ],
)
def test_answers_that_can_be_read_in_two_ways_need_a_style(options, answers, styles, cli):
    rows = [{"question": "what?", "options": options, "answer": answer} for answer in answers]
    for split in ("train", "val", "test"):
        with pytest.raises(UserError, match=r"In row 1, .* dataset.answer_style \(--answer-style\)"):
            read(rows, split)
    for style, right in styles.items():
        assert read(rows, answer_style=style)[0][2] == right
        replies = write("a.json", dict.fromkeys("01", "ABC"[options.index(right)]))
        cli("score", replies, "--references", "t.json", "--answer-style", style, "--per-question", "each.jsonl")
        assert json.loads(Path("each.jsonl").read_text().splitlines()[0])["Accuracy"] == 1


def test_an_older_run_reads_its_tables_as_it_did():
    assert read([{"question": "what?", "options": OPTIONS, "answer": 1}], guess=True) == [("what?", OPTIONS, "a dog")]
    assert read([{"question": INSIDE, "answer": "B"}], guess=True) == [(INSIDE, (), "B")]


@pytest.mark.parametrize("answer", ["B", "(b)", "B. a dog", "a dog", None])
@pytest.mark.parametrize(
    ("written", "question"),
    [
        (INSIDE, "What is it?"),
        ("What is it?A.rain B.a dog C.a bell", "What is it?"),
        ("What is it? Options: (a) rain, (b) a dog, or (c) a bell", "What is it?"),
        ("What is it? [A] rain; [B] a dog; [C] a bell", "What is it?"),
        ("Is it plan A. Or B. \r\nA: rain\r\nB: a dog\r\nC: a bell\r\nBe brief.", "Is it plan A. Or B.\nBe brief."),
    ],
)
def test_options_inside_the_question_are_read(written, question, answer):
    expected = [(question, OPTIONS, answer and "a dog")]
    assert read([{"question": written, "answer": answer}]) == expected
    assert read([{"messages": [{"role": "user", "content": written}], "answer": answer}]) == expected
    if answer:
        assert read([{"question": written, "answer": answer}], "train") == expected


def test_replies_to_options_inside_the_question_are_scored_by_choice():
    write_csv("t.csv", [{"question": INSIDE, "answer": letter} for letter in "ABCC"])
    replies = write("a.json", dict(enumerate(["A. rain", "a dog", "The answer is C", "B"])))
    assert avdialog.score(replies, "t.csv", meteor=False).scores["Accuracy"] == 0.75


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"question": f"{INSIDE}. Be brief.", "answer": "B"}], "where the last one ends"),
        ([{"question": "Which of A. rain B. wind is first?", "answer": "B"}], "where the last one ends"),
        ([{"question": "What? A. vitamin C. B. iron C. salt", "answer": "B"}], "do not simply go A, B, C"),
        ([{"question": "What? 1. rain 2. wind", "answer": 2}], "they have numbers"),
        ([{"question": INSIDE, "answer": "B"}, {"question": "Why?", "answer": "it rains"}], "a file of its own"),
        ([{"question": "What? **A** - rain **B** - wind", "answer": "B"}], "seem to hold options"),
        ([{"question": "什么A、雨B、风", "answer": "B"}], "seem to hold options"),
        ([{"question": INSIDE, "answer": "E"}], "not one of its 3 options"),
        ([{"question": INSIDE, "options": OPTIONS[::-1], "answer": "A"}], "in another order"),
        ([{"question": "What?", "options": ["B. rain", "A. wind"], "answer": "A"}], "do not go A, B, C"),
        ([{"question": "What?", "options": {"A": "x1", "C": "y1", "D": "z1"}, "answer": "C"}], "do not go A, B, C"),
        ([{"question": "What?", "alternatives": OPTIONS, "answer": "B"}], "columns.options=alternatives"),
        *(
            ([{"question": "What?", "options": OPTIONS, "answer": answer}], "seems to mean an option")
            for answer in ("Option B", "option_2", "a1", "(2)", "A dog.", 7)
        ),
    ],
)
def test_options_in_doubt_are_refused_unless_the_table_is_said_to_have_none(rows, problem):
    with pytest.raises(UserError, match=problem):
        read(rows)
    assert read(rows, columns={"options": ""})[0] == (rows[0]["question"], (), str(rows[0]["answer"]))


@pytest.mark.parametrize("question", ["A: hello B: go away. Why is B angry?", "Is it 9 a.m. in the U.S.A. or in B.C.?"])
def test_letters_in_an_open_question_stay_there(question):
    assert read([{"question": question, "answer": "he is tired"}]) == [(question, (), "he is tired")]


def test_training_may_mix_open_questions_with_options_inside_others():
    rows = [{"question": INSIDE, "answer": "B"}, {"question": "Why?", "answer": "it rains"}]
    assert read(rows, "train") == [(INSIDE, (), "B"), ("Why?", (), "it rains")]


def test_options_in_a_column_are_not_asked_twice():
    assert read([{"question": INSIDE, "options": OPTIONS, "answer": "B"}]) == [("What is it?", OPTIONS, "a dog")]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ({"answer": "['a' 'b' ... 'z']"}, "row 1: the cell in answer looks like a list"),
        ({"answer": "['a', 'b"}, "row 1: the cell in answer looks like a list"),
        ({"answer": "nan"}, 'row 2: "nan" in answer may be a word or a blank'),
        ({"answer": "a", "video": "a.mp4", "image": "b.png"}, "both a video and a picture"),
    ],
)
def test_other_cells_in_doubt_are_refused(cells, problem):
    write_csv("t.csv", [{"question": "what?", **cells}] * 2)
    with pytest.raises(UserError, match=problem):
        get_task(DatasetSettings(reader="table", test=Path("t.csv")), "test").dialogs()


def test_a_history_that_contradicts_its_dialog_is_refused():
    rows = [{"chat": 1, "question": "what?", "answer": "a", "past": past} for past in ([], [["who?", "b"]])]
    with pytest.raises(UserError, match="row 2: the history differs"):
        read(rows, columns={"dialog": "chat", "history": "past"})


@pytest.mark.parametrize("keys", [("answer", "guess"), ("output", "model_answer"), ("pred", "response")])
def test_replies_that_may_be_under_two_keys_are_refused(keys):
    write("t.json", [{"question": "what?", "answer": answer} for answer in OPTIONS])
    rows = [{"id": n, keys[0]: answer, keys[1]: f"not {answer}"} for n, answer in enumerate(OPTIONS)]
    with pytest.raises(UserError, match=f"under {keys[0]} or {keys[1]}"):
        avdialog.score(write("a.json", rows), "t.json", meteor=False)
    rows = [{"id": n, keys[0]: answer, "model": "ours", "output_tokens": n} for n, answer in enumerate(OPTIONS)]
    if keys[0] != "answer":
        assert avdialog.score(write("a.json", rows), "t.json", meteor=False).scores["Exact"] == 1


@pytest.mark.parametrize("spelling", ["cafe\u0301 noise", "CAF\u00c9  NOISE", "Caf\u00e9\u00a0noise"])
def test_a_type_in_two_spellings_is_one(spelling, cli):
    def table(file, kinds, answers, **more):
        pairs = zip(kinds, answers, strict=True)
        return write(file, [{"question": "what?", "type": kind, "answer": each, **more} for kind, each in pairs])

    def summary(references, *more):
        return json.loads(cli("score", "a.json", "--references", references, "--json", "--no-meteor", *more).out)

    write("a.json", dict.fromkeys("0123", "A"))
    kinds = ["Caf\u00e9 noise"] * 2 + [spelling] * 2
    found = summary(table("t.json", kinds, "AABB", options=OPTIONS))
    assert found["by_type"] == {kinds[0]: 0.5} and found["floor"]["score"] == 0.5
    assert list(summary(table("open.json", kinds, [*OPTIONS, "wind"]))["by_type"]) == [kinds[0]]
    training = table("train.json", [spelling, "other", "other"], "BCC", options=OPTIONS)
    assert summary("t.json", "--floor-from", training)["floor"]["score"] == 0.5
