"""What happens to a vector of accumulators between the registers and the output."""

from collections.abc import Sequence

from tilescout.intrinsics.cpu.elementary import CpuEmitter, to_working_type
from tilescout.intrinsics.cpu.vector import narrow
from tilescout.ir.builder import Index
from tilescout.ir.vectors import PrimExpr, lanes_of, shuffle, splat
from tilescout.ops.contraction import Contraction
from tilescout.ops.epilogue import ACCUMULATORS
from tilescout.schedules.cpu.writer import Array, Writer


class CpuEpilogue:
    """Evaluates the workload's epilogue, and stores. `arrays` has the workload's operands by name."""

    def __init__(self, writer: Writer, work: Contraction, arrays: dict[str, Array]) -> None:
        self._writer, self._work, self._arrays = writer, work, arrays
        self._operands = {each.name: each for each in work.epilogue.operands}
        self._emitter = CpuEmitter(lambda name, value: writer.variable(name, value).value, writer.let)
        self.out = arrays["out"]

    def store_channels(self, accumulator: PrimExpr, offset: Index, channel: Index, valid: int | None = None) -> None:
        """For a vector that runs along the output channels."""
        self.store_products([accumulator], offset, channel, valid)

    def store_products(self, sums: Sequence[PrimExpr], offset: Index, channel: Index, valid: int | None) -> None:
        """The same, with a vector of each product."""
        axis = self._work.channel_axis
        self._store(sums, offset, channel, valid, range(axis, axis + 1))

    def store_pixels(self, accumulator: PrimExpr, offset: Index, channel: Index, valid: int | None = None) -> None:
        """For a vector within one output channel."""
        axes = range(self._work.channel_axis + 1, len(self._work.output.shape))
        self._store([accumulator], offset, channel, valid, axes)

    def _store(self, sums: Sequence[PrimExpr], offset: Index, channel: Index, valid: int | None, axes: range) -> None:
        work, lanes = self._work, lanes_of(sums[0])

        def load(name: str) -> PrimExpr:
            if name in ACCUMULATORS:
                return sums[ACCUMULATORS.index(name)]
            return to_working_type(self._load(name, offset, channel, lanes, valid, axes), self._arrays[name].dtype)

        value = self._emitter.lower(work.epilogue.expression, load, lanes)
        self.out.store(offset, narrow(self._writer.let, value, work.out_dtype), valid)

    def _load(self, name: str, offset: Index, channel: Index, lanes: int, valid: int | None, axes: range) -> PrimExpr:
        """An operand's values for a vector that runs over these axes of the output."""
        array, operand, channel_axis = self._arrays[name], self._operands[name], self._work.channel_axis
        if operand.like_output:
            return array.load(offset, lanes, valid)
        if operand.only_along(channel_axis):
            return array.load(channel, lanes, valid) if channel_axis in axes else splat(array.load(channel), lanes)
        start, step = self._writer.let("start", operand.offset(offset)), operand.step(axes)
        if step == 0 or lanes == 1:
            return splat(array.load(start), lanes)
        if step == 1:
            return array.load(start, lanes, valid)
        # Lanes past the valid ones repeat the last.
        picks = [min(lane, (valid or lanes) - 1) for lane in range(lanes)]
        offsets = [operand.offset(offset + pick) if step is None else start + pick * step for pick in picks]
        return shuffle([array.load(each) for each in offsets], range(lanes))
