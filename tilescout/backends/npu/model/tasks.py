"""What one core does, as the timing model sees it: loops around transfers, unit calls and vector work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilescout.backends.npu.keys import Unit
from tilescout.backends.npu.model.arrays import choose
from tilescout.backends.npu.target import Npu


@dataclass(eq=False)
class CircularBuffer:
    """A circular buffer in a core. Each iteration of the loop that owns it takes the next of `depth` slots."""

    name: str
    # "l1", "accumulator" or "unified_buffer".
    memory: str
    slot_bytes: int = 0
    depth: int = 1

    @property
    def bytes(self) -> int:
        return self.slot_bytes * self.depth


@dataclass(eq=False, kw_only=True)
class Task:
    """Sizes are for one run on the busiest core. Totals are for all runs on all cores, less what masks skip."""

    name: str
    reads: tuple[CircularBuffer, ...] = ()
    writes: CircularBuffer | None = None
    cores: int = 1
    # In a loop of uneven length, the share of its runs that take place.
    share: float = 1.0


@dataclass(eq=False, kw_only=True)
class Transfer(Task):
    """A DMA between a core and the memory where an operand lives. It loads if it writes a buffer, and stores if not."""

    # "dram", or "l1" for an operand that is sharded over the grid.
    home: str
    engine: str
    bytes: float
    tiles: float
    total_bytes: float
    # The cores that need the same data at once.
    sharers: int = 1
    multicast: bool = False
    # For a gather from a shard in L1, the contiguous pieces, each of which is a request.
    pieces: float | None = None
    # Whether a store reads the accumulator itself, whose rate then limits it.
    from_accumulator: bool = False


@dataclass(eq=False, kw_only=True)
class Drain(Task):
    """Finished sums move from the accumulator to the unified buffer."""

    bytes: float
    total_bytes: float


@dataclass(eq=False, kw_only=True)
class Tilize(Task):
    """Gathered rows pass through the unit's own paths from and to L1, and come back as tiles. Sizes are bytes."""

    read: float
    written: float


@dataclass(eq=False, kw_only=True)
class UnitCalls(Task):
    unit: Unit
    count: float
    total: int
    # The share of each call that a systolic array streams, and the times that it fills and drains.
    streamed: float
    folds: float
    # For each call: operands read from L1, and partial sums that leave the accumulator for L1.
    operand_bytes: float
    drained_bytes: float
    # The accumulator that it uses beside `writes`.
    held_bytes: int
    # The iterations of the enclosing loops that are not along k, and of those that are.
    waves: int
    k_blocks: int
    # On a machine with L0A and L0B: the bytes that go into each for a call, and the room that they take there.
    staged_bytes: dict[str, float] = field(default_factory=dict)
    staged_room: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class VectorWork(Task):
    operations: float
    # Exponentials and the like.
    functions: float
    # If it runs beside the unit: the calls that hide it, and all the vector work that they hide.
    beside: list[Task] | None = None


@dataclass(eq=False, kw_only=True)
class GridPass(VectorWork):
    """A loop nest with no local buffers, streamed through the vector units. Its sizes are for the whole grid."""

    # Bytes by home.
    read: dict[str, float]
    written: dict[str, float]
    # Those of them that stay within a core, and so off the NoC.
    in_place: float = 0.0


@dataclass(eq=False)
class TaskLoop:
    count: int
    body: list["TaskLoop | Task"] = field(default_factory=list)
    owns: list[CircularBuffer] = field(default_factory=list)

    @cached_property
    def period(self) -> int:
        """The iterations in which each buffer inside it goes through all its slots."""
        inner = (-(-node.period // node.count) for node in self.body if isinstance(node, TaskLoop))
        return max([1, *inner, *(buffer.depth for buffer in self.owns)])

    def tasks(self, runs: int = 1) -> Iterator[tuple[Task, int]]:
        """Each task, with the number of times that it runs."""
        for node in self.body:
            if isinstance(node, TaskLoop):
                yield from node.tasks(runs * self.count)
            else:
                yield node, runs * self.count


@dataclass(frozen=True)
class CoreProgram:
    """A program. Each phase starts when the last has finished on every core."""

    phases: list[TaskLoop]
    # One core's share of the operands that live in L1.
    shards: dict[str, int]

    def tasks(self) -> Iterator[tuple[Task, int]]:
        for phase in self.phases:
            yield from phase.tasks()

    def buffers(self) -> list[dict[CircularBuffer, None]]:
        """Those that each phase uses, in order."""
        return [
            dict.fromkeys(each for task, _ in phase.tasks() for each in (*task.reads, task.writes) if each)
            for phase in self.phases
        ]

    def memory(self) -> dict[str, int]:
        """The most that one core needs. Buffers in L1 last a whole phase, and the accumulator holds one at a time."""
        phases = self.buffers()
        l1 = max((sum(each.bytes for each in phase if each.memory == "l1") for phase in phases), default=0)
        partials = [each.bytes for phase in phases for each in phase if each.memory == "accumulator"]
        held = [task.held_bytes for task, _ in self.tasks() if isinstance(task, UnitCalls)]
        needed = {"l1": l1 + sum(self.shards.values()), "accumulator": max([0, *partials, *held])}
        for task, _ in self.tasks():
            rooms = task.staged_room if isinstance(task, UnitCalls) else {}
            if isinstance(task, Drain) and task.writes:
                rooms = {task.writes.memory: task.writes.bytes}
            needed |= {memory: max(needed.get(memory, 0), round(size)) for memory, size in rooms.items()}
        return needed


def feed(target: Npu, a_tile: float, b_tile: float, height: Any, width: Any) -> dict[str, Any]:
    """The fields of `UnitCalls` that say how operands reach the unit, for a sub-block of `height` by `width` tiles."""
    if target.l0a_bytes:
        # A column of a's tiles and a row of b's serve the whole sub-block, while the next ones arrive beside them.
        return {
            "operand_bytes": a_tile / width + b_tile / height,
            "staged_bytes": {"l0a": a_tile / width, "l0b": b_tile / height},
            "staged_room": {"l0a": 2 * height * a_tile, "l0b": 2 * width * b_tile},
        }
    # One operand is stationary in the unit while the other moves along the longer side.
    return {"operand_bytes": choose(width >= height, b_tile + a_tile / width, a_tile + b_tile / height)}
