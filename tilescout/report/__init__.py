"""Comparisons and explanations, as data and for display."""
