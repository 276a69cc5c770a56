"""Attention with an online softmax, which never holds more than one chunk of scores."""
