"""What the CUDA families of every architecture share."""
