"""Answering questions: `readers` give them their media, and `answerers` reply."""
