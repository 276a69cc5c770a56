"""A compiled model as a Python callable."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilescout.deploy import arrays, host
from tilescout.deploy.archive import Archive
from tilescout.deploy.cpu.model import CpuExecutor
from tilescout.deploy.dimensions import Dimensions, spelt
from tilescout.deploy.execution_plan import ExecutionPlan, Step
from tilescout.deploy.host_steps import HostSteps
from tilescout.deploy.locks import fork_safe_lock
from tilescout.errors import ArchiveError, OperandError, TargetError, suggest
from tilescout.ir.sizes import value_at


class Model:
    """A compiled model. Get one from `tilescout.compile` or `tilescout.deploy.load`, and call it with its inputs.

    It owns its buffers and its state, so calls from several threads run one at a time. `session` gives another.
    """

    # The sizes of the state's dimensions, or None while it is empty.
    _held: dict[str, int] | None

    def __init__(self, archive: Archive, threads: int | None = None, runnable: bool = True) -> None:
        self._archive = archive
        try:
            self._plan = plan = ExecutionPlan.from_json(archive.content)
            self.threads = plan.threads if threads is None else host.thread_count(threads)
            self._inputs = dict.fromkeys(slot.name for slot in plan.inputs)
            self._dimensions = Dimensions(plan)
            self._copied = [pair for pair in plan.state if pair[0].memory != pair[1].memory]
            executor = _executor(plan, archive, self.threads) if runnable else None
            hosted = executor and any(step.on_host for step in plan.steps)
            self._open(executor, HostSteps(plan, archive, executor, self.threads) if hosted else None)
        except TargetError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise ArchiveError(f"The file's model cannot be loaded ({error!r}). Export it again.") from error

    @property
    def inputs(self) -> dict[str, tuple[tuple[Any, ...], str]]:
        """The shape and the type of each input. A size that is read at call time is its dimension's name."""
        return {slot.name: (spelt(slot.shape), slot.dtype) for slot in self._plan.inputs}

    @property
    def outputs(self) -> dict[str, tuple[Any, str]]:
        """The shape and the type of each output. A size that follows from the call is a formula, as text."""
        shaped = {slot.name: (spelt(slot.shape), slot.dtype) for slot in self._plan.outputs}
        return shaped | {name: (None, dtype) for name, dtype in self._plan.kept_outputs.items()}

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The lowest and the highest size of each dimension that is read at call time."""
        return dict(self._dimensions.ranges)

    @property
    def layers(self) -> list[dict[str, Any]]:
        """What runs, in order: each one's `name`, `op`, `workload`, `schedule`, `origin` and `checked`."""
        return [dict(step.about) for step in self._plan.steps]

    @property
    def checked(self) -> str | None:
        """How the whole model was checked when it was compiled, or None if it was not."""
        return self._plan.checked

    def __repr__(self) -> str:
        plan, signature = self._plan, f"({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})"
        return f"<Model {plan.name} {signature}: {len(plan.steps)} layers for {plan.target}>"

    def __call__(self, /, *values: Any, out: Any = None, **named: Any) -> dict[str, Any]:
        """Run one inference, and return each output by name. A call that raises leaves the state as it was.

        Parameters
        ----------
        *values
            The inputs in the order of `inputs`: NumPy arrays or DLPack tensors. On a GPU they may be device tensors,
            and the outputs then are too.
        out : dict, optional
            Arrays to write outputs to, by name. The other outputs are new arrays.
        **named
            The inputs by name.
        """
        plan, executor = self._plan, self._require_executor()
        if out is not None and "out" in self._inputs:
            named["out"], out = out, None
        if values or named.keys() != self._inputs.keys():
            named = self._by_name(values, named)
        given = {name: executor.as_operand(named[name], name) for name in self._inputs}
        out = {} if out is None else self._destinations(out)
        with self._lock, executor.ordered_with([*given.values(), *out.values()]):
            sizes = self._begin(given)
            writers = None if plan.measured else self._writers(sizes, out, given)
            self._run()
            writers = writers or self._writers(sizes, out, given)
            for slot, extent in plan.guards:
                _require_in_range(executor.read(slot.at(sizes)), value_at(extent, sizes), slot.name)
            results = {name: write() for name, write in writers.items()}
            self._commit(sizes)
            return results

    def session(self, threads: int | None = None) -> Self:
        """The same model with buffers and an empty state of its own. It shares the weights, and runs beside this one.

        Parameters
        ----------
        threads : int, optional
            CPU threads for each of its calls. By default as many as this one has.
        """
        other = copy.copy(self)
        other.threads = self.threads if threads is None else host.thread_count(threads)
        executor = self._require_executor().fork(other.threads)
        other._open(executor, self._host and self._host.fork(executor))
        return other

    def reset(self) -> None:
        """Empty the state: a cache has no length, and any other state is zeros."""
        with self._lock:
            self._held = None

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the code, the execution plan and the weights as one .tsk file, which `tilescout.deploy.load` opens.

        Parameters
        ----------
        path : path
            The file to write. One that exists is replaced.
        """
        self._archive.write(path)

    def _open(self, executor: Any, host_steps: HostSteps | None) -> None:
        self._executor, self._host, self._lock = executor, host_steps, fork_safe_lock()
        self._run: Any = executor and self._sequence(self._plan.steps)
        self._held = None

    def _sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        return (self._host or self._executor).sequence(steps)

    def _writers(self, sizes: dict[str, int], out: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """For each output, a function that delivers it."""
        writers: dict[str, Any] = {}
        for slot in self._plan.outputs:
            if self._host is None or slot.name not in self._plan.kept_outputs:
                writers[slot.name] = self._executor.writer(slot.at(sizes), out.get(slot.name), given.values())
            elif slot.name in out:
                raise OperandError(f"The shape of {slot.name} is not known before the call, so out cannot take it.")
            else:
                writers[slot.name] = functools.partial(self._host.values.get, slot.name)
        return writers

    def _require_executor(self) -> Any:
        if self._executor is None:
            raise TargetError(f"This machine cannot run a model for {self._plan.target}. Export it, and run it there.")
        return self._executor

    def _begin(self, given: Mapping[str, Any]) -> dict[str, int]:
        """Read a call's sizes, and put its inputs in place."""
        sizes = self._dimensions.read({name: arrays.shape_of(each, name) for name, each in given.items()}, self._held)
        sizes = self._host.begin(sizes) if self._host else sizes
        self._executor.resize(dict(sizes))
        for slot in self._plan.inputs:
            self._executor.write(slot.at(sizes), given[slot.name])
        for before, _ in self._copied if self._held is None else ():
            self._executor.clear(before.at(sizes))
        return sizes

    def _commit(self, sizes: dict[str, int]) -> None:
        """Make a call's results the state. Until then a cache has only been written past its length."""
        for before, after in self._copied:
            self._executor.copy(after.at(sizes), before.memory)
        self._held = self._dimensions.held_after(sizes)

    def _destinations(self, out: Any) -> Mapping[str, Any]:
        names = [slot.name for slot in self._plan.outputs]
        if not isinstance(out, Mapping):
            out = tuple(out) if isinstance(out, tuple | list) else (out,)
            if len(out) != len(names):
                raise OperandError(f"This model gives ({', '.join(names)}), so out must be a dict of arrays by name.")
            return dict(zip(names, out, strict=True))
        for name in out:
            if name not in names:
                raise OperandError(f"This model has no output {name}. {suggest(str(name), names)}")
        return out

    def _record_check(self, summary: str, by_step: list[str]) -> None:
        """Record the whole model's check. A step whose kernel was checked by itself keeps that note."""
        steps = (
            dataclasses.replace(step, about=step.about | {"checked": step.about["checked"] or checked})
            for step, checked in zip(self._plan.steps, by_step, strict=True)
        )
        self._plan = dataclasses.replace(self._plan, steps=tuple(steps), checked=summary)
        self._archive = dataclasses.replace(self._archive, content=self._plan.to_json())

    def _by_name(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        names = list(self._inputs)
        signature = f"This model takes ({', '.join(names)})"
        if len(values) > len(names):
            raise OperandError(f"{signature}, and got {len(values)} inputs.")
        for name in named:
            if any(name == before.name for before, _ in self._plan.state):
                raise OperandError(f"{signature}: {name} is state, which it keeps by itself.")
            if name not in names:
                raise OperandError(f"This model has no input {name}. {suggest(name, names)}")
            if name in names[: len(values)]:
                raise OperandError(f"{signature}: {name} is given twice.")
        if missing := [name for name in names[len(values) :] if name not in named]:
            raise OperandError(f"{signature}, and got no {', '.join(missing)}.")
        return dict(zip(names, values, strict=False)) | named


def _executor(plan: ExecutionPlan, archive: Archive, threads: int) -> Any:
    if plan.device == "cuda":
        from tilescout.deploy.cuda.model import CudaExecutor

        return CudaExecutor(plan, archive)
    return CpuExecutor(plan, archive, threads)


def _require_in_range(indices: np.ndarray, extent: int, node: str) -> None:
    if indices.size and (indices.min() < -extent or indices.max() >= extent):
        position = np.argwhere((indices < -extent) | (indices >= extent))[0].tolist()
        raise OperandError(
            f"The node {node} got the index {indices[tuple(position)]} at {position}, which is out of range: "
            f"it must be from {-extent} to {extent - 1}."
        )
