"""A synthetic corpus, and a walk through the real commands on it."""
