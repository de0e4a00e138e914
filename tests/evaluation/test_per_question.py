import json

import numpy as np
import pytest

import avdialog
from tests.helpers import QUICK, lines_of, logged, read, write, write_csv

CALLS = []


@avdialog.all_at_once
def lengths(answers, references, question, scale=1):
    CALLS.append(len(answers))
    return {
        "answer": np.array([scale * len(answer) for answer in answers]),
        "question": [len(each) for each in question],
    }


def only_colours(answer, references, kind):
    return {"right": answer in references, "never": None} if kind == "colour" else None


@avdialog.all_at_once
def too_few(answers, references):
    return [1]


def test_evaluate_and_score_write_the_same_lines(trained, cli):
    cli("evaluate", "--no-meteor", "--no-report", f"metrics.colour={__name__}.only_colours")
    lines = lines_of(trained / "dstc7/questions.jsonl")
    summary = read(trained / "dstc7/scores.json")
    assert (
        len(lines) == 14
        and {"video", "question", "answer", "references", "kind", *summary["scores"]} <= lines[0].keys()
    )
    assert np.mean([line["CIDEr"] for line in lines]) == pytest.approx(summary["scores"]["CIDEr"])
    colours = [line["answer"] in line["references"] for line in lines if line["kind"] == "colour"]
    assert [line["colour_right"] for line in lines if line["colour_right"] is not None] == colours
    assert summary["scores"]["colour_right"] == np.mean(colours) and summary["without_value"] == {"colour_right": 12}

    scoring = (
        "score",
        trained / "dstc7/answers.json",
        "--references",
        "data/raw/test_set4DSTC7-AVSD_multiref.json",
        "--no-meteor",
    )
    cli(*scoring, "--own-metric", f"colour={__name__}.only_colours", "--per-question", "each.jsonl")
    assert lines_of("each.jsonl") == lines
    assert "one of this command's inputs" in cli.refuses(*scoring, "--per-question", scoring[1])


def test_a_metric_may_take_all_answers_at_once_and_give_several_numbers(workspace, cli):
    write_csv("t.csv", [{"question": "what?", "answer": "a"}, {"question": "why?", "answer": "b"}])
    scoring = "score", write("a.json", {0: "x", 1: "xyz"}), "--references", "t.csv", "--no-meteor", "--json"
    CALLS.clear()
    scores = json.loads(cli(*scoring, "--own-metric", f"n={__name__}.lengths", "--own-metric", "n.scale=2").out)[
        "scores"
    ]
    assert (scores["n_answer"], scores["n_question"], CALLS) == (4, 4.5, [2])
    assert "a value for each of the 2 answers" in cli.refuses(*scoring, "--own-metric", f"n={__name__}.too_few")


def test_one_of_a_metrics_numbers_can_pick_the_checkpoint(workspace, cli):
    settings = *QUICK, "train.max_steps=1", "dataset.max_val_examples=2", f"metrics.n={__name__}.lengths"
    cli("train", "--tag", "a", *settings, "train.select_by=n_question")
    assert logged("a")[-1]["val/n_question"] > 0 and "best" in avdialog.Run("models/a").checkpoints
    assert "validation gave no n_misspelt" in cli.refuses(
        "train", "--tag", "b", *settings, "train.select_by=n_misspelt"
    )


@pytest.mark.parametrize("ids", [["q7", "q1", "q3"], []])
def test_a_tables_lines_have_its_ids_or_its_rows_numbers(trained, cli, ids):
    rows = [{"video": "TE0000", "question": "what ?", "answer": answer} for answer in ("a cup", "", "a cup")]
    for row, row_id in zip(rows, ids, strict=False):
        row["question_id"] = row_id
    write_csv("t.csv", rows)
    cli("evaluate", "--no-meteor", "--no-report", "--out", "out", "dataset.test=t.csv")
    cli("score", "out/answers.json", "--references", "t.csv", "--no-meteor", "--per-question", "each.jsonl")
    assert [line["id"] for line in lines_of("out/questions.jsonl")] == (ids or ["0", "1", "2"])[::2]
    assert lines_of("each.jsonl") == lines_of("out/questions.jsonl")
