"""A run's metrics: always to `metrics.jsonl`, and to wandb for as long as that works."""

import json
import logging
import os
from collections.abc import Callable
from typing import Any

from avdialog.config.settings import WandbSettings
from avdialog.files.atomic import write_text
from avdialog.files.lines import append_lines, read_lines
from avdialog.models.run import Run

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, run: Run, settings: WandbSettings, from_step: int, writes: bool) -> None:
        self.path, self.writes = run.folder / "metrics.jsonl", writes
        self._wandb: Any = None
        if not writes:
            return
        # Steps after the checkpoint are about to be taken again.
        kept = [record for record in read_lines(self.path) if record["step"] <= from_step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in kept))
        if settings.mode != "disabled":
            self._wandb = self._guarded(lambda: _start_wandb(run, settings))

    def log(self, step: int, figures: dict[str, float]) -> None:
        if self.writes:
            append_lines(self.path, [{"step": step, **figures}])
        if self._wandb:
            self._guarded(lambda: self._wandb.log(figures, step=step))

    def close(self) -> None:
        if self._wandb:
            self._guarded(self._wandb.finish)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # whatever it is, it is not worth a training run
            log.warning("wandb failed (%s). Training goes on; metrics are in %s.", error, self.path)
            self._wandb = None
            return None


def _start_wandb(run: Run, settings: WandbSettings) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    mode = settings.mode
    if mode == "online" and not (os.environ.get("WANDB_API_KEY") or read_netrc_auth(host=wandb.Settings().base_url)):
        log.warning("wandb has no key (set WANDB_API_KEY, or run `wandb login`), so it logs offline.")
        mode = "offline"
    return wandb.init(
        mode=mode,
        project=settings.project,
        name=run.folder.name,
        group=run.folder.name,  # a resumed run is a new wandb run in the same group
        dir=run.folder.resolve(),
        config=run.description["settings"],
        settings=wandb.Settings(console="off", init_timeout=30, x_disable_stats=mode == "offline"),
    )
