"""Families again, with the product of one of the CPU's extensions. Each has the knobs of the family that it repeats."""

from dataclasses import replace
from typing import Any, ClassVar

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Ranges, register
from tilescout.ops import Attention, Conv2d, Matmul
from tilescout.schedules.cpu.attention.paired import PairedFused
from tilescout.schedules.cpu.conv.direct import CpuDirectConv
from tilescout.schedules.cpu.conv.pointwise import Pointwise
from tilescout.schedules.cpu.conv.transposed import Col2im
from tilescout.schedules.cpu.conv.winograd import share_of_direct
from tilescout.schedules.cpu.gemm.packed import PackedMatmul
from tilescout.schedules.cpu.gemm.stream import StreamMatmul


class Extended(Family[Any, Cpu]):
    """Comes before a family among a class's bases."""

    extension: ClassVar[str] = "bf16"

    def knobs(self, work: Any, target: Cpu) -> Ranges:
        found = target.extension_for(work.dtype)
        if found is None or found.name != self.extension:
            raise ScheduleError(f"it is for the types of the extension {self.extension}, on a CPU that has it.")
        if not isinstance(work, Attention) and work.weight_dtype not in found.dtypes:
            raise ScheduleError(f"it does not multiply by {work.weight_dtype}.")
        if isinstance(work, Matmul) and not work.layouts[0].is_row_major:
            raise ScheduleError("it needs an a that runs along k.")
        return super().knobs(work, _extended(target))  # type: ignore[safe-super]

    def default(self, work: Any, target: Cpu) -> Knobs:
        return super().default(work, _extended(target))

    def check(self, work: Any, target: Cpu, knobs: Knobs) -> None:
        super().check(work, _extended(target), knobs)

    def features(self, work: Any, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return super().features(work, _extended(target), knobs)

    def priority(self, work: Any, target: Cpu) -> float:
        return super().priority(work, target) * (1.1 if target.prefers_extension(work.dtype) else 0.9)

    def schedule(self, work: Any, target: Cpu, knobs: Knobs) -> Any:
        return super().schedule(work, _extended(target), knobs)  # type: ignore[safe-super]


def _extended(target: Cpu) -> Cpu:
    return replace(target, extended=True)


@register
class PackedBf16(Extended, PackedMatmul):
    name = "packed_bf16"


@register
class StreamBf16(Extended, StreamMatmul):
    name = "stream_bf16"

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        if not work.const_b:
            raise ScheduleError("it needs const_b=1, to lay neighbours along k side by side.")
        return super().knobs(work, target)


@register
class DirectBf16(Extended, CpuDirectConv):
    name = "direct_bf16"

    def priority(self, work: Conv2d, target: Cpu) -> float:
        # At twice the rate of float32, it comes before a Winograd that saves less than half.
        ahead = target.prefers_extension(work.dtype) and share_of_direct(work, target) > 0.5
        return 3.2 if ahead else super().priority(work, target)


@register
class PointwiseBf16(Extended, Pointwise):
    name = "pointwise_bf16"


@register
class SharesBf16(Extended, Col2im):
    name = "shares_bf16"


@register
class FusedBf16(Extended, PairedFused):
    name = "fused_bf16"


@register
class PackedI8mm(Extended, PackedMatmul):
    name, extension = "packed_i8mm", "i8mm"


@register
class DirectI8mm(Extended, CpuDirectConv):
    name, extension = "direct_i8mm", "i8mm"
