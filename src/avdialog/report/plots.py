"""Plots for the report: training curves, and for one example what was tracked and the learned graphs."""

import base64
import io
import logging
import math
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from avdialog.data.dataset import DialogDataset
from avdialog.data.features import Timeline
from avdialog.data.layout import Layout
from avdialog.errors import UserError
from avdialog.inference.answerer import ModelAnswerer, Question, timelines_of
from avdialog.models.outputs import Nodes
from avdialog.report.tables import bracketed, label_of, points
from avdialog.scoring.statistics import METRIC_ORDER
from avdialog.tasks.base import Answer

log = logging.getLogger(__name__)

TEMPLATES = Environment(loader=PackageLoader("avdialog.report", "."), autoescape=True, undefined=StrictUndefined)
TEMPLATES.filters.update(bracketed=bracketed, label_of=label_of, points=points)
# A user's name stays text, whatever it holds and whatever their matplotlibrc says, and the browser draws it.
STYLE: Any = ["default", {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}]


class Track(NamedTuple):
    """One modality of an example."""

    modality: str
    is_stream: bool
    cells: list[tuple[str, bool, float]]  # each candidate's text, whether it was a node, and the answer's attention


class Picture(NamedTuple):
    """An example, with what the model tracked in it and its graphs by name."""

    question: Question
    answer: Answer
    timeline: Timeline | None
    tracks: list[Track]
    graphs: dict[str, str]


class Plot(NamedTuple):
    """The curves of one metric."""

    title: str
    image: str
    legend: dict[str, str]  # each curve's colour


def choose_examples(questions: Sequence[Question], videos: Sequence[str]) -> list[int]:
    """The last question about each named video; by default, three questions from across the split."""
    last = {question.dialog.video: index for index, question in enumerate(questions)}
    if unknown := [video for video in videos if video not in last]:
        raise UserError(f"--picture: this split has no video named {unknown[0]}.")
    return [last[video] for video in videos] or sorted({len(questions) * third // 3 for third in range(3)})


def pictures_of(answerer: ModelAnswerer, dataset: DialogDataset, asked: list[tuple[Question, Answer]]) -> list[Picture]:
    try:
        timelines = timelines_of(dataset, answerer.settings, [question.dialog.video for question, _ in asked])
    except UserError as error:  # no answer or score needed the table
        log.warning("The report's examples have no seconds: %s", error)
        timelines = {}
    return [_picture(answerer, question, answer, timelines.get(question.dialog.video)) for question, answer in asked]


def _picture(answerer: ModelAnswerer, question: Question, answer: Answer, timeline: Timeline | None) -> Picture:
    example, layout = answerer.example(question, answer.text), answerer.layout
    outputs, (attention,) = answerer.trace([example])
    calls = outputs.encoded.calls
    nodes, mixed = calls[max(calls)] if calls else (None, None)
    strongest = max((attention[start : start + count].max(initial=0) for _, start, count in example.modalities)) or 1
    tracks = []
    for index, (name, (_, start, count)) in enumerate(zip(layout.modalities, example.modalities, strict=True)):
        tracked = nodes.positions[0, index][nodes.mask[0, index]].tolist() if nodes else []
        if is_stream := index < len(example.streams):
            times, places = timeline.row_times[index] if timeline else None, example.row_positions(index)
            texts = [f"{times[row]:.1f} s" if times else f"#{row + 1}" for row in range(len(places))]
            # A frame's many tokens make one cell.
            groups = np.split(np.arange(len(places)), np.flatnonzero(np.diff(times or range(len(places)))) + 1)
            parts = [(texts[group[0]], places[group]) for group in groups if len(group)]
        else:
            texts = _token_texts(layout, example.ids[start : start + count])
            if name == "history" and not "".join(texts).lstrip("◆").startswith("¶"):  # a caption comes first
                name = "caption and history" if texts.count("¶") > 2 else "caption"
            parts = [(text, np.array([at])) for at, text in enumerate(texts, start)]
        cells = [(text, bool(np.isin(at, tracked).any()), float(attention[at].max() / strongest)) for text, at in parts]
        tracks.append(Track(name, is_stream, cells))
    graphs = {}
    if nodes and mixed and nodes.mask.any():
        graphs = {name: _graph(graph, nodes, tracks) for name, graph in mixed.graphs.items()}
    return Picture(question, answer, timeline, tracks, graphs)


def _token_texts(layout: Layout, ids: list[int]) -> list[str]:
    """What each token adds to the text, with signs for the special ones. Alone, it may be half of a character."""
    signs = dict.fromkeys(layout.vocabulary.added_ids, "◆") | {layout.end_id: "¶"}
    prefixes = [layout.vocabulary.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
    bounds = pairwise(accumulate(map(len, prefixes), max))
    return [signs.get(token, prefixes[-1][start:end]) for token, (start, end) in zip(ids, bounds, strict=True)]


def _graph(graph: torch.Tensor, nodes: Nodes, tracks: list[Track]) -> str:
    """A graph over all nodes, by modality and then by position; local graphs are its diagonal blocks."""
    modalities, ranks = nodes.mask[0].cpu().nonzero(as_tuple=True)
    positions = nodes.positions[0].cpu()[modalities, ranks]
    order = (modalities * nodes.mask.shape[2] + ranks)[np.lexsort((positions, modalities))]
    weights = torch.block_diag(*graph[0].float().cpu())[order][:, order].numpy()
    ends = pairwise([0, *(nodes.mask[0].sum(1).cumsum(0) / len(order)).tolist()])
    names = ("history" if track.modality == "caption and history" else track.modality for track in tracks)
    blocks = [(name, start, end) for name, (start, end) in zip(names, ends, strict=True) if end > start]
    # A template, as matplotlib would take seconds to lay out a report's twelve graphs.
    colours = {"weights": _heat_map(weights), "scale": _heat_map(np.linspace(1, 0, 64)[:, None])}
    return _data_url("svg+xml", TEMPLATES.get_template("graph.svg.jinja").render(blocks=blocks, **colours).encode())


def _heat_map(values: np.ndarray) -> str:
    """A picture with one pixel for each value from 0 to 1."""
    imsave(buffer := io.BytesIO(), values, vmin=0, vmax=1, cmap="Blues", format="png", origin="upper")
    return _data_url("png", buffer.getvalue())


def training_curves(records: Sequence[dict[str, Any]]) -> list[Plot]:
    """A plot for each metric that was logged, with a curve for training and for each validation set."""
    metrics: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for record in records:
        for name, value in record.items():
            if name in ("step", "epoch") or name.startswith("speed/") or not _is_number(value):
                continue
            curve, metric = "training", name
            if name.startswith("val/"):
                dataset, _, metric = name.removeprefix("val/").rpartition("/")
                curve = f"validation on {dataset}" if dataset else "validation"
            metrics.setdefault(metric, {}).setdefault(curve, []).append((record["step"], value))
    return [_plot(metric, curves) for metric, curves in metrics.items()]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


@style.context(STYLE)
def _plot(metric: str, curves: dict[str, list[tuple[int, float]]]) -> Plot:
    is_score, legend = metric in METRIC_ORDER, {}
    figure = Figure(figsize=(3.4, 2.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    for name, curve in curves.items():
        steps, values = np.array(curve, float).T * [[1], [100 if is_score else 1]]
        (line,) = axes.plot(steps, values, ".-" if len(curve) < 50 else "-", linewidth=1, rasterized=True)
        legend[name] = to_hex(line.get_color())
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return Plot(label_of(metric) + " × 100" * is_score, _as_image(figure), legend)


def _as_image(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has more fonts
        figure.savefig(buffer, format="svg", dpi=200, transparent=True, metadata={"Date": None})
    return _data_url("svg+xml", buffer.getvalue())


def _data_url(kind: str, image: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
