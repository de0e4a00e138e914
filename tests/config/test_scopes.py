import pytest

from avdialog import change_settings, load_settings
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import Block


@pytest.mark.parametrize("block", Block.__subclasses__(), ids=lambda block: block.__name__)
def test_every_setting_says_what_it_affects(block):
    for name, field in block.model_fields.items():
        assert sum(isinstance(entry, Scope) for entry in field.metadata) == 1, f"{name} needs one Scope"


@pytest.mark.parametrize(
    ("override", "affected"),
    [
        ("train.workers=2", []),
        ("wandb.project=other", []),
        ("optim.lr=0.5", ["LEARNING"]),
        ("losses.mine=ideas.mine", ["LEARNING"]),
        ("train.batch_size=3", ["BATCHES"]),
        ("dataset.test=other.json", ["ANSWERS"]),
        ("dataset.references=other.json", ["SCORES"]),
        ("mixer.top_k=2", ["LEARNING", "ANSWERS"]),
        ("streams.sam=null", ["STORE", "LEARNING", "ANSWERS"]),
        ("streams.sam.dropout=0.5", ["LEARNING"]),
        ("mixture.more.train=more.json", ["STORE", "LEARNING"]),
    ],
)
def test_a_change_shows_in_the_scopes_that_it_affects(override, affected):
    settings = load_settings("mixer")
    changed = change_settings(settings, [override])
    assert [scope.name for scope in Scope if diff(settings, changed, scope)] == affected
