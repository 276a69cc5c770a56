"""Check and time kernels on a GPU, whose workloads are large enough that NumPy needs every core to keep up."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tilescout.backends import Target
from tilescout.backends.cuda import clock
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import device_arrays, driver, launch_plan
from tilescout.deploy.cuda.device_arrays import DeviceArray
from tilescout.deploy.kernel import Kernel
from tilescout.ir.operand import Operand
from tilescout.measure import guards, timing
from tilescout.measure.runner import Leader, Measurement, Runner, Verdict, as_tuple, one_or_tuple
from tilescout.ops import Attention, Matmul, Workload
from tilescout.ops.contraction import Contraction, Recognised
from tilescout.ops.corner import Subproblem
from tilescout.ops.functions.function import Function

# Elements to compare at a time: few enough that NumPy's temporaries stay in a core's cache.
_PIECE = 1 << 17
# Below this many operations, or bytes, one thread computes the reference in about a second.
_SMALL_FLOPS, _SMALL_BYTES = 1e10, 1e8
# A kernel that takes this long, and longer than its work would at this rate, has deadlocked.
_HANG_SECONDS, _SLOWEST_RATE = 2.0, 1e11


class CudaRunner(Runner):
    clock = staticmethod(clock.cold_clock)

    def __init__(self, work: Workload, target: Target) -> None:
        super().__init__(work, target)
        # Schedules that add in the same order give the same bits, which need no second comparison.
        self._passed: tuple[Any, float, Verdict] | None = None

    @cached_property
    def expected(self) -> Any:
        """The workload's own reference, on a share of the output in each thread."""
        work = self.work
        small = work.flops < _SMALL_FLOPS and work.bytes < _SMALL_BYTES
        if small or isinstance(work, Recognised) or not isinstance(work, Contraction | Attention):
            return super().expected
        result = np.empty(work.output.shape)

        def compute(share: Subproblem) -> None:
            part, regions = share
            inputs = {name: array[regions.get(name, ...)] for name, array in self.inputs.items()}
            result[regions["out"]] = part.reference(inputs)

        with threadpool_limits(1):
            _in_threads(compute, _heads(work) if isinstance(work, Attention) else _leading_shares(work))
        return result

    def check(self, artifact: Artifact, error_growth: float = 1.0, earlier: str | None = None) -> Verdict:
        if not launch_plan.unpack(artifact.library)[1]:
            return Verdict(earlier or "generated only: there is no nvcc to compile it")
        return super().check(artifact, error_growth, earlier)

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        result = super().measure(artifact, error_growth, leader)
        if result.seconds and (leader is None or result.seconds < leader.seconds):
            # A race, or a workspace that is left dirty, may show only after many calls.
            again = self.check_call(self._call(artifact), error_growth)
            result = Measurement(again) if again.problem else result
        return dataclasses.replace(result, details=result.details | {"card": driver.device(0).name})

    def prepare_call(self, kernel: Kernel) -> timing.Call:
        bound = kernel.bind(**{each.name: self._to_device(each.name) for each in self.work.inputs if each.constant})
        return functools.partial(bound, *map(self._to_device, bound.operands), out=one_or_tuple(self._outputs))

    def check_call(self, call: timing.Call, error_growth: float) -> Verdict:
        expected = self.expected
        for output, array in zip(self.work.outputs, self._outputs, strict=True):
            array.memory.fill(guards.sentinel(output), 0)
        actual = self._on_host(self._complete(call))
        if (
            self._passed
            and self._passed[1] <= error_growth
            and all(map(guards.same_bits, as_tuple(actual), as_tuple(self._passed[0])))
        ):
            return self._passed[2]
        verdict = self.compare(actual, expected, error_growth)
        if verdict.problem is None:
            self._passed = actual, error_growth, verdict
        return verdict

    def compare(self, actual: Any, expected: Any, error_growth: float = 1.0) -> Verdict:
        whole = super().compare
        if isinstance(self.work, Function) or expected.size <= _PIECE:
            return whole(actual, expected, error_growth)
        rows = [each.reshape(-1, expected.shape[-1]) for each in (actual, expected)]
        step = max(1, _PIECE // expected.shape[-1])
        verdicts = _in_threads(
            lambda start: whole(rows[0][start : start + step], rows[1][start : start + step], error_growth),
            range(0, len(rows[0]), step),
        )
        if any(each.problem for each in verdicts):
            return whole(actual, expected, error_growth)
        return Verdict(
            f"all {expected.size:,} elements against the NumPy reference", max(each.error for each in verdicts)
        )

    @cached_property
    def _outputs(self) -> list[DeviceArray]:
        return [DeviceArray.zeros(each.shape, each.dtype) for each in self.work.outputs]

    def _race(self, calls: dict[str, timing.Call]) -> tuple[list[float], float]:
        # A first call loads the code and lays the weights out, which is no part of its time.
        for call in calls.values():
            self._complete(call)
        return super()._race(calls)

    def _complete(self, call: timing.Call) -> Any:
        with clock.exclusive():
            result = call()
            clock.wait_at_most(_HANG_SECONDS + self.work.flops / _SLOWEST_RATE)
        return result

    def _upload(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.from_numpy(array)

    def _inside(self, operand: Operand, uploaded: DeviceArray) -> DeviceArray:
        window = uploaded.memory.part(guards.guard_bytes(operand), operand.bytes)
        return DeviceArray(window, operand.shape, operand.dtype)

    def _download(self, uploaded: DeviceArray) -> np.ndarray:
        return uploaded.numpy()

    def _to_host(self, result: Any, output: Operand) -> np.ndarray:
        if device_arrays.is_torch(result):
            return super()._to_host(result.cpu().contiguous(), output)
        return super()._to_host(result.get() if device_arrays.is_cupy(result) else result.numpy(), output)


def _leading_shares(work: Contraction) -> Iterator[Subproblem]:
    field = "n" if not isinstance(work, Matmul) else "m" if work.batch is None else "batch"
    names = (work.factors[0], "a_scale", *["b", "b_scale"] * (field == "batch"))
    total = work.output.shape[0]
    step = max(1, -(-total // host.usable_cpus()))
    for start in range(0, total, step):
        part = slice(start, start + step)
        yield (
            work.replace(**{field: min(step, total - start)}),
            dict.fromkeys(names, part) | work.epilogue.parts([part]),
        )


def _heads(work: Attention) -> Iterator[Subproblem]:
    part = work.replace(batch=1, heads=work.group, kv_heads=1, pages=work.pages)
    for sequence, head in itertools.product(range(work.batch), range(work.kv_heads)):
        one, whole = slice(sequence, sequence + 1), slice(None)
        group = slice(head * work.group, (head + 1) * work.group)
        queries, mask = work.in_layout(one, group, whole, whole), (one, group if work.mask_heads else whole)
        keys = work.in_layout(whole if work.page else one, slice(head, head + 1), whole, whole)
        places = {"q": queries, "out": queries, "k": keys, "v": keys, "mask": mask, "lengths": one, "table": one}
        yield part.starting_at(sequence, group.start, 0), places


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(host.usable_cpus()) as pool:
        return list(pool.map(function, items))
