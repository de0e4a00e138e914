"""The user's own metrics, which `metrics.NAME` names."""

import inspect
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from avdialog.config.plugins import code_fingerprint, plugin, with_options
from avdialog.config.settings import PluginSettings
from avdialog.errors import UserError
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.scored import METRIC_ORDER, Item, Metric
from avdialog.scoring.statistics import Statistic, mean_of_some

log = logging.getLogger(__name__)

OFFERED = ("question", "video", "kind", "history")  # what a metric is also given, if it has a parameter of that name

Function = TypeVar("Function", bound=Callable[..., Any])


def all_at_once(function: Function) -> Function:
    """Mark a metric that takes a list for each of its arguments, with an entry for each answer, and gives a list."""
    function.all_at_once = True  # type: ignore[attr-defined]
    return function


def own_metrics(named: Mapping[str, PluginSettings], reserved: Sequence[str] = ()) -> list[Metric]:
    """The user's functions as metrics. `reserved` has the names of the benchmark's own."""
    for name in named:
        if name in (*METRIC_ORDER, *DIALOG_SCORES, *reserved):
            raise UserError(f"A metric of your own cannot be named {name}.")
    return [own_metric(name, settings) for name, settings in named.items()]


def own_metric(name: str, settings: PluginSettings, section: str = "metrics") -> Metric:
    setting = f"{section}.{name}"
    found = plugin(setting, settings.path)
    function = with_options(setting, found, settings.options, 2, **dict.fromkeys(OFFERED))
    try:
        inspect.signature(function).bind("an answer", ["its references"])
    except TypeError:
        raise UserError(f"{setting} = {settings.path!r} must take an answer and its references first.") from None
    bound = getattr(function, "keywords", {})
    wanted = [field for field in OFFERED if field in bound and field not in settings.options]
    call = _call_once if getattr(found, "all_at_once", False) else _call_for_each

    def measure(items: Sequence[Item]) -> dict[str, Statistic]:
        results = call(function, items, wanted)
        if not isinstance(results, list) or len(results) != len(items):
            raise UserError(f"The metric {name} must give a list with a value for each of the {len(items)} answers.")
        return _statistics(name, results, items)

    options = json.dumps(settings.options, sort_keys=True)
    return Metric(measure, f"{settings.path} with {options} and code {code_fingerprint(settings.path)}")


def _call_for_each(function: Callable[..., Any], items: Sequence[Item], wanted: list[str]) -> Any:
    return [
        function(item.answer, item.references, **{field: getattr(item, field) for field in wanted}) for item in items
    ]


def _call_once(function: Callable[..., Any], items: Sequence[Item], wanted: list[str]) -> Any:
    more = {field: [getattr(item, field) for item in items] for field in wanted}
    results = function([item.answer for item in items], [item.references for item in items], **more)
    if not isinstance(results, Mapping):
        return _as_list(results)
    columns = [_as_list(column) for column in results.values()]  # {"precision": […], "recall": […]}
    if not all(isinstance(column, list) and len(column) == len(items) for column in columns):
        return None
    return [dict(zip(results, values, strict=True)) for values in zip(*columns, strict=True)]


def _as_list(values: Any) -> Any:
    if hasattr(values, "tolist"):  # an array or a tensor
        return values.tolist()
    return list(values) if isinstance(values, tuple) else values


def _statistics(name: str, results: list[Any], items: Sequence[Item]) -> dict[str, Statistic]:
    """A result is a number, None, or a dict of those, whose key `a` becomes the score NAME_a."""
    values: dict[str, list[float | None]] = {}
    for index, (result, item) in enumerate(zip(results, items, strict=True)):
        by_score = {name: result}
        if isinstance(result, Mapping):
            by_score = {f"{name}_{key}": value for key, value in result.items()}
        for score, value in by_score.items():
            if value is None:
                continue
            if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                raise UserError(
                    f"The metric {name} must give a number or None, and gave {value!r} for {item.answer!r}."
                )
            if score not in values:
                values[score] = [None] * len(items)
            values[score][index] = float(value)
    if not values:
        log.warning("The metric %s gave no value for any answer, so it has no score.", name)
    for score in values.keys() & {*METRIC_ORDER, *DIALOG_SCORES}:
        raise UserError(f"A metric of your own cannot be named {score}.")
    return {score: mean_of_some(theirs) for score, theirs in values.items()}
