"""The layouts that benchmarks ship their questions and results in."""

import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog import UserError
from avdialog.config.load import with_benchmark
from avdialog.config.settings import DatasetSettings
from avdialog.data.store import Source
from avdialog.dialog.question import Answer
from avdialog.inference.loaders import FileLoader
from avdialog.tasks import get_task
from avdialog.tasks.pairing import References
from avdialog.tasks.score import open_scorer, pair_answers
from tests.helpers import write

pytestmark = pytest.mark.usefixtures("workspace")

OPTIONS = ["rain", "a dog", "a bell", "wind"]


def row(number=0, **cells):
    return {"question": f"what is {number}?", "options": OPTIONS, "answer": "a dog"} | cells


def task_of(content, **settings):
    return get_task(DatasetSettings(reader="table", test=Path(write("t.json", content)), **settings), "test")


def scored(replies, table):
    replies = dict(enumerate(replies)) if isinstance(replies[0], str) else replies
    return avdialog.score(write("a.json", replies), write("t.json", table), meteor=False)


@pytest.mark.parametrize(
    "content",
    [
        [{"video": "a", "questions": [row(0), row(1)]}, {"video": "c", "questions": []}, row(2, video="b")],
        {"a": {"task0": row(0), "task1": row(1), "tags": ["x"]}, "b": {"task0": row(2)}},
        {"a": [row(0), row(1)], "b": [row(2)]},
        {"data": [{"video": "a", "qa": {"x": row(0), "y": row(1)}}, {"video": "b", "qa": {"x": row(2)}}]},
    ],
)
def test_nested_questions_are_the_rows_of_a_flat_table(content):
    flat = [row(number, video=video) for number, video in enumerate("aab")]
    assert task_of(content).dialogs() == task_of(flat).dialogs()
    assert scored("BBA", content).scores["Accuracy"] == 2 / 3


@pytest.mark.parametrize("key", [{"correct_option": "C"}, {"label": "(c)"}, {"answer_idx": 3, "options": OPTIONS[:3]}])
def test_a_key_beside_a_free_wording_decides(key):
    assert task_of([row(answer="something rings", **key)]).dialogs()[0].last.answer == "a bell"


def test_a_key_that_contradicts_the_answer_is_never_guessed_at():
    with pytest.raises(UserError, match="'a dog' is not option C"):
        task_of([row(correct_option="C")]).dialogs()


def test_tagged_solutions_are_scored_by_what_they_mark():
    solution = "<think>A or C?</think><answer>{}</answer>"
    assert scored("BA", [row(answer=solution.format("B"))] * 2).scores["Accuracy"] == 0.5
    table = [{"problem": "what?", "solution": solution.format(text)} for text in OPTIONS]
    assert scored(OPTIONS, table).scores["Exact"] == 1
    assert task_of(table).dialogs()[0].last.answer == solution.format("rain")


@pytest.mark.parametrize(("answer", "accuracy"), [("rain", 1), ("A", 0.5)])
def test_twins_and_durations_count_alike_when_an_evaluation_is_scored_again(answer, accuracy):
    task = task_of([row(options=["rain", "wind", "rain"], answer=answer, duration=each) for each in ("short", "long")])
    dialogs = task.dialogs()
    scorer = task.scorer(dialogs)
    first = scorer.measure(pair_answers(task, scorer, dialogs, [Answer("", replies=(each,)) for each in "AC"]))
    own = References(file=write("own.json", scorer.own_references()), dataset=scorer.references.dataset)
    again = open_scorer(own).score({"0": "A", "1": "C"}, Path())
    assert first.signature == again.signature
    for each in (first, again):
        assert each.scores["Accuracy"] == accuracy
        assert each.summary()["breakdown"] == {
            "Accuracy, duration short": 1,
            "Accuracy, duration long": 2 * accuracy - 1,
        }


@pytest.mark.parametrize(
    "flaw", [{"options": ["", "a dog", "wind"]}, {"options": []}, {"answer": "a cat"}, {"video": ""}, {"label": "A"}]
)
def test_a_few_flawed_rows_are_named_and_counted(flaw, caplog):
    table = [row(number, video="v") for number in range(10)]
    if "label" in flaw:
        table = [each | {"label": "B"} for each in table]
    table[3] |= flaw
    result = scored("BBBABBBBBB", table)
    assert result.scores["Accuracy"] == 1 and "|n:9|" in result.signature
    assert "|flawed-rows-left-out:1|" in result.signature and "row 4" in caplog.text
    table[5] |= flaw
    with pytest.raises(UserError, match=r"row 4|mixes open"):
        scored("B" * 10, table)


def test_a_flawed_row_does_not_decide_where_numbers_count_from():
    with pytest.raises(UserError, match="from_0 or as from_1"):
        task_of([row(answer=number) for number in [0, 4, *[1, 2, 3] * 6]]).dialogs()


def test_results_with_no_ids_go_by_video_question_and_options():
    table = [row(video="a"), row(video="b", answer="rain"), row(video="b", options=OPTIONS[::-1])]
    results = [each | {"pred": letter} for each, letter in zip(table, "BAC", strict=True)][::-1]
    assert scored(results, table).scores["Accuracy"] == 1
    with pytest.raises(UserError, match="asks 'what is 0\\?' 2 times"):
        scored([{key: each[key] for key in ("video", "question", "pred")} for each in results], table)
    with pytest.raises(UserError, match="does not ask"):
        scored([each | {"video": "c"} for each in results], table)


def test_yes_or_no_is_scored_for_each_task_and_kept_out_of_text_scores():
    captions = [{"task": "caption", "text": "say", "label": f"there is {sound} in it"} for sound in OPTIONS[:3]]
    written = ["there is rain in it", "there is a cat", "nothing"]
    tasks = zip(["sound", "Sound", "sight", "SIGHT"], ["Yes", "No"] * 2, strict=True)
    table = [{"task": task, "text": "is it?", "label": label} for task, label in tasks]
    summary = scored(["yes", "yes", "yes", "no", *written], table + captions).summary()
    assert (summary["breakdown"]["F1, type sound"], summary["breakdown"]["F1, type sight"]) == (2 / 3, 1)
    alone = scored(written, captions).scores
    for name in ("CIDEr", "Bleu_4", "ROUGE_L"):
        assert summary["scores"][name] == pytest.approx(alone[name]) and alone[name] > 0


def test_a_preset_sets_the_frames():
    baseline = avdialog.load_settings("pretrained")
    assert [with_benchmark(baseline, name).pretrained.frames for name in ("video_mme", "avqa")] == [64, 4]


def write_sound(file, seconds):
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(16000 * seconds) / 9)).astype("<i2").tobytes())


def test_sound_in_its_own_file_reaches_the_model_and_the_datas_id():
    Path("media/sounds").mkdir(parents=True)
    Image.new("RGB", (16, 16)).save("media/p.png")
    settings = avdialog.load_settings("pretrained")
    ids = set()
    for seconds in (1, 2):
        write_sound("media/sounds/s.wav", seconds)
        asked = FileLoader(settings, Path("media"), can_hear=True).split(task_of([row(image="p.png", audio="s.wav")]))
        assert len(asked.questions[0].media.sound(16000)) == 16000 * seconds
        ids.add(asked.fingerprint)
    assert len(ids) == 2
    with pytest.raises(UserError, match=r"absent\.wav"):
        FileLoader(settings, Path("media"), can_hear=True).split(task_of([row(image="p.png", audio="absent.wav")]))


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ([row(video="TE0000", track="s.wav")], "only a --pretrained model"),
        ([row(audio="s.wav")], "no video or picture"),
        ([row(video="v", audio="s.wav"), row(video="v", audio="t.wav")], "two sounds"),
    ],
)
def test_sound_that_cannot_be_given_is_refused_by_name(table, problem):
    with pytest.raises(UserError, match=problem) as error:
        Source(avdialog.load_settings("mixer"), task_of(table)).store()
    assert "s.wav" in str(error.value)
    assert len(task_of(table, columns={"sound": ""}).dialogs()) == len(table)
