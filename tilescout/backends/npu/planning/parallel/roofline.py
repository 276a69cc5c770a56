"""A quick estimate of a layer's time, which chooses cuts and ranks splits before any program is written."""

from collections.abc import Sequence

from tilescout.backends.npu.planning.dispatch import steady_seconds
from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.pricing import COPIES, touched
from tilescout.ir.dtypes import FLOATS
from tilescout.ops import Workload


def rough_seconds(work: Workload, floats: FloatFormat, share: float = 1, periods: Sequence[int | None] = ()) -> float:
    """With `periods`, of a chip that has this share of the arithmetic, and of each operand that has a period."""
    chip, dtype = floats.chip, floats.name if work.dtype in FLOATS else work.dtype
    operands = [touched(work, each) for each in (*work.inputs, work.output)]
    shares = [share if period else 1 for period in periods] or [1] * len(operands)
    size = sum(part * x.size * floats.element_bytes(x.dtype) for part, x in zip(shares, operands, strict=True))
    flops = 0 if isinstance(work, COPIES) else share * work.flops / chip.cores
    if work.light or dtype is None or dtype not in chip.types:
        cycles = chip.vector_cycles(flops)
    else:
        unit = chip.unit(dtype)
        cycles = flops / (2 * unit.m * unit.n * unit.k) * unit.call_cycles
    return steady_seconds(max(chip.seconds(cycles), size / (1e9 * chip.dram_gb_per_s * chip.read_efficiency)), chip)
