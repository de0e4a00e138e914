"""`report.html`: one file that needs no network, drawn from an evaluation's record."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.dialog.messages import whole_question
from avdialog.dialog.time import as_clock
from avdialog.dialog.turns import Turn
from avdialog.errors import UserError
from avdialog.files.atomic import write_text
from avdialog.files.videos import video_key
from avdialog.report.dialogs import Mistakes, Place, command_for_gold, find_mistakes, history_cost, shown_metrics
from avdialog.report.figures import TEMPLATES, Player, Players, graph_image, training_curves
from avdialog.report.groups import group_name, groups_of, guessed_types_note
from avdialog.report.render import blind_tables, evaluation_notes, label_of, score_table
from avdialog.runs.evaluations import DETAILS, REDRAWN, REPORT, Details, Evaluation, Reply
from avdialog.runs.run import is_run, read_metrics
from avdialog.runs.siblings import sibling_of
from avdialog.scoring.error_bars import interval
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.spans import Span

log = logging.getLogger(__name__)


class QuestionRow(NamedTuple):
    """A line of the table of questions."""

    item: Item
    score: float | None
    span: Span | None
    player: Player | None  # if the video's file is at hand
    time: str  # when it was asked, if it has a time
    place: Place | None  # if several turns of a dialog are scored


class Group(NamedTuple):
    """A score on some of the questions."""

    label: str
    questions: int
    score: float
    interval: tuple[float, float]


def write_report(evaluation: Evaluation | str | Path, videos: str | Path | None = None) -> Path:
    """`videos` is a folder of the video files, for those that the evaluation does not know or that have moved."""
    if not isinstance(evaluation, Evaluation):
        evaluation = Evaluation(Path(evaluation).expanduser())
    videos = Path(videos).expanduser() if videos else None
    record = evaluation.record if evaluation.has_scores else None
    scored = evaluation.scored() if record else None
    details = evaluation.details() or _details_from_scores(evaluation, scored)
    players = Players(evaluation.folder, [each.video for each in details.asked], [evaluation], videos)
    metrics = read_metrics(evaluation.folder / details.run) if details.run else []
    mistakes = find_mistakes(scored) if scored else None
    page = TEMPLATES.get_template("report.html.jinja").render(
        title=details.title,
        unfinished=details.unfinished,
        summary=record,
        scores=record and score_table(record),
        notes=evaluation_notes(record) if record else [],
        blind=blind_tables(record) if record else [],
        metric=label_of(scored.main_metric) if scored else "",
        breakdowns=_breakdowns(scored) if scored else {},
        types_note=guessed_types_note(scored.guessed_types) if scored and scored.guessed_types else "",
        mistakes=mistakes,
        cost=history_cost(evaluation, scored) if scored else None,
        command_for_gold=command_for_gold(evaluation) if scored and scored.history == "own" else "",
        confusions=confusion_matrices(scored) if scored else [],
        streams=details.streams,
        curves=training_curves(metrics),
        samples=_samples(metrics),
        traces=details.traces,
        graph_image=graph_image,
        rows=_rows(details.asked, scored, players, mistakes),
        players=players,
    )
    path = evaluation.folder / REPORT
    if path.exists() and not (evaluation.folder / DETAILS).exists():
        path = evaluation.folder / REDRAWN
    write_text(path, page)
    return path


def redraw_sibling(evaluation: Evaluation) -> None:
    """Draw the report of the evaluation's sibling again, if it has one, as that shows what own history costs."""
    sibling = sibling_of(evaluation)
    if sibling is None or not (sibling.folder / REPORT).exists():
        return
    try:
        write_report(sibling)
    except (UserError, OSError) as error:  # this evaluation is whole without it
        log.warning("The report of %s cannot be drawn again: %s", sibling.folder, error)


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


def _rows(
    asked: Sequence[Reply], scored: Scored | None, players: Players, mistakes: Mistakes | None
) -> list[QuestionRow]:
    """A row for each question. A dialog's turns stand together, in order."""
    items = [Item(each.video, "", each.question, each.answer, []) for each in asked]
    scores: list[float | None] = [None] * len(items)
    if scored:
        items = scored.items
        scores = scored.values(scored.main_metric)
    places = mistakes.places if mistakes else {}
    replies = _replies(items, asked)
    rows = []
    for index in places or range(len(items)):
        item = items[index]
        reply = replies[index]
        time = "" if reply.time is None else as_clock(reply.time)
        player = players.of(item.video, reply.span)
        rows.append(QuestionRow(item, scores[index], reply.span, player, time, places.get(index)))
    return rows


def _replies(items: Sequence[Item], asked: Sequence[Reply]) -> list[Reply]:
    """Each item as it was asked. Items are in the order of the references, which need not be that of the questions."""
    waiting = defaultdict(list)  # a video may be asked the same several times
    for each in asked:
        waiting[video_key(each.video), each.question].append(each)
    replies = []
    for item in items:
        turns = [*(Turn(*earlier) for earlier in item.history[-1:]), Turn(item.question)]
        candidates = waiting[video_key(item.video), whole_question(turns)]
        place = next((index for index, each in enumerate(candidates) if each.answer == item.answer), 0)
        replies.append(candidates.pop(place) if candidates else Reply(item.video, item.question, item.answer, None))
    return replies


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


def _breakdowns(scored: Scored) -> dict[str, dict[str, list[Group]]]:
    """For each metric that is shown, the groups of each way to sort the questions."""
    ways = {
        group_name("type", scored.guessed_types): groups_of(scored, "type"),
        "turn": groups_of(scored, "turn"),
        "words in the answer": scored.groups(_length),
    }
    breakdowns = {}
    for metric in shown_metrics(scored, scored.statistics):
        breakdowns[metric] = {way: _groups(scored, metric, members) for way, members in ways.items() if members}
    return breakdowns


def _groups(scored: Scored, metric: str, members: dict[str, list[int]]) -> list[Group]:
    counted = scored.statistics[metric].counted()
    groups = []
    for label, indices in members.items():
        chosen = [index for index in indices if counted[index]]
        if chosen:
            estimate = scored.estimate(metric, chosen)
            groups.append(Group(label.strip(), len(chosen), estimate.score, interval(estimate)))
    return groups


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
