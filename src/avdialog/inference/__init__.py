"""Answering questions with a trained run or a pretrained model."""
