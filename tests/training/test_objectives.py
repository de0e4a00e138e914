import pytest

from avdialog import Objective
from tests.helpers import QUICK, last, logged, same_weights

pytestmark = pytest.mark.usefixtures("workspace")


class Renamed(Objective):
    """The same losses, with the cross-entropy halved and under a name that the trainer has never heard."""

    def losses(self, batch, totals):
        losses = super().losses(batch, totals)
        return {"half": losses.pop("gen_loss") / 2, **losses}


def test_the_trainer_knows_no_loss_by_name(cli):
    settings = [*QUICK, "train.max_steps=2", "train.batch_size=3", "dataset.val=null"]
    cli("train", "--tag", "usual", *settings)
    cli("train", "--tag", "own", *settings, f"train.objective={__name__}.Renamed", "loss_weights.half=2")
    assert same_weights(last("own"), last("usual"))
    assert [2 * step["half"] for step in logged("own")] == [step["gen_loss"] for step in logged("usual")]


class ForEachExample(Objective):
    def losses(self, batch, totals):
        return self.model(batch).losses


def test_values_that_cannot_be_trained_on_are_refused(cli):
    assert "each one number" in cli.refuses("train", *QUICK, f"train.objective={__name__}.ForEachExample")
