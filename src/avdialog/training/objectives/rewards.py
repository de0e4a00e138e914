"""The rewards that `rewards.NAME` names: one of our metrics for single answers, or a metric of the user's."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from avdialog.config.settings import PluginSettings, Settings
from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError, suggestion
from avdialog.judges import judge
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.metrics import NGramWeights, Sentence, cider, rouge_l
from avdialog.scoring.replies import parse_yes_no
from avdialog.scoring.scored import Item, Metric
from avdialog.scoring.spans import span_statistics
from avdialog.scoring.tokenizer import tokenize
from avdialog.scoring.yes_no import truth_of
from avdialog.tasks.own_metrics import own_metric

Reward = Callable[[Sequence[Item], Sequence[bool]], Sequence[float] | np.ndarray]  # is told which answers have ended

END = "</s>"  # as a last word. Without it, an overlap reward pays for sentences that break off.


def rewards_need_spans(settings: Settings) -> bool:
    return any(named.path == "IoU" for named in settings.rewards.values())


class Rewards:
    """All of a run's rewards."""

    def __init__(self, settings: Settings, datasets: list[DialogDataset]) -> None:
        if not settings.rewards:
            raise UserError("train.objective = grpo needs a reward, such as rewards.overlap=CIDEr.")
        for name in settings.reward_weights.keys() - settings.rewards.keys():
            hint = suggestion(name, settings.rewards) or " null removes a weight."
            raise UserError(f"reward_weights.{name}: there is no such reward.{hint}")
        self.datasets = datasets
        self.names = list(settings.rewards)
        self.weights = np.array([settings.reward_weights.get(name, 1.0) for name in self.names])
        self.functions = [self._reward(name, named) for name, named in settings.rewards.items()]
        self.need_spans = rewards_need_spans(settings)
        if self.need_spans:
            _check_can_place(settings, datasets)

    def __call__(self, items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
        """Each answer's value of each reward, [answers, rewards]."""
        return np.column_stack([function(items, ended) for function in self.functions]).astype(float)

    def _reward(self, name: str, named: PluginSettings) -> Reward:
        built_in: dict[str, Callable[[], Reward]] = {
            "CIDEr": lambda: self._cider,
            "ROUGE_L": lambda: _rouge_l,
            "Exact": lambda: _exact,
            "Accuracy": lambda: _accuracy,
            "Correct": lambda: _of_metric(judge()),
            "IoU": lambda: _iou,
        }
        if named.path in built_in:
            if named.options:
                raise UserError(
                    f"rewards.{name}: {named.path} has no options, and is given {', '.join(named.options)}. "
                    f"Its weight is reward_weights.{name}."
                )
            return built_in[named.path]()
        if "." not in named.path and ":" not in named.path:
            raise UserError(f"rewards.{name} = {named.path!r}: expected {', '.join(built_in)}, or a dotted path.")
        return _of_metric(own_metric(name, named, section="rewards"))

    @cached_property
    def _ngram_weights(self) -> NGramWeights:
        """From all training references. A step's own would be too few, and would differ from step to step."""
        return NGramWeights(
            [_sentence(text) for text in dialog.last.references]
            for dataset in self.datasets
            for dialog in dataset.dialogs()
        )

    def _cider(self, items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
        return [cider(*_sentences(*pair), self._ngram_weights) for pair in zip(items, ended, strict=True)]


def _check_can_place(settings: Settings, datasets: list[DialogDataset]) -> None:
    """Refuse the reward IoU where it would always be 0."""
    for dataset in datasets:
        dataset.require("spans")
    if not any(dataset.has_spans for dataset in datasets):
        raise UserError("The reward IoU needs training answers with time spans, and there are none.")
    if not (settings.train.spans or any(stream.timed for stream in settings.streams.values())):
        raise UserError("The reward IoU needs train.spans, or a timed stream to attend to.")
    for dataset in datasets:
        for dialog in dataset.dialogs():
            if dialog.last.spans:
                dataset.duration(dialog.video)


def _sentence(text: str, has_ended: bool = True) -> Sentence:
    return Sentence([*tokenize(text), END] if has_ended else tokenize(text))


def _sentences(item: Item, has_ended: bool) -> tuple[Sentence, list[Sentence]]:
    return _sentence(item.answer, has_ended and bool(item.answer)), [_sentence(text) for text in item.references]


def _rouge_l(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    return [rouge_l(*_sentences(*pair)) for pair in zip(items, ended, strict=True)]


def _exact(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    return [any(is_exact_match(item.answer, reference) for reference in item.references) for item in items]


def _accuracy(items: Sequence[Item], ended: Sequence[bool]) -> list[float]:
    """The right option, or the right one of yes and no. Any other answer must be exact."""
    values: list[float] = []
    for item, is_exact in zip(items, _exact(items, ended), strict=True):
        truth = truth_of(item.references)
        if item.options:
            values.append(item.option is not None and item.options[item.option] == item.references[0])
        elif truth is not None:
            values.append(parse_yes_no(item.answer) == truth)
        else:
            values.append(is_exact)
    return values


def _iou(items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
    statistics = span_statistics([item.spans for item in items], [item.reference_spans for item in items])
    return np.nan_to_num(statistics["IoU-1"].each())


def _of_metric(metric: Metric) -> Reward:
    """A metric's several numbers are summed, and an answer that it gives no value gets 0."""

    def reward(items: Sequence[Item], ended: Sequence[bool]) -> np.ndarray:
        values = [np.nan_to_num(statistic.each()) for statistic in metric.measure(items).values()]
        return sum(values, np.zeros(len(items)))

    return reward
