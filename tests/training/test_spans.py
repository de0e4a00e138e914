"""Time spans that are learned."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import avdialog
from avdialog import load_settings
from avdialog.data.batch import CELLS, ENDS, STARTS, candidate_ious, span_targets
from avdialog.scoring.spans import span_statistics
from avdialog.tasks import get_task
from tests.helpers import (
    QUICK,
    TRAIN_FILE,
    chat_backbone,
    last,
    logged,
    read,
    same_weights,
    spec_of,
    split_of,
    write,
    write_csv,
)
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")

SPANS = ["train.spans=true", "dataset.train=spans.csv", "dataset.columns={span_start = start, span_end = end}"]
SPANS += ["dataset.durations=seconds.csv", "dataset.val=null", "dataset.holdout=3"]


def write_table(**more):
    """What comes early is in the first quarter, and what comes late in the second half."""
    kinds = [("what comes early ?", 0, 5), ("what comes late ?", "0:10", "20"), ("who knows ?", "", "")]
    videos = [f"TR{number:04}" for number in range(12)]
    rows = [
        {"video": video, "question": question, "answer": "a dog .", "start": start, "end": end, **more}
        for video in videos
        for question, start, end in kinds
    ]
    write_csv("spans.csv", rows)
    Path("seconds.csv").write_text("".join(f"{video},20\n" for video in videos))


def test_the_targets_are_the_official_iou():
    gold = [(1.1, 4.5), (6.0, 9.3), (8.0, 12.0)]
    ious = candidate_ious([*gold, (3, 3), (5, 2)], duration=10)
    for index in (0, 7, 50, 209):
        span = STARTS[index] / CELLS * 10, ENDS[index] / CELLS * 10
        assert ious[index] == pytest.approx(span_statistics([[span]], [gold])["IoU-1"].score(), abs=1e-6)
    assert not candidate_ious([], 10).any()


@pytest.mark.parametrize(
    ("span", "shift", "moved"),
    [
        ((5, 9.5), 3, (8, 12.5)),
        ((0, 8), 3, (0, 11)),
        ((8, 20), -4, (4, 20)),
        ((0, 20), 4, (0, 20)),
        ((1, 2), -4, (0, 0)),
    ],
)
def test_a_span_moves_with_its_video_and_holds_on_to_the_ends(span, shift, moved):
    assert span_targets([span], 20, shift)["span_ious"] == pytest.approx(candidate_ious([moved], 20))


def test_only_training_videos_with_timed_rows_are_shifted():
    write_table()

    def best_ends(*overrides, training=True):
        dataset = split_of(spec_of(*SPANS, *overrides), "train")
        examples = [dataset.example(0, np.random.default_rng(seed) if training else None) for seed in range(60)]
        return {int(ENDS[example.targets["span_ious"].argmax()]) for example in examples}

    assert best_ends() == set(range(1, 10))
    assert best_ends(training=False) == best_ends("train.span_shift=0") == best_ends("streams=null") == {5}


def test_the_head_sees_the_video_that_its_targets_are_of():
    write_table()
    spec = spec_of(*SPANS)
    model = spec.build()
    torch.nn.init.normal_(model.span_head.cell[-1].weight)
    question, answer = split_of(spec, "train").question(0)

    def cut_at(cell, shift):
        streams = [(np.arange(CELLS) < cell)[:, None] * rows[0] for rows in question.media.streams()]
        example = spec.layout.encode(spec.layout.tokenize(question, answer), [0], streams)
        return spec.layout.collate([replace(example, targets=span_targets([(0, cell)], CELLS, shift))])

    outputs = model(cut_at(8, 0))
    assert model.span_head.loss(cut_at(8, 3), outputs).equal(model.span_head.loss(cut_at(11, 0), outputs))
    assert not model.span_head(cut_at(8, 3), outputs).equal(model.span_head(cut_at(8, 0), outputs))


@pytest.mark.slow
def test_spans_are_learned_pick_the_checkpoint_and_reach_every_answer(cli):
    write_table()
    longer = "train.max_steps=60", "train.epochs=20", "optim.lr=5e-3", "train.samples=0", "input.caption=none"
    cli("train", "--tag", "a", *QUICK, *SPANS, *longer, "train.select_by=IoU-1")
    ious = [record["val/IoU-1"] for record in logged("a") if "val/IoU-1" in record]
    assert ious[0] < 0.6 and max(ious) > 0.9
    cli("export", "--run", "models/a", "--out", "exported")
    cli("evaluate", "--run", "exported", "--split", "val", "--no-meteor", "--blind", "--out", "out")
    scores = read("out/scores.json")
    assert scores["scores"]["IoU-1"] == pytest.approx(max(ious)) and "IoU-1" in scores["blind"]["tests"]["no sam"]
    rescored = avdialog.score("out/answers.json", "out/own_references.json", meteor=False)
    assert rescored.scores["IoU-1"] == scores["scores"]["IoU-1"]
    chat = avdialog.load_run("models/a", features="data/features").open("TR0000")
    assert np.allclose(chat.ask("what comes late ?").span, (10, 20), atol=2)


@pytest.mark.parametrize("objective", [[], ["train.objective=grpo", "rewards.where=IoU", "grpo.group_size=2"]])
@pytest.mark.slow
def test_such_a_run_resumes_exactly_with_lora_and_a_silent_video(cli, objective):
    write_table()
    Path("data/features/vggish/TR0001.npy").unlink()
    settings = [*SHORT, *SPANS, *chat_backbone("llama"), "backbone.lora.rank=2", "streams.vggish.optional=true"]
    cli("train", "--tag", "whole", *settings, *objective)
    stop_at(2, "--tag", "resumed", *settings, *objective)
    cli("train", "--tag", "resumed", *settings, *objective)
    assert same_weights(last("resumed"), last("whole")) and logged("whole")[0]["span_loss"] > 0
    assert not objective or logged("whole")[0]["grpo/reward"] > 0


def test_a_chosen_option_has_a_span_and_another_run_takes_each_streams_own_weights(cli):
    write_table(options=["a cat .", "a dog ."])
    cli("train", "--tag", "a", *SHORT, *SPANS, "train.select_by=IoU-1")
    assert 0 < logged("a")[-1]["val/IoU-1"] < 1
    cli("evaluate", "--split", "val", "--out", "out")
    assert read("out/scores.json")["scores"]["IoU-1"] == logged("a")[-1]["val/IoU-1"]
    cli("train", "--tag", "b", *SHORT, *SPANS, "streams.i3d_rgb=null", "train.init_from=models/a", "optim.lr=0")
    assert last("b")["span_head.contents.0.weight"].equal(last("a")["span_head.contents.1.weight"])


def test_spans_are_read_from_dialogs_and_from_one_column():
    content = read(TRAIN_FILE)
    content["dialogs"][0]["dialog"][1]["reason"] = [{"timestamp": [1, 2.5]}, {"timestamp": [4, 5]}]
    write(TRAIN_FILE, content)
    task = get_task(load_settings("mixer").dataset, "train")
    assert task.dialogs()[0].turns[1].spans == ((1, 2.5), (4, 5))

    cells = [[1, 2.5], [[1, 2], [3, 4]], ""]
    write_csv("a.csv", [{"question": "when ?", "answer": "now", "when": cell} for cell in cells])
    task = get_task(load_settings("mixer", ["dataset={train = a.csv, columns.span = when}"]).dataset, "train")
    assert [list(dialog.last.spans) for dialog in task.dialogs()] == [[(1, 2.5)], [(1, 2), (3, 4)], []]


def test_what_could_not_train_is_refused(cli):
    write_table()
    assert "and there are none" in cli.refuses("train", *SPANS, "dataset.columns={span_start = null, span_end = null}")
    assert "dataset.durations" in cli.refuses("train", *SPANS, "dataset.durations=null", "streams=null")
    rewarded = *SPANS, "train={spans = false, objective = grpo}", "rewards.a=IoU", "streams.vggish=null"
    assert "dataset.durations" in cli.refuses("train", *rewarded, "dataset.durations=null")
    backwards = "dataset.columns={span_start = end, span_end = start}"
    assert "Are they in seconds?" in cli.refuses("train", *SPANS, backwards)
    assert "both span_start and span_end" in cli.refuses("train", "dataset.columns.span_start=start")
    assert "row 1: question: 'what comes early ?' is no time" in cli.refuses(
        "train", *SPANS, "dataset.columns.span_start=question"
    )


def test_a_time_may_have_an_exponent():
    write_table(start="5E-01", end="1.5e1")
    task = get_task(load_settings("mixer", SPANS).dataset, "train")
    assert task.dialogs()[0].last.spans == ((0.5, 15),)
