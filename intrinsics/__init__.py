"""Instructions: a file for each unit, with its meaning beside its implementation."""
