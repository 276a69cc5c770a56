"""Attempts, sweeps, comparisons and explanations."""
