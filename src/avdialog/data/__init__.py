"""From dialogs and features to batches."""
