"""People's ratings of answers: how well a metric agrees with them, and sheets to collect them on."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json, write_text
from avdialog.files.formats import fingerprint, read_stamped, stamp
from avdialog.files.tables import find_column, is_table, read_table
from avdialog.files.text import as_text
from avdialog.report.render import Table, label_of, render
from avdialog.runs.run import check_free
from avdialog.scoring.comparison import compare_scores, paired_indices
from avdialog.scoring.error_bars import SIGNIFICANT, Interval, critical_t, percentiles
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, mean_of_some, resampled_scores
from avdialog.tasks.avsd_scores import PLAIN
from avdialog.tasks.pairing import EXACT
from avdialog.tasks.table_cells import BLANK_SPELLINGS, as_list

log = logging.getLogger(__name__)

# How well each metric agrees with people, on a table of rated answers.

RATING_COLUMNS = ["rating", "mean_rating", "scores", "score"]
MANY_VIDEOS = 100  # on fewer, the resamples alone give too narrow an interval
_ESCAPED_FORMULA = re.compile(r"^'(?=[=+@-])")  # the apostrophe that keeps a spreadsheet from running a cell


class RatedAnswers(NamedTuple):
    """Answers with their references, and people's rating of each."""

    items: list[Item]
    ratings: np.ndarray


def read_rated(path: Path) -> RatedAnswers:
    """A table with `question`, `answer`, a rating, and `reference` or `reference1`, `reference2` and so on."""
    rows = read_table(path, ["question", "answer"], ["video", "history", *RATING_COLUMNS])
    header = list(rows[0]) if rows else []
    rating_column = find_column(header, *RATING_COLUMNS)
    reference_columns = [name for name in header if re.fullmatch(r"reference[ _]?\d*", name, re.IGNORECASE)]
    reference_columns.sort(key=lambda name: int(re.sub(r"\D", "", name) or 0))  # --one-reference takes the first
    if len(rows) < 3 or not rating_column or not reference_columns:
        raise UserError(
            f"{path} needs three or more rows, a column `rating`, and `reference` or `reference1`, `reference2`, …."
        )

    items = []
    ratings = []
    for number, written in enumerate(rows, 1):
        place = f"{path}, row {number}"
        row = {column: _ESCAPED_FORMULA.sub("", as_text(cell, place)) for column, cell in written.items()}
        references = [row[column] for column in reference_columns if row.get(column)]
        if not references:
            raise UserError(f"{place} has no reference.")
        # Intervals resample videos. With none named, the answers to one question stay together.
        video = row.get("video") or repr([row["question"], references])
        history = tuple((str(question), str(answer)) for question, answer in as_list(row.get("history"), place))
        items.append(Item(video, str(number), row["question"], row["answer"], references, history=history))
        ratings.append(as_number(row[rating_column], place))
    return RatedAnswers(items, np.array(ratings))


def as_number(cell: str, place: str) -> float:
    """A rating, also with a decimal comma."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{place}: the rating {cell!r} is no number.")
    return number


def correlate(
    rated: RatedAnswers, metrics: Sequence[Metric], meteor: bool, most_references: int | None = None
) -> dict[str, Any]:
    """Each metric's correlations with the ratings, over the answers that it gives a value."""
    items = [item._replace(references=item.references[:most_references]) for item in rated.items]
    scored = Scored("ratings", items, {}, references="")
    built_in = [Metric(PLAIN.overlap), EXACT]
    if meteor:
        built_in.append(Metric(PLAIN.meteor))
    for metric in [*built_in, *metrics]:
        scored.add(metric)

    results = {}
    videos = np.array(scored.videos)
    for name in scored.metrics:
        counted = scored.statistics[name].counted()
        values = scored.statistics[name].each()[counted]
        ratings = rated.ratings[counted]
        results[name] = {
            "answers": len(values),
            "pearson": _with_interval(pearson(values, ratings), videos[counted].tolist()),
            "spearman": _with_interval(pearson(ranks(values), ranks(ratings)), videos[counted].tolist()),
        }
    return results


def pearson(x: np.ndarray, y: np.ndarray) -> Statistic:
    """r = cov(x, y) / (std x · std y), as a formula on sums so that it can be resampled."""
    x = x - x.mean()
    y = y - y.mean()
    return Statistic(np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y]), _pearson_from_sums)


def _pearson_from_sums(sums: np.ndarray) -> np.ndarray:
    _, x, y, xx, yy, xy = np.moveaxis(sums / sums[..., :1], -1, 0)
    variances = (xx - x * x) * (yy - y * y)
    varies = (xx - x * x > 1e-12 * xx) & (yy - y * y > 1e-12 * yy)
    return (xy - x * y) / np.sqrt(np.where(varies, variances, np.nan))


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank. Equal values share the mean of theirs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def _with_interval(statistic: Statistic, videos: list[str]) -> dict[str, Any] | None:
    """None if the metric or the rating is the same for every answer."""
    if math.isnan(statistic.score()):
        return None
    samples = resampled_scores({"r": statistic}, videos, seed=0)["r"]
    samples = samples[np.isfinite(samples)]
    r = statistic.score()
    count = len(set(videos))
    return {
        "r": r,
        "interval": percentiles(samples) if count >= MANY_VIDEOS else _fisher(r, samples, count, len(videos)),
    }


def _fisher(r: float, samples: np.ndarray, videos: int, answers: int) -> Interval:
    """A t-interval for Fisher's z, whose error is that of the resamples, or at least that of independent answers."""
    if videos < 4:
        return -1.0, 1.0

    def z(values: float | np.ndarray) -> np.ndarray:
        return np.arctanh(np.clip(values, -0.999, 0.999))

    variance = max(z(samples).var() * videos / (videos - 1), 1 / (answers - 3))
    margin = critical_t(videos - 1, SIGNIFICANT) * np.sqrt(variance)
    return min(r, math.tanh(z(r) - margin)), max(r, math.tanh(z(r) + margin))


def correlation_table(results: dict[str, Any]) -> Table:
    def cell(found: dict[str, Any] | None) -> str:
        if not found:
            return "–"
        low, high = found["interval"]
        return f"{found['r']:.3f} [{low:.3f}, {high:.3f}]"

    rows = []
    for name, result in results.items():
        rows.append([label_of(name), str(result["answers"]), cell(result["pearson"]), cell(result["spearman"])])
    return Table(["metric", "answers", "Pearson's r", "Spearman's rho"], rows)


# Blinded sheets on which people rate several systems' answers, and what the filled sheets say.
#
# sheets/rater-N.csv   the same questions for each rater, in an order of their own, with shuffled answers
# instructions.txt     for the raters
# key.json             which systems gave each answer; not for the raters
# rated.csv            once they are read: each answer with its mean rating, for `avdialog correlate`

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
