"""Scoring a model's answers to a split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.settings import PluginSettings
from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.scoring.scored import Scored
from avdialog.tasks.base import Task
from avdialog.tasks.own_metrics import own_metrics
from avdialog.tasks.questions import count_replies
from avdialog.tasks.scorer import NO_ANSWER, Scorer


class SplitScorer:
    """Scores answers to a split's questions: by its references, or else by the answers that its dialogs have."""

    def __init__(self, task: Task, dialogs: Sequence[Dialog], metrics: Mapping[str, PluginSettings] = {}) -> None:
        self.task = task
        self.path = task.source or Path()
        self.own_metrics = own_metrics(metrics, type(task).metrics)
        has_file = task.references is not None
        self.indices = [index for index, dialog in enumerate(dialogs) if has_file or dialog.last.answer]
        self.dialogs = [dialogs[index] for index in self.indices]  # those that have references
        self.scorer = task.scorer(self.dialogs) if self.dialogs else None
        self.references = self.scorer.references if self.scorer else None
        self.unscored = len(dialogs) - len(self.dialogs)

    def score(self, answers: Sequence[Answer], meteor: bool = False) -> Scored:
        """The scores of answers to all of the split's questions."""
        if self.scorer is None:
            raise UserError(f"There are no references for {self.path}. Name them with --references.")
        scored = self._paired(self.scorer, [answers[index] for index in self.indices])
        if self.unscored:
            scored.caveats.append(f"without-reference:{self.unscored}")
        return self.scorer.measure(scored, meteor, self.own_metrics)

    def dry_run(self) -> Scored | None:
        """Find out now, not after an hour of answering, whether the references fit and the metrics can run."""
        if self.scorer is None:
            return None
        paired = self._paired(self.scorer, [NO_ANSWER] * len(self.dialogs))
        for metric in self.scorer.metrics(meteor=False):
            metric.measure(paired.items[:1])
        return paired

    def own_references(self) -> Any:
        """The dialogs' own answers as a file of references, if they are scored against and no file has them."""
        return self.scorer.own_references() if self.scorer else None

    def _paired(self, scorer: Scorer, answers: Sequence[Answer]) -> Scored:
        given = scorer.items_of(self.dialogs, answers)
        if not scorer.references.own_task:
            return scorer.pair(given, self.path)
        # A user's task may change an answer as it writes or reads it, and what it reads is what it scores.
        written = self.task.format_answers(self.dialogs, answers)
        scored = scorer.pair(scorer.parse(written, self.path), self.path)
        scored.extras |= count_replies(given)
        return scored
