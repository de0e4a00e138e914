"""Opening a split for a model."""

from avdialog.data.dataset import DialogDataset
from avdialog.data.preprocess import Source
from avdialog.errors import UserError
from avdialog.models.build import Blueprint


def open_split(source: Source, blueprint: Blueprint) -> DialogDataset:
    """The split's examples, preprocessed first if need be."""
    dataset = DialogDataset(source.store(blueprint.vocabulary), blueprint.layout, source.dataset, source.split)
    if dataset.longest_answer > blueprint.positions:
        raise UserError(
            f"{dataset.source} has an answer of {dataset.longest_answer} tokens; "
            f"the model can write {blueprint.positions}."
        )
    return dataset
