"""Scoring a model's answers to a split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.settings import PluginSettings
from avdialog.dialog.answer import Answer
from avdialog.dialog.choices import count_unparsed
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.scoring.scored import Metric, Scored
from avdialog.scoring.spans import span_statistics
from avdialog.tasks.base import Task
from avdialog.tasks.own_metrics import own_metrics


class SplitScorer:
    """Scores answers to a split's questions: by its references, or else by the answers that its dialogs have."""

    def __init__(self, task: Task, dialogs: Sequence[Dialog], metrics: Mapping[str, PluginSettings] = {}) -> None:
        self.task = task
        self.path = task.source or Path()
        self.own_metrics = own_metrics(metrics, type(task).metrics)
        has_file = task.references is not None
        self.indices = [index for index, dialog in enumerate(dialogs) if has_file or dialog.turns[-1].answer]
        self.dialogs = [dialogs[index] for index in self.indices]  # those that have references
        self.scorer = task.scorer(self.dialogs) if self.dialogs else None
        self.references = self.scorer.references if self.scorer else None
        self.unscored = len(dialogs) - len(self.dialogs)

    def score(self, answers: Sequence[Answer], meteor: bool = False) -> Scored:
        """The scores of answers to all of the split's questions."""
        if self.scorer is None:
            raise UserError(f"There are no references for {self.path}. Name them with --references.")
        scorable = [answers[index] for index in self.indices]
        scored = self.scorer.score(
            self.task.format_answers(self.dialogs, scorable), self.path, meteor, self.own_metrics
        )
        if any(answer.replies for answer in scorable):  # a benchmark's own format may have no place for them
            scored.extras["replies"] = count_unparsed(scorable, [self.task.options(each) for each in self.dialogs])
        if "IoU-1" not in scored.statistics and not self.task.references:  # nor for a chosen option's time span
            self._add_spans(scored, scorable)
        if self.unscored:
            scored.caveats.append(f"without-reference:{self.unscored}")
        return scored

    def _add_spans(self, scored: Scored, answers: Sequence[Answer]) -> None:
        predicted = [[answer.span] if answer.span else [] for answer in answers]
        if not any(predicted):
            return
        gold = [self.task.spans(dialog) for dialog in self.dialogs]
        if any(gold):
            scored.add(Metric(lambda items: span_statistics(predicted, gold)))

    def dry_run(self) -> Scored | None:
        """Find out now, not after an hour of answering, whether the references fit and the metrics can run."""
        if self.scorer is None:
            return None
        empty = self.task.format_answers(self.dialogs, [Answer("")] * len(self.dialogs))
        matched = self.scorer.match(empty, self.path)
        for metric in self.scorer.metrics(meteor=False):
            metric.measure(matched.items[:1])
        return matched

    def own_references(self) -> Any:
        """The dialogs' own answers as a file of references, if they are scored against and no file has them."""
        return self.task.own_references(self.dialogs) if self.scorer else None
