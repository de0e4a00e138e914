"""Trying the first few dialogs of a split."""

from pathlib import Path

import pytest

import avdialog
from avdialog import UserError
from avdialog.runs.evaluations import Evaluation
from avdialog.tasks import avsd_scores
from tests.benchmark_files import WRITERS, dataset
from tests.helpers import lines_of, read, write, write_csv
from tests.media import write_video

QUIET = {"meteor": False, "report": False}


def echo(question):
    return question.prompt.splitlines()[-1]


def asked_in(folder):
    return [(line["video"], line["question"]) for line in lines_of(folder / "questions.jsonl")]


@pytest.mark.parametrize("dstc", [7, 10])
def test_the_first_dialogs_are_scored_alone_marked_and_kept_from_published_scores(workspace, monkeypatch, dstc):
    overrides = {"dataset.dstc": dstc}
    _, summary = avdialog.evaluate(echo, overrides=overrides, **QUIET)
    official = avsd_scores.EDITIONS[dstc]._replace(references=summary["protocol"]["references"].partition(":")[2])
    monkeypatch.setitem(avsd_scores.EDITIONS, dstc, official)
    full, _ = avdialog.evaluate(echo, overrides=overrides, **QUIET)
    few, summary = avdialog.evaluate(echo, overrides=overrides, limit=3, **QUIET)

    assert few.name.startswith(f"dstc{dstc}-first3") and summary["limit"] == 3
    assert "|n:3|" in summary["signature"] and "|limit:3:not-comparable-with-papers" in summary["signature"]
    assert asked_in(few) == asked_in(full)[:3]
    assert Evaluation(full).scored().published and not Evaluation(few).scored().published
    with pytest.raises(UserError, match="official references"):
        avdialog.compare([few], published=True, meteor=False)
    with pytest.raises(UserError, match="different references"):
        avdialog.compare([full, few], meteor=False)
    with pytest.raises(UserError, match="only the first 3 dialogs"):
        avdialog.compare([few], summary["references"]["file"], meteor=False)
    with pytest.raises(UserError, match="never replaces"):
        avdialog.evaluate(echo, overrides=overrides, limit=3, out=full, **QUIET)


@pytest.mark.parametrize(
    "reader", [pytest.param(name, marks=pytest.mark.slow) if name == "simmc" else name for name in WRITERS]
)
@pytest.mark.parametrize("has_references", [False, True])
def test_every_kind_of_benchmark_has_a_limit(workspace, reader, has_references, request):
    if reader == "simmc":  # its BLEU needs more than pip installs
        request.getfixturevalue("nltk_data")
    overrides = dataset(reader)
    if has_references:
        overrides.append(overrides[-1].replace("dataset.test", "dataset.references"))
    _, summary = avdialog.evaluate(echo, overrides=overrides, limit=2, **QUIET)
    assert summary["protocol"]["count"] == (8 if reader == "simmc" else 2)  # its dialogs have four turns
    assert "|limit:2:" in summary["signature"] and summary["split"].endswith("-first2")


def test_a_dialog_counts_once_and_held_out_videos_stay_the_same(workspace):
    overrides = {"dataset.holdout": 4, "decode.history": "own"}
    full, _ = avdialog.evaluate(echo, split="val", overrides=overrides, **QUIET)
    few, _ = avdialog.evaluate(echo, split="val", overrides=overrides, limit=2, **QUIET)
    videos = list(dict.fromkeys(video for video, _ in asked_in(full)))
    assert len(videos) == 4 and asked_in(few) == [each for each in asked_in(full) if each[0] in videos[:2]]


def test_a_baseline_needs_only_the_first_dialogs_videos(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    write_video("videos/a.mp4")
    rows = [{"dialog": video, "video": video, "question": f"{n}?", "answer": "x"} for video in "ab" for n in range(2)]
    write_csv("test.csv", rows)
    overrides = ["dataset.test=test.csv", "dataset.columns.dialog=dialog", "pretrained.sound=none"]
    served = {"pretrained": "mock", "url": server.url, "videos": "videos", "overrides": overrides}
    folder, _ = avdialog.evaluate(**served, limit=1, **QUIET)
    assert asked_in(folder) == [("a", "0?"), ("a", "1?")]
    with pytest.raises(UserError, match="lacks 1 of the 2 videos"):
        avdialog.evaluate(**served, **QUIET)


def test_a_few_questions_are_asked_as_they_would_be_among_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = ["yes", *["he seems to be"] * 5]
    dialogs = [{"image_id": n, "dialog": [{"question": f"is {n} in ?", "answer": a}]} for n, a in enumerate(answers)]
    write("test.json", {"dialogs": dialogs})
    folder, _ = avdialog.evaluate(echo, overrides=["dataset.test=test.json"], limit=1, **QUIET)
    assert lines_of(folder / "questions.jsonl")[0]["answer"] == "is 0 in ?"  # with no request for a yes or no


def test_a_run_tries_a_few_beside_its_full_evaluation(trained, cli):
    quiet = "--no-meteor", "--no-report"
    cli("evaluate", *quiet)
    stores = {path: path.stat().st_mtime_ns for path in Path("processed").rglob("manifest.json")}
    tried = cli("evaluate", "--limit", 2, *quiet)
    first = lines_of(trained / "dstc7-first2/questions.jsonl")[0]
    assert "the first 2 dialogs" in tried.out and f"{first['question']!r} -> {first['answer']!r}" in tried.err
    assert read(trained / "dstc7-first2/answers.json")["dialogs"] == read(trained / "dstc7/answers.json")["dialogs"][:2]
    assert all(path.stat().st_mtime_ns == time for path, time in stores.items())

    assert list(avdialog.table().results) == ["dstc7"]
    assert list(avdialog.table(on=["dstc7-first2"]).results) == ["dstc7-first2"]
    cli("evaluate", "--limit", 2, "--out", trained / "hidden", *quiet)
    assert "first2" in next(iter(avdialog.table(on=["hidden"]).results))
    assert "hidden-first2" in cli("runs").out
    assert "from 1 up" in cli.refuses("evaluate", "--limit", 0)


@pytest.mark.parametrize("limit", [None, 1])
def test_a_table_that_mixes_kinds_of_question_is_refused_with_a_limit_too(tmp_path, monkeypatch, limit):
    monkeypatch.chdir(tmp_path)
    rows = [{"video": "a", "question": "what ?", "answer": "a box", "options": []}]
    write("test.json", [*rows, {"video": "b", "question": "red ?", "answer": "yes", "options": ["yes", "no"]}])
    with pytest.raises(UserError, match="mixes open questions"):
        avdialog.evaluate(echo, overrides=["dataset.reader=table", "dataset.test=test.json"], limit=limit, **QUIET)
