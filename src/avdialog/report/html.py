"""`report.html`: one file that needs no network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from avdialog.files.atomic import write_text
from avdialog.files.videos import video_key
from avdialog.report.plots import TEMPLATES, Picture, training_curves
from avdialog.report.tables import blind_tables, label_of, score_table, whole_video_note
from avdialog.scoring.spans import Span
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
    page = TEMPLATES.get_template("report.html.jinja").render(
        title=title,
        unfinished=summary.get("unfinished"),
        summary=scored and summary,
        scores=scored and score_table(summary),
        whole_video=scored and whole_video_note(summary),
        blind=blind_tables(summary["blind"]) if "blind" in summary else [],
        metric=label_of(scored.main_metric) if scored else "",
        breakdowns=_breakdowns(scored) if scored else {},
        curves=training_curves(metrics),
        samples=_samples(metrics),
        pictures=pictures,
        rows=_rows(dialogs, answers, scored),
    )
    write_text(path, page)


def _rows(
    dialogs: Sequence[Dialog], answers: Sequence[Answer], scored: Scored | None
) -> list[tuple[Item, float | None, Span | None]]:
    """Each question with its score and its answer's time span."""
    if not scored:
        asked = zip(dialogs, answers, strict=True)
        return [(Item(d.video, "", d.turns[-1].question, a.text, []), None, a.span) for d, a in asked]
    # Scored items are in the order of the references.
    written = zip(dialogs, answers, strict=True)
    spans = {(video_key(d.video), d.turns[-1].question, a.text): a.span for d, a in written}
    scores = zip(scored.items, scored.statistics[scored.main_metric].each(), strict=True)
    return [(item, score, spans.get((video_key(item.video), item.question, item.answer))) for item, score in scores]


def _samples(metrics: Sequence[dict[str, Any]]) -> dict[tuple[int, str, str], dict[int, str]]:
    """For each question that validation sampled, with its reference: the answer at each step."""
    found: dict[tuple[int, str, str], dict[int, str]] = {}
    for record in metrics:
        samples = record["samples"] if isinstance(record.get("samples"), list) else []
        for index, sample in enumerate(samples):  # two videos may be asked the same
            found.setdefault((index, sample["question"], sample["reference"]), {})[record["step"]] = sample["answer"]
    return found


def _length(item: Item) -> str:
    words = sum(any(map(str.isalnum, word)) for word in item.answer.split())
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
