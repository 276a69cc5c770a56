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

# With lazy rescaling, the row max may trail the true one by this power of two. float16 is as precise at 2**8 as at 1.
_SLACK = 8.0
# Independent chains of maxima and sums in each row, to cover an instruction's latency.
_CHAINS = 2


class HopperSoftmax:
    def __init__(self, writer: KernelWriter, scale: float | None, lazy: bool) -> None:
        """A positive `scale` is folded into the exponent's multiply-add. Without one, scores are final already."""
        self._writer, self._scale, self._lazy = writer, scale, lazy
        self._row_max, self._row_sum, self._correction = (
            writer.registers(name, 2) for name in ("row_max", "row_sum", "correction")
        )
        self._max_grew = writer.variable("max_grew", 0)

    def restart(self) -> None:
        # Finite, so that a row that has seen no key yet gives probabilities of 0 and not NaN.
        self._row_max.fill(LOWEST_FLOAT32)
        self._row_sum.fill(0.0)

    def update(self, scores: Registers, first: bool) -> None:
        """Overwrite scores with probabilities. The accumulator is then to be passed to `rescale`."""
        writer = self._writer
        maxes = [self._new_max(scores, row) for row in (0, 1)]
        if self._lazy and not first:
            grew = tirx.any(*(maxes[row] > self._row_max[row] + self._slack() for row in (0, 1)))
            text = "{ .reg .pred p; setp.ne.b32 p, $x, 0; vote.sync.any.pred p, p, -1; selp.b32 $result, 1, 0, p; }"
            self._max_grew.set(ptx.value(text, "int32", volatile=True, x=select(grew, 1, 0)))
            maxes = [select(self._max_grew.value != 0, maxes[row], self._row_max[row]) for row in (0, 1)]
        for row in (0, 1):
            row_max = writer.let("new_max", maxes[row])
            self._correction[row] = exp2((self._row_max[row] - row_max) * (1.0 if self._scale else LOG2_E))
            self._row_max[row] = row_max
            sums = writer.registers("partial_sums", _CHAINS, fill=-0.0)
            for chain, index in self._row(scores, row):
                score = scores[index]
                scores[index] = exp2(
                    score * (self._scale * LOG2_E) - row_max if self._scale else (score - row_max) * LOG2_E
                )
                sums[chain] += scores[index]
            # Each lane keeps its own part of the row sum until the end.
            self._row_sum[row] = self._row_sum[row] * self._correction[row] + sum(sums[1:], sums[0])

    def narrow(self, scores: Registers, probabilities: Registers, dtype: str) -> None:
        """One wgmma's accumulators, packed in pairs, have the layout of the next one's A operand."""
        for pair in self._writer.unrolled("pair", len(probabilities)):
            probabilities[pair] = pack(scores.run(pair * 2, 2), dtype)

    def rescale(self, accumulator: Registers) -> None:
        with self._writer.when(self._max_grew.value != 0 if self._lazy else True):
            self.multiply(accumulator, self._correction)

    def normalisers(self, guarded: bool) -> Registers:
        """1 / row sum for each row. If `guarded`, 0 for a row that saw no key."""
        normalisers = self._writer.registers("normalisers", 2)
        for row in (0, 1):
            row_sum = across_lanes(self._writer.let, self._row_sum[row], operator.add, 4)
            normalisers[row] = select(
                not guarded or row_sum > 0.0, ptx.value("rcp.approx.ftz.f32 $result, $x;", "float32", x=row_sum), 0.0
            )
        return normalisers

    def multiply(self, accumulator: Registers, factors: Registers) -> None:
        for index in self._writer.unrolled("each", len(accumulator)):
            accumulator[index] *= factors[index // 2 % 2]

    def _slack(self) -> float:
        return _SLACK if self._scale else _SLACK * math.log(2)

    def _row(self, scores: Registers, row: int) -> Iterator[tuple[int, Index]]:
        for group in self._writer.unrolled("group", len(scores) // 4):
            for chain in range(_CHAINS):
                yield chain, group * 4 + (row * 2 + chain)

    def _new_max(self, scores: Registers, row: int) -> Any:
        """Including the row max so far. With a folded scale it is in powers of two."""
        maxes = self._writer.registers("partial_maxes", _CHAINS)
        for chain in range(_CHAINS):
            maxes[chain] = scores[row * 2 + chain]
        for group in self._writer.unrolled("group", len(scores) // 4 - 1):
            for chain in range(_CHAINS):
                maxes[chain] = maximum(maxes[chain], scores[group * 4 + (4 + row * 2 + chain)])
        row_max = across_lanes(self._writer.let, maximum(*maxes), maximum, 4)
        return self._writer.let(
            "row_max", maximum(self._row_max[row], row_max * (self._scale * LOG2_E) if self._scale else row_max)
        )
