"""Answering a split, scoring it, and reporting on it."""
