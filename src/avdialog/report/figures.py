"""What the HTML pages show beside their text: curves, graphs and videos."""

import base64
import io
import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from avdialog.dialog.question import STILL_SECONDS, Graph
from avdialog.errors import some_of
from avdialog.files.videos import PICTURE_SUFFIXES, VIDEO_SUFFIXES, find_among, is_on_disk, is_picture, video_key
from avdialog.report.render import bracketed, label_of, points
from avdialog.runs.evaluations import Evaluation, way_from
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.scored import METRIC_ORDER
from avdialog.scoring.spans import Span

log = logging.getLogger(__name__)

# The report's images, as data URLs: training curves, and learned graphs.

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
    is_score = metric in METRIC_ORDER or metric in DIALOG_SCORES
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


# The video files that a page plays. It links to them by relative paths, and does not hold them.


class Player(NamedTuple):
    """How a page shows one file."""

    source: str  # its address from the page
    element: str  # the HTML element for it


class Players:
    """The files of these videos, for a page in `page_folder`: those in `videos`, or else where evaluations saw them."""

    def __init__(
        self, page_folder: Path, names: Sequence[str], evaluations: Iterable[Evaluation], videos: Path | None
    ) -> None:
        known = [pair for evaluation in evaluations for pair in _files_of(evaluation).items()]
        if videos:
            known += find_among(videos, names).items()
        self.files = {video_key(video): way_from(page_folder, file) for video, file in known if is_on_disk(file)}

        gone = {video_key(video): file for video, file in known if video_key(video) not in self.files}
        self.moved_note = ""
        if gone:
            count = f"{len(gone)} of the {len(gone) + len(self.files)} videos"
            self.moved_note = f"{count} have moved or been deleted, and cannot be played"
            log.warning("%s: %s. Name their folder with --videos.", self.moved_note, some_of(gone.values(), 3))

    def of(self, video: str, span: Span | None = None) -> Player | None:
        """None if the video's file is not at hand."""
        file = self.files.get(video_key(video))
        if file is None:
            return None
        address = "./" + quote(file.as_posix())
        if is_picture(file.name) or file.suffix.lower() == ".gif":  # browsers play a GIF only as a picture
            return Player(address, "img")
        if span:
            address += f"#t={span[0]:.2f},{span[1]:.2f}"  # a player starts and pauses at these times
        return Player(address, "video")


def _files_of(evaluation: Evaluation) -> dict[str, Path]:
    details = evaluation.details()
    ways = details.videos if details else {}
    return {video: (evaluation.folder / way).resolve() for video, way in ways.items()}
