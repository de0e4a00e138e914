"""Audio-visual dialog: MST-MIXER, the AVSD benchmarks and their official scores. docs/api.md describes these names."""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# Huge pages for large tensors on the CPU. Torch reads this once, when it first allocates.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_HOMES = {
    "Dialog": "data.dialog",
    "Turn": "data.dialog",
    "UserError": "errors",
    "load_settings": "published.settings",
    "change_settings": "published.settings",
    "train": "training.start",
    "Run": "models.run",
    "evaluate": "evaluation.evaluate",
    "score": "scoring.score",
    "load_run": "app.loading",
    "load_pretrained": "app.loading",
    "Conversation": "app.conversation",
    "GroupedLinear": "models.layers",
    "Mixed": "models.mixer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'avdialog' has no attribute {name!r}")
    return getattr(importlib.import_module(f"avdialog.{_HOMES[name]}"), name)
