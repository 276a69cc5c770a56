"""A CPU's own limits, as kernels that do nothing but multiply-add, or nothing but read."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

from tilescout.deploy import arrays, runtime
from tilescout.deploy.artifact import Operand
from tilescout.intrinsics.vector import multiply_add, prefetch, splat
from tilescout.measure import toolchain
from tilescout.measure.timing import Call
from tilescout.schedules.cpu.tasks import each_task
from tilescout.schedules.writer import Writer, module
from tilescout.targets.cpu import Cpu

_STEPS = 20_000
_TASKS_PER_THREAD = 8
# Runs that a thread reads side by side: one alone leaves the memory system waiting.
_STREAMS = 4
_PREFETCH_FLOATS = 256


@dataclass(frozen=True)
class Probe:
    call: Call
    # The float32 operations, or the bytes, of one call.
    amount: int


def arithmetic_probe(target: Cpu) -> Probe:
    lanes, chains, tasks = target.lanes, target.registers * 3 // 4, target.threads * _TASKS_PER_THREAD
    operand = Operand("values", (tasks, chains + 1, lanes), "float32")
    writer = Writer()
    values = writer.parameter(operand)
    for task in each_task(writer, tasks, target.threads):
        first = task * ((chains + 1) * lanes)
        factor = writer.let("factor", values.load(first + chains * lanes, lanes))
        sums = [writer.register("sum", values.load(first + chain * lanes, lanes)) for chain in range(chains)]
        for _ in writer.loop("step", _STEPS):
            for total in sums:
                total.set(multiply_add(total.value, factor, factor))
        for chain, total in enumerate(sums):
            values.store(first + chain * lanes, total.value)
    return Probe(_call(writer, operand, target), 2 * tasks * _STEPS * chains * lanes)


def bandwidth_probe(target: Cpu, size: int) -> Probe:
    """Reads about `size` bytes, so from whichever level of the memory holds that much."""
    lanes, tasks = target.lanes, target.threads * _TASKS_PER_THREAD
    lines = max(1, size // (64 * tasks * _STREAMS)) | 1
    operand = Operand("values", (tasks, _STREAMS, lines, 16), "float32")
    writer = Writer()
    values = writer.parameter(operand)
    for task in each_task(writer, tasks, target.threads):
        starts = [(task * _STREAMS + stream) * (lines * 16) for stream in range(_STREAMS)]
        sums = {
            (stream, part): writer.register("sum", splat(0.0, lanes))
            for stream in range(_STREAMS)
            for part in range(0, 16, lanes)
        }
        for line in writer.loop("line", lines):
            for start in starts:
                writer.evaluate(prefetch(values.address(start + line * 16 + _PREFETCH_FLOATS)))
            for (stream, part), total in sums.items():
                total.set(total.value + values.load(starts[stream] + line * 16 + part, lanes))
        values.store(
            starts[0], functools.reduce(operator.add, (total.value for total in sums.values())) * splat(0.0, lanes)
        )
    return Probe(_call(writer, operand, target), operand.bytes)


def _call(writer: Writer, operand: Operand, target: Cpu) -> Call:
    built = toolchain.build_for_cpu(module(main=writer), target.tvm_target())
    main = runtime.load_library(toolchain.link(built, target.instructions.architecture))["main"]
    values = arrays.aligned_empty(operand.shape, operand.dtype)
    values[...] = 0.5
    tensor = arrays.as_tensor(values)

    def call() -> Any:
        runtime.use_threads(target.threads)
        return main(tensor)

    return call
