"""Online softmax over wgmma's scores. A lane holds parts of two rows, and four neighbouring lanes hold all of them."""

import math
import operator
from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tilescout.intrinsics import ptx
from tilescout.intrinsics.ptx.arithmetic import LOG2_E, across_lanes, exp2, maximum, pack
from tilescout.ir.builder import Index, Registers, select
from tilescout.ir.dtypes import LOWEST_FLOAT32
from tilescout.schedules.cuda.common.writer import KernelWriter

# Finite, so that a row that has seen no key yet gives weights of 0 and not NaN.
_LOWEST = LOWEST_FLOAT32
# A lazy peak may trail the true one by this power of two: float16 holds weights up to 2**8 as well as those up to 1.
_SLACK = 8.0
# Independent chains of maxima and sums in each row, to cover an instruction's latency.
_CHAINS = 2


class HopperSoftmax:
    def __init__(self, writer: KernelWriter, scale: float | None, lazy: bool) -> None:
        """A positive `scale` is folded into the exponent's multiply-add. Without one, scores are final already."""
        self._writer, self._scale, self._lazy = writer, scale, lazy
        self._peak, self._total, self._shrink = (writer.registers(name, 2) for name in ("peak", "total", "shrink"))
        self._moved = writer.variable("moved", 0)

    def restart(self) -> None:
        self._peak.fill(_LOWEST)
        self._total.fill(0.0)

    def weigh(self, scores: Registers, first: bool) -> None:
        """Turn scores into weights, in place. What was summed before them is then to be passed to `rescale`."""
        writer = self._writer
        peaks = [self._row_peak(scores, row) for row in (0, 1)]
        if self._lazy and not first:
            ahead = tirx.any(*(peaks[row] > self._peak[row] + self._slack() for row in (0, 1)))
            text = "{ .reg .pred p; setp.ne.b32 p, $x, 0; vote.sync.any.pred p, p, -1; selp.b32 $result, 1, 0, p; }"
            self._moved.set(ptx.value(text, "int32", volatile=True, x=select(ahead, 1, 0)))
            peaks = [select(self._moved.value != 0, peaks[row], self._peak[row]) for row in (0, 1)]
        for row in (0, 1):
            peak = writer.let("new_peak", peaks[row])
            self._shrink[row] = exp2((self._peak[row] - peak) * (1.0 if self._scale else LOG2_E))
            self._peak[row] = peak
            sums = writer.registers("row_sums", _CHAINS, fill=-0.0)
            for chain, place in self._row(scores, row):
                score = scores[place]
                scores[place] = exp2(score * (self._scale * LOG2_E) - peak if self._scale else (score - peak) * LOG2_E)
                sums[chain] += scores[place]
            # Each lane keeps its own part of the total until the end.
            self._total[row] = self._total[row] * self._shrink[row] + sum(sums[1:], sums[0])

    def narrow(self, scores: Registers, weights: Registers, dtype: str) -> None:
        """The sums of one wgmma, packed in pairs, are laid out as the left operand of the next."""
        for pair in self._writer.unrolled("pair", len(weights)):
            weights[pair] = pack(scores.run(pair * 2, 2), dtype)

    def rescale(self, mixed: Registers) -> None:
        with self._writer.when(self._moved.value != 0 if self._lazy else True):
            self.multiply(mixed, self._shrink)

    def factors(self) -> Registers:
        """What each row's sums are finally multiplied by: 0 if it saw no key."""
        factors = self._writer.registers("factors", 2)
        for row in (0, 1):
            total = across_lanes(self._writer.let, self._total[row], operator.add, 4)
            factors[row] = select(total > 0.0, ptx.value("rcp.approx.ftz.f32 $result, $x;", "float32", x=total), 0.0)
        return factors

    def multiply(self, mixed: Registers, factors: Registers) -> None:
        for place in self._writer.unrolled("each", len(mixed)):
            mixed[place] *= factors[place // 2 % 2]

    def _slack(self) -> float:
        return _SLACK if self._scale else _SLACK * math.log(2)

    def _row(self, scores: Registers, row: int) -> Iterator[tuple[int, Index]]:
        for group in self._writer.unrolled("group", len(scores) // 4):
            for chain in range(_CHAINS):
                yield chain, group * 4 + (row * 2 + chain)

    def _row_peak(self, scores: Registers, row: int) -> Any:
        """Including the peak so far. With a folded scale it is in powers of two."""
        peaks = self._writer.registers("row_peaks", _CHAINS)
        for chain in range(_CHAINS):
            peaks[chain] = scores[row * 2 + chain]
        for group in self._writer.unrolled("group", len(scores) // 4 - 1):
            for chain in range(_CHAINS):
                peaks[chain] = maximum(peaks[chain], scores[group * 4 + (4 + row * 2 + chain)])
        peak = across_lanes(self._writer.let, maximum(*peaks), maximum, 4)
        return self._writer.let(
            "row_peak", maximum(self._peak[row], peak * (self._scale * LOG2_E) if self._scale else peak)
        )
