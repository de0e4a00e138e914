"""Writing an evaluation's answers into its folder."""

import logging
from collections.abc import Sequence
from pathlib import Path

from avdialog.evaluation.answerer import Answer
from avdialog.evaluation.exam import Exam
from avdialog.files.atomic import remove_drafts, write_json
from avdialog.scoring.scored import Scored

log = logging.getLogger(__name__)


def write_answers(out: Path, exam: Exam, answers: Sequence[Answer], meteor: bool) -> Scored | None:
    """Also gives their scores, if there are references."""
    remove_drafts(out)
    for name in ("scores.json", "report.html"):  # they would describe earlier answers
        (out / name).unlink(missing_ok=True)
    write_json(out / "answers.json", exam.submission(answers))
    if exam.own_references:
        write_json(out / "own_references.json", exam.own_references)
    if exam.scorer:
        return exam.score(answers, meteor)
    log.info("No references were found for %s, so there are no scores. Name them with --references.", exam.source)
    return None
