"""Audio-visual dialog: MST-MIXER, the AVSD benchmarks and their official scores. docs/api.md describes these names."""

import importlib
from typing import Any

__version__ = "0.4.0"

# No name may be that of a subpackage or a file, which would take its place once it is imported.
_HOMES = {
    "Dialog": "dialog.turns",
    "Turn": "dialog.turns",
    "Question": "dialog.users_question",
    "UserError": "errors",
    "load_settings": "config.load",
    "change_settings": "config.load",
    "extract_features": "training.prepare",
    "preprocess": "training.prepare",
    "check": "training.dry_run",
    "train": "training.loop",
    "sweep": "training.sweep",
    "Run": "runs.run",
    "evaluate": "evaluation.evaluate",
    "score": "tasks.score",
    "judge": "judges",
    "all_at_once": "tasks.own_metrics",
    "compare": "report.compare",
    "table": "report.paper",
    "list_runs": "report.listing",
    "write_report": "report.html",
    "export": "report.export",
    "import_checkpoint": "published.checkpoint",
    "load_run": "inference.conversation",
    "load_pretrained": "inference.conversation",
    "Conversation": "inference.conversation",
    "DialogModel": "models.backbones.own",
    "LibraryModel": "models.backbones.library",
    "CausalModel": "models.backbones.causal",
    "GroupedLinear": "models.gnn",
    "Mixed": "models.outputs",
    "Objective": "training.objectives",
    "Callback": "training.callbacks",
    "QuestionTask": "tasks.questions",
    "Reference": "tasks.questions",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]  # for a notebook's completion


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'avdialog' has no attribute {name!r}")
    return getattr(importlib.import_module(f"avdialog.{_HOMES[name]}"), name)
