"""`report.html`: one file that needs no network, drawn from an evaluation's record."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError
from avdialog.files.atomic import write_text
from avdialog.files.videos import video_key
from avdialog.report.figures import TEMPLATES, Player, Players, graph_image, training_curves
from avdialog.report.render import blind_tables, evaluation_notes, label_of, score_table
from avdialog.runs.evaluations import DETAILS, REDRAWN, REPORT, Details, Evaluation, Reply
from avdialog.runs.run import is_run, read_metrics
from avdialog.scoring.error_bars import interval
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.spans import Span


class QuestionRow(NamedTuple):
    """A line of the table of questions."""

    item: Item
    score: float | None
    span: Span | None
    player: Player | None  # if the video's file is at hand


class Group(NamedTuple):
    """The main score on some of the questions."""

    label: str
    questions: int
    score: float
    interval: tuple[float, float]


def write_report(evaluation: Evaluation, videos: Path | None = None) -> Path:
    """`videos` is a folder of the video files, for those that the evaluation does not know or that have moved."""
    record = evaluation.record if evaluation.has_scores else None
    scored = evaluation.scored() if record else None
    details = evaluation.details() or _details_from_scores(evaluation, scored)
    players = Players(evaluation.folder, [each.video for each in details.asked], [evaluation], videos)
    metrics = read_metrics(evaluation.folder / details.run) if details.run else []
    page = TEMPLATES.get_template("report.html.jinja").render(
        title=details.title,
        unfinished=details.unfinished,
        summary=record,
        scores=record and score_table(record),
        notes=evaluation_notes(record) if record else [],
        blind=blind_tables(record) if record else [],
        metric=label_of(scored.main_metric) if scored else "",
        breakdowns=_breakdowns(scored) if scored else {},
        confusions=confusion_matrices(scored) if scored else [],
        streams=details.streams,
        curves=training_curves(metrics),
        samples=_samples(metrics),
        traces=details.traces,
        graph_image=graph_image,
        rows=_rows(details.asked, scored, players),
        players=players,
    )
    path = evaluation.folder / REPORT
    if path.exists() and not (evaluation.folder / DETAILS).exists():
        path = evaluation.folder / REDRAWN
    write_text(path, page)
    return path


def _details_from_scores(evaluation: Evaluation, scored: Scored | None) -> Details:
    """What can be told without `details.json`: all but the traces and the videos' files."""
    if scored is None:
        raise UserError(f"{evaluation.folder} has no scores or details for a report. `avdialog evaluate` writes them.")
    record = evaluation.record
    folder = evaluation.folder.resolve()
    return Details(
        id=record.id,
        title=f"{record.pretrained or folder.parent.name} on {record.split}",
        run=Path("..") if is_run(folder.parent) else None,
        unfinished=record.unfinished,
        answers="",
        asked=[Reply(item.video, item.question, item.answer, next(iter(item.spans), None)) for item in scored.items],
        scores=scored,
        traces=[],
        streams=record.streams,
        videos={},
    )


def _rows(asked: Sequence[Reply], scored: Scored | None, players: Players) -> list[QuestionRow]:
    items = [Item(each.video, "", each.question, each.answer, []) for each in asked]
    scores: list[float | None] = [None] * len(items)
    if scored:
        items = scored.items
        scores = scored.values(scored.main_metric)
    rows = []
    for item, score, span in zip(items, scores, _spans(items, asked), strict=True):
        rows.append(QuestionRow(item, score, span, players.of(item.video, span)))
    return rows


def _spans(items: Sequence[Item], asked: Sequence[Reply]) -> list[Span | None]:
    """Each item's time span. Items are in the order of the references, which need not be that of the questions."""
    waiting = defaultdict(list)  # a video may be asked the same several times
    for each in asked:
        waiting[video_key(each.video), each.question].append(each)
    spans = []
    for item in items:
        candidates = waiting[video_key(item.video), item.question]
        place = next((index for index, each in enumerate(candidates) if each.answer == item.answer), 0)
        spans.append(candidates.pop(place).span if candidates else None)
    return spans


def _samples(metrics: Sequence[dict[str, Any]]) -> dict[tuple[int, str, str], dict[int, str]]:
    """For each question that validation sampled, with its reference: the answer at each step."""
    found: dict[tuple[int, str, str], dict[int, str]] = {}
    for record in metrics:
        if not isinstance(record.get("samples"), list):
            continue
        for index, sample in enumerate(record["samples"]):  # by its index too, as two videos may be asked the same
            answers = found.setdefault((index, sample["question"], sample["reference"]), {})
            answers[record["step"]] = sample["answer"]
    return found


def _breakdowns(scored: Scored) -> dict[str, list[Group]]:
    """The groups of each way to sort the questions."""
    ways: dict[str, Callable[[Item], str]] = {
        "kind of question": lambda item: item.kind,
        "words in the answer": _length,
    }
    if scored.items[0].turn:
        ways["turn"] = lambda item: f"{item.turn:3}"
    breakdowns: dict[str, list[Group]] = {}
    counted = scored.statistics[scored.main_metric].counted()
    for way, label_of_item in ways.items():
        breakdowns[way] = []
        for label, members in scored.groups(label_of_item).items():
            chosen = [index for index in members if counted[index]]
            if not chosen:
                continue
            estimate = scored.estimate(scored.main_metric, chosen)
            breakdowns[way].append(Group(label.strip(), len(chosen), estimate.score, interval(estimate)))
    return breakdowns


def _length(item: Item) -> str:
    """The range of the answer's words. A space in front keeps the labels in order."""
    words = sum(any(map(str.isalnum, word)) for word in item.answer.split())
    for most, label in [(4, " 0–4"), (8, " 5–8"), (12, " 9–12")]:
        if words <= most:
            return label
    return "13 or more"


# Confusion matrices, for questions that have few different answers.

MOST_LABELS = 12


class Confusions(NamedTuple):
    """How often each right answer got each answer."""

    title: str
    labels: list[str]
    counts: list[list[int]]  # [right answer, given answer], with a last column for any other answer


def confusion_matrices(scored: Scored) -> list[Confusions]:
    """One for all questions if their answers are few, and else one for each kind whose answers are."""
    counted = scored.statistics[scored.main_metric].counted()
    items = [item for item, counts in zip(scored.items, counted, strict=True) if counts]
    whole = _confusions("all questions", items)
    if whole:
        return [whole]
    matrices = []
    for kind, members in scored.groups(lambda item: item.kind).items():
        matrices.append(_confusions(kind, [scored.items[index] for index in members if counted[index]]))
    return [matrix for matrix in matrices if matrix]


def _confusions(title: str, items: Sequence[Item]) -> Confusions | None:
    labels: list[str] = []
    for text in sorted({item.references[0] for item in items}):
        if _index_of(text, labels) == len(labels):
            labels.append(text)
        if len(labels) > MOST_LABELS:
            return None
    if len(labels) < 2 or len(items) < 2 * len(labels):  # most answers would come only once
        return None

    is_yes_or_no = all(is_exact_match(label, "yes") or is_exact_match(label, "no") for label in labels)
    counts = [[0] * (len(labels) + 1) for _ in labels]
    for item in items:
        right = _index_of(item.references[0], labels)
        answer = item.answer
        if is_yes_or_no:
            answer = {True: "yes", False: "no", None: ""}[parse_yes_no(answer)]
        is_right = any(is_exact_match(answer, reference) for reference in item.references)
        counts[right][right if is_right else _index_of(answer, labels)] += 1
    return Confusions(title, labels, counts)


def _index_of(text: str, labels: list[str]) -> int:
    """The label that the text spells, or one past the last."""
    matches = (index for index, label in enumerate(labels) if text == label or is_exact_match(text, label))
    return next(matches, len(labels))
