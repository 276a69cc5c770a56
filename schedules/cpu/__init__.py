"""Schedule families for CPUs. Importing one registers it."""

from tilescout.schedules.cpu import extended, traced  # noqa: F401
from tilescout.schedules.cpu.attention import decode, fused, plain  # noqa: F401
from tilescout.schedules.cpu.coded import in_registers, panels  # noqa: F401
from tilescout.schedules.cpu.conv import depthwise, direct, im2col, planes, pointwise, transposed, winograd  # noqa: F401
from tilescout.schedules.cpu.gemm import dot, packed, stream  # noqa: F401
from tilescout.schedules.cpu.layers import deformable, recurrence, scatter, selection  # noqa: F401
from tilescout.schedules.cpu.rows import family, small_families  # noqa: F401
