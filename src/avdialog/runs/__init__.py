"""The run folder, its checkpoints and its evaluations. Only `weights` and `transfer` need torch."""
