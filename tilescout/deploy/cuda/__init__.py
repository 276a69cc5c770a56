"""Run kernels and models on a GPU, with NVIDIA's driver alone."""
