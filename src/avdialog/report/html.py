"""`report.html`: one file that needs no network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from avdialog.files.atomic import write_text
from avdialog.report.plots import Picture, training_curves
from avdialog.report.tables import blind_tables, label_of, score_table, whole_video_note
from avdialog.scoring.statistics import Item, Scored, interval
from avdialog.tasks.base import Answer, Dialog


def write_report(
    path: Path,
    title: str,
    dialogs: Sequence[Dialog],
    answers: Sequence[Answer],
    scored: Scored | None,
    summary: dict[str, Any],
    metrics: Sequence[dict[str, Any]] = (),
    pictures: Sequence[Picture] = (),
) -> None:
    if scored:
        metric = scored.main_metric
        rows = list(zip(scored.items, scored.statistics[metric].each(), strict=True))
    else:
        metric = ""
        asked = zip(dialogs, answers, strict=True)
        rows = [
            (Item(d.video, str(len(d.turns) - 1), d.turns[-1].question, answer.text, []), None) for d, answer in asked
        ]
    environment = Environment(loader=PackageLoader("avdialog.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("report.html.jinja").render(
        title=title,
        unfinished=summary.get("unfinished"),
        summary=scored and summary,
        scores=scored and score_table(summary),
        whole_video=scored and whole_video_note(summary),
        blind=blind_tables(summary["blind"]) if "blind" in summary else [],
        metric=label_of(metric),
        breakdowns=_breakdowns(scored) if scored else {},
        curves=training_curves(list(metrics)),
        pictures=pictures,
        rows=rows,
    )
    write_text(path, page)


def _length(item: Item) -> str:
    words = len(item.answer.split())
    return next((label for most, label in [(4, " 0–4"), (8, " 5–8"), (12, " 9–12")] if words <= most), "13 or more")


def _breakdowns(scored: Scored) -> dict[str, list[tuple[str, int, float, tuple[float, float]]]]:
    """For each way to group the questions: each group's label, size, score and interval."""
    ways: dict[str, Callable[[Item], str]] = {
        "kind of question": lambda item: item.kind,
        "words in the answer": _length,
    }
    if scored.items[0].turn:
        ways["turn"] = lambda item: f"{item.turn:3}"

    def measure(label: str, chosen: list[int]) -> tuple[str, int, float, tuple[float, float]]:
        score, samples = scored.resampled(scored.main_metric, chosen)
        return label.strip(), len(chosen), score, interval(samples)

    return {way: [measure(*group) for group in scored.groups(label).items()] for way, label in ways.items()}
