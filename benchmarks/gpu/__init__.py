"""The parts of `make gpu-check`. Each runs in an empty folder, and gives rows of its table."""
