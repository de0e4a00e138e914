"""Logging to Weights & Biases, for as long as that works."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avdialog.config.settings import WandbSettings
from avdialog.runs.run import Run

log = logging.getLogger(__name__)


class WandbLog:
    """A wandb run. It does nothing until it is started, or after a failure."""

    def __init__(self, metrics_file: Path) -> None:
        self.metrics_file = metrics_file
        self.run: Any = None

    def start(self, run: Run, settings: WandbSettings) -> None:
        if settings.mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        with self._tolerating_failure():
            import wandb

            mode = settings.mode
            # At a terminal, `init` would ask for a key that it lacks, and wait for ever.
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                log.warning(
                    "wandb has no key (set WANDB_API_KEY, or run `wandb login`) or is itself set not to connect, "
                    "so it logs offline."
                )
                mode = "offline"
            self.run = _init(run, settings.project, mode)

    def log(self, record: dict[str, Any]) -> None:
        if not self.run:
            return
        with self._tolerating_failure():
            import wandb

            samples = record.get("samples")
            if samples:
                table = wandb.Table(list(samples[0]), [list(sample.values()) for sample in samples])
                record = record | {"samples": table}
            self.run.log(record, step=record["step"])

    def finish(self) -> None:
        if self.run:
            with self._tolerating_failure():
                self.run.finish()

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, it is not worth a training run
            log.warning("wandb failed (%s). Training goes on; metrics are in %s.", error, self.metrics_file)
            self.run = None


def _init(run: Run, project: str, mode: Any) -> Any:
    import wandb

    options = wandb.Settings(console="off", init_timeout=30, x_disable_stats=mode == "offline")
    return wandb.init(
        mode=mode,
        project=project,
        name=run.folder.name,
        group=run.folder.name,  # a resumed run is a new wandb run in the same group
        dir=run.folder.resolve(),
        config=run.settings.model_dump(mode="json"),
        settings=options,
    )
