"""Answering a split and scoring it."""
