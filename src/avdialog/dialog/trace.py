"""What a model looked at while it answered one question, as plain data for the report."""

from typing import NamedTuple

from avdialog.scoring.spans import Span


class Cell(NamedTuple):
    """A row of a stream, or a token."""

    text: str
    is_node: bool  # whether the mixer tracked it in its last call
    attention: float  # the answer's, as a share of the strongest


class Track(NamedTuple):
    """One modality of the input."""

    modality: str
    is_stream: bool
    cells: list[Cell]


class Graph(NamedTuple):
    """A learned graph over all nodes, by modality and then by position."""

    weights: list[list[float]]
    blocks: list[tuple[str, float, float]]  # each modality, and where its nodes start and end, from 0 to 1


class Trace(NamedTuple):
    """A question and its answer, with what was attended to and tracked, and the mixer's graphs by name."""

    video: str
    question: str
    answer: str
    span: Span | None
    duration: float | None
    tracks: list[Track]
    graphs: dict[str, Graph]
