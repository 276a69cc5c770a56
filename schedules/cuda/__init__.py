"""Schedule families for CUDA GPUs."""
