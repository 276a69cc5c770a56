"""Matmul on a CPU, and the GEMM that convolution and attention build on."""
