"""What `explain` says about a kernel on a CPU."""
