"""The report's images, as data URLs: training curves, and learned graphs."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from avdialog.dialog.media import STILL_SECONDS
from avdialog.dialog.trace import Graph
from avdialog.files.videos import PICTURE_SUFFIXES, VIDEO_SUFFIXES, video_key
from avdialog.report.tables import bracketed, label_of, points
from avdialog.scoring.scored import METRIC_ORDER

TEMPLATES = Environment(loader=PackageLoader("avdialog.report", "."), autoescape=True, undefined=StrictUndefined)
TEMPLATES.filters.update(bracketed=bracketed, label_of=label_of, points=points, video_key=video_key)
TEMPLATES.globals.update(file_suffixes=VIDEO_SUFFIXES + PICTURE_SUFFIXES, still_seconds=STILL_SECONDS)
# A user's name stays text, whatever it holds and whatever their matplotlibrc says, and the browser draws it.
STYLE: Any = ["default", {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}]

Curves = dict[str, list[tuple[int, float]]]  # steps and values, by the curve's name


class Plot(NamedTuple):
    """The curves of one metric."""

    title: str
    image: str
    legend: dict[str, str]  # each curve's colour


def graph_image(graph: Graph) -> str:
    """From a template, as matplotlib would take seconds to lay out a report's twelve graphs."""
    weights = _heat_map(np.array(graph.weights))
    scale = _heat_map(np.linspace(1, 0, 64)[:, None])
    svg = TEMPLATES.get_template("graph.svg.jinja").render(blocks=graph.blocks, weights=weights, scale=scale)
    return _data_url("svg+xml", svg.encode())


def _heat_map(values: np.ndarray) -> str:
    """A picture with one pixel for each value from 0 to 1."""
    buffer = io.BytesIO()
    imsave(buffer, values, vmin=0, vmax=1, cmap="Blues", format="png", origin="upper")
    return _data_url("png", buffer.getvalue())


def training_curves(records: Sequence[dict[str, Any]]) -> list[Plot]:
    """A plot for each metric that was logged, with a curve for training and for each validation set."""
    metrics: dict[str, Curves] = {}
    for record in records:
        for name, value in record.items():
            if name in ("step", "epoch") or name.startswith("speed/") or not _is_number(value):
                continue
            metric, curve = _metric_and_curve(name)
            metrics.setdefault(metric, {}).setdefault(curve, []).append((record["step"], value))
    return [_plot(metric, curves) for metric, curves in metrics.items()]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _metric_and_curve(name: str) -> tuple[str, str]:
    """`val/quiz/gen_loss` is the metric `gen_loss` on the curve "validation on quiz"."""
    if not name.startswith("val/"):
        return name, "training"
    dataset, _, metric = name.removeprefix("val/").rpartition("/")
    return metric, f"validation on {dataset}" if dataset else "validation"


@style.context(STYLE)
def _plot(metric: str, curves: Curves) -> Plot:
    is_score = metric in METRIC_ORDER
    figure = Figure(figsize=(3.4, 2.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    legend = {}
    for name, curve in curves.items():
        steps, values = np.array(curve, float).T
        if is_score:
            values *= 100
        (line,) = axes.plot(steps, values, ".-" if len(curve) < 50 else "-", linewidth=1, rasterized=True)
        legend[name] = to_hex(line.get_color())
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    title = f"{label_of(metric)} × 100" if is_score else label_of(metric)
    return Plot(title, _as_image(figure), legend)


def _as_image(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has more fonts
        figure.savefig(buffer, format="svg", dpi=200, transparent=True, metadata={"Date": None})
    return _data_url("svg+xml", buffer.getvalue())


def _data_url(kind: str, image: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
