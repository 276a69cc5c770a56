"""Schedule families for NPUs. Importing one registers it."""

from tilescout.schedules.npu import attention, conv2d, matmul, rows  # noqa: F401
