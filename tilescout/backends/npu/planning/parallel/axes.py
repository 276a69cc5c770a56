"""The axes along which chips can share a workload.

Reshapes are no layers, so a tensor's cut is given by a period: its flat elements are rows of that length, and each chip
has the same stretch of every row. A matrix that is cut by columns has its width as the period, and by rows its size.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import BYTES
from tilescout.ops import Attention, Matmul, Workload, layers, movement, pooling
from tilescout.ops.contraction import Contraction, Recognised
from tilescout.ops.conv2d import Convolution
from tilescout.ops.normalisations import Normalisation
from tilescout.ops.recurrence import Recurrence
from tilescout.ops.rows import StridedRead
from tilescout.ops.selection import TopK


@dataclass(frozen=True)
class Axis:
    name: str
    # The most pieces that it can be cut into.
    extent: int
    # For each input and then the output. None where every chip has the whole operand.
    periods: tuple[int | None, ...]
    # The workload's fields that shrink with it. An axis of a formula has its number instead.
    fields: tuple[str, ...] | int
    # The heads of keys and values, which are the second and third inputs.
    kv_heads: int = 0

    @property
    def summed(self) -> bool:
        """Whether each chip's result is a partial sum."""
        return self.periods[-1] is None

    def inner(self, operand: int, period: int) -> "Axis | None":
        """The part of this axis that cuts an operand so, as heads are a part of a batch of matrices."""
        outer, rest = divmod(self.periods[operand] or 0, period)
        if outer == 1 and not rest:
            return self
        if rest or not 1 < outer < self.extent or self.extent % outer or self.kv_heads:
            return None
        periods = tuple(each and each // outer for each in self.periods)
        return dataclasses.replace(self, extent=self.extent // outer, periods=periods)

    def repeats_keys(self, chips: int) -> bool:
        """With more chips than heads of keys, each head is on several chips, which share out its queries."""
        return 0 < self.kv_heads < min(chips, self.extent)

    def largest_share(self, chips: int, pieces: int) -> Fraction:
        """Of the chip that has most, if the axis may only be cut into so many pieces."""
        least = Fraction(1, chips)
        if self.repeats_keys(chips):
            least = Fraction(-(-self.extent // self.kv_heads // (chips // self.kv_heads)), self.extent)
        elif self.kv_heads:
            pieces = math.gcd(pieces, self.kv_heads)
        return Fraction(math.ceil(least * pieces), pieces)


def axes_of(work: Workload) -> list[Axis]:
    found = _formula_axes(work) if isinstance(work, layers.Elementwise) else _named_axes(work)
    return [axis for axis in found if axis and axis.extent > 1]


def part_of(work: Workload, axis: Axis, share: Fraction) -> Workload:
    """What one chip computes. A partial sum leaves the activation until it is complete."""
    if isinstance(axis.fields, int):
        assert isinstance(work, layers.Elementwise)
        return _formula_part(work, axis, axis.fields, share)
    if isinstance(work, Attention) and axis.kv_heads:
        kv_heads = math.ceil(work.kv_heads * share)
        return work.replace(heads=math.ceil(work.heads * share / kv_heads) * kv_heads, kv_heads=kv_heads)
    changes = _scaled(work, axis.fields, share)
    return work.replace(**changes, **({"act": "none"} if axis.summed else {}))


def _scaled(work: Workload, fields: tuple[str, ...], share: Fraction) -> dict[str, Any]:
    def scaled(size: Any) -> Any:
        return tuple(map(scaled, size)) if isinstance(size, tuple) else int(size * share)

    return {name: scaled(getattr(work, name)) for name in fields}


def _named_axes(work: Workload) -> Iterator[Axis | None]:
    def flat(name: str, extent: int, periods: Any, *fields: str) -> Axis:
        return Axis(name, extent, tuple(periods), fields or (name,))

    sizes = [each.size for each in (*work.inputs, work.output)]
    match work:
        case Recognised():
            return
        case Matmul():
            yield from (_probed(work, "batch", "batch"), _probed(work, "rows", "m"), _probed(work, "columns", "n"))
            yield _probed(work, "k", "k") if _can_sum(work) else None
        case Convolution():
            yield _probed(work, "batch", "n")
            yield _probed(work, "groups", "groups", "ic", "oc")
            yield _probed(work, "output channels", "oc") if work.groups == 1 else None
            yield _probed(work, "input channels", "ic") if work.groups == 1 and _can_sum(work) else None
        case Attention():
            yield _probed(work, "batch", "batch")
            if heads := _compared(work, work.replace(heads=1, kv_heads=1), "heads", ("heads",)):
                yield dataclasses.replace(heads, extent=work.heads, kv_heads=work.kv_heads)
        case Normalisation():
            yield _probed(work, "rows", "rows")
        case TopK():
            yield flat("rows", work.rows, sizes)
        case Recurrence():
            states = work.sequences * work.width
            own = {"projected": sizes[0] // work.steps, "initial": states, "lengths": work.sequences}
            yield flat("sequences", work.sequences, (*(own.get(each.name) for each in work.inputs), states))
        case pooling.Pool():
            yield from (flat("images", work.images, sizes), flat("channels", work.channels, [work.channels] * 2))
        case layers.Reduce():
            yield from (flat("outer", work.outer, sizes), flat("inner", work.inner, [work.inner] * 2))
        case movement.Gather():
            yield flat("outer", work.outer, (sizes[0], None, sizes[2]))
            yield flat("count", work.count, (None, work.count, work.count * work.inner))
            yield flat("inner", work.inner, (work.inner, None, work.inner))
        case movement.Concat():
            common = math.gcd(*work.widths)
            yield from (flat("rows", work.rows, sizes), flat("inner", common, [common] * len(sizes), "widths"))
        case movement.Append():
            common = math.gcd(work.width, work.start, work.pitch)
            yield from (flat("rows", work.rows, sizes), flat("inner", common, [common] * 2, "width", "start", "pitch"))


def _can_sum(work: Contraction) -> bool:
    """Results that were rounded to bytes do not add up."""
    return work.out_dtype not in BYTES


def _probed(work: Workload, name: str, *fields: str) -> Axis | None:
    """The operands that an axis cuts are those that shrink with its fields."""
    common = math.gcd(*(getattr(work, each) or 1 for each in fields))
    factor = next((each for each in range(2, math.isqrt(common) + 1) if common % each == 0), common)
    try:
        smaller = work.replace(**_scaled(work, fields, Fraction(1, factor))) if factor > 1 else work
    except WorkloadError:
        return None
    axis = _compared(work, smaller, name, fields)
    return axis and dataclasses.replace(axis, extent=math.gcd(axis.extent, common))


def _compared(work: Workload, smaller: Workload, name: str, fields: tuple[str, ...]) -> Axis | None:
    extent, periods = 0, []
    for whole, part in zip((*work.inputs, work.output), (*smaller.inputs, smaller.output), strict=True):
        cut = next((number for number, size in enumerate(part.shape) if size != whole.shape[number]), None)
        periods.append(None if cut is None else math.prod(whole.shape[cut:]))
        extent = extent if cut is None else math.gcd(extent, whole.shape[cut])
    return Axis(name, extent, tuple(periods), fields) if extent else None


def _formula_axes(work: layers.Elementwise) -> Iterator[Axis]:
    for number, whole in enumerate(work.shape):
        # A slice's axis may be several merged, of which only the inner ones are whole.
        steps = (read.operand.size // read.strides[number] for read in work.reads if read.strides[number] > 0)
        for extent in dict.fromkeys((whole, math.gcd(whole, *steps))):
            periods = [_period(read, work.shape, number, extent) for read in work.reads]
            if extent == whole or any(periods):
                yield Axis(f"axis {number}", extent, (*periods, extent * math.prod(work.shape[number + 1 :])), number)


def _period(read: StridedRead, shape: tuple[int, ...], axis: int, extent: int) -> int | None:
    """None unless the axis walks whole rows, and the other axes stay within one of its steps or skip whole rows."""
    step = read.strides[axis]
    period = step * extent
    if period <= 0 or read.clamped or read.operand.size % period:
        return None
    others = (pair for number, pair in enumerate(zip(shape, read.strides, strict=True)) if number != axis)
    reaches = [(size - 1) * stride for size, stride in others if stride % period]
    lowest, highest = (read.offset % period + sum(side(each, 0) for each in reaches) for side in (min, max))
    return period if lowest >= 0 and highest < step else None


def _formula_part(work: layers.Elementwise, axis: Axis, number: int, share: Fraction) -> Workload:
    def shrunk(read: StridedRead, period: int | None) -> StridedRead:
        if period is None:
            return read
        own = enumerate(read.strides)
        strides = tuple(each if place == number or each % period else int(each * share) for place, each in own)
        operand = dataclasses.replace(read.operand, shape=(int(read.operand.size * share),))
        within = read.offset % period
        return StridedRead(operand, strides, int((read.offset - within) * share) + within)

    shape = tuple(int(size * share) if place == number else size for place, size in enumerate(work.shape))
    return work.replace(shape=shape, reads=tuple(map(shrunk, work.reads, axis.periods)))
