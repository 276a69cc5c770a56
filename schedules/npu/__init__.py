"""Schedule families for NPUs. Importing one registers it."""

from tilescout.schedules.npu import attention, conv2d, halo, matmul, rows  # noqa: F401
