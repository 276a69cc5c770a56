"""The steps of a plan that Python runs: regions in ONNX Runtime, and reading a size that the data decide."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tilescout.deploy.archive import Archive
from tilescout.deploy.execution_plan import MEASURE, RECEIVE, RUN, SEND, ExecutionPlan, Step
from tilescout.errors import OperandError, TargetError
from tilescout.ir.sizes import evaluate, highest, symbols_of


def open_session(model: bytes, threads: int = 1) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise TargetError("This model runs some nodes in ONNX Runtime. Install it: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its threads would hold the cores while the kernels that follow need them.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class HostSteps:
    """Runs them between an executor's sequences. `begin` starts a call."""

    def __init__(self, plan: ExecutionPlan, archive: Archive, executor: Any, threads: int) -> None:
        self._plan, self._executor = plan, executor
        self._sessions = {
            step.library: _loaded(archive.constants[step.library].tobytes(), threads)
            for step in plan.steps
            if step.function == RUN
        }
        self.begin({})

    def fork(self, executor: Any) -> Self:
        other = copy.copy(self)
        other._executor = executor
        return other

    def begin(self, sizes: dict[str, int]) -> dict[str, int]:
        """The call's sizes, to which each measured one is added in place."""
        self._known, self._sizes = dict(sizes), sizes | dict.fromkeys(self._plan.measured, 0)
        # What ONNX Runtime has been given and has computed, by name.
        self.values: dict[str, Any] = {}
        return self._sizes

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        actions = {SEND: self._send, RUN: self._run, RECEIVE: self._receive, MEASURE: self._measure}
        calls: list[Callable[[], None]] = []
        for on_host, group in itertools.groupby(steps, lambda step: step.on_host):
            own = tuple(group)
            calls += [functools.partial(actions[x.function], x) for x in own] if on_host else [self._native(own)]

        def run() -> None:
            for call in calls:
                call()

        return run

    def _native(self, steps: tuple[Step, ...]) -> Callable[[], None]:
        """A measured size may be 0, and a step with nothing to write is then left out."""
        results = [step.arguments[-1].size for step in steps]
        varying = {size for size in results if any(each.name in self._plan.measured for each in symbols_of(size))}

        @functools.cache
        def without(empty: frozenset[Any]) -> Callable[[], None]:
            return self._executor.sequence([x for x, size in zip(steps, results, strict=True) if size not in empty])

        return lambda: without(frozenset(size for size in varying if not evaluate(size, self._sizes)))()

    def _send(self, step: Step) -> None:
        slot = step.arguments[0]
        self.values[slot.name] = self._executor.read(slot.at(self._sizes))

    def _run(self, step: Step) -> None:
        session, inputs, outputs = self._sessions[step.library]
        try:
            results = session.run(outputs, {name: self.values[name] for name in inputs})
        except Exception as error:  # its errors share no narrower base
            raise OperandError(f"ONNX Runtime failed in {step.about['name']}: {error}") from error
        self.values.update(zip(outputs, results, strict=True))

    def _receive(self, step: Step) -> None:
        slot = step.arguments[-1].at(self._sizes)
        if (value := np.asarray(self.values[slot.name])).shape != slot.shape:
            raise OperandError(
                f"ONNX Runtime gave {slot.name} the shape {value.shape}, and the model has {slot.shape}."
            )
        self._executor.write(slot, value)

    def _measure(self, step: Step) -> None:
        name, size = step.arguments[-1].name, int(self._executor.read(step.arguments[0]).item())
        if not 0 <= size <= self._plan.measured[name]:
            raise OperandError(f"{name} is {size}, and must be from 0 to {self._plan.measured[name]}.")
        self._sizes[name] = self._known[name] = size
        for margin, words in self._plan.conditions:
            if highest(evaluate(margin, self._known)) < 0:
                raise OperandError(f"This model needs {words}, but {name} is {size}.")
        self._executor.resize(dict(self._sizes))


def _loaded(model: bytes, threads: int) -> tuple[Any, list[str], list[str]]:
    try:
        session = open_session(model, threads)
    except TargetError:
        raise
    except Exception as error:
        raise TargetError(f"This release of ONNX Runtime cannot load the model's nodes: {error}") from error
    return session, [each.name for each in session.get_inputs()], [each.name for each in session.get_outputs()]
