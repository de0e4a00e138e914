"""Scoring a file of answers against a file of references, of whichever benchmark."""

from pathlib import Path

from avdialog.errors import UserError
from avdialog.files.text import read_json
from avdialog.scoring.avsd import AvsdScorer
from avdialog.scoring.nextqa import NextQaScorer
from avdialog.scoring.scored import Scored

Scorer = AvsdScorer | NextQaScorer


def open_references(
    path: Path, dstc: int | None = None, durations: Path | None = None, extra_references: Path | None = None
) -> Scorer:
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
        return NextQaScorer(NextQaScorer.read(path), path, extra_references)
    if extra_references:
        raise UserError(f"Extra references are for NExT-QA, whose references are a CSV file; {path} is not.")
    return AvsdScorer(read_json(path), path, dstc, durations)


def score(
    answers: str | Path,
    references: str | Path,
    *,
    meteor: bool = True,
    dstc: int | None = None,
    durations: str | Path | None = None,
    extra_references: str | Path | None = None,
) -> Scored:
    """The official scores of a file of answers. `dstc` is needed only for references of no known edition."""
    optional = (Path(path) if path else None for path in (durations, extra_references))
    return open_references(Path(references), dstc, *optional).score(read_json(Path(answers)), Path(answers), meteor)
