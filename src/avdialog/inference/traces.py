"""Tracing one answer: what it attended to, which nodes the mixer tracked, and the graphs that it learned."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from avdialog.data.batch import Example
from avdialog.data.layout import Layout
from avdialog.dialog.question import Answer, Graph, Position, Question, Timeline, Trace, Track
from avdialog.inference.generator import Generator
from avdialog.models.outputs import Nodes

STATE_SIGN = "◆"
END_SIGN = "¶"

Piece = tuple[str, np.ndarray]  # what a cell shows, and its positions in the input


def trace_answer(generator: Generator, question: Question, answer: Answer, timeline: Timeline | None) -> Trace:
    layout = generator.layout
    example = generator.example(question, answer.reply)
    outputs, (attention,) = generator.trace([example])
    nodes, mixed = outputs.last_call or (None, None)
    strongest = max(attention[start : start + count].max(initial=0) for _, start, count in example.modalities) or 1

    tracks = []
    for index, name in enumerate(layout.modalities):
        is_stream = index < len(example.streams)
        pieces = (
            _rows(example, index, timeline, question.media.stretch().start)
            if is_stream
            else _tokens(example, index, layout)
        )
        tracked = nodes.positions[0, index][nodes.mask[0, index]].tolist() if nodes else []
        cells = []
        for text, positions in pieces:
            is_node = bool(np.isin(positions, tracked).any())
            cells.append(Position(text, is_node, float(attention[positions].max() / strongest)))
        tracks.append(Track(_title(name, cells), is_stream, cells))

    graphs = {}
    if nodes and mixed and nodes.mask.any():
        names = ["history" if track.modality == "caption and history" else track.modality for track in tracks]
        graphs = {name: _graph(graph, nodes, names) for name, graph in mixed.graphs.items()}
    duration = timeline.duration if timeline else None
    return Trace(question.dialog.video, question.text, answer.reply, answer.span, duration, tracks, graphs)


def _rows(example: Example, stream: int, timeline: Timeline | None, first_second: float) -> list[Piece]:
    """A stream's rows by their seconds, or else by their numbers. A frame's many tokens make one piece."""
    positions = example.row_positions(stream)
    times = example.position_times(stream, timeline.row_times[stream]) if timeline and not timeline.is_still else None
    if not times:
        return [(f"#{row + 1}", positions[row : row + 1]) for row in range(len(positions))]
    starts = [0, *(np.flatnonzero(np.diff(times)) + 1), len(times)]
    return [(f"{first_second + times[start]:.1f} s", positions[start:end]) for start, end in pairwise(starts)]


def _tokens(example: Example, modality: int, layout: Layout) -> list[Piece]:
    _, start, count = example.modalities[modality]
    texts = token_texts(layout, example.ids[start : start + count])
    return [(text, np.array([position])) for position, text in enumerate(texts, start)]


def token_texts(layout: Layout, ids: list[int]) -> list[str]:
    """What each token adds to the text, with signs for the special ones. Alone, it may be half of a character."""
    signs = dict.fromkeys(layout.vocabulary.added_ids, STATE_SIGN) | {layout.end_id: END_SIGN}
    prefixes = [layout.vocabulary.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
    whole = prefixes[-1]
    bounds = pairwise(accumulate(map(len, prefixes), max))
    return [signs.get(token, whole[start:end]) for token, (start, end) in zip(ids, bounds, strict=True)]


def _title(modality: str, cells: list[Position]) -> str:
    """A modality's name. That of the history also says whether it begins with a caption, or is only that."""
    texts = [cell.text for cell in cells]
    has_caption = not "".join(texts).lstrip(STATE_SIGN).startswith(END_SIGN)
    if modality != "history" or not has_caption:
        return modality
    return "caption and history" if texts.count(END_SIGN) > 2 else "caption"


def _graph(graph: Tensor, nodes: Nodes, names: list[str]) -> Graph:
    """A graph over all nodes, by modality and then by position. Local graphs are its diagonal blocks."""
    mask = nodes.mask[0].cpu()
    modalities, ranks = mask.nonzero(as_tuple=True)
    positions = nodes.positions[0].cpu()[modalities, ranks]
    order = (modalities * mask.shape[1] + ranks)[np.lexsort((positions, modalities))]
    weights = torch.block_diag(*graph[0].double().cpu())[order][:, order]

    ends = (mask.sum(1).cumsum(0) / len(order)).tolist()
    blocks = [(name, start, end) for name, (start, end) in zip(names, pairwise([0, *ends]), strict=True) if end > start]
    return Graph(weights.round(decimals=4).tolist(), blocks)
