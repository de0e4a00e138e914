"""Blinded sheets on which people rate several systems' answers, and what the filled sheets say.

sheets/rater-N.csv   the same questions for each rater, in an order of their own, with each question's answers shuffled
instructions.txt     for the raters
key.json             which systems gave each answer; not for the raters
rated.csv            once they are read: each answer with its mean rating, for `avdialog correlate`
"""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json, write_text
from avdialog.files.formats import fingerprint, read_stamped, stamp
from avdialog.files.tables import is_table, read_table
from avdialog.ratings.correlation import as_number
from avdialog.report.tables import Table, render
from avdialog.runs.create import check_free
from avdialog.scoring.comparison import compare_scores, paired_indices
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistics import mean_of_some
from avdialog.tasks.table_cells import BLANK_SPELLINGS

log = logging.getLogger(__name__)

INSTRUCTIONS = """\
Each row is one answer to a question about a video. The rows of a question stand together, in no particular order.
Read the conversation so far and the references, which people wrote who had watched the video.
Then rate the answer in the last column, above all by whether it is right, and also by whether it is natural and useful:

5  very good
4  good
3  acceptable
2  poor
1  very poor

Leave a rating empty if you cannot tell. You may sort the rows, but do not change the column `id`.
"""
HEADER = ["id", "video", "conversation", "question", "references", "answer", "rating"]

Ratings = dict[str, list[float]]  # by the answer's id, one for each rater who gave one


def write_sheets(folder: Path, systems: Mapping[str, Scored], questions: int, raters: int, seed: int) -> None:
    """Sheets of so many questions, drawn at random. An answer that several systems gave is rated once."""
    check_free(folder)
    rng = np.random.default_rng(seed)
    indices = paired_indices(list(systems.values()))
    drawn = sorted(rng.permutation(len(indices))[:questions])
    groups = []
    for number, question in enumerate(drawn):
        items = {name: systems[name].items[index] for name, index in zip(systems, indices[question], strict=True)}
        groups.append(_distinct_answers(items, f"{seed}/{number}"))

    with replacing(folder) as temporary:
        write_json(temporary / "key.json", stamp("sheets") | {"systems": list(systems), "questions": groups})
        write_text(temporary / "instructions.txt", INSTRUCTIONS)
        for rater in range(1, raters + 1):
            rows = []
            for index in rng.permutation(len(groups)):
                group = groups[index]
                rows += [_sheet_row(group[position]) for position in rng.permutation(len(group))]
            # With a byte order mark, Excel reads it as UTF-8.
            write_text(
                temporary / f"sheets/rater-{rater}.csv", "\N{BYTE ORDER MARK}" + render(Table(HEADER, rows), "csv")
            )


def _distinct_answers(items: Mapping[str, Item], salt: str) -> list[dict[str, Any]]:
    """One question's different answers, each with an id that tells nothing, and the systems that gave it."""
    first = next(iter(items.values()))
    question = {name: getattr(first, name) for name in ("video", "history", "question", "references")}
    answers: dict[str, dict[str, Any]] = {}
    for system, item in items.items():
        text = " ".join(item.answer.split())
        answer_id = "r" + fingerprint(
            [salt, question, text], 10
        )  # a letter first, so that no spreadsheet sees a number
        answers.setdefault(text, {"id": answer_id, **question, "answer": text, "systems": []})["systems"].append(system)
    return list(answers.values())


def _sheet_row(entry: dict[str, Any]) -> list[str]:
    conversation = " ".join(f"Q: {question} A: {answer}" for question, answer in entry["history"])
    references = " | ".join(entry["references"])
    return [entry["id"], entry["video"], conversation, entry["question"], references, entry["answer"], ""]


def read_sheets(folder: Path) -> dict[str, Any]:
    """Each system's mean rating, set against the first's, and the raters' agreement. It also writes `rated.csv`."""
    key = read_stamped(folder / "key.json", "sheets")
    ratings: Ratings = {entry["id"]: [] for group in key["questions"] for entry in group}
    raters = []
    for path in _sheet_files(folder):
        theirs = _read_sheet(path, ratings)
        rater = path.stem.removesuffix(".csv")
        if theirs and rater in raters:
            raise UserError(f"{path.parent} has two filled sheets named {rater}. Keep one for each rater.")
        if theirs:
            raters.append(rater)
        for answer_id, rating in theirs.items():
            ratings[answer_id].append(rating)

    # Systems are compared on the same questions, so a question counts only if all its answers are rated.
    complete = [group for group in key["questions"] if all(ratings[entry["id"]] for entry in group)]
    if not complete:
        raise UserError(f"The sheets in {folder / 'sheets'} have no question whose answers are all rated.")
    if len(complete) < len(key["questions"]):
        log.warning("%d questions have an unrated answer, and are left out.", len(key["questions"]) - len(complete))
    _write_rated(folder / "rated.csv", [entry for group in complete for entry in group], ratings)
    scored = {name: [_as_scored(name, complete, ratings)] for name in key["systems"]}
    return {
        "questions": len(complete),
        "raters": raters,
        "alpha": krippendorff_alpha(list(ratings.values())),
        "systems": compare_scores(scored)["systems"],
    }


def _sheet_files(folder: Path) -> list[Path]:
    """All that may be a rater's sheet, also beside `sheets/`, but not what editors and file managers leave there."""
    paths = [*(folder / "sheets").glob("[!.~]*"), *folder.glob("rater-*")]
    return sorted(path for path in paths if not path.name.endswith(("~", "Thumbs.db", "desktop.ini")))


def _read_sheet(path: Path, known: Ratings) -> dict[str, float]:
    is_text = path.suffix.lower() == ".txt" and path.is_file()  # as Excel saves a table with tabs
    if not (is_text or is_table(path)):
        raise UserError(f"{path} cannot be read as a sheet. Save it as CSV or .xlsx, or move it out of {path.parent}.")
    ratings = {}
    for number, row in enumerate(read_table(path, ["id", "rating"], HEADER[1:-1]), 1):
        place = f"{path}, row {number}"
        if row["id"] not in known or row["id"] in ratings:
            raise UserError(f"{place}: the id {row['id']!r} is repeated, or is not of these sheets.")
        if row["rating"] in ("", *BLANK_SPELLINGS):
            continue
        ratings[row["id"]] = as_number(row["rating"], place)
        if not 1 <= ratings[row["id"]] <= 5:
            raise UserError(f"{place}: a rating is from 1 to 5, not {row['rating']}.")
    return ratings


def _as_scored(system: str, questions: list[list[dict[str, Any]]], ratings: Ratings) -> Scored:
    entries = [entry for group in questions for entry in group if system in entry["systems"]]
    items = [
        Item(entry["video"], entry["id"], entry["question"], entry["answer"], entry["references"]) for entry in entries
    ]
    means = mean_of_some([float(np.mean(ratings[entry["id"]])) for entry in entries])
    return Scored("ratings", items, {"Rating": means}, references="", main_metric="Rating")


def _write_rated(path: Path, entries: list[dict[str, Any]], ratings: Ratings) -> None:
    most = max(len(entry["references"]) for entry in entries)
    header = ["video", "history", "question", "answer", "rating", *(f"reference{n + 1}" for n in range(most))]
    rows = []
    for entry in entries:
        references = entry["references"] + [""] * (most - len(entry["references"]))
        rating = str(float(np.mean(ratings[entry["id"]])))
        rows.append(
            [entry["video"], json.dumps(entry["history"]), entry["question"], entry["answer"], rating, *references]
        )
    write_text(path, render(Table(header, rows), "csv"))


def krippendorff_alpha(units: Sequence[Sequence[float]]) -> float | None:
    """The raters' agreement, for an interval scale: 1 - (the variance within an answer) / (that over all).

    Only answers with two or more ratings count. None if there are none, or if all ratings are the same.
    """
    rated = [np.array(unit) for unit in units if len(unit) > 1]
    if not rated:
        return None
    everything = np.concatenate(rated)
    if not everything.var():
        return None
    within = sum(len(unit) * unit.var(ddof=1) for unit in rated) / len(everything)
    return float(1 - within / everything.var(ddof=1))
