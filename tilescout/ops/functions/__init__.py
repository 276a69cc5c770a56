"""A user's own definition as a workload, and its reference."""
