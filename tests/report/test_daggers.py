"""A difference is called significant only where the seeds and the videos can show that."""

import json
import shutil
from pathlib import Path

import pytest

import avdialog
from avdialog.runs.evaluations import EvaluationRecord
from tests.helpers import QUICK, write

pytestmark = pytest.mark.usefixtures("workspace")


def write_record(folder, scored, **facts):
    unknown = dict.fromkeys(["id", "weights", "data", "truncated"])
    usual = {"release": "0", "split": "test", "changed_settings": {}, "marks": [], "leaked": False, "streams": {}}
    EvaluationRecord(**dict(scored.summarise()), **unknown, **usual, **facts).write(Path(folder, "scores.json"))


def evaluation(folder, right, videos=40, seed=None):
    """A made-up evaluation, whose first answers are right."""
    rows = [{"video": f"v{n}", "question": "what?", "options": ["rain", "wind"], "answer": "A"} for n in range(videos)]
    write("t.json", rows)
    Path(folder).mkdir(parents=True)
    answers = write(f"{folder}/answers.json", {n: "AB"[n >= right] for n in range(videos)})
    model = {"pretrained": folder} if seed is None else {"seed": seed}
    write_record(folder, avdialog.score(answers, "t.json"), references={"file": "t.json"}, **model)
    return folder


@pytest.mark.parametrize(("videos", "is_tested"), [(40, True), (9, False)])
def test_pretrained_models_get_a_dagger_unless_the_videos_are_few(cli, videos, is_tested):
    evaluation("models/poor/test", 0, videos)
    evaluation("models/good/test", videos, videos)
    table = cli("table", "models/poor", "models/good").out
    assert ("†" in table) == is_tested and ("fewer than 10 videos" in table) != is_tested


@pytest.mark.parametrize("style", ["text", "markdown", "latex", "csv"])
def test_a_single_trained_seed_gets_no_p_in_any_format(cli, style):
    poor = evaluation("poor", 0)
    seeds = [evaluation(f"seed-{right}", right, seed=right) for right in (36, 37, 38)]
    one = cli("compare", poor, seeds[0], "--format", style)
    three = cli("compare", poor, "--system", "ours", *seeds, "--format", style)
    assert "single trained seed" in one.out + one.err and "single trained seed" not in three.out + three.err
    shows_p = {"text": "p<0.001", "markdown": r"p\<0.001", "latex": "}0.001", "csv": ",0.0004\n"}[style]
    assert shows_p in three.out and shows_p not in one.out


def test_the_p_of_bare_files_is_said_to_be_about_those_answers(cli):
    for name, right in (("poor", 0), ("good", 36)):
        shutil.copy(Path(evaluation(name, right), "answers.json"), f"{name}.json")
    command = "compare", "poor.json", "good.json", "--references", "t.json"
    assert "does not cover the luck of training" in cli(*command).out
    assert json.loads(cli(*command, "--json").out)["systems"]["good"]["difference"]["Accuracy"]["p"] < 0.001


def test_a_table_takes_two_evaluations_of_one_seed_for_one(cli):
    tiny = *QUICK, "train.max_steps=1", "train.samples=0", "dataset.max_val_examples=2"
    for tag, seed, right in (("a", 1, 36), ("b", 1, 37), ("c", 2, 37)):
        cli("train", "--tag", tag, *tiny, f"seed={seed}")
        evaluation(f"models/{tag}/test", right, seed=seed)
    evaluation("models/poor/test", 0)
    one_seed = cli("table", "models/poor", "--system", "ours", "models/a", "models/b").out
    assert "†" not in one_seed and "single trained seed" in one_seed
    assert "†" in cli("table", "models/poor", "--system", "ours", "models/a", "models/c").out
