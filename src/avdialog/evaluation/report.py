"""`report.html`: one file that needs no network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from avdialog.evaluation.answerer import Answer
from avdialog.evaluation.exam import Exam
from avdialog.evaluation.kinds import groups, kind_of
from avdialog.evaluation.pictures import Picture, training_curves
from avdialog.files.atomic import write_text
from avdialog.scoring.bootstrap import interval, resampled_scores
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistic import Statistic
from avdialog.scoring.tables import blind_tables, label_of, score_table, whole_video_note


def write_report(
    path: Path,
    system: str,
    exam: Exam,
    answers: Sequence[Answer],
    scored: Scored | None,
    summary: dict[str, Any] | None,
    metrics: Sequence[dict[str, Any]] = (),
    pictures: Sequence[Picture] = (),
) -> None:
    if scored:
        metric = scored.main_metric
        rows = list(zip(scored.items, scored.statistics[metric].each(), strict=True))
    else:
        metric = ""
        asked = zip((question.dialog for question in exam.questions), answers, strict=True)
        rows = [
            (Item(d.video, str(len(d.turns) - 1), d.turns[-1].question, answer.text, []), None) for d, answer in asked
        ]
    environment = Environment(
        loader=PackageLoader("avdialog.evaluation", "."), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        title=f"{system} on {exam.name}",
        summary=summary,
        scores=summary and score_table(summary),
        whole_video=summary and whole_video_note(summary),
        blind=blind_tables(summary["blind"]) if summary and "blind" in summary else [],
        metric=label_of(metric),
        breakdowns=_breakdowns(scored) if scored else {},
        curves=training_curves(list(metrics)),
        pictures=pictures,
        rows=rows,
        kind_of=kind_of,
    )
    write_text(path, page)


def _length(item: Item) -> str:
    words = len(item.answer.split())
    return next((label for most, label in [(4, " 0–4"), (8, " 5–8"), (12, " 9–12")] if words <= most), "13 or more")


def _breakdowns(scored: Scored) -> dict[str, list[tuple[str, int, float, tuple[float, float]]]]:
    """For each way to group the questions: each group's label, size, score and interval."""
    ways: dict[str, Callable[[Item], str]] = {"kind of question": kind_of, "words in the answer": _length}
    if scored.benchmark != "nextqa":
        ways["turn"] = lambda item: f"{int(item.key) + 1:3}"
    rows, combine = scored.statistics[scored.main_metric]

    def measure(label: str, chosen: list[int]) -> tuple[str, int, float, tuple[float, float]]:
        part = Statistic(rows[chosen], combine)
        samples = resampled_scores({"": part}, [scored.items[index].video for index in chosen], seed=0)
        return label.strip(), len(chosen), part.score(), interval(samples[""])

    return {way: [measure(*group) for group in groups(scored.items, label).items()] for way, label in ways.items()}
