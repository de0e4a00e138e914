"""What a step trains on, and its losses. A new objective is a file here and an entry in `OBJECTIVES`."""

import logging

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError
from avdialog.models.mst_mixer import Model
from avdialog.training.objectives.dpo import Dpo
from avdialog.training.objectives.grpo import Grpo
from avdialog.training.objectives.supervised import Counts, Objective

__all__ = ["Counts", "Objective", "make_objective", "objective_class", "warn_of_unread_settings"]

log = logging.getLogger(__name__)

OBJECTIVES = {"supervised": Objective, "grpo": Grpo, "dpo": Dpo}


def objective_class(settings: Settings) -> type[Objective]:
    """The objective that `train.objective` names."""
    found = plugin("train.objective", settings.train.objective, OBJECTIVES)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"train.objective = {settings.train.objective!r} must name a subclass of avdialog.Objective.")
    is_built_in = settings.train.objective in OBJECTIVES  # a user's may read whatever it likes
    if is_built_in and settings.rewards and not found.reads_rewards:
        raise UserError(
            f"train.objective = {settings.train.objective} reads no rewards. Set it to grpo, or rewards=null."
        )
    return found


def warn_of_unread_settings(settings: Settings) -> None:
    if settings.train.objective not in OBJECTIVES:
        return
    if settings.dataset.columns.rejected and not objective_class(settings).reads_rejected:
        log.warning("Only train.objective = dpo reads dataset.columns.rejected.")


def make_objective(model: Model, settings: Settings, sampler: StepSampler) -> Objective:
    if settings.train.objective in OBJECTIVES and settings.train.objective_options:
        raise UserError(
            f"train.objective = {settings.train.objective} has no options, and is given "
            f"{', '.join(settings.train.objective_options)}. Its settings are under grpo or dpo; "
            "train.objective_options={} removes those of an earlier run."
        )
    found = with_options("train.objective", objective_class(settings), settings.train.objective_options, positional=3)
    return found(model, settings, sampler)
