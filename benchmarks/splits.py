"""A split's examples, for the benchmarks that need no more of a run."""

from avdialog.data.dataset import DialogDataset
from avdialog.data.layout import Layout
from avdialog.data.store import Source


def open_split(source: Source, layout: Layout) -> DialogDataset:
    """The split's examples, preprocessed first if need be."""
    return DialogDataset(source.store(), layout, source.task)
