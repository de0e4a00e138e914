"""Tables with options, ids and types, as the benchmarks write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import avdialog
from avdialog import UserError
from avdialog.config.load import with_benchmark
from avdialog.config.settings import DatasetSettings
from avdialog.tasks import get_task
from tests.helpers import QUICK, chat_backbone, lines_of, logged, read, spec_of, split_of, write, write_csv

pytestmark = pytest.mark.usefixtures("workspace")

OPTIONS = [("rain", "a dog, barking", "None"), ("wind", "2 bells")]
SHORT = [*QUICK, "train.max_steps=2"]


def questions(file, **settings):
    """Each question's id, options and answer."""
    task = get_task(DatasetSettings(reader="table", test=Path(file), **settings), "test")
    return [(dialog.last.id, dialog.last.options, dialog.last.answer) for dialog in task.dialogs()]


def lettered(options, form="{}. {}"):
    return [form.format(letter, option) for letter, option in zip("ABC", options, strict=False)]


def columns(names):
    return lambda options: dict(zip(names, [*options, ""], strict=False))


@pytest.mark.parametrize("file", ["t.json", "t.csv"])
@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (lambda options: {"Choice": lettered(options)}, ["C", "A"]),
        (lambda options: {"candidates": lettered(options, "({}) {}")}, ["(c)", "a"]),
        (lambda options: {"options": "\n".join(lettered(options))}, ["C. None", "A. wind"]),
        (lambda options: {"options": " ".join(lettered(options))}, ["None", "Wind"]),
        (lambda options: {"options": str(np.array(options))}, [3, 1]),
        (lambda options: {"multi_choice": list(options)}, [2, 0]),
        (lambda options: {"choices": json.dumps(dict(zip("ABC", options, strict=False)))}, ["C", "A"]),
        (columns("ABC"), ["C", "A"]),
        (columns(["a0", "a1", "a2"]), ["2.0", "0.0"]),
        (columns(["Option 1", "Option 2", "Option 3"]), [3, 1]),
    ],
)
def test_options_and_answers_are_read_however_they_are_written(file, cells, answers):
    rows = [{"question": "what?", **cells(options), "answer": a} for options, a in zip(OPTIONS, answers, strict=True)]
    (write if file == "t.json" else write_csv)(file, rows)
    assert questions(file) == [("0", OPTIONS[0], "None"), ("1", OPTIONS[1], "wind")]


def test_an_answer_that_could_be_two_options_or_is_none_is_refused():
    write("t.json", [{"question": "how many?", "options": ["1", "2", "3"], "answer": n} for n in (1, 2)])
    with pytest.raises(UserError, match=r"can be read as text or as from_0.*dataset.answer_style"):
        questions("t.json")
    assert [answer for *_, answer in questions("t.json", answer_style="from_0")] == ["2", "3"]
    write("t.json", [{"question": "what?", "options": ["x1", "y1"], "answer": answer} for answer in "ACA"])
    with pytest.raises(UserError, match="row 2: the answer 'C' is not one of its 2 options"):
        questions("t.json")
    assert questions("t.json", columns={"options": ""}) == [("", (), "A"), ("", (), "C"), ("", (), "A")]


def test_letters_with_no_options_stay_answers():
    write_csv("t.csv", [{"Q": "which grade?", "A": "B", "B": "a note"}])
    assert questions("t.csv", columns={"question": "Q", "answer": "A"}) == [("", (), "B")]


@pytest.mark.parametrize(
    "cells",
    [
        {"choice": "keep"},
        {"A": "a note", "B": "another"},
        {"candidates": ["cat", "kitten"]},
        {"options": {"crop": True}},
    ],
)
def test_columns_that_only_look_like_options_are_named_and_left(cells, caplog):
    write("t.json", [{"question": "what?", "answer": "a cat", **cells}])
    assert [(options, answer) for _, options, answer in questions("t.json")] == [((), "a cat")]
    assert "is not read as options" in caplog.text


def test_a_data_frames_floats_and_booleans_are_answers():
    write_csv("t.csv", [{"question": "how many?", "A": 5, "B": 6, "C": c, "answer": a} for c, a in [(8.0, 8), ("", 6)]])
    assert [answer for *_, answer in questions("t.csv")] == ["8.0", "6"]
    rows = [{"question": "is it?", "answer": truth} for truth in (True, False)]
    write_csv("t.csv", rows)
    for table in ("t.csv", write("t.json", rows)):
        assert avdialog.score(write("a.json", {0: "Yes", 1: "Yes"}), table, meteor=False).scores["Accuracy"] == 0.5


def test_ids_that_repeat_give_way_to_the_rows_numbers(caplog):
    write("t.json", [{"id": "v", "question": "what?", "options": ["x1", "y1"], "answer": "A"}] * 2)
    assert [key for key, *_ in questions("t.json")] == ["0", "1"] and "go by the rows' numbers" in caplog.text
    with pytest.raises(UserError, match="blank or repeated"):
        questions("t.json", columns={"id": "id"})


BENCHMARK_ROWS = {
    "daily_omni": {"Question": "q?", "Choice": ["A. x1", "B. y1"], "Answer": "B", "video_id": "v", "Type": "T"},
    "world_sense": {
        "question_id": "7",
        "video": "v",
        "question": "q?",
        "candidates": ["A. x1", "B. y1"],
        "answer": "B",
        "task_type": "T",
    },
    "video_mme": {
        "question_id": "7",
        "video_id": "001",
        "videoID": "v",
        "question": "q?",
        "options": ["A. x1", "B. y1"],
        "answer": "B",
        "task_type": "T",
    },
    "avqa": {
        "id": 7,
        "video_name": "v",
        "video_id": 3,
        "question_text": "q?",
        "multi_choice": ["x1", "y1"],
        "answer": 1,
        "question_type": "T",
    },
    "avhbench": {"video_id": "v", "task": "T", "text": "q?", "label": "Yes"},
}


@pytest.mark.parametrize("benchmark", BENCHMARK_ROWS)
def test_each_preset_reads_its_layout(benchmark):
    dataset = with_benchmark(avdialog.load_settings("mixer"), benchmark).dataset
    dataset.test.parent.mkdir()
    if dataset.test.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([BENCHMARK_ROWS[benchmark]]), dataset.test)
    else:
        write(dataset.test, [BENCHMARK_ROWS[benchmark]])
    task = get_task(dataset, "test")
    (dialog,) = task.dialogs()
    assert (dialog.video, dialog.turns[0].question) == ("v_video" if benchmark == "daily_omni" else "v", "q?")
    answers = write("a.json", {dialog.turns[0].id: "yes" if benchmark == "avhbench" else "y1"})
    scored = avdialog.score(answers, dataset.test, meteor=False, answer_style=dataset.answer_style)
    assert scored.extras["by_type"] == {"T": 1}


@pytest.mark.slow
def test_daily_omnis_real_file_and_every_form_of_reply(testdata, cli):
    rows = read(testdata / "data/daily_omni/qa.json")
    forms = [
        "{L}",
        "{L}.",
        "({l})",
        "**{L}**",
        "{L}. {text}",
        "The answer is {L}",
        "Answer: {L}",
        "{text}",
        "I think {L}",
    ]
    forms.append("<think>A or B?</think><answer>{L}</answer>")

    def scored(form, shift=0):
        replies = {}
        for number, row in enumerate(rows):
            option = ("ABCD".index(row["Answer"]) + shift) % 4
            replies[number] = form.format(L="ABCD"[option], l="abcd"[option], text=row["Choice"][option][3:])
        return avdialog.score(write("a.json", replies), testdata / "data/daily_omni/qa.json")

    for form in forms:
        assert (scored(form).scores["Accuracy"], scored(form, 1).scores["Accuracy"]) == (1, 0), form
    for form in ("A dog is barking", "A or B"):
        assert scored(form).extras["replies"] == {"total": 1197, "unparsed": 1197}
    always_b = scored("B")
    assert always_b.scores["Accuracy"] == 318 / 1197 and len(always_b.extras["by_type"]) == 6


def test_a_table_is_scored_from_answers_in_any_layout(cli):
    texts = ["a phone", "a cyclist", "a drone", "the ladder"]
    write_csv(
        "t.csv",
        [{"clip": f"v{n // 2}", "ask": "what?", "answer": text, "task": "xy"[n % 2]} for n, text in enumerate(texts)],
    )
    given = [*texts[:2], "a kite", texts[3]]
    layouts = [
        dict(enumerate(given)),
        [{"question_id": n, "answer": given[n]} for n in (3, 1, 2, 0)],
        [{"id": n, "answer": texts[n], "prediction": given[n]} for n in range(4)],
        [{"id": n, "answer": texts[n], "model_output": given[n]} for n in range(4)],
        {
            "dialogs": [
                {"image_id": name, "dialog": [{"answer": text}]}
                for name, text in zip(["v0", "v0#1", "v1", "v1#1"], given, strict=True)
            ]
        },
    ]
    for layout in layouts:
        scoring = "score", write("a.json", layout), "--references", "t.csv", "--no-meteor", "--column", "question=ask"
        summary = json.loads(cli(*scoring, "--json").out)
        assert summary["scores"]["Exact"] == 0.75 and list(summary["by_type"]) == ["x", "y"]
    cli(*scoring, "--per-question", "each.jsonl")
    assert [line["id"] for line in lines_of("each.jsonl")] == ["0", "1", "2", "3"]
    write_csv("a.csv", layouts[1])
    assert avdialog.score("a.csv", "t.csv", meteor=False).scores["Exact"] == 0.75
    write("a.json", [*layouts[2][:3], {"id": 3, "answer": texts[3]}])
    assert 'entry 4: expected {"id": …, "prediction": …}' in cli.refuses(*scoring)
    write("a.json", dict(enumerate(given, 1)))
    assert "1 questions have no answer (0), and 1 answers are for unknown questions (4)" in cli.refuses(*scoring)


def test_yes_or_no_gets_precision_and_recall_and_other_rows_do_not_count():
    pairs = [
        ("Yes", "Yes."),
        ("Yes", "yes, it is"),
        ("Yes", "No"),
        ("Yes", "hm"),
        ("No", "Yes"),
        ("No", "no"),
        ("A dog.", "Yes"),
    ]
    write(
        "t.json",
        [{"video_id": n, "task": label[-1], "text": "q?", "label": label} for n, (label, _) in enumerate(pairs)],
    )
    scored = avdialog.score(write("a.json", {n: reply for n, (_, reply) in enumerate(pairs)}), "t.json", meteor=False)
    expected = {"Accuracy": 3 / 6, "Precision": 2 / 3, "Recall": 2 / 4, "F1": 4 / 7, "Yes_share": 3 / 6}
    summary = scored.summary()
    assert {name: summary["scores"][name] for name in expected} == pytest.approx(expected)
    assert all(
        summary["intervals"][name][0] < value < summary["intervals"][name][1] for name, value in expected.items()
    )
    assert summary["replies"] == {"total": 6, "unparsed": 1} and summary["by_type"] == {"s": 0.5, "o": 0.5}
    assert "|accuracy-of-yes-or-no:6-of-7|" in summary["signature"]
    assert summary["main_metric"] == "Accuracy" and summary["floor"]["score"] == pytest.approx(4 / 6)


def choice_table(file, videos, options=("red", "blue", "green")):
    rows = [
        {
            "video": video,
            "type": f"t{n}",
            "question": ["what colour ?", "where is it ?"][n],
            "options": options,
            "answer": "BC"[n],
        }
        for video in videos
        for n in range(2)
    ]
    return write(file, rows)


@pytest.mark.parametrize("family", ["bart", "llama"])
def test_training_reads_the_options_and_learns_the_letter(family):
    choice_table("t.json", ["TR0000"])
    settings = ["dataset={reader = table, train = t.json, columns.dialog = video}", "input.shuffle_options=true"]
    settings += chat_backbone(family) if family == "llama" else []
    spec = spec_of(*settings)
    dataset = split_of(spec, "train")

    def texts(example):
        return spec.vocabulary.decode(example.ids), spec.vocabulary.decode(
            [label for label in example.labels if label >= 0]
        )

    prompt, labels = texts(dataset.example(len(dataset) - 1))
    assert prompt.count("?\nA. red\nB. blue\nC. green\nReply with the letter") == 2
    assert labels == ("BC" if family == "llama" else "C")
    letters = set()
    for seed in range(9):
        prompt, labels = texts(dataset.example(len(dataset) - 1, np.random.default_rng(seed)))
        assert f"{labels[-1]}. green" in prompt.partition("where is")[2]
        letters.add(labels[-1])
    assert letters == set("ABC")

    spec = spec_of(*settings, "decode.choices=likelihood")
    prompt, labels = texts(split_of(spec, "train").example(0))
    assert "A." not in prompt and labels.startswith("blue")


@pytest.mark.slow
def test_a_run_is_trained_evaluated_tabled_and_exported_on_options(cli):
    choice_table("train.json", ["TR0000", "TR0001"] * 20)
    choice_table("val.json", ["VA0000", "VA0001"])
    table = "dataset={reader = table, train = train.json, val = val.json}"
    learning = "train.max_steps=100", "train.epochs=5", "train.effective_batch=4", "train.select_by=Accuracy"
    cli("train", "--tag", "a", *SHORT, table, *learning, "streams=null")
    assert logged("a")[-1]["val/Accuracy"] == 1
    for protocol in ("letter", "circular", "likelihood"):
        cli("evaluate", "--split", "val", "--out", f"models/a/{protocol}", f"decode.choices={protocol}")
        summary = read(f"models/a/{protocol}/scores.json")
        again = avdialog.score(f"models/a/{protocol}/answers.json", "val.json")
        assert f"|choices:{protocol}|" in summary["signature"] and again.scores == summary["scores"]
        assert summary["floor"]["from"] == "training" and list(summary["by_type"]) == ["t0", "t1"]
    results = avdialog.table().results
    assert [results[name]["systems"]["a"]["scores"]["Accuracy"] for name in ("letter", "circular")] == [1, 0]
    Path("models/a/letter/details.json").unlink()
    assert avdialog.table(on=["letter"]).results["letter"] == results["letter"]

    cli("export", "--run", "models/a", "--out", "shared")
    cli("evaluate", "--run", "shared", "--split", "val", "--out", "out")
    assert read("out/answers.json") == read("models/a/letter/answers.json")


def test_other_options_are_other_training_data(cli):
    settings = "--tag", "a", *SHORT, "dataset={reader = table, train = t.json}"
    choice_table("t.json", ["TR0000"])
    cli("train", *settings)
    first = avdialog.Run("models/a").record.plan
    shutil.rmtree("models")
    choice_table("t.json", ["TR0000"], ("pink", "blue", "green"))
    cli("train", *settings)
    assert avdialog.Run("models/a").record.plan != first


def test_a_benchmark_names_the_folder_and_the_column(cli, trained):
    Path("data/raw/daily_omni").mkdir()
    choice_table("data/raw/daily_omni/qa.json", ["TE0000"])
    for path in Path("data/features").glob("*/TE0000.npy"):
        shutil.copy(path, path.with_stem("TE0000_video"))
    assert "replies could not be parsed" in cli("evaluate", "--benchmark", "daily_omni", "--no-report").out
    assert (trained / "daily_omni/scores.json").exists() and "daily_omni Accuracy" in cli("table").out
    assert "names no dataset" in cli.refuses("evaluate", "--benchmark", "pretrained")
