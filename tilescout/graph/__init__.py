"""Whole models: import, folding, fusion and partitioning."""
