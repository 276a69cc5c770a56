"""The NPU's executor and timing model."""
