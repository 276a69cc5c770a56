"""How one batched GEMM is cut into blocks and sharded over the cores. Sizes are in tiles unless they say bytes.

Any knob but `order` and `edges` may be an array, with an element for each of many blockings.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.backends.npu.keys import Unit
from tilescout.backends.npu.model.arrays import choose, rounded_up
from tilescout.backends.npu.model.tasks import feed
from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.schedules.npu.stages import GemmShape


@dataclass(frozen=True, kw_only=True)
class NpuBlocking:
    target: Npu
    unit: Unit
    shape: GemmShape
    m_block: int
    n_block: int
    k_block: int
    # Which block is stationary in a core: "output", "weight" or "input".
    order: str = "output"
    depth: int = 2
    out_depth: int = 1
    sharding: str = "block"
    multicast: int = 1
    # Where a block's partial sums wait between blocks of k: "accumulator" or "l1".
    sums: str = "accumulator"
    edges: str = "mask"
    # With partial sums in L1, the sub-block that is in the accumulator at once. The largest that fits, unless given.
    given_sub_block: tuple[int, int] | None = None
    # The blocks along m and n that each core takes. As few as the grid allows, unless given.
    given_waves: tuple[int, int] | None = None
    # The slots for b, if not `depth`.
    given_weight_depth: int | None = None
    # If a is gathered from an image in L1 and then made into tiles, the elements in each contiguous piece.
    gather: int = 0

    @classmethod
    def of(cls, target: Npu, unit: Unit, shape: GemmShape, knobs: Knobs) -> "NpuBlocking":
        own = {name: value for name, value in knobs.items() if name in cls.__dataclass_fields__}
        return cls(target=target, unit=unit, shape=shape, **own)

    @functools.cached_property
    def tiles(self) -> GemmShape:
        return tiles_of(self.shape, self.unit)

    @functools.cached_property
    def blocks(self) -> GemmShape:
        return _divided(self.tiles, self.m_block, self.n_block, self.k_block)

    @functools.cached_property
    def padded(self) -> GemmShape:
        """In elements. Masks stop at the last tile that holds anything; padding fills whole blocks."""
        tiles, unit, blocks = self.tiles, self.unit, self.blocks
        if self.edges == "pad":
            tiles = GemmShape(tiles.batches, blocks.m * self.m_block, blocks.n * self.n_block, blocks.k * self.k_block)
        return GemmShape(tiles.batches, tiles.m * unit.m, tiles.n * unit.n, tiles.k * unit.k)

    @functools.cached_property
    def waves(self) -> tuple[int, int, int]:
        """Along the batch, m and n. The batch takes the cores that m and n leave."""
        target, blocks = self.target, self.blocks
        tall, wide = self.sharding == "height", self.sharding == "width"
        rows = choose(tall, target.cores, choose(wide, 1, target.rows))
        columns = choose(wide, target.cores, choose(tall, 1, target.columns))
        m, n = self.given_waves or (ceil_div(blocks.m, rows), ceil_div(blocks.n, columns))
        return ceil_div(blocks.batches, target.cores // (ceil_div(blocks.m, m) * ceil_div(blocks.n, n))), m, n

    @functools.cached_property
    def cores(self) -> tuple[int, int, int]:
        blocks, waves = self.blocks, self.waves
        return ceil_div(blocks.batches, waves[0]), ceil_div(blocks.m, waves[1]), ceil_div(blocks.n, waves[2])

    @functools.cached_property
    def sums_in_l1(self) -> bool:
        return self.sums == "l1"

    @functools.cached_property
    def sub_block(self) -> tuple[int, int]:
        room = self.target.accumulator_bytes // self.accumulator_tile_bytes
        sides = self.given_sub_block or _sub_blocks(self.m_block, self.n_block, room, self.unit.dataflow == "ws")
        return choose(self.sums_in_l1, sides[0], self.m_block), choose(self.sums_in_l1, sides[1], self.n_block)

    @property
    def reused(self) -> tuple[int, int]:
        """The tiles that the innermost loop over k comes back to."""
        return (1, 1) if self.unit.dataflow == "os" else self.sub_block

    @property
    def fold(self) -> int:
        """The tiles that stream through a systolic array between two fills."""
        return {"ws": self.sub_block[0], "is": self.sub_block[1]}.get(self.unit.dataflow, self.k_block)

    @property
    def accumulator_tile_bytes(self) -> int:
        return self.unit.m * self.unit.n * self.target.sum_bytes

    @property
    def step_bytes(self) -> tuple[float, float]:
        """Of a and of b, for one block of k."""
        length = self.k_block * self.unit.k * TYPES[self.unit.dtype].bytes
        return self.m_block * self.unit.m * length, self.n_block * self.unit.n * length

    @property
    def operand_bytes(self) -> tuple[float, float]:
        """The L1 that a and b take. A stationary operand is held along all of k, once."""
        whole = self.padded.k / (self.k_block * self.unit.k)
        a, b = self.step_bytes
        # Gathered rows have a second buffer, of one slot, for their tiles.
        a_slots = whole * (1 + bool(self.gather)) if self.order == "input" else self.depth + bool(self.gather)
        return a * a_slots, b * (whole if self.order == "weight" else self.depth)

    @property
    def partial_sum_bytes(self) -> int:
        return self.out_depth * self.m_block * self.n_block * self.accumulator_tile_bytes

    @property
    def l1_bytes(self) -> int:
        return rounded_up(sum(self.operand_bytes)) + self.partial_sum_bytes * self.sums_in_l1

    @property
    def accumulator_bytes(self) -> int:
        return choose(self.sums_in_l1, self.accumulator_tile_bytes * math.prod(self.reused), self.partial_sum_bytes)

    @property
    def staged_bytes(self) -> dict[str, int]:
        """The room that it takes in L0A, L0B and the unified buffer, on a machine that has them."""
        unit, width = self.unit, TYPES[self.unit.dtype].bytes
        room = feed(self.target, unit.m * unit.k * width, unit.k * unit.n * width, *self.reused).get("staged_room", {})
        if self.target.unified_buffer_bytes:
            room["unified_buffer"] = self.m_block * self.n_block * self.accumulator_tile_bytes
        return {name: rounded_up(size) for name, size in room.items()}

    def rough_cycles(self, a_in_dram: bool = True, b_in_dram: bool = True) -> dict[str, float]:
        """Each resource's busy time, for defaults and the cost model. Reported times come from the program instead."""
        target, unit, (_, rows, columns) = self.target, self.unit, self.cores
        steps = math.prod(self.waves) * self.blocks.k
        calls = steps * self.m_block * self.n_block * self.k_block
        a, b = self.step_bytes
        feed = (a / self.m_block + b / self.n_block) / self.k_block / 2 * (1 + 1 / max(self.sub_block))
        drain = (self.sums == "l1") * self.accumulator_tile_bytes / self.k_block / target.accumulator_bytes_per_cycle
        a *= steps / (self.waves[2] if self.order == "input" else 1)
        b *= steps / (self.waves[1] if self.order == "weight" else 1)
        shared = (columns, rows) if self.multicast else (1, 1)
        reads = math.prod(self.cores) * (a * a_in_dram / shared[0] + b * b_in_dram / shared[1])
        hops = min(max(shared), target.rows + target.columns)
        # The cycles for a byte to reach the first core. A multicast then sends it again.
        link = 1 / target.noc_bytes_per_cycle
        fetch = link + target.request_cycles / (unit.m * unit.k * TYPES[unit.dtype].bytes)
        return {
            "compute": calls * (unit.call_cycles + unit.fill_cycles / self.fold),
            "l1": calls * (feed / target.l1_bytes_per_cycle + drain),
            "dram": reads / (target.dram_bytes_per_cycle * target.read_efficiency),
            "noc": max(a * (fetch + link * (shared[0] > 1)), b * (fetch + link * (shared[1] > 1))),
            "latency": steps * (target.dram_latency_cycles * (a_in_dram or b_in_dram) + target.hop_cycles * hops),
        }


def tiles_of(shape: GemmShape, unit: Unit) -> GemmShape:
    return _divided(shape, unit.m, unit.n, unit.k)


def _divided(shape: GemmShape, m: int, n: int, k: int) -> GemmShape:
    return GemmShape(shape.batches, ceil_div(shape.m, m), ceil_div(shape.n, n), ceil_div(shape.k, k))


def _sub_blocks(rows: Any, columns: Any, room: int, tall: bool) -> tuple[Any, Any]:
    if not isinstance(rows, np.ndarray):
        return _largest_sub_block(rows, columns, room, tall)
    stride = int(columns.max(initial=0)) + 1
    counts = np.bincount(pairs := rows * stride + columns)
    sides = np.zeros((2, len(counts)), int)
    for pair in np.flatnonzero(counts).tolist():
        sides[:, pair] = _largest_sub_block(*divmod(pair, stride), room, tall)
    return sides[0, pairs], sides[1, pairs]


@functools.cache
def _largest_sub_block(rows: int, columns: int, room: int, tall: bool) -> tuple[int, int]:
    """A long, thin one reuses an operand most. A weight-stationary array wants the length along m."""
    sub_blocks = [
        (height, width)
        for height in range(1, rows + 1)
        for width in range(1, min(columns, room // height) + 1)
        if rows % height == 0 and columns % width == 0
    ]
    return max(sub_blocks, key=lambda sides: (sides[0] if tall else max(sides), math.prod(sides)))
