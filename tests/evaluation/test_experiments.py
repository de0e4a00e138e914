"""An experiment must not mislead."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from avdialog import Run, UserError, change_settings, evaluate, load_settings
from avdialog.cli.main import run
from avdialog.dialog.question import Answer
from avdialog.runs.weights import read_tensors, write_checkpoint
from avdialog.tasks import get_task
from avdialog.training.examples import TrainingSources
from tests.helpers import QUICK, TRAIN_FILE, at_step, read, scored_on, spec_of, write, write_csv

pytestmark = pytest.mark.usefixtures("workspace")

TABLE = ["dataset.reader=table", "streams=null"]
FROZEN = ["optim.lr=0", "optim.backbone_lr=0", "train.max_steps=1"]


def write_table(path, videos, column="video"):
    write_csv(
        path, [{column: video, "question": f"what is {n} ?", "answer": f"a {video}"} for n, video in enumerate(videos)]
    )


def test_no_held_out_video_is_ever_trained_on():
    layout = spec_of("streams=null").layout
    videos = st.lists(
        # Not 1.mp4 too: beside 001.mp4 it is another file, which is refused.
        st.builds(str.format, st.sampled_from(["{}", "00{}", "00{}.mp4"]), st.integers(1, 7)),
        min_size=4,
        max_size=12,
    )
    tables = st.tuples(
        videos.map(lambda names: [*names, "8", "9", "10"]),
        st.integers(0, 2),
        st.sampled_from(["video", "Video ID", "clip"]),
    )

    def numbers(datasets):
        return {int(video) for dataset in datasets for video in dataset.videos}

    @examples(max_examples=25)
    @given(st.lists(tables, min_size=1, max_size=3))
    def check(datasets):
        overrides = ["streams=null"]
        for number, (names, holdout, column) in enumerate(datasets):
            write_table(f"t{number}.csv", [*names, f"10{number}", f"20{number}", f"30{number}"], column)
            block = f"mixture.m{number}" if number else "dataset"
            overrides.append(f'{block}={{reader = table, train = "t{number}.csv", holdout = {holdout}}}')
        data = TrainingSources(load_settings("mixer", overrides)).open(layout)
        trained, held_out = numbers(data.training), numbers(data.validation.values())
        assert not trained & held_out and len(held_out) >= max(holdout for _, holdout, _ in datasets)
        assert set(map(int, data.videos.training)) == trained and {8, 9, 10} <= trained | held_out

    check()


def test_trained_videos_are_never_scored_as_held_out(cli):
    cli("train", "--tag", "a", *QUICK, "dataset.holdout=2", "train.max_steps=1")
    evaluating = "evaluate", "--run", "models/a", "--split", "val", "--no-meteor"
    assert "n:8|" in cli(*evaluating, "dataset.holdout=1").out
    assert "was trained on videos that dataset.holdout = 4" in cli.refuses(*evaluating, "dataset.holdout=4")
    whole_file = *evaluating, "dataset.holdout=0", f"dataset.val={TRAIN_FILE}"
    assert "was trained on 10 of these" in cli.refuses(*whole_file)
    assert "trained-on-videos:10" in cli(*whole_file, "dataset.allow_overlap=true").out
    assert "2 held-out videos" in cli.refuses("train", "--tag", "b", "train.init_from=models/a", "dataset.holdout=4")
    Path("models/a/training_videos.json").unlink()  # as in a run of 0.1.0
    assert "was trained on videos" in cli.refuses(*evaluating, "dataset.holdout=4")
    assert "was trained on 10 of these" in cli.refuses(*whole_file)


def test_a_tables_intervals_resample_videos(trained):
    write_table("t.csv", ["TE0000", "TE0001"] * 10)
    dialogs = get_task(load_settings("mixer", ["dataset.test=t.csv"]).dataset, "test").dialogs()
    task = get_task(load_settings("mixer", ["dataset.test=t.csv"]).dataset, "test")
    scored = scored_on(task, dialogs, [Answer("a TE0000")] * 20)
    assert set(scored.videos) == {"TE0000", "TE0001"}
    assert scored.summary()["intervals"]["Exact"] == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.slow
def test_an_evaluations_folder_is_determined_by_what_shapes_its_scores(trained):
    references = read("data/raw/test_set4DSTC7-AVSD_multiref.json")
    for name in ("one", "two"):
        write(f"{name}.json", references | {"annotations": [a | {"caption": name} for a in references["annotations"]]})
    shaping = [
        *("backbone.config.activation_function=tanh", "dataset.references=one.json", "dataset.references=two.json"),
        *("decode.beams=2", "input.history=0", "mixer.keep=0.5", "dataset.dstc=8"),
    ]
    neutral = [
        "decode.batch_size=3",
        "cpu=true",
        "dataset.references=data/raw/test_set4DSTC7-AVSD_multiref.json",
        "wandb.project=p",
    ]
    folders = {}

    @examples(max_examples=12)
    @given(st.sampled_from([None, *shaping]), st.sampled_from(neutral))
    def check(change, other):
        settings = change_settings(Run(trained).settings, [other, *filter(None, [change]), "decode.max_length=2"])
        if change != "dataset.dstc=8" or "references" not in other:
            folder = evaluate(trained, settings, meteor=False, report=False)[0]
            assert folders.setdefault(change, folder) == folder

    check()
    assert len(set(folders.values())) == len(folders) > 4


def test_an_override_is_applied_or_refused_or_named(trained, cli):
    assert "cannot change" in cli.refuses("evaluate", "backbone.name=facebook/bart-base")
    assert "for the test split" in cli.refuses("evaluate", "--split", "val", "--references", TRAIN_FILE)
    assert "cannot go with --split val" in cli.refuses("evaluate", "--split", "val", "--dstc", 8)
    assert "given twice" in cli.refuses("evaluate", "--references", "a", "--references", "b")
    assert "Give one of them" in cli.refuses("evaluate", "--dstc", 7, "dstc=8")
    assert "change nothing here: optim.lr" in cli("evaluate", "--no-meteor", "optim.lr=1").err


def test_a_users_files_are_never_deleted_or_overwritten(trained, cli):
    Path("out").mkdir()
    kept = [Path("out", name) for name in (".tmp_notes", ".tmpabcdef", ".mine.partial", "scores.json")]
    for path in kept:
        path.write_text("mine")
    assert "which no evaluation wrote" in cli.refuses("evaluate", "--out", "out")
    kept.pop().unlink()
    cli("evaluate", "--out", "out", "--no-meteor")
    assert [path.read_text() for path in kept] == ["mine"] * 3


def test_a_stopped_run_says_so_and_resumes_only_on_its_validation_data(cli, monkeypatch):
    training = ["train", "--tag", "a", *QUICK, "train.max_steps=4"]
    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run(training) == 143
    assert "unfinished: its training stopped after step 2 of 4" in cli("evaluate", "--no-meteor").out
    summary = read("models/a/dstc7/scores.json")
    assert (
        "|unfinished|" in summary["signature"]
        and summary["unfinished"] in Path("models/a/dstc7/report.html").read_text()
    )

    path = Path("data/raw/valid_set4DSTC7-AVSD.json")
    content = read(path)
    write(path, content | {"dialogs": content["dialogs"][1:]})
    assert "other validation data" in cli.refuses(*training)
    write(path, content)
    cli(*training)
    assert "unfinished" not in cli("evaluate", "--no-meteor").out


@pytest.mark.parametrize(
    ("value", "message"), [(1e30, "VA0001.npy: row 0"), (1e11, "not finite for the videos VA0001.")]
)
def test_values_that_overflow_are_refused_by_video(trained, cli, value, message):
    weights = read_tensors(trained / "best.safetensors")
    weights["projections.2.weight"] *= 1e30 if value < 1e12 else 1
    write_checkpoint(trained / "best.safetensors", weights)
    for video in ("VA0000", "VA0001", "VA0002"):
        np.save(f"data/features/sam/{video}.npy", np.full((8, 16), value * (video == "VA0001")))
    assert message in cli.refuses("evaluate", "--split", "val") and not Path("models/small/val/scores.json").exists()


def test_init_from_copies_by_modality_and_two_orders_are_two_runs(cli):
    def streams(*names):
        return ["streams=null", *(f"streams.{name}.width=32" for name in names)]

    first, second = (
        cli("train", *QUICK, *FROZEN, *streams(*order)).out
        for order in (["i3d_rgb", "i3d_flow"], ["i3d_flow", "i3d_rgb"])
    )
    assert first != second == cli("train", *QUICK, *FROZEN, *streams("i3d_flow", "i3d_rgb")).out
    cli(
        "train",
        "--tag",
        "b",
        *QUICK,
        *FROZEN,
        *streams("i3d_flow", "i3d_rgb"),
        "seed=1",
        f"train.init_from={first.strip()}",
    )
    theirs, ours = Run(first.strip()).load(), Run("models/b").load()
    assert torch.equal(
        ours.tracker.mixer.local_prior.gnn.lin1.weight[[1, 0, 2, 3]], theirs.tracker.mixer.local_prior.gnn.lin1.weight
    )
    assert torch.equal(ours.projections[0].weight, theirs.projections[1].weight)
    for name, token in ours.layout.state_ids.items():
        assert torch.equal(
            ours.backbone.lm_head.weight[token], theirs.backbone.lm_head.weight[theirs.layout.state_ids[name]]
        )


def test_init_from_copies_embeddings_by_token(trained, cli):
    shutil.copytree("backbone", "other")
    vocabulary = read("other/vocab.json")
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    write("other/vocab.json", vocabulary)
    cli("train", "--tag", "b", *QUICK, *FROZEN, "backbone.name=other", "train.init_from=models/small")
    ours, theirs = (Run(f"models/{tag}").load().backbone.lm_head.weight for tag in ("b", "small"))
    assert torch.equal(ours[[vocabulary["a"], vocabulary["c"]]], theirs[[vocabulary["b"], vocabulary["c"]]])


def test_a_state_token_never_wipes_pretrained_embeddings():
    spec = spec_of()
    stock = spec.family.auto_class.from_config(spec.config)
    stock.save_pretrained("backbone")
    ours = spec_of("backbone.pretrained=true", "streams.vggish.token=<mask>").build().backbone.lm_head.weight
    assert torch.equal(ours[: stock.config.vocab_size], stock.lm_head.weight)
    with pytest.raises(UserError, match="ordinary word"):
        spec_of("streams.vggish.token=a")


def test_a_full_disk_at_the_start_is_a_message(cli, monkeypatch):
    def full(*_):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(type(spec_of().vocabulary.tokenizer), "save_pretrained", full)
    assert (
        "Cannot write models/a: No space left" in cli.refuses("train", "--tag", "a") and not Path("models/a").exists()
    )


@pytest.mark.parametrize(
    "code",
    [
        "import absent_module",
        "def read(*_): raise OSError(2, 'gone')",
        "import avdialog\rdef read(*_): raise avdialog.UserError('no')",
    ],
)
def test_an_error_in_a_plugin_shows_its_file_and_line(cli, monkeypatch, code):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "faulty", raising=False)
    Path("faulty.py").write_text(f"\n{code}\n")
    message = cli.refuses("preprocess", "dataset.reader=faulty.read")
    assert f"faulty.py, line {2 + code.count(chr(13))}" in message and "Traceback" not in message
    assert "Traceback" in cli.refuses("preprocess", "dataset.reader=faulty.read", "--traceback")
