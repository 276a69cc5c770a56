"""Time calls on a GPU with its own events, each from a cold L2 cache."""

import functools
import statistics
import time
from ctypes import c_float, c_void_p

from tilescout.backends.cuda.lock import exclusive
from tilescout.deploy.cuda import driver
from tilescout.measure.timing import Call

_FEWEST_CALLS, _MOST_CALLS = 3, 200
# Writing this many times the cache's size leaves nothing of the operands in it.
_FLUSH_SIZES = 3
_NOT_READY = 600


def cold_clock(call: Call, seconds: float) -> float:
    """The median time of one call on the default stream, over about `seconds`."""
    with exclusive(), driver.device(0):
        first, queueing, flushing = _time(call, 1, 1)
        # The GPU must still be flushing when the host has queued the call, or it would time the host as well.
        flushes = min(1 + int(1.5 * queueing / flushing), 16)
        count = min(max(_FEWEST_CALLS, int(seconds / (first + flushes * flushing))), _MOST_CALLS)
        return first if first > 0.1 else _time(call, count, flushes)[0]


def wait_at_most(seconds: float) -> None:
    """Wait for the default stream. A kernel that deadlocks would otherwise hold the GPU until its trial's limit."""
    give_up, device = time.monotonic() + seconds, driver.device(0)
    with device:
        while driver.library().cuStreamQuery(None) == _NOT_READY:
            if time.monotonic() > give_up:
                raise driver.DriverError(f"The kernel was still running after {seconds:.3g} s.")
            time.sleep(1e-4)
    device.wait(0)


def _time(call: Call, count: int, flushes: int) -> tuple[float, float, float]:
    """Medians of the GPU's time for a call, of the host's time to queue it, and of the time for one flush."""
    marks = [[_event(3 * number + each) for each in range(3)] for number in range(count)]
    queueing = []
    for before, start, end in marks:
        driver.call("cuEventRecord", before, None)
        for _ in range(flushes):
            _filler().fill(0, 0)
        began = time.perf_counter()
        driver.call("cuEventRecord", start, None)
        call()
        driver.call("cuEventRecord", end, None)
        queueing.append(time.perf_counter() - began)
    driver.call("cuEventSynchronize", marks[-1][-1])
    calls, flushing = (statistics.median(_between(*each[first : first + 2]) for each in marks) for first in (1, 0))
    return max(calls, 1e-7), statistics.median(queueing), flushing / flushes


def _between(start: c_void_p, end: c_void_p) -> float:
    return driver.result("cuEventElapsedTime", start, end, kind=c_float).value / 1e3


@functools.cache
def _event(number: int) -> c_void_p:
    return driver.result("cuEventCreate", 0)


@functools.cache
def _filler() -> driver.Memory:
    device = driver.device(0)
    return driver.Memory(device, _FLUSH_SIZES * device.facts["l2_bytes"])
