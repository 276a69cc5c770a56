"""Load and run machine code on a CPU."""
