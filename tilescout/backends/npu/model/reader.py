"""From a scheduled TensorIR function to the tasks that the timing model runs. It never sees a schedule's knobs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from tilescout.backends.npu.keys import STREAMED
from tilescout.backends.npu.model.statements import NpuStatement, extent, statements
from tilescout.backends.npu.model.tasks import (
    CircularBuffer,
    CoreProgram,
    Drain,
    GridPass,
    Task,
    TaskLoop,
    Tilize,
    Transfer,
    UnitCalls,
    VectorWork,
    feed,
)
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.intrinsics import npu
from tilescout.ir.dtypes import FLOATS, HALVES, TYPES, numpy_type
from tilescout.ir.loops import BufferAccess, Loop
from tilescout.ops import Workload

_MEMORIES = {npu.L1: "l1", npu.ACCUMULATOR: "accumulator"}


def read(function: Any, work: Workload, target: Npu, float_bytes: float | None = None) -> CoreProgram:
    """With `float_bytes`, that is the size of an element of every float operand, and of every buffer of halves."""
    return _TaskReader(function, work, target, float_bytes).program()


class _TaskReader:
    def __init__(self, function: Any, work: Workload, target: Npu, float_bytes: float | None) -> None:
        self._target, self._float_bytes, self._parameters = target, float_bytes, set(function.params)
        self._unit = npu.unit_for(work, target)
        operands = list(zip(function.params, (*work.inputs, work.output), strict=False))
        self._statements = _after_preparation(
            statements(function), {buffer for buffer, operand in operands if operand.constant}, function.params[-1]
        )
        self._accesses: dict[Any, list[NpuStatement]] = {}
        for statement in self._statements:
            for access in (*statement.reads, statement.write):
                self._accesses.setdefault(access.buffer, []).append(statement)
        names = {buffer: operand.name for buffer, operand in operands}
        resident = set(map(str, function.attrs.get(npu.RESIDENT, ())))
        self._resident = {each: name for each in self._accesses if (name := names.get(each, each.name)) in resident}
        self._accumulators = {statement.write.buffer for statement in self._statements if statement.instruction}
        self._local: dict[Any, CircularBuffer] = {}
        self._owners: dict[Loop | None, list[CircularBuffer]] = {}
        for buffer, users in self._accesses.items():
            if memory := _MEMORIES.get(buffer.ty.storage_scope):
                self._allocate(buffer, memory, users)
        # Two readers, as on a chip with two NoCs, take the loaded buffers round-robin.
        self._readers = itertools.cycle(("reader 0", "reader 1"))

    def program(self) -> CoreProgram:
        phases: dict[object, TaskLoop] = {}
        loops: dict[Loop, TaskLoop] = {}
        side_by_side: dict[TaskLoop, list[Task]] = defaultdict(list)
        for statement in self._statements:
            # More iterations than the grid has cores run in waves.
            wanted, outer = extent(statement.core_loops), statement.outer_loops
            parent = phases.setdefault(outer[0] if outer else statement, TaskLoop(-(-wanted // self._target.cores)))
            for loop in outer:
                if loop not in loops:
                    count = 1 if loop in statement.core_loops else loop.max_extent
                    loops[loop] = TaskLoop(count, owns=self._owners.get(loop, []))
                    parent.body.append(loops[loop])
                parent = loops[loop]
            for task in self._tasks(statement, min(wanted, self._target.cores)):
                task.share = statement.shares.busiest
                parent.body.append(task)
                if isinstance(task, UnitCalls):
                    side_by_side[parent].append(task)
                elif isinstance(task, VectorWork) and statement.annotations.get(npu.BESIDE):
                    task.beside = side_by_side[parent]
                    task.beside.append(task)
        holders = {each.write.buffer: each.annotations.get(npu.HALO) for each in self._statements}
        shards = {
            name: math.ceil(self._bytes(buffer) / int(holders.get(buffer) or self._target.cores))
            for buffer, name in self._resident.items()
        }
        return CoreProgram(list(phases.values()), shards)

    def _allocate(self, buffer: Any, memory: str, users: list[NpuStatement]) -> None:
        """A buffer belongs to the innermost loop around all its uses, and a slot holds what one iteration writes."""
        common = [loops[0] for loops in zip(*(user.loops for user in users), strict=False) if len(set(loops)) == 1]
        writes = [(user.write, {*common, *user.core_loops}) for user in users if user.write.buffer.same_as(buffer)]
        elements = max((write.elements * extent(write.loops - outside) for write, outside in writes), default=0)
        # A block's depth is that of the buffer which it fills, or else of the one which it empties.
        copies = [user for user in users if npu.DEPTH in user.annotations]
        depths = [int(user.annotations[npu.DEPTH]) for user in copies if _buffered(user).same_as(buffer)]
        if not 1 <= (depth := max(depths, default=1)) <= 64:
            raise ScheduleError(f"{npu.DEPTH} must be from 1 to 64, and is {depth} for {buffer.name}.")
        name = buffer.name.replace("_global.l1", "").replace("_global.acc", "")
        self._local[buffer] = CircularBuffer(name, memory, math.ceil(elements * self._element_bytes(buffer)), depth)
        self._owners.setdefault(common[-1] if common else None, []).append(self._local[buffer])

    def _bytes(self, buffer: Any) -> float:
        return math.prod(map(int, buffer.ty.shape)) * self._element_bytes(buffer)

    def _element_bytes(self, buffer: Any) -> float:
        if buffer in self._accumulators:
            return self._target.sum_bytes
        for user in self._accesses[buffer]:
            # The format does not apply to a bias or a scale that a store reads.
            moved = user.write.buffer.same_as(buffer) or user.write.buffer.ty.storage_scope in _MEMORIES
            if npu.FORMAT in user.annotations and moved:
                return TYPES[str(user.annotations[npu.FORMAT])].bytes
        dtype = str(buffer.ty.dtype.dtype)
        if self._float_bytes and dtype in (FLOATS if buffer in self._parameters else HALVES):
            return self._float_bytes
        return numpy_type(dtype).itemsize

    def _tasks(self, statement: NpuStatement, cores: int) -> Iterator[Task]:
        name, destination = statement.name.replace("_global.l1", ""), self._local.get(statement.write.buffer)
        local = tuple(self._local[each.buffer] for each in statement.reads if each.buffer in self._local)
        remote = [each for each in statement.reads if each.buffer not in self._local]
        if statement.instruction:
            yield self._calls(statement, local, destination, cores)
            return
        if not local and destination is None and not statement.outer_loops:
            yield self._pass(statement, cores if statement.core_loops else self._target.cores)
            return
        if sharers := int(statement.annotations.get(npu.TILIZE, 0)):
            count = statement.iterations(statement.inner_loops, statement.serial_loops) / sharers
            read, written = (count * self._element_bytes(each.buffer) for each in (*statement.reads, statement.write))
            yield Tilize(name="tilize", reads=local, writes=destination, cores=cores, read=read, written=written)
            return
        # What a store's epilogue reads, such as a bias, passes through the writer's own staging space.
        staging = destination or CircularBuffer(f"{name} operands", "staging")
        for access in remote:
            engine = next(self._readers) if destination else "writer"
            yield self._transfer(statement, access, cores, writes=staging, engine=engine)
        local += (staging,) if remote else ()
        if destination is None and self._target.unified_buffer_bytes and (drain := self._drain(statement, cores)):
            yield drain
            local = tuple(each for each in (*local, drain.writes) if each and each not in drain.reads)
        # A constant in a local buffer is the accumulator's initial zero, which the unit's first call supplies.
        if statement.operations or statement.functions or (destination and statement.reads and not remote):
            count = statement.iterations(statement.inner_loops, statement.serial_loops)
            operations, functions = count * max(statement.operations, 1), count * statement.functions
            yield VectorWork(
                name=name, reads=local, writes=staging, cores=cores, operations=operations, functions=functions
            )
            local += (staging,)
        if destination is None:
            yield self._transfer(statement, statement.write, cores, reads=local, engine="writer")

    def _drain(self, store: NpuStatement, cores: int) -> Drain | None:
        """With a unified buffer, a block of sums goes there whole, and the epilogue and the store read it there."""
        sums = next((self._local.get(each.buffer) for each in store.reads if each.buffer in self._accumulators), None)
        if sums is None:
            return None
        return Drain(
            name="to the unified buffer",
            reads=(sums,),
            writes=CircularBuffer(f"{sums.name} finished", "unified_buffer", sums.slot_bytes),
            cores=cores,
            bytes=store.iterations(store.inner_loops, store.serial_loops) * self._target.sum_bytes,
            total_bytes=store.iterations(store.loops) * self._target.sum_bytes,
        )

    def _transfer(self, statement: NpuStatement, access: BufferAccess, cores: int, **ends: Any) -> Transfer:
        repeated = set(statement.inner_loops) - access.loops
        elements = statement.iterations(set(statement.inner_loops) - repeated, set(statement.serial_loops) - repeated)
        width = self._element_bytes(access.buffer)
        sharers = extent(set(statement.core_loops) - access.loops)
        piece = int(statement.annotations.get(npu.GATHER, 0))
        return Transfer(
            name=f"{'load' if 'writes' in ends else 'store'} {self._resident.get(access.buffer, access.buffer.name)}",
            cores=cores,
            home=self._home(access),
            bytes=elements * width,
            tiles=math.ceil(elements / (self._unit.m * self._unit.k)),
            total_bytes=statement.iterations(set(statement.loops) - repeated) * statement.shares.mean * width,
            sharers=min(sharers, cores),
            multicast=bool(statement.annotations.get(npu.MULTICAST, 0)),
            pieces=elements / piece if piece else None,
            from_accumulator=any(each.memory == "accumulator" for each in ends.get("reads", ())),
            **ends,
        )

    def _calls(self, statement: NpuStatement, local: Any, accumulator: CircularBuffer | None, cores: int) -> UnitCalls:
        instruction, (a, b), c = statement.instruction, statement.reads, statement.write
        assert instruction is not None
        inner, serial = statement.inner_loops, statement.serial_loops
        unit = self._target.unit(instruction.dtype)
        if (instruction.m, instruction.n, instruction.k) != (unit.m, unit.n, unit.k):
            raise ScheduleError(f"The program calls {instruction.name}, which is not the unit of {self._target}.")
        along = {"m": a.loops - b.loops, "n": b.loops - a.loops, "k": a.loops - c.loops}
        # The accumulator holds the tiles that the innermost loop along k comes back to.
        last = max((position for position, loop in enumerate(inner) if loop in along["k"]), default=len(inner))
        height, width = (extent(along[side].intersection(inner[last:])) for side in "mn")
        k_calls = extent(itertools.takewhile(along["k"].__contains__, reversed(inner[: last + 1])))
        in_l1 = accumulator is None or accumulator.memory == "l1"
        a_tile, b_tile = (each.elements * self._element_bytes(each.buffer) for each in (a, b))
        count, folds, streamed = statement.iterations(inner, serial), 0.0, 1.0
        if side := STREAMED.get(unit.dataflow):
            run = set(itertools.takewhile(lambda loop: loop in along[side] or loop.max_extent == 1, reversed(inner)))
            folds = count / statement.iterations(run & along[side], along[side] & set(serial))
            if npu.MASKED in statement.annotations:
                real = int(statement.annotations[npu.MASKED]["mnk".index(side)])
                streamed = min(1.0, real / getattr(unit, side) / statement.iterations(along[side] & set(serial)))
        shared = set(serial) - set(inner)
        core_waves = -(-extent(statement.core_loops) // cores)
        return UnitCalls(
            name=statement.name.removesuffix("_update").removesuffix("_o"),
            reads=local,
            writes=accumulator,
            cores=cores,
            unit=unit,
            count=count,
            total=round(statement.iterations(statement.loops) * statement.shares.mean),
            streamed=streamed,
            folds=folds,
            drained_bytes=in_l1 * c.elements * self._target.sum_bytes / k_calls,
            held_bytes=in_l1 * height * width * c.elements * self._target.sum_bytes,
            waves=core_waves * extent(shared - along["k"]),
            k_blocks=extent(shared & along["k"]),
            **feed(self._target, a_tile, b_tile, height, width),
        )

    def _pass(self, statement: NpuStatement, cores: int) -> GridPass:
        def by_home(accesses: Collection[BufferAccess], masked: bool) -> dict[str, float]:
            sizes = {"dram": 0.0, "l1": 0.0}
            for access in accesses:
                elements = statement.iterations(access.loops) if masked else extent(access.loops)
                sizes[self._home(access)] += elements * self._element_bytes(access.buffer)
            return sizes

        count = extent(statement.loops)
        read = by_home([each for each in statement.reads if not each.buffer.same_as(statement.write.buffer)], True)
        written, in_place = by_home([statement.write], False), 0.0
        if holders := int(statement.annotations.get(npu.HALO, 0)):
            # Each core writes its own shard, and only what the shards repeat comes from another core.
            cores, in_place = holders, written["l1"] + min(read["l1"], self._bytes(statement.reads[0].buffer))
        return GridPass(
            name=statement.name,
            cores=cores,
            operations=count * statement.operations,
            functions=count * statement.functions,
            read=read,
            written=written,
            in_place=in_place,
        )

    def _home(self, access: BufferAccess) -> str:
        return "l1" if access.buffer in self._resident else "dram"


def _buffered(copy: NpuStatement) -> Any:
    """The local buffer that a copy fills, or else the first that it reads."""
    accesses = (copy.write, *copy.reads)
    return next((each for each in accesses if each.buffer.ty.storage_scope in _MEMORIES), copy.write).buffer


def _after_preparation(found: list[NpuStatement], constants: set[Any], output: Any) -> list[NpuStatement]:
    """Without the passes that lay out constant operands, which run once and ahead of time."""
    timed = []
    for statement in found:
        target = statement.write.buffer
        stands_alone = not statement.outer_loops and target.ty.storage_scope not in _MEMORIES
        constant = statement.reads and all(each.buffer in constants for each in statement.reads)
        if stands_alone and constant and not target.same_as(output):
            constants.add(target)
        else:
            timed.append(statement)
    return timed
