"""A CPU's own limits, as kernels that do nothing but multiply-add, read, wake threads or return."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.backends.cpu import toolchain
from tilescout.backends.cpu.target import Cpu
from tilescout.deploy import arrays
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cpu import runtime
from tilescout.deploy.kernel import Kernel
from tilescout.intrinsics.cpu.extensions import EXTENDED_UNITS
from tilescout.intrinsics.cpu.multiply_add import FMA, MultiplyAdd
from tilescout.intrinsics.cpu.vector import prefetch
from tilescout.ir.operand import Operand
from tilescout.ir.vectors import splat
from tilescout.measure.timing import Call
from tilescout.ops import Attention, Matmul, Workload
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.coded.layout import CodedLayout
from tilescout.schedules.cpu.gemm.packed_weights import unit_for
from tilescout.schedules.cpu.tasks import each_task
from tilescout.schedules.cpu.writer import Writer, module

_STEPS = 20_000
_TASKS_PER_THREAD = 8
# Runs that a thread reads side by side: one alone leaves the memory system waiting.
_STREAMS = 4
_PREFETCH_FLOATS = 256
_LAUNCHES = 32
# A call reads at least this much, so that the call's own time does not count.
_LEAST_BYTES = 16 << 20


@dataclass(frozen=True)
class Microbenchmark:
    call: Call
    # The operations, bytes or launches of one call.
    amount: int


def unit_of(work: Workload, target: Cpu) -> MultiplyAdd:
    """The fastest that the workload's products can use."""
    main = work.principal
    if isinstance(main, Matmul) and main.coded:
        return CodedLayout(main, target).product.unit
    if isinstance(main, Contraction | Attention) and target.prefers_extension(main.dtype):
        return EXTENDED_UNITS[target.instructions.architecture, main.dtype]
    return unit_for(main, target) if isinstance(main, Contraction) else FMA


@functools.cache
def arithmetic_probe(target: Cpu, unit: MultiplyAdd = FMA) -> Microbenchmark:
    lanes, chains, tasks = target.lanes, target.registers * 3 // 4, target.threads * _TASKS_PER_THREAD
    operand = Operand("values", (tasks, chains + 1, lanes), unit.accumulator_dtype)
    writer = Writer()
    values = writer.parameter(operand)
    writer.define(unit.source)
    for task in each_task(writer, tasks, target.threads):
        first = task * ((chains + 1) * lanes)
        factor = writer.let("factor", values.load(first + chains * lanes, lanes))
        accumulators = [writer.variable("sum", values.load(first + chain * lanes, lanes)) for chain in range(chains)]
        for _ in writer.loop("step", _STEPS):
            for total in accumulators:
                # Where the product is an instruction of its own, a constant one would be moved out of the loop.
                total.set(unit.apply(total.value, total.value if unit.temporaries else factor, factor))
        for chain, total in enumerate(accumulators):
            values.store(first + chain * lanes, total.value)
    return Microbenchmark(_call(writer, operand, target), 2 * tasks * _STEPS * chains * lanes * unit.depth)


def bandwidth_probe(target: Cpu, size: int) -> Microbenchmark:
    """Reads about `size` bytes, so from whichever level of the memory holds that much."""
    lanes, tasks = target.lanes, target.threads * _TASKS_PER_THREAD
    lines = max(1, size // (64 * tasks * _STREAMS)) | 1
    operand = Operand("values", (tasks, _STREAMS, lines, 16), "float32")
    writer = Writer()
    values = writer.parameter(operand)
    passes = max(1, _LEAST_BYTES // operand.bytes)
    for task in (task for _ in writer.loop("pass", passes) for task in each_task(writer, tasks, target.threads)):
        starts = [(task * _STREAMS + stream) * (lines * 16) for stream in range(_STREAMS)]
        accumulators = {
            (stream, part): writer.variable("sum", splat(0.0, lanes))
            for stream in range(_STREAMS)
            for part in range(0, 16, lanes)
        }
        for line in writer.loop("line", lines):
            for start in starts:
                writer.evaluate(prefetch(values.address(start + line * 16 + _PREFETCH_FLOATS)))
            for (stream, part), total in accumulators.items():
                total.set(total.value + values.load(starts[stream] + line * 16 + part, lanes))
        values.store(
            starts[0],
            functools.reduce(operator.add, (total.value for total in accumulators.values())) * splat(0.0, lanes),
        )
    return Microbenchmark(_call(writer, operand, target), passes * operand.bytes)


@functools.cache
def launch_probe(target: Cpu) -> Microbenchmark:
    """Starts a parallel loop and waits for it, many times."""
    operand = Operand("values", (target.threads, 16), "float32")
    writer = Writer()
    values = writer.parameter(operand)
    for _ in writer.loop("launch", _LAUNCHES):
        for task in each_task(writer, target.threads, target.threads):
            values.store(task * 16, values.load(task * 16 + 1))
    return Microbenchmark(_call(writer, operand, target), _LAUNCHES)


@functools.cache
def dispatch_probe(target: Cpu, inputs: int) -> Microbenchmark:
    """The public call of a kernel that takes this many inputs and does nothing."""
    *operands, output = (Operand(f"operand{number}", (1,), "float32") for number in range(inputs + 1))
    writer = Writer()
    for operand in (*operands, output):
        writer.parameter(operand)
    architecture = target.instructions.architecture
    artifact = Artifact(_library(writer, target), tuple(operands), output, (), "cpu", architecture, (), target.threads)
    *given, out = (np.zeros(1, np.float32) for _ in range(inputs + 1))
    return Microbenchmark(functools.partial(Kernel.create(artifact, {}), *given, out=out), 1)


def _library(writer: Writer, target: Cpu) -> bytes:
    built = toolchain.build_for_cpu(module(main=writer), target.tvm_target())
    return toolchain.link(built, target.instructions.architecture)


def _call(writer: Writer, operand: Operand, target: Cpu) -> Call:
    main = runtime.load_library(_library(writer, target))["main"]
    values = arrays.aligned_empty(operand.shape, operand.dtype)
    values[...] = 0.5
    tensor = arrays.as_tensor(values)

    def call() -> Any:
        runtime.use_threads(target.threads)
        return main(tensor)

    return call
