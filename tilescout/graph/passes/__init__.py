"""Rewrites of a graph: patterns, fusion and partitioning."""
