"""Matmul and convolution on wgmma."""
