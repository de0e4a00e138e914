"""Evaluating a function of the user's."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import avdialog
from avdialog import UserError
from avdialog.config.value_id import value_id
from tests.helpers import lines_of, read, write, write_csv
from tests.media import write_video

QUIET = {"meteor": False, "report": False}
TABLE = {"dataset.test": "test.csv"}
MODEL = """
from pathlib import Path

def answer(question, word="yes"):
    with open("asked.txt", "a") as file:
        print(question.video, file=file)
    if question.video == "TE0003" and Path("broken").exists():
        return None if Path("broken").read_text() == "None" else 1 / 0
    return word

class Model:
    def __init__(self, word: str):
        self.word = word

    def __call__(self, question):
        return f"{self.word} {question.text}"
"""


@pytest.fixture
def my_model(workspace, monkeypatch):
    Path("my_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(workspace)
    yield
    sys.modules.pop("my_model", None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_a_notebook(source, **variables):
    names = {"__name__": "__main__", **variables}
    exec(source, names)
    return names["answer"]


def shade(image):
    return round(np.mean(image) / 20)


def write_clock(name, first=0):
    """A video of six seconds, whose `shade` counts them from `first`."""
    sound = np.full((1, 6 * 16000), 0.25, np.float32)
    draw = lambda time: np.full((48, 64, 3), 20 * (first + int(time)), np.uint8)  # noqa: E731
    return write_video(f"videos/{name}.mkv", np.arange(12) / 2, draw, sound, rate=16000)


def test_a_function_is_scored_on_avsd_from_text_alone_and_has_its_row(my_model, cli):
    cli("evaluate", "--answerer", "my_model.answer", "--no-meteor")
    cli("evaluate", "--answerer", "my_model.Model", "--option", "word=7", "--no-meteor", "--no-report")
    (first,) = Path("models").glob("*my_model.answer/dstc7*")
    (second,) = Path("models").glob("*my_model.Model/dstc7*")
    assert "no-video-files" in read(first / "scores.json")["signature"] and (first / "report.html").exists()
    assert {line["answer"] for line in lines_of(first / "questions.jsonl")} == {"yes"}
    assert all(line["answer"] == f"7 {line['question']}" for line in lines_of(second / "questions.jsonl"))
    table = cli("table").out
    assert "my_model.answer" in table and "my_model.Model (word=7)" in table
    assert "my_model.Model" in cli("compare", first.parent, second.parent, "--no-meteor").out


@pytest.mark.parametrize(
    ("fault", "message"), [("1 / 0", "ZeroDivisionError"), ("None", "must give text, and gave None")]
)
def test_a_fault_names_its_place_and_loses_no_answer(my_model, cli, fault, message):
    command = "evaluate", "--answerer", "my_model.answer", "--no-meteor", "--no-report"
    Path("broken").write_text(fault)
    error = cli.refuses(*command)
    assert message in error and "TE0003" in error and "my_model.py, line " in error
    Path("broken").unlink()
    cli(*command)
    asked = Path("asked.txt").read_text().split()
    assert asked.count("TE0003") == 2 and len(asked) == len(set(asked)) + 1


def test_answers_of_earlier_code_are_not_resumed(my_model, cli):
    command = "evaluate", "--answerer", "my_model.answer", "--no-meteor", "--no-report", "--out", "out"
    Path("broken").write_text("None")
    cli.refuses(*command)
    Path("broken").unlink()
    Path("my_model.py").write_text(MODEL.replace('"yes"', '"maybe"'))
    del sys.modules["my_model"]
    cli(*command)
    assert {line["answer"] for line in lines_of("out/questions.jsonl")} == {"maybe"}


def test_a_question_has_what_the_settings_allow_and_never_its_answer(here):
    turns = [{"question": f"q{number}", "answer": f"gold{number}"} for number in range(3)]
    write("test.json", {"dialogs": [{"image_id": "v", "caption": "a room", "dialog": turns}]})

    def last_question(**overrides):
        seen = []

        def answer(question: avdialog.Question):
            seen.append(question)
            return f"own {question.text}"

        avdialog.evaluate(answer, overrides={"dataset.test": "test.json"} | overrides, **QUIET)
        return seen[-1]

    question = last_question()
    assert (question.text, question.video, question.caption, question.time) == ("q2", "v", "a room", None)
    assert question.history == [("q0", "gold0"), ("q1", "gold1")]
    assert question.prompt == "User: a room\nq0\nAssistant: gold0\nUser: q1\nAssistant: gold1\nUser: q2\nAssistant:"
    assert question.messages[-1] == {"role": "user", "content": "q2"}
    assert "gold2" not in repr(vars(question))
    with pytest.raises(UserError, match="--videos"):
        question.frames()

    question = last_question(decode={"history": "own"}, input={"history": 1, "caption": "none"})
    assert (question.history, question.caption) == ([("q1", "own q1")], "")


def test_options_are_lettered_and_rotated_and_may_come_in_lists(here):
    rows = [{"video": f"v{n}", "question": "Which?", "options": ["red", "blue"], "answer": "red"} for n in range(3)]
    write_csv("test.csv", rows)
    sizes = []

    @avdialog.all_at_once
    def by_prompt(questions):
        sizes.append(len(questions))
        return ["A" if "A. red" in question.prompt else "B" for question in questions]

    def accuracy(function, **decode):
        _, summary = avdialog.evaluate(function, overrides=TABLE | {"decode": decode}, **QUIET)
        return summary["scores"]["Accuracy"]

    assert accuracy(by_prompt, choices="circular", batch_size=4) == 1 and sizes == [4, 2]
    assert accuracy(lambda question: question.options[0]) == 1
    assert accuracy(lambda question: question.options[0], choices="circular") == 0
    with pytest.raises(UserError, match="a list of 3 texts"):
        accuracy(avdialog.all_at_once(lambda questions: ["A"]), batch_size=4)


def test_a_timed_question_gets_nothing_later_and_no_file(here):
    write_clock("a")
    write_csv("test.csv", [{"video": "a", "question": "Now?", "answer": "x", "time": 3}])

    def answer(question):
        assert (question.time, question.stretch) == (3, (0, 3))
        assert [shade(frame) for frame in question.frames(3)] == [0, 1, 2]
        assert len(question.sound(8000)) == 3 * 8000
        return str(question.file())

    with pytest.raises(UserError, match="it has a time"):
        avdialog.evaluate(answer, videos="videos", overrides=TABLE, **QUIET)


def test_blind_tests_change_the_media_and_withhold_the_file(here):
    write_clock("a")
    write_clock("b", first=6)
    rows = [{"video": video, "question": "Which shade?", "answer": answer} for video, answer in ("a3", "b9")]
    write_csv("test.csv", rows)
    files = []

    def answer(question):
        try:
            files.append((question.video, question.file().stem))
        except UserError:
            files.append(None)
        frames = question.frames(1)
        text = str(shade(frames[0])) if frames else "none"
        for frame in frames:
            frame.paste(0, (0, 0, *frame.size))  # which must not spoil the next question's
        return text

    _, summary = avdialog.evaluate(answer, videos="videos", overrides=TABLE, blind=True, **QUIET)
    exact = {test: scores["Exact"]["score"] for test, scores in summary["blind"]["tests"].items()}
    assert summary["scores"]["Exact"] == exact["no sound"] == 1
    assert exact["no picture"] == exact["another video's picture"] == 0
    assert files == [("a", "a"), ("b", "b"), *[None] * 10, ("a", "b"), ("b", "a")]


def test_chat_takes_a_function(here, cli, monkeypatch):
    Path("counting.py").write_text("def answer(question):\n    return f'{len(question.history)} {question.stretch[1]}'")
    monkeypatch.syspath_prepend(Path.cwd())
    asking = "--question", "@2 Now?", "--question", "@4 And now?"
    assert cli("chat", "--answerer", "counting.answer", "--video", write_clock("a"), *asking).out == "0 2.0\n1 4.0\n"


def test_python_converses_with_a_function(here):
    assistant = avdialog.load_pretrained(lambda question, word: f"{word} {question.text}", options={"word": "well"})
    assert assistant.open(write_clock("a")).ask("now?").text == "well now?"


def test_a_mistyped_override_is_refused_before_torch_is_imported(here):
    command = ["evaluate", "--answerer", "a.b", "decode.beam=2"]
    code = f"import sys; from avdialog.cli.main import run; print(run({command}), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "2 False\n" and "Did you mean decode.beams" in result.stderr


def test_a_notebooks_function_resumes_and_keeps_its_row_though_it_fills_a_list(workspace):
    source = """
def answer(question):
    asked.append(question.video)
    if len(asked) == 3:
        raise KeyboardInterrupt
    return "yes"
"""
    asked = []
    answer = in_a_notebook(source, asked=asked)
    with pytest.raises(KeyboardInterrupt):
        avdialog.evaluate(answer, **QUIET)
    avdialog.evaluate(answer, **QUIET)
    assert len(asked) == len(set(asked)) + 1
    avdialog.evaluate(answer, split="val", **QUIET)
    assert list(avdialog.table().rows) == ["answer"]

    avdialog.evaluate(in_a_notebook(source.replace("yes", "no"), asked=asked), **QUIET)
    assert len(avdialog.table().rows) == 2


def test_an_id_follows_code_values_and_weights(here):
    source = "def helper(): return WORD\ndef answer(question): return helper() + str(NETWORK) + 'best.pt'"
    network = torch.nn.Linear(200, 200)

    def id_of(text=source, word="a"):
        return value_id(in_a_notebook(text, WORD=word, NETWORK=network, UNUSED=object()))

    ids = [id_of()]
    assert id_of(f"\n\n# a later cell\n{source}") == ids[0]
    ids += [id_of(word="b"), id_of(source.replace("return WORD", "return WORD * 2"))]
    network.weight.data += 0.01
    ids.append(id_of())
    for content in "ab":
        Path("best.pt").write_text(content)
        ids.append(id_of())

    def saying(word):
        return lambda question: word

    class Model:
        def __init__(self, size):
            self.size = size

    ids += map(value_id, [saying("a"), saying("b"), partial(saying, 1), partial(saying, 2), Model(1), Model(2)])
    ids += [value_id(saying(each)) for each in (torch.relu, torch.tanh, re.compile("a"), re.compile("b"))]
    assert len(set(ids)) == len(ids)


def test_an_id_follows_how_a_librarys_model_generates():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    ids = [value_id(model.generate)]
    assert value_id(model.generate) == ids[0]
    model.generation_config.max_new_tokens = 6
    ids.append(value_id(model.generate))
    model.config.use_cache = False
    ids.append(value_id(model.generate))
    assert len(set(ids)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Name one model"),
        ({"answerer": len, "pretrained": "a", "videos": "."}, "Name one model"),
        ({"answerer": lambda: ""}, "must take one question"),
        ({"answerer": lambda question: "", "options": {"size": 1}}, "no such parameter"),
        ({"answerer": len, "checkpoint": "last"}, "for a trained run"),
        ({"answerer": len, "settings": {"seed": 1}}, "as `overrides`"),
        ({"answerer": "absent.answer"}, "cannot be imported"),
    ],
)
def test_what_is_refused(here, arguments, message):
    with pytest.raises(UserError, match=message):
        avdialog.evaluate(**arguments)


def test_a_runs_settings_name_the_dataset_and_do_not_describe_the_function(workspace):
    settings = avdialog.load_settings("mixer", {"backbone.lora.rank": 4})
    _, summary = avdialog.evaluate(lambda question: "yes", settings, limit=2, meteor=False, report=False)
    described = [*summary["asked_with"], *summary["changed_settings"]]
    assert not [name for name in described if "backbone" in name or "streams" in name or "mixer" in name]
