"""How attention is cut into chunks and dealt to the cores. An index may be a number, an array or an expression."""

import functools
from dataclasses import dataclass, field

import numpy as np

from tilescout.backends.npu.keys import Unit
from tilescout.backends.npu.model.arrays import choose
from tilescout.backends.npu.target import Npu
from tilescout.ir.builder import Index, ceil_div, known, larger, round_up, smaller
from tilescout.ir.dtypes import TYPES, numpy_type
from tilescout.ops import Attention
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.attention.scoring import HEAD, KEY, QUERY, Lookup


@dataclass(frozen=True, kw_only=True)
class FlashPlan:
    """A plane is one sequence's head of keys. Its rows are its queries, each once for every head that shares the keys.

    A team of `sharers` cores takes a block of a plane's rows, `q_chunk` for each core, and reads each chunk of keys
    once for all of them. An item is a block against one of the `splits` parts of the keys that it sees.
    """

    work: Attention
    target: Npu
    q_chunk: int
    k_chunk: int
    sharers: int = 1
    splits: int = 1
    depth: int = 2
    # Whether a chunk goes by rows of tiles, so that the softmax of one runs beside the products of its neighbours.
    overlap: int = 1
    # Whether a core takes consecutive pairs of a light block and a heavy one, as tt-metal deals a causal kernel's.
    in_pairs: bool = False
    most_cores: int | None = None
    # The type in which an operand is stored and moved, if not its own.
    formats: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def unit(self) -> Unit:
        return self.target.unit(self.work.dtype)

    @property
    def rows(self) -> int:
        return self.work.group * self.work.q_len

    @property
    def planes(self) -> int:
        return self.work.batch * self.work.kv_heads

    @property
    def block_rows(self) -> int:
        return self.sharers * self.q_chunk

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block_rows)

    @property
    def items(self) -> int:
        return self.planes * self.blocks * self.splits

    @property
    def teams(self) -> int:
        return smaller((self.most_cores or self.target.cores) // self.sharers, self.items // self._hand)

    @property
    def strip(self) -> int:
        """The rows whose scores are held at once."""
        return choose(self.overlap, self.unit.m, self.q_chunk)

    @property
    def padded_dims(self) -> tuple[int, int]:
        return round_up(self.work.dim, self.unit.k), round_up(self.work.v_dim, self.unit.n)

    def sub_block(self, columns: Index) -> tuple[Index, Index]:
        """The tiles of a strip's product that are in the accumulator at once."""
        unit, target, width = self.unit, self.target, TYPES[self.work.dtype].bytes
        room = target.accumulator_bytes // (unit.m * unit.n * target.sum_bytes)
        # L0A and L0B hold two columns of a's tiles and two rows of b's.
        staged = (target.l0a_bytes / (2 * unit.m * unit.k * width), target.l0b_bytes / (2 * unit.k * unit.n * width))
        best = functools.partial(_sub_block, room, staged if target.l0a_bytes else None, unit.dataflow)
        sides = self.strip // unit.m, columns // unit.n
        return best(*sides) if known(*sides) else np.vectorize(best, [int, int])(*sides)

    def turns(self, team: Index) -> Index:
        """The number of items that a team takes."""
        whole, left = divmod(self.items // self._hand, self.teams)
        place = team if self.in_pairs else self._place(team, whole)
        return self._hand * (whole + smaller(larger(left - place, 0), 1) if left else whole)

    def item(self, team: Index, turn: Index) -> tuple[Index, Index, Index]:
        """Its plane, block and split. Later blocks see more keys, so they are dealt first, to and fro."""
        if not self.in_pairs:
            number = turn * self.teams + self._place(team, turn)
            part = number // self.splits
            return part % self.planes, self.blocks - 1 - part // self.planes, number % self.splits
        whole, left = divmod(self.items // self._hand, self.teams)
        number = (team * whole + smaller(team, left)) * self._hand + turn
        part = number // self.splits
        pair, heavy = part % self.blocks // 2, part % self.blocks % 2
        return part // self.blocks, pair + heavy * (self.blocks - 1 - 2 * pair), number % self.splits

    def key_chunks(self, block: Index, split: Index, length: Index) -> tuple[Index, Index]:
        """The first chunk of keys that an item reads, and how many. No query of the block sees any other."""
        first, count = key_chunks(self.work, self.block_rows, block, self.k_chunk, length)
        if self.splits == 1:
            return first, count
        start = count * split // self.splits
        return first + start, count * (split + 1) // self.splits - start

    def lookup_shape(self, lookup: Lookup) -> tuple[int, int]:
        """The rows and keys over which a chunk gathers one of the score's operands."""
        positions = self.work.scoring.positions(lookup.load)
        return self.q_chunk if positions & {QUERY, HEAD} else 1, self.k_chunk if KEY in positions else 1

    @property
    def side_bytes(self) -> list[int]:
        """Of each chunk that a step loads beside its keys and values: the mask's, and the score's operands'."""
        work = self.work
        shapes = [(each.operand.dtype, *self.lookup_shape(each)) for each in work.scoring.lookups]
        masks = [(work.inputs[3].dtype, self.q_chunk, self.k_chunk)] if work.mask else []
        return [numpy_type(dtype).itemsize * rows * keys for dtype, rows, keys in (*masks, *shapes)]

    @property
    def merged_rows(self) -> int:
        """The rows whose splits a core merges at once, which take about the room of a chunk's result."""
        return smaller(ceil_div(self.planes * self.rows, self.target.cores), ceil_div(self.q_chunk, self.splits))

    @property
    def merging(self) -> tuple[int, int]:
        """The cores that merge splits, and the turns of each."""
        blocks = ceil_div(self.planes * self.rows, self.merged_rows)
        turns = ceil_div(blocks, self.target.cores)
        return ceil_div(blocks, turns), turns

    @property
    def l1_bytes(self) -> int:
        work, (dim, v_dim), width = self.work, self.padded_dims, numpy_type(self.work.dtype).itemsize
        loads = (self.q_chunk * dim + self.k_chunk * (dim + v_dim)) * width + sum(self.side_bytes) + 4 * work.lengths
        strips = (1 + self.overlap) * self.strip * self.k_chunk * (4 + width) + 8 * self.strip
        result = choose(self.splits > 1, 4 * (work.v_dim + 2), numpy_type(work.out_dtype).itemsize * work.v_dim)
        merge = self.merged_rows * (4 * (self.splits + 1) * (work.v_dim + 2)) * (self.splits > 1)
        return larger(self.depth * loads + strips + self.q_chunk * (4 * (v_dim + 2) + result), merge)

    @property
    def _hand(self) -> int:
        """The items that are dealt together."""
        return 2 if self.in_pairs and self.blocks % 2 == 0 else 1

    def _place(self, team: Index, turn: Index) -> Index:
        return team + turn % 2 * (self.teams - 1 - 2 * team)


def key_chunks(work: Attention, block_rows: int, block: Index, k_chunk: Index, length: Index) -> tuple[Index, Index]:
    """The first chunk of keys that any row of a block sees, and how many there are up to the last."""
    keys, end = KeyRange(work, length), smaller((block + 1) * block_rows, work.group * work.q_len)
    lowest, highest = block * block_rows // work.group, (end - 1) // work.group
    first = keys.first_seen(lowest) // k_chunk
    return first, larger(ceil_div(keys.end_seen(highest, keys.end(highest)), k_chunk) - first, 0)


@functools.lru_cache(maxsize=4096)
def _sub_block(
    room: int, staged: tuple[float, float] | None, dataflow: str, rows: int, columns: int
) -> tuple[int, int]:
    """With L0A and L0B a square one reuses its operands most, and otherwise a long one, along what an array streams."""
    tallest, widest = (max(1, each) for each in staged or (room, room))
    heights, widths = ([side for side in range(1, size + 1) if size % side == 0] for size in (rows, columns))
    fitting = [(h, w) for h in heights for w in widths if h * w <= room and h <= tallest and w <= widest]

    def reuse(sides: tuple[int, int]) -> tuple[float, float]:
        streamed = {"ws": sides[0], "is": sides[1]}.get(dataflow, 0)
        return streamed, 1 / (1 / sides[0] + 1 / sides[1]) if staged else max(sides)

    return max(fitting, key=reuse)
