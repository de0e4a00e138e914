"""How well each metric agrees with people, on a table of rated answers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.errors import UserError
from avdialog.files.columns import find_column
from avdialog.files.tables import read_table
from avdialog.files.text import as_text
from avdialog.report.tables import Table, label_of
from avdialog.scoring.error_bars import SIGNIFICANT, Interval, critical_t, percentiles
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, resampled_scores
from avdialog.tasks.avsd_editions import PLAIN
from avdialog.tasks.scorer import EXACT
from avdialog.tasks.table_cells import as_list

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
