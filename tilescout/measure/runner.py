"""Check and time kernels for one workload, on inputs and a reference that are made once."""

import functools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.backends import Target
from tilescout.deploy.arrays import as_numpy
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.kernel import Kernel
from tilescout.errors import OperandError
from tilescout.family import RECOGNISED
from tilescout.ir.dtypes import is_float
from tilescout.ir.operand import Operand
from tilescout.measure import guards, timing
from tilescout.ops import Workload
from tilescout.ops.corner import is_small
from tilescout.ops.edge_cases import Case, FunctionCase, edge_cases, function_cases
from tilescout.ops.functions.function import Function

_TURN_SECONDS = 0.002
# After this many rounds, a candidate this many times slower than the leader is dropped. The last entry ends any race.
_DROP_AFTER = {1: 1.6, 3: 1.12, 7: 1.02, 15: 0.0}
# Slow kernels stop sooner: their single calls already average out the noise.
_MOST_SECONDS = 0.5
# An input up to this size is read back after every candidate, in a few milliseconds.
_WATCHED_BYTES = 16 << 20
# `checked` holds these words only after the full check.
FULLY_CHECKED = "guard bytes and inputs intact"


@dataclass(frozen=True)
class Verdict:
    """What checking a kernel found."""

    checked: str
    # The largest difference from the reference.
    error: float | None = None
    # Why the kernel is wrong, if it is.
    problem: str | None = None


@dataclass(frozen=True)
class Measurement:
    verdict: Verdict
    samples: tuple[float, ...] = ()
    seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Leader:
    """The best kernel so far, which candidates take turns with."""

    artifact: Artifact
    seconds: float


class Runner(ABC):
    """Runs kernels from this process. A subclass moves arrays to its device, and may have a clock of its own."""

    clock: timing.Clock = staticmethod(timing.wall_clock)
    # For a layer of a model, the bytes of weights that the model reads between two calls of it.
    footprint = 0

    def __init__(self, work: Workload, target: Target) -> None:
        self.work, self.target = work, target
        self._loaded: dict[bytes, timing.Call] = {}
        self._on_device: dict[str, Any] = {}
        # A small workload's guarded inputs, which the last check left intact.
        self._intact: dict[int, Any] = {}
        # Whether the kernel being checked may add in halves, as a user's definition says. A recognised one never does.
        self._narrow_sums = True

    @classmethod
    def memory_needed(cls, work: Workload) -> int:
        """Bytes at the peak: the operands, their variations and copies, and the reference's arrays of float64."""
        return 5 * work.bytes + 8 * (
            2 * sum(each.size for each in work.inputs[:1]) + 4 * sum(each.size for each in work.outputs)
        )

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        return self.work.sample_inputs()

    @cached_property
    def expected(self) -> Any:
        """The reference's array, or a user's function's `Expectation`."""
        if not isinstance(self.work, Function):
            return self.work.reference(self.inputs)
        from tilescout.ops.functions.check import Expectation

        return Expectation(self.work, self.inputs)

    @cached_property
    def edge_cases(self) -> list[Case | FunctionCase]:
        work = self.work
        return [*function_cases(work, self.inputs)] if isinstance(work, Function) else [*edge_cases(work, self.inputs)]

    def warm_up(self) -> None:
        """Do the slow work that is no candidate's fault, before any candidate's time limit starts."""
        self.expected, self.edge_cases  # noqa: B018

    def check(self, artifact: Artifact, error_growth: float = 1.0, earlier: str | None = None) -> Verdict:
        """The full check: the sample inputs and the edge cases, with every operand between guard bytes.

        `earlier` says how the same kernel has passed on the sample inputs, whose reference is then not needed.
        """
        if not self.target.runnable:
            return Verdict(earlier or f"compiled only: this machine cannot run {self.target}")
        return self._check_fully(artifact, error_growth, earlier)

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        """Check a kernel and, if it is right, time it. A large one gets the full check only if it takes the lead."""
        # Keep the leader loaded, and drop the last candidate unless it has become the leader.
        self._loaded = {key: call for key, call in self._loaded.items() if leader and key == leader.artifact.library}
        calls, at_once = {"candidate": self._call(artifact)}, leader is None or is_small(self.work)
        self._narrow_sums = not artifact.details.get(RECOGNISED)
        if at_once:
            verdict = self._check_fully(artifact, error_growth)
        else:
            verdict = self._check_quickly(calls["candidate"], error_growth)
        if verdict.problem:
            return Measurement(verdict)
        if leader:
            calls["leader"] = self._call(leader.artifact)
        own, ratio = self._race(calls)
        if ratio < 1:
            # The winner of a noisy race flatters itself, so only a second race counts.
            own, ratio = self._race(calls)
        if ratio < 1 and not at_once:
            full = self._check_fully(artifact, error_growth, verdict.checked)
            if full.problem:
                return Measurement(full)
            verdict = Verdict(full.checked, verdict.error)
        seconds = statistics.median(own)
        if leader:
            # A machine's speed drifts by more than good schedules differ, so the race decides the order.
            seconds = leader.seconds * ratio
        return Measurement(verdict, tuple(own), seconds)

    def prepare_call(self, kernel: Kernel) -> timing.Call:
        """The public call on the sample inputs, with the constants bound and an output that starts as a sentinel."""
        out = one_or_tuple([self._upload(guards.unwritten(each)) for each in self.work.outputs])
        bound = kernel.bind(**{each.name: self.inputs[each.name] for each in self.work.inputs if each.constant})
        return functools.partial(self._cooled(bound), *(self._to_device(name) for name in bound.operands), out=out)

    def copied_inputs(self) -> list[Any]:
        """The sample inputs on the device, for code that may do anything to them."""
        return [self._upload(self.inputs[each.name]) for each in self.work.inputs]

    def compare(self, actual: Any, expected: Any, error_growth: float = 1.0) -> Verdict:
        if isinstance(self.work, Function):
            return Verdict(expected.checked, *expected.judge(as_tuple(actual), error_growth, self._narrow_sums))
        return _judge(actual, expected, self.work.tolerance(expected), error_growth)

    def check_call(self, call: timing.Call, error_growth: float) -> Verdict:
        return self.compare(self._on_host(call()), self.expected, error_growth)

    def _check_quickly(self, call: timing.Call, error_growth: float) -> Verdict:
        """Later candidates share these inputs, and would take the blame for a change."""
        verdict = self.check_call(call, error_growth)
        for name in (each.name for each in self.work.inputs if not each.constant and each.bytes <= _WATCHED_BYTES):
            if not guards.same_bits(self._download(self._to_device(name)), self.inputs[name]):
                return Verdict(verdict.checked, verdict.error, f"it changed its input {name}")
        return verdict

    def _check_fully(self, artifact: Artifact, error_growth: float, earlier: str | None = None) -> Verdict:
        uploaded, self._intact = self._intact, {}
        self._narrow_sums = not artifact.details.get(RECOGNISED)
        program, small = self._load(artifact), is_small(self.work)
        actual, problem = self._run_guarded(program, self.inputs, uploaded)
        verdict = Verdict(earlier) if earlier else self.compare(actual, self.expected, error_growth)
        problem = problem or verdict.problem or self._damage(self.inputs, uploaded)
        problem = problem or self._unwritten_integers(program, actual, uploaded)
        for case in () if problem else self.edge_cases:
            if problem := self._check_case(program, case, error_growth, uploaded if small else dict(uploaded)):
                problem = f"with {case.name}, {problem}"
                break
        if problem:
            return Verdict(verdict.checked, verdict.error, problem)
        self._intact = uploaded if small else {}
        names = ", ".join(dict.fromkeys(case.name for case in self.edge_cases))
        where = (
            " in the corners"
            if any(isinstance(case, Case) and case.region is not ... for case in self.edge_cases)
            else ""
        )
        cases = f", and{where}: {names}" if names else ""
        return Verdict(f"{verdict.checked}; {FULLY_CHECKED}{cases}", verdict.error)

    def _unwritten_integers(self, program: Any, actual: Any, uploaded: dict[int, Any]) -> str | None:
        """No integer stands out as NaN does, so outputs that are only sampled are written again over other bytes."""
        exact = [number for number, each in enumerate(self.work.outputs) if not is_float(each.dtype)]
        if not (exact and isinstance(self.work, Function) and self.expected.sampled):
            return None
        first, second = as_tuple(actual), as_tuple(self._run_guarded(program, self.inputs, uploaded, fill=0)[0])
        count = sum(np.count_nonzero(first[number] != second[number]) for number in exact)
        return f"{count:,} elements are unwritten" if count else None

    def _check_case(
        self, program: Any, case: Case | FunctionCase, error_growth: float, uploaded: dict[int, Any]
    ) -> str | None:
        # A second run shows what a kernel has done to its workspace and its laid-out weights.
        runs = 2 if case is self.edge_cases[0] and is_small(self.work) else 1
        actual, problem = self._run_guarded(program, case.inputs, uploaded, runs, guards.LARGE)
        if isinstance(case, Case):
            problem = problem or _judge(actual[case.region], case.expected, case.tolerance, error_growth).problem
        else:
            problem = problem or self.compare(actual, case.expected, error_growth).problem
        # Reading large inputs back once, after the samples, is enough.
        return problem or (self._damage(case.inputs, uploaded) if is_small(self.work) else None)

    def _run_guarded(
        self,
        program: Any,
        inputs: dict[str, np.ndarray],
        uploaded: dict[int, Any],
        runs: int = 1,
        fill: int | None = None,
    ) -> tuple[Any, str | None]:
        """The result, and any damage around it. `uploaded` keeps each input's guarded copy, by the array's identity.

        Outputs start as bytes of `fill`, or else as NaN if they can. A maximum may pass over a NaN, but not a number.
        """
        operands, raws = {}, {}
        for each in self.work.inputs:
            if (key := id(inputs[each.name])) not in uploaded:
                uploaded[key] = self._hand_over(guards.around_input(each, inputs[each.name]))
            operands[each.name] = self._inside(each, uploaded[key])
        for each in self.work.outputs:
            raws[each] = self._hand_over(guards.around_output(each, guards.sentinel(each) if fill is None else fill))
        call = self._bind(program, operands, one_or_tuple([self._inside(each, raw) for each, raw in raws.items()]))
        for _ in range(runs):
            self._complete(call)
        raws = {each: self._download(raw) for each, raw in raws.items()}
        problems = (guards.damage(each, raw) for each, raw in raws.items())
        return one_or_tuple([guards.contents(each, raw) for each, raw in raws.items()]), next(
            filter(None, problems), None
        )

    def _damage(self, inputs: dict[str, np.ndarray], uploaded: dict[int, Any]) -> str | None:
        given = ((each, inputs[each.name]) for each in self.work.inputs)
        problems = (guards.damage(each, self._download(uploaded[id(array)]), array) for each, array in given)
        return next(filter(None, problems), None)

    def _race(self, calls: dict[str, timing.Call]) -> tuple[list[float], float]:
        """The candidate's samples, and how many times longer than the leader it takes."""
        for samples in timing.take_turns(calls, _TURN_SECONDS, self.clock):
            own = samples["candidate"]
            ratio = timing.paired_ratio(own, samples.get("leader", own))
            if ratio > _DROP_AFTER.get(len(own), np.inf) or sum(own) > _MOST_SECONDS:
                break
        return own, ratio

    def _call(self, artifact: Artifact) -> timing.Call:
        if artifact.library not in self._loaded:
            self._loaded[artifact.library] = self.prepare_call(self._load(artifact))
        return self._loaded[artifact.library]

    def _cooled(self, bound: Kernel) -> Callable[..., Any]:
        """The kernel, with its weights as far from the processor as `footprint` leaves them."""
        return bound

    def _load(self, artifact: Artifact) -> Any:
        return Kernel.create(artifact, {})

    def _bind(self, program: Any, operands: dict[str, Any], out: Any) -> timing.Call:
        """A call on these very arrays. Only those that the kernel lays out are copied."""
        laid_out = {each.name: operands[each.name] for each in program._artifact.prepared}
        bound = program.bind(**laid_out)
        return functools.partial(bound, *(operands[name] for name in bound.operands), out=out)

    def _complete(self, call: timing.Call) -> Any:
        """Make a call, and wait for its end."""
        return call()

    def _to_device(self, name: str) -> Any:
        """One of the sample inputs, where timed kernels read it. It is a copy, since a wrong one may write there."""
        if name not in self._on_device:
            self._on_device[name] = self._upload(self.inputs[name])
        return self._on_device[name]

    def _hand_over(self, array: np.ndarray) -> Any:
        """Put an array that nothing else uses on the device."""
        return self._upload(array)

    @abstractmethod
    def _upload(self, array: np.ndarray) -> Any:
        """Copy an array to the device."""

    @abstractmethod
    def _download(self, uploaded: Any) -> np.ndarray:
        """Read an array back from the device."""

    @abstractmethod
    def _inside(self, operand: Operand, uploaded: Any) -> Any:
        """A view of the operand between its guard bytes on the device."""

    def _on_host(self, result: Any) -> Any:
        """What a kernel or a library returned, as NumPy arrays."""
        results, outputs = as_tuple(result), self.work.outputs
        if len(results) != len(outputs):
            raise OperandError(f"It gave {len(results)} results, and the workload has {len(outputs)}.")
        return one_or_tuple(list(map(self._to_host, results, outputs)))

    def _to_host(self, result: Any, output: Operand) -> np.ndarray:
        return as_numpy(np.asarray(result) if isinstance(result, np.generic) else result, output)


def one_or_tuple(outputs: list[Any]) -> Any:
    """As a kernel takes and gives its outputs."""
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _judge(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | float, growth: float) -> Verdict:
    # In position: fresh memory costs more than the arithmetic.
    difference = np.array(actual, np.float64)
    np.abs(np.subtract(difference, expected, out=difference), out=difference)
    allowed = tolerance if growth == 1 else growth * tolerance
    # Written so that NaN, which is what an unwritten element holds, fails.
    wrong = actual != expected if expected.dtype.kind in "iu" else ~(difference <= allowed)
    if wrong.any():
        # Unless it is the answer, as it is for a plain softmax of a row that is hidden whole.
        undefined = np.isnan(expected) & (actual != actual)
        wrong, difference = wrong & ~undefined, np.where(undefined, 0, difference)
    checked = f"all {expected.size:,} elements against the NumPy reference"
    error = float(difference.max(initial=0))
    if not wrong.any():
        return Verdict(checked, error)
    position = np.unravel_index(np.argmax(wrong), wrong.shape)
    problem = (
        f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements are wrong: "
        f"{list(map(int, position))} is {float(actual[position]):.7g}, and should be {expected[position]:.7g}"
    )
    return Verdict(checked, error if np.isfinite(error) else None, problem)
