"""Change one input of an evaluation at a time: nothing is reused, paired or overwritten."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog.files.atomic import write_text
from avdialog.inference.answerers.answerer import ModelChoice, pretrained_identity
from avdialog.runs.weights import read_tensors, write_checkpoint
from tests.helpers import read, write
from tests.mock_server import MockServer, completion, status

ROWS = [{"video": f"v{n}", "question": f"q{n}?", "options": ["rain", "wind"], "answer": "A"} for n in range(4)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("test.json", ROWS)
    Path("videos").mkdir()
    for n in range(len(ROWS)):
        Image.new("RGB", (8, 8), (20 * n, 0, 0)).save(f"videos/v{n}.bmp")
    with MockServer() as running:
        yield running


@pytest.fixture
def other_server():
    with MockServer() as running:
        yield running


def command(server, *more, model="org/m", videos="videos"):
    asking = "--pretrained", model, "--url", server.url, "--videos", videos, "--no-report", "--json"
    return "evaluate", *asking, "dataset.reader=table", "dataset.test=test.json", "pretrained.retries=0", *more


def accuracies():
    return sorted(read(path)["scores"]["Accuracy"] for path in Path("models").rglob("scores.json"))


def table_of(cli):
    """For each row, its accuracy in each column."""
    rows = [row for row in csv.DictReader(io.StringIO(cli("table", "--format", "csv").out)) if row["source"] != "floor"]
    return {row["system"]: [cell for name, cell in row.items() if name.endswith(" Accuracy")] for row in rows}


def edit_last_row(**cells):
    write("test.json", [*ROWS[:-1], ROWS[-1] | cells])


def paint(folder):
    if folder != "videos":
        shutil.copytree("videos", folder)
    Image.new("RGB", (8, 8), "blue").save(f"{folder}/v3.bmp")


# Each changes one input, and gives the command to run next.
CHANGES = {
    "the model's owner": lambda server, other: command(server, model="other/m"),
    "the server": lambda server, other: command(other),
    "the request": lambda server, other: command(server, "pretrained.request.seed=1"),
    "the frames": lambda server, other: command(server, "pretrained.frame_size=16"),
    "the room to answer": lambda server, other: command(server, "decode.max_length=9"),
    "the way of choosing": lambda server, other: command(server, "decode.choices=circular"),
    "a question": lambda server, other: edit_last_row(question="why?") or command(server),
    "an option": lambda server, other: edit_last_row(options=["rain", "snow"]) or command(server),
    "a reference": lambda server, other: edit_last_row(answer="B") or command(server),
    "a picture": lambda server, other: paint("videos") or command(server),
    "the folder of videos": lambda server, other: paint("noisy") or command(server, videos="noisy"),
}


@pytest.mark.parametrize("out", [[], ["--out", "models/named/test"]], ids=["default", "out"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_reuses_no_answer_and_overwrites_nothing(cli, server, other_server, change, out):
    first = json.loads(cli(*command(server, "--blind", *out)).out)
    server.script = {"q3?": [status(400)]}
    cli.refuses(*command(server, *out))  # leaves three answers to go on from

    server.usual = other_server.usual = completion("B")
    second = json.loads(cli(*CHANGES[change](server, other_server), *out).out)
    assert second["id"] != first["id"] and "blind" not in second
    assert accuracies() == [0.25 if change == "a reference" else 0, 1]
    assert first in [read(path) for path in Path("models").rglob("scores.json")]


def test_the_same_evaluation_again_leaves_one_that_keeps_its_blind_tests(cli, server):
    first = json.loads(cli(*command(server, "--blind")).out)
    shutil.copytree("videos", "copy")  # the same content with other times
    again = json.loads(cli(*command(server, videos="copy")).out)
    assert (again["id"], again["blind"]) == (first["id"], first["blind"]) and accuracies() == [1]


def test_other_answers_of_the_same_model_get_none_of_the_earlier_blind_tests(cli, server):
    cli(*command(server, "--blind"))
    server.usual = completion("B")
    printed = cli(*command(server))
    assert "blind" not in json.loads(printed.out) and "earlier/1" in printed.err and accuracies() == [0, 1]
    assert table_of(cli) == {"m (served)": ["0"]}
    (aside,) = Path("models").glob("*/*/earlier/1")
    assert "../videos/v0.bmp" in Path(cli("report", aside).out.strip()).read_text()


@pytest.mark.parametrize("change", ["the model's owner", "the server", "the request"])
def test_two_models_never_share_a_row(cli, server, other_server, change):
    cli(*command(server))
    server.usual = other_server.usual = completion("B")
    edit_last_row(answer="B")  # so that the two are in different columns
    cli(*CHANGES[change](server, other_server))
    assert sorted(sorted(cells) for cells in table_of(cli).values()) == [["", "100"], ["", "25"]]


@pytest.mark.parametrize("change", ["a question", "an option", "a reference"])
def test_other_questions_never_share_a_column(cli, server, change):
    cli(*command(server, model="a"))
    CHANGES[change](server, None)
    cli(*command(server, model="b"))
    assert [cells.count("") for cells in table_of(cli).values()] == [1, 1]
    assert "references" in cli.refuses("compare", "models/pretrained-a-served", "models/pretrained-b-served")


def test_two_judges_of_one_name_are_not_taken_for_one(cli, server, other_server):
    cli(*command(server, "--out", "a", model="a"))
    cli(*command(server, "--out", "b", model="b"))
    with MockServer() as kind:
        kind.usual = completion('{"correct": "yes", "score": 5}')
        cli(*command(server, "--out", "a", "--judge", "j", "--judge-url", kind.url, model="a"))
    other_server.usual = completion('{"correct": "no", "score": 0}')
    strict = "--judge", "j", "--judge-url", other_server.url
    systems = json.loads(cli("compare", "a", "b", "--json", *strict).out)["systems"]
    assert [system["scores"]["Judge_accuracy"] for system in systems.values()] == [0, 0]

    cli(*command(server, "--out", "a", *strict, model="a"))
    assert [read(f"{folder}/scores.json")["scores"]["Judge_accuracy"] for folder in ("a", "a/earlier/1")] == [0, 1]


def other_weights(run):
    weights = read_tensors(run / "best.safetensors")
    weights["projections.2.weight"] *= 2
    write_checkpoint(run / "best.safetensors", weights)


def other_features(run):
    np.save("data/features/sam/VA0000.npy", 2 * np.load("data/features/sam/VA0000.npy"))


def other_caption(run):
    content = read("data/raw/valid_set4DSTC7-AVSD.json")
    content["dialogs"][0]["caption"] += " again ."
    write("data/raw/valid_set4DSTC7-AVSD.json", content)


@pytest.mark.parametrize("change", [other_weights, other_features, other_caption])
def test_a_runs_folder_has_the_newest_evaluation_and_keeps_the_earlier_one(trained, change):
    folder, first = avdialog.evaluate(trained, split="val", meteor=False, report=False)
    change(trained)
    again, second = avdialog.evaluate(trained, split="val", meteor=False, report=False)
    assert again == folder and second["id"] != first["id"]
    assert (read(folder / "scores.json"), read(folder / "earlier/1/scores.json")) == (second, first)


def test_a_changed_task_of_ones_own_is_another_evaluation(cli, trained, monkeypatch):
    Path("quiz.txt").write_text("TE0000|is it red ?|yes\nTE0001|is it red ?|no")
    monkeypatch.syspath_prepend(Path.cwd())
    evaluating = "evaluate", "--no-report", "--out", "out", "dataset.reader=graded.Graded", "dataset.test=quiz.txt"
    for value, more in ((0.25, ["--blind"]), (0.125, [])):
        code = f"from tests.ideas import Quiz\nclass Graded(Quiz):\n    value = staticmethod(lambda *_: {value})\n"
        Path("graded.py").write_text(code)
        monkeypatch.delitem(sys.modules, "graded", raising=False)
        cli(*evaluating, *more)
    first, second = read("out/earlier/1/scores.json"), read("out/scores.json")
    assert (first["scores"]["Accuracy"], second["scores"]["Accuracy"]) == (0.25, 0.125)
    assert "blind" in first and "blind" not in second
    assert "code of your task" in cli.refuses("compare", "out", "out/earlier/1")


def test_damaged_scores_are_put_aside_and_stop_nothing(cli, server):
    drawing = [word for word in command(server, "--out", "out") if word != "--no-report"]
    cli(*drawing)
    Path("out/scores.json").write_text("{")
    cli(*drawing)
    assert read("out/scores.json")["scores"]["Accuracy"] == 1 and Path("out/earlier/1/scores.json").read_text() == "{"


def test_runs_that_chose_in_two_ways_get_a_column_each(cli, trained):
    rows = [row | {"video": f"TE000{n}"} for n, row in enumerate(ROWS)]
    table = "dataset.reader=table", f"dataset.test={write('choices.json', rows)}"
    shutil.copytree(trained, "models/other")
    other_weights(Path("models/other"))
    for run, choices in (("small", "letter"), ("other", "likelihood")):
        asking = "--run", f"models/{run}", "--out", f"models/{run}/test", f"decode.choices={choices}"
        cli("evaluate", "--no-report", *asking, *table)
    columns = {name: list(column["systems"]) for name, column in avdialog.table().results.items()}
    assert columns == {"test-letter": ["small"], "test-likelihood": ["other"]}


def test_a_local_model_is_told_by_what_shapes_its_answers(tmp_path, monkeypatch):
    def identity(name):
        return pretrained_identity(ModelChoice(avdialog.load_settings("pretrained"), name=name))

    monkeypatch.chdir(tmp_path)
    shaping = "base/model.safetensors", "base/config.json", "base/tokenizer.json", "adapter/adapter_model.safetensors"
    for file in shaping:
        write_text(Path(file), "{}")
    write("adapter/adapter_config.json", {"base_model_name_or_path": "base"})
    seen = [identity("adapter")]
    Path("adapter/README.md").write_text("notes")
    assert identity("./adapter/") == seen[0]
    for file in shaping:
        Path(file).write_text("[]")
        assert identity("adapter") not in seen
        seen.append(identity("adapter"))


def test_exports_of_different_checkpoints_are_different_experiments(cli, trained):
    experiments = []
    for checkpoint in ("best", "last", "epoch-2"):
        cli("export", "--run", trained, "--checkpoint", checkpoint, "--out", checkpoint)
        experiments.append(avdialog.Run(checkpoint).record.experiment)
    assert len(set(experiments)) == 3 and experiments[0] == avdialog.Run(trained).record.experiment
