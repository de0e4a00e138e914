"""The user's own metrics, which `metrics.NAME` names."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from avdialog.config.code import code_fingerprint
from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import PluginSettings
from avdialog.errors import UserError
from avdialog.scoring.scored import METRIC_ORDER, Item, Metric
from avdialog.scoring.statistics import Statistic, mean_of

OFFERED = ("question", "video", "kind")  # what a metric is also given, if it has a parameter of that name


def own_metrics(named: Mapping[str, PluginSettings], reserved: Sequence[str] = ()) -> list[Metric]:
    """The user's functions as metrics. `reserved` has the names of the benchmark's own."""
    for name in named:
        if name in METRIC_ORDER or name in reserved:
            raise UserError(f"A metric of your own cannot be named {name}.")
    return [_metric(name, settings) for name, settings in named.items()]


def _metric(name: str, settings: PluginSettings) -> Metric:
    """The mean of a function of one answer and its references."""
    setting = f"metrics.{name}"
    function = with_options(setting, plugin(setting, settings.path), settings.options, 2, **dict.fromkeys(OFFERED))
    bound = getattr(function, "keywords", {})
    wanted = [field for field in OFFERED if field in bound and field not in settings.options]

    def value_of(item: Item) -> float:
        value = function(item.answer, item.references, **{field: getattr(item, field) for field in wanted})
        if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise UserError(f"The metric {name} must give a number, and gave {value!r} for {item.answer!r}.")
        return float(value)

    def measure(items: Sequence[Item]) -> dict[str, Statistic]:
        return {name: mean_of([value_of(item) for item in items])}

    options = json.dumps(settings.options, sort_keys=True)
    return Metric(measure, f"{settings.path} with {options} and code {code_fingerprint(settings.path)}")
