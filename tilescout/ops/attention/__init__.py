"""Attention, with its scores and masks."""
