"""Which model a command or a program means, and with which settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.load import Overrides, load_settings, override_layer, with_benchmark
from avdialog.config.settings import Settings
from avdialog.errors import UserError
from avdialog.inference.answerers.answerer import ModelChoice
from avdialog.migrate import for_another_test_file
from avdialog.runs.run import Run


def choose_model(
    run: Run | str | Path | None = None,
    settings: Settings | None = None,
    *,
    pretrained: str | Path | None = None,
    url: str = "",
    function: str | Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    benchmark: str | None = None,
    overrides: Overrides = (),
    checkpoint: str | None = None,
    features: str | Path | None = None,
    videos: str | Path | None = None,
    trust_code: bool = False,
) -> ModelChoice:
    """A run, a pretrained model or a function. Its own `settings`, or these, are changed by benchmark and overrides."""
    if url and not pretrained:
        raise UserError("--url needs the served model's name, as --pretrained NAME.")
    if options and function is None:
        raise UserError("--option is for a function of yours, which --answerer names.")
    if sum(model is not None for model in (run, pretrained or None, function)) != 1:
        raise UserError("Name one model: a run, a pretrained model or an answerer.")
    if settings is not None and not isinstance(settings, Settings):
        raise UserError("`settings` are whole settings, as from load_settings. Give changes to them as `overrides`.")

    if run is None:
        if checkpoint or features:
            flag = "--checkpoint" if checkpoint else "--features"
            raise UserError(f"{flag} is for a trained run, and cannot go with --pretrained or --answerer.")
        settings = settings or load_settings("pretrained")
    else:
        run = run if isinstance(run, Run) else Run(run)
        if trust_code:
            run.trust_code()
        settings = settings or run.settings
        if not benchmark:
            overrides = _with_todays_defaults(overrides, run)
    return ModelChoice(
        with_benchmark(settings, benchmark, overrides),
        run,
        checkpoint,
        features=Path(features).expanduser() if features else None,
        name=str(pretrained or ""),
        url=url,
        videos=Path(videos).expanduser() if videos else None,
        function=function,
        options=options or {},
    )


def _with_todays_defaults(overrides: Overrides, run: Run) -> Overrides:
    """The overrides, after those that keep an earlier release's defaults from any file that they name."""
    given = flatten(override_layer(overrides).values)
    first = for_another_test_file(run.settings, run.record.began_in_format, given)
    if not first:
        return overrides
    return [*first, overrides] if isinstance(overrides, Mapping) else [*first, *overrides]
