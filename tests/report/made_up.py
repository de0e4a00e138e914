"""Evaluations of dialogs that no model made: each answer is right or wrong as a test says."""

from pathlib import Path

from avdialog.config.settings import DatasetSettings
from avdialog.dialog.question import Answer
from avdialog.files.formats import fingerprint
from avdialog.runs.evaluations import Details, EvaluationRecord, Reply
from avdialog.tasks import get_task
from avdialog.tasks.score import pair_answers, scorer_of
from avdialog.tasks.task import asked_dialogs
from tests.helpers import read, write

WRONG = "wind"


def rows_of(videos=12, turns=3, dialogs=1, types=("heard", "shown"), **more):
    """A table in which a video's dialogs have the same questions. Every right answer is `rain`."""
    rows = []
    for video in range(videos):
        for dialog in range(dialogs):
            for turn in range(turns):
                row = {"video": f"v{video}", "talk": f"{video}/{dialog}", "question": f"who, {turn}?", "answer": "rain"}
                rows.append(row | ({"type": types[turn % len(types)]} if types else {}) | more)
    return rows


def paired(rows, is_right):
    """The rows' task, scorer, dialogs and answers, and their pairs. `is_right` gets a video's number and a turn's."""
    columns = {"dialog": "talk"} if "talk" in rows[0] else {}
    task = get_task(DatasetSettings(reader="table", val=write("rows.json", rows), columns=columns), "val")
    dialogs = asked_dialogs(task.dialogs(), task)
    answers = [Answer("rain" if is_right(int(each.video[1:]), len(each.turns)) else WRONG) for each in dialogs]
    scorer = scorer_of(task, dialogs)
    return task, scorer, dialogs, answers, pair_answers(task, scorer, dialogs, answers)


def scored_rows(rows, is_right, metrics=()):
    _, scorer, _, _, pairs = paired(rows, is_right)
    return scorer.measure(pairs, meteor=False, own_metrics=metrics)


def evaluation(folder, is_right, rows=None, history="gold", metrics=(), **facts):
    """Write an evaluation's folder. Unless `facts` say otherwise, it is of a baseline named like its parent."""
    task, scorer, dialogs, answers, pairs = paired(rows or rows_of(), is_right)
    scored = scorer.measure(pairs, meteor=False, own_metrics=metrics)
    scored.history = history
    folder = Path(folder)
    folder.mkdir(parents=True)
    formatted = read(write(folder / "answers.json", task.format_answers(dialogs, answers)))
    write(folder / "own_references.json", scorer.own_references())
    asked = [
        Reply(dialog.video, dialog.last.question, answer.text, None, 30 * len(dialog.turns))
        for dialog, answer in zip(dialogs, answers, strict=True)
    ]
    unknown = dict.fromkeys(["id", "run", "unfinished"])
    Details(
        **unknown,
        title="t",
        answers=fingerprint(formatted),
        asked=asked,
        scores=scored,
        traces=[],
        streams={},
        videos={},
    ).write(folder / "details.json")

    changed = {"decode.history": "own"} if history == "own" else {}
    usual = dict.fromkeys(["id", "data", "truncated"]) | {"release": "0", "marks": [], "leaked": False, "streams": {}}
    usual |= {"weights": folder.parent.name, "pretrained": folder.parent.name, "references": scorer.references}
    usual |= {"split": "val-own" if changed else "val", "changed_settings": changed, "asked_with": changed}
    EvaluationRecord(**dict(scored.summarise()), **usual | facts).write(folder / "scores.json")
    return folder
