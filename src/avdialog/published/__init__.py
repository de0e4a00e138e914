"""The published program's checkpoints, pickles and dataset class. The core imports nothing from here."""
