"""Conversations about a video: in Python, and in the browser."""
