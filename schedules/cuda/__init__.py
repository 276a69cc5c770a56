"""Schedule families for CUDA GPUs. Importing one registers it."""
