"""What the knobs of attention on the wgmma pipeline imply: sizes, limits and an estimate."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from tilescout.backends.cuda.target import Cuda
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import ceil_div, round_up, smaller
from tilescout.ir.sizes import highest
from tilescout.ops import Attention
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.attention.scoring import HEAD, PRODUCT, QUERY
from tilescout.schedules.cuda.sm90.pipeline import (
    BARRIER_BYTES,
    MOST_COLUMNS_FOR_THREE,
    MULTIPLY_ADDS,
    REGISTERS,
    Warpgroups,
    tile_bytes,
)
from tilescout.schedules.cuda.sm90.store import OutputMatrices

# A consumer's registers for the softmax's state, addresses and counters.
_SPARE_REGISTERS = 30
# The scores that one multiprocessor puts through the softmax in a clock.
_SCORES = 15


def query_rows(work: Attention) -> int:
    """Heads that share their keys are one run of rows, if they are adjacent and all rows see the same keys."""
    placed = work.scoring.positions(work.score, work.shown) & {HEAD, QUERY}
    apart = work.mask or placed or (highest(work.q_len) > 1 and (work.causal or work.layout == "blhd"))
    return work.q_len if apart else work.group * work.q_len


def output_of(work: Attention) -> OutputMatrices:
    rows = query_rows(work)
    interleaved = work.heads if work.layout == "blhd" and highest(work.q_len) > 1 else 1
    batches = work.batch * work.heads * work.q_len // rows
    return OutputMatrices("out", work.out_dtype, batches, rows, work.v_dim, interleaved)


@dataclass(frozen=True)
class AttentionBlocking:
    work: Attention
    target: Cuda
    # Each has 64 queries.
    consumers: int
    keys: int
    stages: int
    query_stages: int
    # Ping-pong: one consumer has the tensor cores while the others do their softmax.
    turns: int
    # "steps": a consumer's softmax overlaps its own P @ V of the step before. "tiles": so does the first softmax of
    # each tile, with the last P @ V of the tile before.
    overlap: str
    # The accumulator is rescaled only when a row max has grown by much.
    lazy: int
    # "once": a block for each tile of queries. "persistent": blocks stay and take tile after tile.
    # "paired": they take a long causal tile and a short one together, which makes all pieces of work equal.
    schedule: str
    store: str

    @cached_property
    def result(self) -> OutputMatrices:
        return output_of(self.work)

    @cached_property
    def causal(self) -> bool:
        return self.work.causal and highest(self.work.q_len) > 1

    @cached_property
    def queries(self) -> int:
        return self.consumers * wgmma.ROWS

    @cached_property
    def columns(self) -> int:
        return round_up(self.work.v_dim, 16)

    @cached_property
    def tiles(self) -> int:
        """In one head."""
        return ceil_div(self.result.rows, self.queries)

    @cached_property
    def items(self) -> int:
        return self.result.batches * ceil_div(self.tiles, 2 if self.schedule == "paired" else 1)

    @cached_property
    def blocks(self) -> int:
        return self.items if self.schedule == "once" else smaller(self.items, self.target.multiprocessors)

    @cached_property
    def threads(self) -> int:
        return Warpgroups.threads(self.consumers, lending=True)

    @cached_property
    def pipeline_bytes(self) -> int:
        cached = tile_bytes(self.keys, self.work.dim) + tile_bytes(self.keys, self.work.v_dim)
        return self.query_stages * tile_bytes(self.queries, self.work.dim) + self.stages * cached + BARRIER_BYTES

    @cached_property
    def buffers(self) -> int:
        room = self.target.shared_bytes - self.pipeline_bytes
        fitting = output_of(self.work).staging_buffers(room, self.consumers, self.columns)
        return fitting if self.store == "tma" else 0

    @cached_property
    def shared_bytes(self) -> int:
        return self.pipeline_bytes + self.buffers * output_of(self.work).staging_bytes(self.consumers, self.columns)

    @cached_property
    def registers(self) -> int:
        probabilities = self.keys // 4 if self.overlap != "none" else self.keys // 16
        loaded = 16 * bool(self.work.mask or self.work.scoring.lookups or self.work.score != PRODUCT)
        return self.columns // 2 + self.keys // 2 + probabilities + _SPARE_REGISTERS + loaded

    def problem(self) -> str | None:
        """Why these knobs cannot work together."""
        if self.registers > REGISTERS[self.consumers][1]:
            return f"{self.keys} keys at a time need {self.registers} registers a thread, which is too many."
        if self.consumers == 3 and max(self.keys, self.columns) > MOST_COLUMNS_FOR_THREE:
            return f"with three consumers, one wgmma has registers for {MOST_COLUMNS_FOR_THREE} columns at most."
        if self.shared_bytes > self.target.shared_bytes:
            return f"the stages need {self.shared_bytes:,} bytes of shared memory, which is too much."
        if self.turns and self.consumers == 1:
            return "ping-pong (turns=1) needs several consumers."
        if (self.query_stages > 1 or self.overlap == "tiles") and self.schedule == "once":
            return "with schedule=once a block has only one tile of queries."
        return None

    @cached_property
    def _steps(self) -> list[int]:
        """Of each tile, under a mask of positions."""
        keys, q_len = KeyRange(self.work, self.work.kv_len), self.work.q_len
        tiles = [(row, min(row + self.queries, q_len) - 1) for row in range(0, q_len, self.queries)]
        counts = [keys.end_seen(last, keys.end(last)) - keys.first_seen(first) for first, last in tiles]
        return [max(1, ceil_div(count, self.keys)) for count in counts]

    def figures(self) -> dict[str, float]:
        """Relative to the machine. The constants are clocks, rounded from a fit to timings on an H100 and an H200."""
        work, multiprocessors = self.work, self.target.multiprocessors
        features = round_up(work.dim, wgmma.DEPTH) + self.columns
        # Clocks for one step over keys. More consumers hide more of the softmax behind the products.
        scores = self.queries * self.keys
        times = (
            scores * features / MULTIPLY_ADDS,
            scores / _SCORES * (1.5 if work.mask or work.score != PRODUCT else 1),
        )
        step = max(times) + 1.35 * min(times) / self.consumers + 430
        shortest = max(1, work.kv_len - work.q_len + self.queries) if self.causal else work.kv_len
        ends = [min(work.kv_len, keys) for keys in (shortest, work.kv_len)]
        overhead = 3200 if self.schedule == "once" else 900 if self.query_stages == 1 else 100
        least, most = (ceil_div(keys, self.keys) * step + overhead for keys in ends)
        mean = (least + most) / 2
        if work.shown:
            mean, most = (measure(self._steps) * step + overhead for measure in (statistics.fmean, max))
        waves = ceil_div(self.items, multiprocessors)
        if self.schedule == "paired":
            clocks = waves * min(2, self.tiles) * mean
        else:
            # Tiles of unequal length leave some multiprocessors waiting at the end.
            clocks = max(most, waves * mean + (most - mean) * (waves > 1))
        return {
            "estimated_efficiency": work.flops / 2 / (MULTIPLY_ADDS * multiprocessors) / clocks,
            "waves": self.items / multiprocessors,
            "wave_fill": self.items / (waves * multiprocessors),
            "shared_used": self.shared_bytes / self.target.shared_bytes,
            "registers_used": self.registers / REGISTERS[self.consumers][1],
            "softmax_share": times[1] / times[0],
        }
