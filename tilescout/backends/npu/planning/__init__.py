"""A whole model on an NPU: its layers, their prices, a plan across them, and its dispatch."""
