"""The one timing method, for the search, `bench` and the benchmarks. docs/benchmarks.md explains it."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

Call = Callable[[], object]
# Calls a function for about this many seconds, and gives the median time of one call.
Clock = Callable[[Call, float], float]

_LONGEST_PAUSE = 1.0
_IDLE_PROBE = 0.01
# The most that a race alone may lower the best score by.
_UNSUPPORTED_GAIN = 0.02


def wall_clock(call: Call, seconds: float) -> float:
    """Seconds a call. The first call is a warm-up, and is the sample only if it takes far longer than `seconds`."""
    start = time.perf_counter()
    call()
    before = time.perf_counter()
    if before - start > max(0.1, seconds):
        return before - start
    times: list[float] = []
    # A median of three survives one call that loses its CPU.
    least = 3 if before - start < seconds else 1
    while len(times) < least or before - start < seconds:
        call()
        after = time.perf_counter()
        times.append(after - before)
        before = after
    return statistics.median(times)


def take_turns(
    calls: Mapping[str, Call], turn_seconds: float, clock: Clock = wall_clock, pause: bool = False
) -> Iterator[dict[str, list[float]]]:
    """Give each contender a turn, then yield everyone's samples so far, for as many rounds as the caller takes.

    Contenders with thread pools of their own need `pause`, or one's spinning threads slow the next.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    while True:
        for name in order:
            if pause:
                wait_until_idle()
            samples[name].append(clock(calls[name], turn_seconds))
        # No contender always follows the same one.
        order = order[1:] + order[:1] if len(order) > 2 else order[::-1]
        yield samples


def wait_until_idle() -> None:
    """Sleep until none of this process's threads is spinning."""
    give_up = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < give_up:
        before = time.process_time()
        time.sleep(_IDLE_PROBE)
        if time.process_time() - before < _IDLE_PROBE / 10:
            return


def spread(samples: Sequence[float]) -> float:
    """The interquartile range, as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / middle if middle else 0.0


def paired_ratio(first: Sequence[float], second: Sequence[float]) -> float:
    """How many times longer the first took, round by round, which cancels the machine's drift."""
    return statistics.median(one / other for one, other in zip(first, second, strict=True))


def bounded_score(raced: float, measured: float, leader: float) -> float:
    """A kernel's score for ranking, from its paired comparison with the best kernel and from its own time.

    A winner always takes the lead, but by no more than its own time bears out. Otherwise one race in which the leader
    was disturbed would shrink every later score.
    """
    return max(raced, min(measured, leader * (1 - _UNSUPPORTED_GAIN)))


@contextmanager
def threads_apart() -> Iterator[None]:
    """Keep this thread on one CPU and every other thread off it.

    Linux can leave a library's worker on its caller's CPU for seconds, which makes each call take a scheduler tick.
    tilescout's kernels avoid that by themselves; this gives their rivals the same footing.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    before = {}
    try:
        for thread in psutil.Process().threads() if len(allowed) > 1 else ():
            with suppress(OSError):  # it may have ended
                before[thread.id] = os.sched_getaffinity(thread.id)
                ours = thread.id == threading.get_native_id()
                os.sched_setaffinity(thread.id, {min(allowed)} if ours else allowed - {min(allowed)})
        yield
    finally:
        for identifier, cpus in before.items():
            with suppress(OSError):
                os.sched_setaffinity(identifier, cpus)
