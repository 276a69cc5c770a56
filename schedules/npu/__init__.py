"""Schedule families for NPUs. Importing one registers it."""

from tilescout.schedules.npu import attention, conv2d, halo, matmul, pool, rows  # noqa: F401
from tilescout.schedules.npu.chips import attention as sharded_attention  # noqa: F401
from tilescout.schedules.npu.chips import collective  # noqa: F401
from tilescout.schedules.npu.chips import matmul as sharded_matmul  # noqa: F401
from tilescout.schedules.npu.flash import family as flash_family  # noqa: F401
