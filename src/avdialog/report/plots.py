"""Plots for the report: training curves, and for one example what was tracked and the learned graphs."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from avdialog.errors import UserError
from avdialog.inference.answerer import ModelAnswerer, Question
from avdialog.models.mst_mixer import Mixed, Nodes
from avdialog.tasks.base import Answer


class Track(NamedTuple):
    modality: str
    is_stream: bool
    cells: list[tuple[str, bool, float]]  # each candidate's text, whether it was a node, and the answer's attention


class Picture(NamedTuple):
    question: Question
    answer: Answer
    tracks: list[Track]
    layer: int | None
    graphs: str | None


def choose_examples(questions: Sequence[Question], videos: Sequence[str]) -> list[int]:
    """The last question about each named video; by default, three questions from across the split."""
    last = {question.dialog.video: index for index, question in enumerate(questions)}
    if unknown := [video for video in videos if video not in last]:
        raise UserError(f"--picture: this split has no video named {unknown[0]}.")
    return [last[video] for video in videos] or sorted({len(questions) * third // 3 for third in range(3)})


def picture_of(answerer: ModelAnswerer, question: Question, answer: Answer) -> Picture:
    example = answerer.example(question, answer.text)
    outputs, (attention,) = answerer.trace([example])
    layer = max(outputs.encoded.calls, default=None)
    nodes, mixed = (None, None) if layer is None else outputs.encoded.calls[layer]
    strongest = max((attention[start : start + count].max(initial=0) for _, start, count in example.modalities)) or 1
    tracks = []
    for index, (name, (_, start, count)) in enumerate(zip(answerer.layout.modalities, example.modalities, strict=True)):
        tracked = nodes.positions[0, index][nodes.mask[0, index]].tolist() if nodes else []
        is_stream = index < len(example.streams)
        cells = [
            (
                f"row {position - start}"
                if is_stream
                else answerer.vocabulary.tokenizer.decode([example.ids[position]]),
                position in tracked,
                float(attention[position] / strongest),
            )
            for position in range(start, start + count)
        ]
        tracks.append(Track(name, is_stream, cells))
    return Picture(
        question, answer, tracks, layer, _graphs(nodes, mixed, answerer.layout.modalities) if nodes and mixed else None
    )


def _graphs(nodes: Nodes, mixed: Mixed, modalities: list[str]) -> str | None:
    """Each graph over all nodes, in the order of the input; local graphs are its diagonal blocks."""
    if not mixed.graphs or not nodes.mask.any():
        return None
    mask, positions = nodes.mask[0].flatten().cpu(), nodes.positions[0].flatten().cpu()
    order = mask.nonzero()[:, 0][positions[mask].argsort()]
    counts = nodes.mask[0].sum(1).cpu().numpy()
    ends, present = counts.cumsum(), counts > 0
    figure = Figure(figsize=(3.3 * len(mixed.graphs), 3.3), layout="constrained")
    for axes, (name, graph) in zip(
        figure.subplots(1, len(mixed.graphs), squeeze=False)[0], mixed.graphs.items(), strict=True
    ):
        image = axes.imshow(
            torch.block_diag(*graph[0].float().cpu())[order][:, order].numpy(), cmap="Blues", vmin=0, vmax=1
        )
        ticks, labels = (ends - counts / 2 - 0.5)[present], np.array(modalities)[present]
        axes.set_xticks(ticks, labels, rotation=45, ha="right", fontsize=8)
        axes.set_yticks(ticks, labels, fontsize=8)
        axes.set_title(name.replace("_", " "), fontsize=10)
    figure.colorbar(image, ax=figure.axes, shrink=0.6)
    return _as_image(figure)


def training_curves(records: list[dict[str, Any]]) -> str | None:
    names = [
        name
        for name in dict.fromkeys(name for record in records for name in record)
        if name not in ("step", "epoch", "loss") and not name.startswith("speed/")
    ]
    panels = [
        panel
        for panel in dict.fromkeys(name.rpartition("/")[2] for name in names)
        if not panel.endswith(("_1", "_2", "_3"))
    ]
    if not panels:
        return None
    rows = (len(panels) + 3) // 4
    figure = Figure(figsize=(13, 2.7 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 4, number, title=panel, xlabel="step")
        for name in (name for name in names if name.rpartition("/")[2] == panel):
            steps, values = zip(*((record["step"], record[name]) for record in records if name in record), strict=True)
            label = name.rpartition("/")[0] or "train"
            axes.plot(steps, values, "o-" if "/" in name else "-", linewidth=1, markersize=4, label=label)
        axes.legend(frameon=False, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    return _as_image(figure)


def _as_image(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
