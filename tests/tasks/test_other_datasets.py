"""Tables, NExT-QA and mixtures."""

import json
import os
import signal
from pathlib import Path

import datasets
import h5py
import nltk
import numpy as np
import pytest

from avdialog import Dialog, Turn, UserError, score
from avdialog.cli.main import run
from avdialog.data.sampler import StepSampler
from avdialog.files.tables import read_table
from avdialog.scoring.wups import Wups
from tests.helpers import QUICK, at_step, last, logged, read, same_weights, spec_of, split_of, write, write_csv
from tests.tasks.dialogs import dialogs_of

pytestmark = pytest.mark.usefixtures("workspace")

ROWS = [
    {"clip": "00607.mp4", "q": "what, now ?", "a": "None", "before": [["hi", "hello"]], "about": "a café"},
    {"clip": "b", "q": "why ?", "a": "2", "before": [], "about": ""},
]
COLUMNS = ["dataset.reader=table", "dataset.columns={video=clip, question=q, answer=a, history=before, caption=about}"]
DIALOGS = [
    Dialog("00607", (Turn("hi", "hello"), Turn("what, now ?", "None")), "a café", first_asked=1),
    Dialog("b", (Turn("why ?", "2"),)),
]


@pytest.mark.parametrize("source", ["t.jsonl", "t.csv", "semicolons.csv", "t.parquet", "saved", "hub_layout"])
def test_any_table_gives_the_same_dialogs(source, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    table = datasets.Dataset.from_list(ROWS)
    Path("t.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    write_csv("t.csv", ROWS)
    write_csv("semicolons.csv", ROWS, delimiter=";")
    table.to_parquet("t.parquet")
    datasets.DatasetDict(train=table.select([0]), dev=table).save_to_disk("saved")
    Path("hub_layout").mkdir()
    table.to_parquet("hub_layout/mine.parquet")
    Path("hub_layout/README.md").write_text(
        "---\nconfigs:\n- config_name: mine\n  data_files:\n  - split: dev\n    path: mine.parquet\n---\n"
    )
    assert dialogs_of(source, *COLUMNS, "dataset.subset=mine", "dataset.splits.val=dev", split="val") == DIALOGS


def test_a_wrong_column_lists_those_that_exist():
    write_csv("t.csv", ROWS)
    for source in ("t.csv", write("t.json", ROWS)):
        with pytest.raises(UserError, match=r"no column question, answer\. Its columns are: clip, q, a, before, about"):
            dialogs_of(source, "dataset.reader=table")


def test_chat_messages():
    messages = [
        {"role": role, "content": text}
        for role, text in [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    ]
    settings = "dataset.reader=table", "dataset.columns.messages=chat"
    assert dialogs_of(write("t.json", [{"chat": messages}]), *settings) == [
        Dialog("row1", (Turn("a", "b"), Turn("c", "d")), "s")
    ]
    with pytest.raises(UserError, match="row 1, message 1"):
        dialogs_of(write("t.json", [{"chat": messages[2:]}]), *settings)


def test_limits_say_how_many_they_dropped(caplog):
    lengths = split_of(spec_of(), "train").lengths
    with caplog.at_level("INFO", "avdialog"):
        assert len(split_of(spec_of("dataset.drop_longer_than=75", "dataset.max_examples=5"), "train")) == 5
    assert (
        f"dropped {(lengths > 75).sum()} of 96" in caplog.text
        and f"dropped {(lengths <= 75).sum() - 5}." in caplog.text
    )


def test_unreadable_examples_are_replaced_up_to_a_share(caplog):
    Path("data/features/sam/TR0001.npy").write_bytes(b"broken")
    with pytest.raises(UserError, match="TR0001"):
        split_of(spec_of("dataset.max_unreadable=0.05"), "train")
    dataset = split_of(spec_of("dataset.max_unreadable=0.1"), "train")
    assert (
        len(dataset) == 96 and 1 not in {dialog for dialog, _ in dataset.turns} and "8 of 96 train turns" in caplog.text
    )


def test_a_mixture_shares_batches_validates_apart_and_resumes(cli, monkeypatch):
    write("t.json", [{"question": f"is it {n} ?", "answer": "yes", "clip": f"TR000{n % 3}"} for n in range(9)])
    other = 'mixture.quiz={reader=table, train="t.json", val="t.json", columns.video=clip, streams=[sam], weight=1}'
    overrides = [*QUICK, other, "dataset.weight=3", "train.max_steps=4", "dataset.allow_overlap=true"]
    spec = spec_of(*overrides)
    quiz = spec_of(*overrides, other.replace("mixture.quiz", "dataset"))
    steps = StepSampler([split_of(spec, "train"), split_of(quiz, "train")], spec.settings)
    present = np.array([steps[n][0].counts[:, :4].numpy() > 0 for n in range(13)])
    assert present[..., 2].all() and (~present[..., 0]).mean() == pytest.approx(0.25, abs=0.02)
    assert any(0 < step[:, 0].sum() < 8 for step in present)

    cli("train", "--tag", "a", *overrides)
    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run(["train", "--tag", "b", *overrides]) == 143
    cli("train", "--tag", "b", *overrides)
    assert same_weights(last("a"), last("b")) and {"val/gen_loss", "val/quiz/gen_loss"} < set(logged("a")[-1])


def test_a_table_is_tested_against_its_own_answers(cli):
    write("t.json", [{"question": f"is it {n} ?", "answer": "yes", "clip": "same"} for n in range(4)])
    table = 'dataset={reader=table, train="t.json", val=null, test="t.json", columns.video=clip, allow_overlap=true}'
    cli("train", *QUICK, table, "streams=null")
    assert "plain|n:4|refs:1" in cli("evaluate", "--no-meteor").out


@pytest.mark.usefixtures("nltk_data")
def test_wups_equals_the_benchmarks(testdata):
    expected = read(testdata / "checks/wups/hga_val.expected.json")
    scored = score(testdata / "checks/wups/hga_val.json", testdata / "data/nextqa/val.csv")
    ours = dict(zip(((item.video, item.key) for item in scored.items), scored.statistics["WUPS"].each(), strict=True))
    assert ours == pytest.approx({(item["video"], item["qid"]): item["wups"] for item in expected["items"]}, abs=1e-6)
    by_type = scored.extras["by_type"] | {"all": scored.scores["WUPS"]}
    assert {kind: 100 * value for kind, value in by_type.items()} == pytest.approx(expected["scores"], abs=1e-4)
    theirs = set((testdata / "data/nextqa/stopwords.txt").read_text().split())
    assert theirs <= Wups().stop_words and all("'" in word for word in Wups().stop_words - theirs)


@pytest.mark.usefixtures("nltk_data")
def test_nextqa_from_its_files_to_wups(cli):
    Path("data/features/nextqa").mkdir()
    for number, split in enumerate(["train", "val", "test"]):
        videos = [10 * number + 1, 10 * number + 2]
        rows = [
            {"video": v, "question": "how many", "answer": "two", "qid": q, "type": t}
            for v in videos
            for q, t in enumerate(["DC", "TP"])
        ]
        write_csv(f"data/raw/nextqa/{split}.csv", rows)
        with h5py.File(f"data/features/nextqa/app_mot_{split}.h5", "w") as file:
            file["ids"], file["feat"] = videos, np.broadcast_to(np.arange(4096) // 2048, (2, 16, 4096)).astype("f4")
    spec = spec_of(preset="mixer_nextqa")
    example = split_of(spec, "test").example(0)
    assert (
        spec.vocabulary.tokenizer.decode(example.ids).replace("<place_holder>", "_")
        == "<s0>________<s1>________<s2>how many</s>"
    )
    assert [rows.mean() for rows in example.streams] == [0, 1]

    cli("train", "--model", "mixer_nextqa", "--tag", "a", *QUICK, "train.select_by=WUPS")
    assert "WUPS, type TN" in cli("evaluate").out
    assert {video: list(answers) for video, answers in read("models/a/test/answers.json").items()} == {
        "21": ["0", "1"],
        "22": ["0", "1"],
    }
    write("answers.json", {video: {"0": "three", "1": "two"} for video in ("21", "22")})
    write("extra.json", {"21": {"0": "three"}})
    scores = [
        score("answers.json", "data/raw/nextqa/test.csv", extra_references=extra).scores["WUPS"]
        for extra in (None, "extra.json")
    ]
    assert scores == [0.5, 0.75]


@pytest.mark.parametrize(
    "text", ["a,b\n1,x y\n", "\ufeffTitle\r\n\r\n A ; B ;\r\n1; x y ;\r\n;;\r\n", 'b\ta\n"x y"\t1']
)
def test_csv_as_spreadsheets_save_it(text):
    Path("t.csv").write_text(text)
    assert [(row["a"], row["b"]) for row in read_table(Path("t.csv"), ["a", "b"])] == [("1", "x y")]


@pytest.mark.parametrize("text", ["a,b\n1,x,y\n", "a,b\n1\n", 'a,b\n1,"x\n'])
def test_a_broken_csv_names_the_line(text):
    Path("t.csv").write_text(text)
    with pytest.raises(UserError, match=r"t\.csv, line 2"):
        read_table(Path("t.csv"), ["a", "b"])


@pytest.mark.usefixtures("nltk_data")
def test_wups_repeats_wordnets_suffix_rules_as_the_benchmarks_nltk_does():
    assert Wups().normalise("he focussed") == "focus" and nltk.corpus.wordnet.morphy("focussed", "n") is None
