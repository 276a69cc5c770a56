"""Quantise a float model, and choose the layers that stay in float."""
