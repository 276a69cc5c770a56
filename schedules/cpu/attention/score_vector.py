"""Attention's score and mask on a vector of neighbouring queries, or of neighbouring keys."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from tvm import tirx

from tilescout.intrinsics.cpu.elementary import CpuEmitter, to_working_type
from tilescout.ir.builder import Index, both
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Load
from tilescout.ir.vectors import convert, shuffle, splat
from tilescout.ops.attention.key_range import clamp
from tilescout.ops.attention.scores import ScoreSite
from tilescout.ops.attention.scoring import Lookup, affine
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.writer import Array, Writer, index


@dataclass(frozen=True, kw_only=True)
class ScoreVector(ScoreSite):
    writer: Writer
    arrays: Mapping[str, Array]

    @classmethod
    def along(
        cls,
        axis: Load,
        lanes: int,
        origin: Mapping[Load, Index],
        work: Attention,
        writer: Writer,
        arrays: Mapping[str, Array],
    ) -> "ScoreVector":
        def element(name: str, offset: Index) -> Value:
            return to_working_type(arrays[name].load(convert(index(offset), "int64")), arrays[name].dtype)

        emitter = CpuEmitter(lambda name, value: writer.variable(name, value).value, writer.let)
        return cls(work, emitter, element, origin, {axis: tirx.Ramp(0, 1, lanes)}, lanes, writer=writer, arrays=arrays)

    def look_up(self, lookup: Lookup) -> Value:
        """Lanes past the last query or key may lie outside the operand."""
        writer, array, lanes, last = self.writer, self.arrays[lookup.operand.name], self.lanes, lookup.operand.size - 1
        [axis] = self.steps
        first_lane = ScoreSite(self.work, self.emitter, self.element, self.origin)
        if axis not in self.work.scoring.positions(lookup.offset):
            return splat(first_lane.look_up(lookup), lanes)

        def offset(lane: Index) -> Index:
            site = dataclasses.replace(first_lane, origin={**self.origin, axis: self.origin[axis] + lane})
            return writer.let("offset", convert(site.lower(lookup.offset), "int64"))

        values, start = writer.variable("values", array.zeros(lanes)), offset(0)
        step = (affine(lookup.offset) or {}).get(axis, 0)
        lowest, highest = sorted((0, step * (lanes - 1)))
        for inside in writer.cases(both(step != 0, start + lowest >= 0, start + highest <= last)):
            if inside and abs(step) == 1:
                run = array.load(start + lowest, lanes)
                values.set(run if step == 1 else shuffle([run], range(lanes)[::-1]))
            else:
                offsets = [start + lane * step if inside else clamp(offset(lane), last) for lane in range(lanes)]
                values.set(shuffle([array.load(each) for each in offsets], range(lanes)))
        return to_working_type(values.value, array.dtype)
