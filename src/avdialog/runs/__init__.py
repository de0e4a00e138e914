"""The run folder, its checkpoints and its evaluations. Only `weights`, `loading` and `transfer` need torch."""
