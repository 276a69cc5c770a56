"""What a C library is made of, from a model or from a kernel."""

from dataclasses import dataclass

import numpy as np

from tilescout.deploy import Kernel, Model
from tilescout.deploy.execution_plan import MEASURE, ExecutionPlan, Step, TensorSlot
from tilescout.errors import ArchiveError
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import highest

# What a user's schedule may ask of TVM's runtime.
_ONLY_IN_TVM = {b"__TVMBackendParallelBarrier": "a barrier", b"TVMFFIEnvModLookupFromImports": "a packed function"}


@dataclass(frozen=True)
class Contents:
    plan: ExecutionPlan
    # Both by the plan's names for them.
    objects: dict[str, bytes]
    weights: dict[str, np.ndarray]
    architecture: str
    features: tuple[str, ...]
    # Whether the steps leave the inputs as they are, and write an output's memory for nothing else.
    in_place: bool = False


def contents_of(compiled: Kernel | Model) -> Contents:
    contents = _of_model(compiled) if isinstance(compiled, Model) else _of_kernel(compiled)
    for step in contents.plan.steps:
        refusal = f"The layer {step.about['name']} cannot be exported for C"
        if step.function == MEASURE:
            raise ArchiveError(f"{refusal}: the data decide its result's size. Export a .tsk file.")
        if not (code := contents.objects.get(step.library)):
            raise ArchiveError(f"{refusal}: it runs in ONNX Runtime. Export a .tsk file.")
        for symbol, words in _ONLY_IN_TVM.items():
            if symbol in code:
                raise ArchiveError(f"{refusal}: it uses {words} of TVM's runtime. Export a .tsk file.")
    return contents


def _of_model(model: Model) -> Contents:
    archive = model._archive
    weights = {name: array for name, array in archive.constants.items() if name not in archive.objects}
    return Contents(model._plan, archive.objects, weights, archive.architecture, archive.features)


def _of_kernel(kernel: Kernel) -> Contents:
    """A plan that lays out each weight that is not bound, and then calls `main`."""
    artifact, bound = kernel._artifact, kernel._constants
    inputs = {each.name: _slot(each) for each in artifact.inputs if each.name not in bound}
    outputs = tuple(map(_slot, artifact.outputs))
    laid_out = {each.name: _slot(each, f"{each.name} laid out") for each in artifact.prepared if each.name in inputs}
    arguments = tuple(laid_out.get(each.name) or _slot(each) for each in artifact.main_parameters)
    about = {"name": kernel.workload}
    steps = [Step("kernel", f"prepare_{name}", (inputs[name], slot), about) for name, slot in laid_out.items()]
    steps.append(Step("kernel", "main", arguments, about, artifact.sizes))
    buffers = {slot.memory: highest(slot.bytes) for slot in (*inputs.values(), *laid_out.values(), *outputs)}
    plan = ExecutionPlan(
        kernel.workload, "cpu", "cpu", artifact.threads, buffers, (*inputs.values(),), outputs, (), (), tuple(steps)
    )
    return Contents(plan, {"kernel": artifact.object_code}, bound, artifact.architecture, artifact.features, True)


def _slot(operand: Operand, memory: str | None = None) -> TensorSlot:
    return TensorSlot(operand.name, operand.shape, operand.dtype, bounds=operand.bounds, memory=memory or operand.name)
