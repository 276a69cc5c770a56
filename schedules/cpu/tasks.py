"""Share independent tasks among threads, by work stealing."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from tilescout.intrinsics.cpu.atomic import FETCH_INCREMENT, fetch_increment
from tilescout.ir.builder import Index, larger
from tilescout.ir.sizes import Extent, highest
from tilescout.schedules.cpu.writer import Writer

State = TypeVar("State")
# Waking the pool and waiting for it takes about two microseconds, in which one core does this many operations.
_OPERATIONS_FOR_A_THREAD = 100_000
# Enough to even out a slow core, and few enough that claiming them costs nothing.
_TASKS_FOR_A_THREAD = 8
# Counters this many int64 apart are in different cache lines.
_COUNTER_STRIDE = 16


def useful_threads(threads: int, operations: Extent) -> int:
    return max(1, min(threads, highest(operations) // _OPERATIONS_FOR_A_THREAD))


def each_thread_count(writer: Writer, threads: int, operations: Extent) -> Iterator[int]:
    """`threads`, and for sizes at call time a copy of the code for one thread, where it is too short to share."""
    shared = threads == 1 or isinstance(operations, int) or operations >= 2 * _OPERATIONS_FOR_A_THREAD
    for many in writer.cases(shared if highest(operations) >= 2 * _OPERATIONS_FOR_A_THREAD else True):
        yield threads if many else 1


def share(total: Extent, parts: Extent, part: Index) -> tuple[Index, Index]:
    """The start and the end of one of several parts whose sizes differ by at most one."""
    if total % parts == 0:
        return part * (total // parts), (part + 1) * (total // parts)
    return part * total // parts, (part + 1) * total // parts


def each_task(writer: Writer, tasks: Extent, threads: int) -> Iterator[Index]:
    for task, _ in each_task_with(writer, tasks, threads, lambda: None):
        yield task


def each_item(writer: Writer, threads: int, work: Extent, **extents: Extent) -> Iterator[list[Index]]:
    """The indices of each item in a grid that takes `work` operations in all. Neighbours share a thread."""
    for position, _ in each_item_with(writer, useful_threads(threads, work), lambda: None, **extents):
        yield position


def each_item_with(
    writer: Writer, threads: int, setup: Callable[[], State], **extents: Extent
) -> Iterator[tuple[list[Index], State]]:
    """The same on exactly this many threads, with what `setup` made for the item's thread."""
    items = math.prod(extents.values())
    tasks = min(highest(items), _TASKS_FOR_A_THREAD * threads if threads > 1 else 1)
    for task, state in each_task_with(writer, tasks, threads, setup):
        start, stop = share(items, tasks, task)
        for item in writer.loop("item", stop, start):
            yield writer.unflatten(item, **extents), state


def each_task_with(
    writer: Writer, tasks: Extent, threads: int, setup: Callable[[], State]
) -> Iterator[tuple[Index, State]]:
    """Each task's number, and what `setup` made for the thread that runs it.

    A thread starts on its own run of tasks, whose data its cache may still hold from the last call. It then steals
    what is left of the others' runs, so a core that is slow or late does not hold up the rest.
    """
    threads = min(threads, highest(tasks))
    if threads <= 1 or threads == tasks:
        for thread in writer.parallel("thread", max(threads, 1)):
            state = setup()
            for task in writer.loop("task", tasks) if threads <= 1 else [thread]:
                yield task, state
        return

    counters = writer.scratch("counters", threads * _COUNTER_STRIDE, "int64")
    for owner in writer.loop("owner", threads):
        counters.store(owner * _COUNTER_STRIDE, share(tasks, threads, owner)[0])
    with writer.annotated("pragma_import_llvm", FETCH_INCREMENT):
        for thread in writer.parallel("thread", threads):
            state = setup()
            for attempt in writer.loop("turn", threads):
                owner = writer.let("owner", (thread + attempt) % threads)
                claim = counters.address(owner * _COUNTER_STRIDE)
                claimed = writer.variable("claimed", fetch_increment(claim))
                with writer.repeat_while(claimed.value < share(tasks, threads, owner)[1]):
                    # Knowing that it is not negative lets the compiler divide by shifting.
                    yield writer.let("task", larger(claimed.value, 0)), state
                    claimed.set(fetch_increment(claim))
