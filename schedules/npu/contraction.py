"""One GEMM and its epilogue: what matmul and convolution have in common."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilescout.backends.npu.keys import STREAMED
from tilescout.backends.npu.model.arrays import always, choose, larger, smaller
from tilescout.backends.npu.model.costs import cost
from tilescout.backends.npu.model.pipeline import Pipeline
from tilescout.backends.npu.model.statements import statements
from tilescout.backends.npu.model.tasks import CoreProgram, GridPass, TaskLoop
from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, Ranges
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import BLOCK_FLOATS, TYPES, numpy_type
from tilescout.ops.contraction import Contraction
from tilescout.schedules.npu.blocking import NpuBlocking, tiles_of
from tilescout.schedules.npu.family import NpuFamily, clipped
from tilescout.schedules.npu.outline import GemmOutline, Store
from tilescout.schedules.npu.ranking import fastest_knobs
from tilescout.schedules.npu.stages import GemmShape, GemmView, Stages
from tilescout.schedules.npu.tiling import map_to_cores, tile

ContractionT = TypeVar("ContractionT", bound=Contraction)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
# A shorter part of k would cost more to add up than to multiply.
_LEAST_TILES_IN_A_PART = 8
_SUM_BYTES = 4
_SETTING = ("input_in", "weight_in", "out_in", "sharding", "k_split")
# What blocks that are chosen by hand go with, unless these are given too.
_BY_HAND = {"multicast": 1, "k_split": 1}


class ContractionFamily(NpuFamily[ContractionT], Generic[ContractionT]):
    @abstractmethod
    def view(self, work: ContractionT, target: Npu) -> GemmView: ...

    def stages(self, work: ContractionT, plan: NpuBlocking) -> Stages:
        return Stages(work)

    def layout_pass(self, work: ContractionT, plan: NpuBlocking, home: str) -> GridPass | None:
        """The pass that `stages` puts before the GEMM, for an input that lives in `home`."""
        return None

    def shapes(self, work: ContractionT, target: Npu) -> list[GemmShape]:
        return [self.view(work, target).shape] * work.products

    def plans(self, work: ContractionT, target: Npu, knobs: Knobs) -> list[NpuBlocking]:
        unit, shape, split = target.unit(npu.unit_type(work)), self.view(work, target).shape, knobs["k_split"]
        part = choose(split > 1, ceil_div(tiles_of(shape, unit).k, split) * unit.k, shape.k)
        shape = GemmShape(shape.batches * split, shape.m, shape.n, part)
        return [NpuBlocking.of(target, unit, shape, clipped(knobs, tiles_of(shape, unit)))] * work.products

    def knobs(self, work: ContractionT, target: Npu) -> Ranges:
        ranges = super().knobs(work, target)
        tiles = tiles_of(self.view(work, target).shape, target.unit(npu.unit_type(work)))
        most = max(1, min(target.cores, tiles.k // _LEAST_TILES_IN_A_PART))
        return ranges | {
            "m_block": _with_even_shares(ranges["m_block"], tiles.m),
            "n_block": _with_even_shares(ranges["n_block"], tiles.n),
            "epilogue": ["fused"] if work.stores_accumulator else ["fused", "separate"],
            "k_split": [each for each in _SPLITS if each <= most],
        }

    def resident(self, work: ContractionT, target: Npu, knobs: Knobs) -> dict[str, float]:
        width = TYPES[npu.unit_type(work)].bytes
        activations, weights = work.inputs[:2]
        sizes = {
            "input_in": (activations.name, activations.size * width),
            "weight_in": (weights.name, weights.size * width),
            "out_in": ("out", work.output.bytes),
        }
        found = dict(entry for knob, entry in sizes.items() if knobs[knob] == "l1")
        # Partial sums stay in the cores that made them until they are added up, and the totals until the epilogue.
        for name in work.sum_stages if always(knobs["k_split"] > 1) else ():
            found[f"{name}_parts"] = knobs["k_split"] * work.output.size * _SUM_BYTES
            found |= {} if work.stores_accumulator else {name: work.output.size * _SUM_BYTES}
        return found

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (families live as long as the process)
    def guess(self, work: ContractionT, target: Npu, held: tuple[tuple[str, Any], ...] = ()) -> Knobs:
        ranges = self.knobs(work, target) | {name: [value] for name, value in held}
        return fastest_knobs(ranges, _Pricing(self, work, target))

    def complete(self, work: ContractionT, target: Npu, given: Knobs) -> Knobs | None:
        """The search holds what is given of the operands' places and the grid's division. Other knobs change only
        themselves, unless that overflows a memory.
        """
        if given.keys() >= {"m_block", "n_block", "k_block"}:
            given = _BY_HAND | given
        if given.keys() == self.knobs(work, target).keys():
            return given
        held = tuple(sorted((name, value) for name, value in given.items() if name in _SETTING))
        knobs = self.guess(work, target, held) | given
        return knobs if _Pricing(self, work, target).fits(knobs) else super().complete(work, target, given)

    def estimate(self, work: ContractionT, target: Npu, knobs: Knobs) -> float:
        return target.seconds(_Pricing(self, work, target).cycles(knobs))

    def write(self, work: ContractionT, target: Npu, knobs: Knobs) -> Any:
        plan = self.plans(work, target, knobs)[0]
        return self.write_plan(work, plan, list(self.resident(work, target, knobs)), knobs["epilogue"] == "fused")

    def write_plan(
        self, work: ContractionT, plan: NpuBlocking, resident: list[str], fused: bool = True, bfp_out: bool = False
    ) -> Any:
        stages, types = self.stages(work, plan), npu.instruction_for(work, plan.target).types
        view = self.view(work, plan.target)
        split = plan.shape.batches > view.shape.batches
        # A gate's products are two GEMMs, and the epilogue follows the second.
        for name in work.sum_stages:
            if split:
                stages.as_split_gemm(name, view, plan.shape, plan.padded, types, work.zero_point)
            else:
                stages.as_gemm(name, view, plan.padded, types, work.zero_point)
        if fused and not split and "epilogue" in stages:
            stages.fuse_consumer(f"{work.sum_stages[-1]}_out", "epilogue")
        schedule = stages.schedule(**{npu.RESIDENT: resident})
        for name in work.sum_stages:
            tiled = tile(schedule, name, plan, work)
            map_to_cores(schedule, tiled.outer[:3])
        if bfp_out and plan.unit.dtype in BLOCK_FLOATS:
            schedule.annotate(tiled.store, npu.FORMAT, plan.unit.dtype)
        return schedule


def grid_pass(cores: Any, read: dict[str, Any], written: dict[str, Any], **work: Any) -> GridPass:
    """`read` and `written` are bytes by home."""
    nothing, work = {"dram": 0.0, "l1": 0.0}, {"operations": 0, "functions": 0} | work
    return GridPass(name="pass", cores=cores, read=nothing | read, written=nothing | written, **work)


@dataclass(frozen=True)
class _Pricing:
    """What the ranking asks about a family's schedules, answered from their outlines. Edges count as masked."""

    family: ContractionFamily[Any]
    work: Contraction
    target: Npu

    def plan(self, knobs: Knobs) -> NpuBlocking:
        return self.family.plans(self.work, self.target, knobs)[0]

    def fits(self, knobs: Knobs) -> Any:
        needed = self.family.memory(self.work, self.target, knobs)
        return math.prod(size <= getattr(self.target, f"{name}_bytes") for name, size in needed.items()) > 0

    def least_cycles(self, knobs: Knobs) -> Any:
        """The busiest core's arithmetic, or DRAM's traffic with multicast and the better stationary operand."""
        plan, target = self.plan(knobs), self.target
        (batches, rows, columns), tiles, shape = plan.waves, plan.tiles, plan.shape
        calls = batches * smaller(rows * plan.m_block, tiles.m) * smaller(columns * plan.n_block, tiles.n) * tiles.k
        layout = self.family.layout_pass(self.work, plan, knobs["input_in"])
        a, b = shape.m * (_home_after(layout, knobs) == "dram"), shape.n * (knobs["weight_in"] == "dram")
        read = shape.batches * shape.k * TYPES[plan.unit.dtype].bytes * smaller(a + b * rows, a * columns + b)
        # A systolic array streams only the real part of a ragged tile.
        side = STREAMED.get(plan.unit.dataflow)
        multiply = calls * plan.unit.call_cycles * (getattr(shape, side) / getattr(plan.padded, side) if side else 1)
        written = self.work.output.bytes * (knobs["out_in"] == "dram") * (knobs["k_split"] == 1)
        efficiency = max(target.read_efficiency, target.own_read_efficiency)
        dram = self.work.products * read / efficiency + written / target.write_efficiency
        gemms = larger(self.work.products * multiply, dram / target.dram_bytes_per_cycle)
        return target.launch_cycles + gemms + (cost(layout, 1, target).cycles if layout else 0)

    def rough_cycles(self, knobs: Knobs) -> Any:
        return self.target.launch_cycles + sum(
            cost(each, 1, self.target).cycles if isinstance(each, GridPass) else each.rough_cycles()
            for each in self._phases(knobs)
        )

    def cycles(self, knobs: Knobs) -> float:
        phases = [TaskLoop(1, [each]) if isinstance(each, GridPass) else each.phase() for each in self._phases(knobs)]
        return Pipeline(CoreProgram(phases, {}), self.target).cycles

    def _phases(self, knobs: Knobs) -> Iterator[GridPass | GemmOutline]:
        work, plan, cores, size = self.work, self.plan(knobs), self.target.cores, self.work.output.size
        if layout := self.family.layout_pass(work, plan, knobs["input_in"]):
            yield layout
        homes, split = (_home_after(layout, knobs), knobs["weight_in"]), knobs["k_split"]
        last = dataclasses.replace(_final_store(work), home=knobs["out_in"])
        sums_home, sums = "l1" if always(split > 1) else "dram", size * _SUM_BYTES
        fused = sums_home == "dram" and knobs["epilogue"] == "fused"
        for name in work.sum_stages:
            final = fused and name == work.sum_stages[-1]
            yield GemmOutline(plan, *homes, last if final else Store(sums_home, _SUM_BYTES))
            if sums_home == "l1":
                written = {last.home if work.stores_accumulator else "l1": sums}
                yield grid_pass(cores, {"l1": split * sums}, written, operations=split * size)
        if not fused and not work.stores_accumulator:
            read = {"dram": sum(each.operand.bytes for each in work.epilogue.operands), "l1": 0}
            read[sums_home] += work.products * sums
            arithmetic = {"operations": size * last.operations, "functions": size * last.functions}
            yield grid_pass(cores, read, {last.home: work.output.bytes}, **arithmetic)


def _home_after(layout: GridPass | None, knobs: Knobs) -> str:
    """Where the GEMM finds its first operand."""
    return knobs["input_in"] if layout is None else "l1" if always(layout.written["dram"] == 0) else "dram"


@functools.lru_cache(maxsize=1024)
def _final_store(work: Contraction) -> Store:
    width = numpy_type(work.out_dtype).itemsize
    if work.stores_accumulator:
        return Store("dram", width)
    epilogue, operands = statements(work.definition())[-1], [each.operand for each in work.epilogue.operands]
    loads = [("mn" if each.size == work.output.size else "n", each.bytes / each.size) for each in operands]
    # A gate's first product waits in DRAM.
    return Store(
        "dram", width, epilogue.operations, epilogue.functions, loads + [("mn", _SUM_BYTES)] * (work.products - 1)
    )


def _with_even_shares(sizes: Any, tiles: int) -> list[int]:
    """Also the smallest block for each number of blocks, so that a larger grid has every size that a smaller has."""
    return sorted({*sizes, *(ceil_div(tiles, ceil_div(tiles, size)) for size in range(1, max(sizes) + 1))})
