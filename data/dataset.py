"""The published program's dataset class and helpers, for scripts that import them from here."""

from avdialog.published.dataset_class import (
    ADDITIONAL_SPECIAL_TOKENS,
    AVSDDataset,
    build_input_from_segments,
    get_dataset,
    tokenize,
)

__all__ = ["ADDITIONAL_SPECIAL_TOKENS", "AVSDDataset", "build_input_from_segments", "get_dataset", "tokenize"]
