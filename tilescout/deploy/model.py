"""A compiled model as a Python callable."""

import dataclasses
import os
from typing import Any

import numpy as np

from tilescout.deploy import arrays, host
from tilescout.deploy.archive import Archive
from tilescout.deploy.cpu.model import CpuExecutor
from tilescout.deploy.execution_plan import ExecutionPlan, TensorSlot
from tilescout.deploy.locks import fork_safe_lock
from tilescout.errors import ArchiveError, OperandError, TargetError, suggest
from tilescout.ir.dtypes import numpy_type


class Model:
    """A compiled model. Get one from `tilescout.compile` or `tilescout.deploy.load`, and call it with its inputs.

    It owns its buffers, so calls from several threads run one at a time.
    """

    def __init__(self, archive: Archive, threads: int | None = None, runnable: bool = True) -> None:
        self._archive, self._lock, self._executor = archive, fork_safe_lock(), None
        try:
            self._plan = plan = ExecutionPlan.from_json(archive.content)
            self.threads = plan.threads if threads is None else host.thread_count(threads)
            self._inputs = {slot.name: (slot, numpy_type(slot.dtype)) for slot in plan.inputs}
            if runnable:
                self._executor = _executor(plan, archive, self.threads)
                self._run = self._executor.sequence(plan.steps)
        except TargetError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise ArchiveError(f"The file's model cannot be loaded ({error!r}). Export it again.") from error

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and the type of each input."""
        return {slot.name: (slot.shape, slot.dtype) for slot in self._plan.inputs}

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and the type of each output."""
        return {slot.name: (slot.shape, slot.dtype) for slot in self._plan.outputs}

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

    def __call__(self, /, *values: Any, **named: Any) -> dict[str, np.ndarray]:
        """Run one inference, and return a new array for each output, by name.

        Parameters
        ----------
        *values
            The inputs in the order of `inputs`: NumPy arrays, or DLPack tensors in host memory.
        **named
            The inputs by name.
        """
        plan, executor = self._plan, self._executor
        if executor is None:
            raise TargetError(f"This machine cannot run a model for {plan.target}. Export it, and run it there.")
        if values or named.keys() != self._inputs.keys():
            named = self._by_name(values, named)
        given = [(slot, _as_input(named[name], slot, dtype)) for name, (slot, dtype) in self._inputs.items()]
        with self._lock:
            for slot, array in given:
                executor.write(slot, array)
            self._run()
            for slot, extent in plan.guards:
                _require_in_range(executor.read(slot), extent, slot.name)
            return {slot.name: executor.read(slot) for slot in plan.outputs}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the code, the execution plan and the weights as one .tsk file, which `tilescout.deploy.load` opens.

        Parameters
        ----------
        path : path
            The file to write. One that exists is replaced.
        """
        self._archive.write(path)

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


def _as_input(value: Any, slot: TensorSlot, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(value) if isinstance(value, np.generic) else value
    if isinstance(array, np.ndarray) and array.shape != slot.shape:
        raise OperandError(
            f"The input {slot.name} has shape {array.shape}, but this model was compiled for {slot.shape}. "
            "Pad or reshape it, or compile the model for that shape."
        )
    return array if type(array) is np.ndarray and array.dtype == dtype else arrays.as_numpy(array, slot)


def _require_in_range(indices: np.ndarray, extent: int, node: str) -> None:
    if indices.size and (indices.min() < -extent or indices.max() >= extent):
        position = np.argwhere((indices < -extent) | (indices >= extent))[0].tolist()
        raise OperandError(
            f"The node {node} got the index {indices[tuple(position)]} at {position}, which is out of range: "
            f"it must be from {-extent} to {extent - 1}."
        )
