"""The kinds of model that answer questions. A new kind is a file here and an entry in `ANSWERERS`."""

from avdialog.errors import UserError
from avdialog.inference.answerers.answerer import Answerer, ModelChoice
from avdialog.inference.answerers.backbone import BackboneAnswerer
from avdialog.inference.answerers.function import FunctionAnswerer
from avdialog.inference.answerers.hearing import HearingAnswerer, QwenOmniAnswerer
from avdialog.inference.answerers.library import LibraryAnswerer
from avdialog.inference.answerers.served import ServedAnswerer
from avdialog.inference.answerers.trained import RunAnswerer

# The first that accepts a model answers with it. From the fourth on, they read its configuration from the hub.
ANSWERERS: list[type[Answerer]] = [
    RunAnswerer,
    FunctionAnswerer,
    ServedAnswerer,
    QwenOmniAnswerer,
    HearingAnswerer,
    BackboneAnswerer,
    LibraryAnswerer,
]


def open_answerer(choice: ModelChoice) -> Answerer:
    """The answerer for a model. Its weights are loaded when they are first needed."""
    for kind in ANSWERERS:
        if kind.accepts(choice):
            return kind(choice)
    raise UserError(
        f"{choice.name} is a {choice.config.model_type} model, which does not read pictures and write text."
    )
