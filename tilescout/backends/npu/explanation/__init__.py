"""What `explain` says about a kernel or a model on an NPU."""
