"""The official scores and their error bars. Nothing here imports torch."""
