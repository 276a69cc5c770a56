"""Schedule families for CPUs. Importing one registers it."""

from tilescout.schedules.cpu import matmul_dot, matmul_packed, matmul_stream  # noqa: F401
