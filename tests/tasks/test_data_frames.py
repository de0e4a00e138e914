"""Tables as data frames write them."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from avdialog import Dialog, Turn, UserError, score
from avdialog.config.settings import DatasetSettings
from avdialog.tasks import get_task
from tests.helpers import QUICK, read
from tests.tasks.dialogs import without_rows

pytestmark = pytest.mark.usefixtures("workspace")

WAYS = ["jsonl", "parquet", "csv", "csv of arrays", "csv with NaN", "xlsx"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def save(rows, way="jsonl"):
    frame = pd.DataFrame(rows)
    path = Path(f"t.{way.split()[0]}")
    if way == "jsonl":
        path.write_text("\n".join(json.dumps(row) for row in frame.to_dict("records")))
    elif way == "parquet":
        frame.to_parquet(path)
    elif way == "xlsx":
        frame.to_excel(path)
    elif way == "csv of arrays":  # Parquet gives lists back as numpy's arrays
        pd.read_parquet(save(rows, "parquet")).to_csv(path)
    else:
        frame.to_csv(path, na_rep="NaN" if way == "csv with NaN" else "")
    return path


def task_of(path, split="train", **columns):
    return get_task(DatasetSettings(reader="table", columns=columns, **{split: path}), split)


def references(path):
    task = task_of(path, "test")
    return [dialog.last.references for dialog in task.dialogs()]


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.mark.parametrize("way", WAYS)
def test_nan_is_a_blank_in_every_column(way):
    full = {"video": "a", "question": "q", "answer": "r", "about": "c", "before": [["p", "o"]], "talk": "x"}
    rows = [full, {"video": "b", "question": "q"}, {"video": "c", "answer": "r"}]
    assert without_rows(task_of(save(rows, way), caption="about", history="before", dialog="talk")) == [
        Dialog("a", (Turn("p", "o"), Turn("q", "r")), "c", first_asked=1),
        Dialog("b", (Turn("q", ""),)),
        Dialog("c", (Turn("", "r"),)),
    ]


@pytest.mark.parametrize("way", WAYS)
def test_text_stays_text(way):
    answers = [
        "None",
        "nan",
        "null",
        "NA",
        "[inaudible]",
        "[1.5, 4]",
        "['a'] or so",
        "('hi')",
        "a <video> tag",
        "[...]",
    ]
    assert references(save([{"question": "q", "answer": text} for text in answers], way)) == [[a] for a in answers]


@pytest.mark.parametrize("way", WAYS)
def test_a_list_is_several_references(way):
    long = ["it's a train that passes by the house", 'he says "no", twice', "a café's \\ door]\nopens", "None"]
    cells = [long, ["a", "b"], ["only"], [None, "a", ""], []]
    path = save([{"question": "q", "answer": cell} for cell in cells], way)
    assert references(path) == [long, ["a", "b"], ["only"], ["a"], [""]]
    assert [dialog.turns[0].answer for dialog in task_of(path).dialogs()] == [long[0], "a", "only", "a", ""]


@pytest.mark.parametrize(
    "cell", [("a", "b"), list(np.array(["a", "b"])), repr(np.array(["a", "b"])), ["a", np.nan, "b"], '["a", null, "b"]']
)
def test_other_spellings_of_a_list(cell):
    assert references(save([{"question": "q", "answer": cell}], "csv")) == [["a", "b"]]


@pytest.mark.parametrize(("way", "cell"), [("csv", "[1, 2]"), ("jsonl", "['a', 'b']")])
def test_text_that_looks_like_a_list_gets_a_warning(way, cell, caplog):
    assert references(save([{"question": "q", "answer": cell}], way)) == [[cell]]
    assert "row 1: the cell in answer looks like a list" in caplog.text


def test_a_run_is_scored_against_all_references_by_the_plain_rules(cli):
    path = save([{"video": f"TR000{n}", "question": "what ?", "answer": ["a b", f"c {n}"]} for n in range(3)], "csv")
    splits = [f"dataset.{split}={path}" for split in ("train", "val", "test")]
    cli("train", "--tag", "a", *QUICK, "train.max_steps=1", *splits, "dataset.allow_overlap=true")
    assert "plain|n:3|refs:2" in cli("evaluate", "--no-meteor").out
    assert read("models/a/training_answers.json") == ["a b"] * 3

    answers = read("models/a/test/answers.json")
    for dialog, text in zip(answers["dialogs"], ["a b", "c 1", "c 0"], strict=True):
        dialog["dialog"][-1]["answer"] = text
    Path("answers.json").write_text(json.dumps(answers))
    scored = score("answers.json", "models/a/test/own_references.json", meteor=False)
    assert scored.summary()["signature"].startswith("plain|") and scored.scores["Exact"] == pytest.approx(2 / 3)


def test_markers_are_removed_from_every_column():
    row = {"question": "<video>\nq", "answer": "<video>a", "about": "c <image>", "before": [["<audio><video>p", "o"]]}
    assert without_rows(task_of(save([row]), caption="about", history="before")) == [
        Dialog("row1", (Turn("p", "o"), Turn("q", "a")), "c", first_asked=1)
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "media",
    [
        [{"videos": ["m/a.mp4"], "images": []}, {"videos": [], "images": ["m/b.jpg"]}],
        [{"video": "m/a.mp4"}, {"image": "m/b.jpg"}],
        [{"image": {"bytes": None, "path": "a.png"}}, {"image": {"bytes": None, "path": "b.png"}}],
    ],
)
def test_a_row_may_have_a_picture_instead_of_a_video(way, media):
    path = save([each | {"messages": chat("<image>q", "r")} for each in media], way)
    assert without_rows(task_of(path, dialog="video")) == [Dialog(name, (Turn("q", "r"),)) for name in "ab"]


@pytest.mark.parametrize(
    "part", [{"type": "image", "image": "b.jpg"}, {"type": "image_url", "image_url": {"url": "b.jpg"}}]
)
def test_a_picture_among_typed_parts(part):
    messages = chat([part, {"type": "text", "text": "q"}], "r")
    assert without_rows(task_of(save([{"messages": messages}]))) == [Dialog("b", (Turn("q", "r"),))]


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ({"videos": [["0.jpg", "1.jpg"]]}, "videos is a list of frames"),
        ({"images": ["0.jpg", "1.jpg"]}, "images is a list of frames"),
        ({"videos": ["a.mp4", "b.mp4"]}, "names 2 videos"),
        ({"video": np.nan, "image": np.nan}, "video is empty"),
    ],
)
def test_a_row_is_about_one_file(media, message):
    with pytest.raises(UserError, match=message):
        task_of(save([media | {"question": "q", "answer": "a"}])).dialogs()


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("repeated", [0, 2, 4])
def test_joined_chats_keep_each_round_once(split, repeated):
    texts = ["q1", "a1", "q2", "a2", "q3", "a3", "q4", "a4"]
    rows = [{"videos": ["a.mp4"], "messages": chat(*part)} for part in (texts[:4], texts[4 - repeated :])]
    (dialog,) = without_rows(task_of(save(rows), split, dialog="video"))
    assert dialog.turns == tuple(Turn(f"q{n}", f"a{n}") for n in range(1, 5))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_other_layouts_of_json_are_named(orient):
    pd.DataFrame([{"question": "q", "answer": "a"}]).to_json("t.json", orient=orient)
    with pytest.raises(UserError, match='orient="records"'):
        task_of(Path("t.json")).dialogs()
