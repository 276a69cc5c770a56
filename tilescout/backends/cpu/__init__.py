"""The CPU's target, compiler and explanation."""
