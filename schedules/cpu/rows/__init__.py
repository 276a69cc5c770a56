"""Norms, softmax, reductions and elementwise work on a CPU."""
