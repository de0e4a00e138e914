"""Answering questions: loaders give them their media, and `answerers` reply."""
