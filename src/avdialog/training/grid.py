"""The runs and evaluations of a sweep: one for each combination of values and seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from avdialog.config.experiment import SHAPING_SETTINGS, orders_of
from avdialog.config.hocon import flatten
from avdialog.config.load import Overrides, load_settings, override_layer
from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import Settings
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.lists import OneOrMore, as_list
from avdialog.runs.names import default_tag

MODEL = "model"  # among the varied settings, it stands for the preset

Override = str | Mapping[str, Any]


@dataclass
class Combination:
    """One value of each varied setting, and one seed."""

    values: dict[str, Any]
    settings: Settings  # with all of them
    given: list[str]  # the settings that the sweep sets for it

    def __str__(self) -> str:
        return _in_words(self.values)


@dataclass
class PlannedRun:
    """A run, and the combinations that differ only in how it answers."""

    tag: str
    settings: Settings
    given: list[str]  # the settings that the sweep sets for it
    combinations: list[Combination] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.settings.runs / self.tag


class Grid:
    """A preset, the values to try, and the overrides that all runs have."""

    def __init__(
        self,
        model: str,
        vary: Mapping[str, Any],
        seeds: OneOrMore[int],
        overrides: Overrides,
        benchmark: str | None,
        config: str | Path | None,
        tag: str | None,
    ) -> None:
        self.model = model
        self.benchmark = benchmark
        self.config = config
        self.tag = tag
        self.fixed = _one_by_one(overrides)
        self.axes = {name: _values_of(name, values) for name, values in vary.items()}
        seeds = as_list(seeds)
        if seeds and "seed" in self.axes:
            raise UserError("The seeds are given twice: as --seeds, and as a varied setting.")
        seeds = seeds or self.axes.pop("seed", [])
        if seeds:
            self.axes["seed"] = seeds  # last, so that a row's runs follow one another
        self._check_each_is_set_once()

    @property
    def varied_settings(self) -> list[str]:
        """Their own names, for the table's columns. A block that some value removes stands for all that is in it."""
        names = [setting for name in self.axes if name != MODEL for setting in self._settings_of_axis(name)]
        return [name for name in names if name != "seed" and not any(name.startswith(f"{other}.") for other in names)]

    def runs(self) -> list[PlannedRun]:
        """The runs to train. Every combination's settings are valid, and unlike any other's."""
        runs: dict[str, PlannedRun] = {}
        seen: dict[str, Combination] = {}
        for chosen in product(*self.axes.values()):
            values = dict(zip(self.axes, chosen, strict=True))
            try:
                run, combination = self._plan(values)
            except UserError as error:
                raise UserError(f"With {_in_words(values)}: {error}" if values else str(error)) from error
            other = seen.setdefault(_results_id(combination.settings), combination)
            if other is not combination:
                raise UserError(f"{other} and {combination} differ in nothing that shapes a result.")
            planned = runs.setdefault(run.tag, run)
            if _results_id(planned.settings) != _results_id(run.settings):
                raise UserError(f"{planned.combinations[0]} and {combination} would share the folder {run.folder}.")
            planned.combinations.append(combination)
        return list(runs.values())

    def _plan(self, values: dict[str, Any]) -> tuple[PlannedRun, Combination]:
        model = str(values.get(MODEL, self.model))
        varied: list[Override] = [{name: value} for name, value in values.items() if name != MODEL]
        settings = load_settings(model, [*self.fixed, *varied], self.config, benchmark=self.benchmark)

        # Only what shapes training is in a run's name, so the run is found again for another test or more workers.
        varied_in_training = [each for each in varied if shapes_training(each, settings)]
        fixed_in_training = [each for each in self.fixed if _sets_runs_apart(each, settings)]
        trained_with = [*self.fixed, *varied_in_training]
        run_settings = load_settings(model, trained_with, self.config, benchmark=self.benchmark)
        in_name = varied_in_training if self.tag else fixed_in_training + varied_in_training
        tag = default_tag(self._stem(model), in_name, run_settings)

        run = PlannedRun(tag, run_settings, _settings_of(trained_with))
        return run, Combination(values, settings, _settings_of([*self.fixed, *varied]))

    def _stem(self, model: str) -> str:
        if self.tag:
            return f"{self.tag}-{model}" if MODEL in self.axes else self.tag
        return f"{model}-{self.benchmark}" if self.benchmark else model

    def _settings_of_axis(self, name: str) -> list[str]:
        names = [setting for value in self.axes[name] for setting in _settings_of([{name: value}]) or [name]]
        return list(dict.fromkeys(names))

    def _check_each_is_set_once(self) -> None:
        taken = set(_settings_of(self.fixed))
        for name in self.axes.keys() - {MODEL}:
            for setting in self._settings_of_axis(name):
                if setting in taken:
                    raise UserError(f"{setting} is varied, so it cannot be given another value as well.")
                taken.add(setting)


def shapes_training(override: Override, settings: Settings) -> bool:
    """False for an override that only changes how trained weights answer or are scored, or changes no result."""
    names = _settings_of([override])
    if _is_decoding(override):
        samples_answers = settings.train.objective not in ("supervised", "dpo")
        return "decode.choices" in names or (samples_answers and "decode.max_length" in names)
    return _sets_runs_apart(override, settings)


def _sets_runs_apart(override: Override, settings: Settings) -> bool:
    """Whether a run that is trained with the override is another than one without it. Most of `decode` counts."""
    names = _settings_of([override])
    others = flatten(settings.model_dump()).keys() - flatten(values_in(settings, SHAPING_SETTINGS)).keys()
    return not (names and others.issuperset(names))


def _is_decoding(override: Override) -> bool:
    names = _settings_of([override])
    return bool(names) and all(name.startswith("decode.") and name != "decode.batch_size" for name in names)


def _settings_of(overrides: Sequence[Override]) -> list[str]:
    return list(flatten(override_layer(overrides).values))


def _results_id(settings: Settings) -> str:
    return fingerprint([values_in(settings, Scope.ALL), orders_of(settings)])


def _one_by_one(overrides: Overrides) -> list[Override]:
    override_layer(overrides)  # refuses what is no override
    single: list[Override] = []
    for override in [overrides] if isinstance(overrides, Mapping) else overrides:
        single += [override] if isinstance(override, str) else [{key: value} for key, value in override.items()]
    return single


def _values_of(name: str, values: Any) -> list[Any]:
    listed = as_list(values)
    if not listed:
        raise UserError(f"The values of {name} must be a list of one or more, and not {values!r}.")
    return listed


def _in_words(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={'null' if value is None else value}" for name, value in values.items())
