"""Matmul with 4-bit or 8-bit weights on a CPU."""
