"""Convolution on a CPU."""
