"""From a graph and its code to a plan: calls, buffers, and weights laid out for their kernels."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.backends import Target, backend_of, host_of
from tilescout.backends.cpu.target import Cpu
from tilescout.deploy import arrays, host
from tilescout.deploy.archive import Archive
from tilescout.deploy.execution_plan import RUN, ExecutionPlan, Step, TensorSlot
from tilescout.deploy.kernel import Kernel
from tilescout.graph.lower.code import Code, runner_library
from tilescout.graph.lower.memory import assign_buffers
from tilescout.graph.tensor import Graph, Tensor, constant
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import highest
from tilescout.ops.movement import Gather


@dataclass(frozen=True)
class _Call:
    code: Code
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


class _Calls:
    def __init__(self, target: Target, tables: set[Tensor]) -> None:
        """A file holds `tables` as they are, so a kernel's layout of one is made on loading and not stored too."""
        self._tables = tables
        self.setup: list[_Call] = []
        self.steps: list[_Call] = []
        self._lays_out_now = backend_of(target).uses_host_cpu and target.runnable
        self._laid_out: dict[tuple[Tensor, bytes, str], Tensor] = {}
        self._kernels: dict[bytes, Kernel] = {}

    def add(self, tensor: Tensor, code: Code) -> None:
        reads = [each if each.offset else each.storage for each in tensor.inputs]
        operands = list(code.operands)
        for form in code.artifact.prepared if code.artifact else ():
            number = [each.name for each in operands].index(form.name)
            key = (reads[number], code.library, form.name)
            if key not in self._laid_out:
                self._laid_out[key] = self._lay_out(reads[number], code, operands[number], form, tensor.source)
            # A GPU kernel's arguments go by name.
            reads[number], operands[number] = self._laid_out[key], _renamed(form)
        # A function of Relax's may have results that this tensor is not.
        writes = [Tensor("spare", (), each.shape, each.dtype) for each in operands[len(reads) :]]
        writes[tensor.attributes.get("result", 0)] = tensor
        named = dataclasses.replace(code, operands=tuple(operands), about={"name": tensor.source, **code.about})
        self.steps.append(_Call(named, tuple(reads), tuple(writes)))

    def _lay_out(self, weight: Tensor, code: Code, given: Operand, form: Operand, node: str) -> Tensor:
        if weight.known and self._lays_out_now and code.artifact and weight not in self._tables:
            if code.library not in self._kernels:
                self._kernels[code.library] = Kernel(code.artifact, {})
            return constant(self._kernels[code.library]._laid_out(weight.data.reshape(given.shape), given))
        result = Tensor("laid out", (), form.shape, form.dtype)
        about = {"name": node, **code.about, "op": f"lay out {form.name}", "workload": None}
        call = Code(code.library, f"prepare_{form.name}", (given, _renamed(form)), about)
        (self.setup if weight.known else self.steps).append(_Call(call, (weight,), (result,)))
        return result


def assemble(graph: Graph, codes: dict[Tensor, Code], target: Target, name: str) -> Archive:
    machine, target = str(target), host_of(target)
    calls = _Calls(target, {x.inputs[0] for x in codes if isinstance(x.attributes.get("work"), Gather)})
    for tensor, code in codes.items():
        calls.add(tensor, code)
    # State has a buffer of its own, which lasts from one call to the next.
    kept = {each.after if each.in_place else each.before: f"state{n}" for n, each in enumerate(graph.state.values())}
    accesses = [([x.storage for x in call.reads], [x for x in call.writes if x not in kept]) for call in calls.steps]
    first, lasting = list(graph.inputs.values()), [each.storage for each in graph.roots]
    if graph.own_buffers:
        first = lasting = list(dict.fromkeys(each for each in (*first, *lasting) if not each.known))
    homes, sizes = assign_buffers(first, accesses, lasting)
    memories = {tensor: f"buffer{number}" for tensor, number in homes.items()} | kept
    buffers = {f"buffer{number}": size for number, size in enumerate(sizes)}
    # A call may leave the state longer than the next may start from.
    for memory, each in zip(kept.values(), graph.state.values(), strict=True):
        buffers[memory] = max(highest(each.before.bytes), highest(each.after.bytes))
    for number, call in enumerate(calls.setup):
        memories[call.writes[0]] = f"laid_out{number}"
        buffers[f"laid_out{number}"] = call.writes[0].bytes
    constants: dict[str, np.ndarray] = {}
    libraries: dict[bytes, str] = {}

    def slot(tensor: Tensor, label: str, form: Any = None) -> TensorSlot:
        if (stored := tensor.storage) not in memories:
            memories[stored] = f"weight{len(constants)}"
            constants[memories[stored]] = _aligned(stored.data)
        return TensorSlot(label, (form or tensor).shape, tensor.dtype, memory=memories[stored], offset=tensor.offset)

    def step(call: _Call) -> Step:
        code = call.code
        if code.library not in libraries:
            libraries[code.library] = f"library{len(libraries)}"
            constants[libraries[code.library]] = np.frombuffer(code.library, np.uint8)
        pairs = zip((*call.reads, *call.writes), code.operands, strict=True)
        arguments = tuple(slot(tensor, operand.name, operand) for tensor, operand in pairs)
        return Step(libraries[code.library], code.function, arguments, code.about, code.sizes)

    plan = ExecutionPlan(
        name,
        machine,
        target.kind,
        target.threads,
        buffers,
        tuple(slot(tensor, label) for label, tensor in graph.inputs.items()),
        tuple(slot(tensor, label) for label, tensor in graph.outputs.items()),
        tuple((slot(guard.indices, guard.node), guard.extent) for guard in graph.guards),
        tuple(map(step, calls.setup)),
        tuple(map(step, calls.steps)),
        conditions=tuple(graph.conditions.items()),
        state=tuple(
            (slot(each.after if each.in_place else each.before, name, each.before), slot(each.after, each.output))
            for name, each in graph.state.items()
        ),
        growth=graph.growth,
        needs=[RUN] if any(tensor.op == RUN for tensor in codes) else (),
        measured={name: each["highest"] for name, each in graph.measured.items()},
        kept_outputs=graph.kept_outputs,
    )
    if not isinstance(target, Cpu):
        return Archive("model", plan.to_json(), b"", constants, host.architecture(), ())
    needs = target.instructions
    used = (feature for code in codes.values() if code.artifact for feature in code.artifact.features)
    features = tuple(dict.fromkeys((*needs.features, *used)))
    objects = {libraries[code.library]: code.object_code for code in codes.values() if code.object_code}
    return Archive("model", plan.to_json(), runner_library(target), constants, needs.architecture, features, objects)


def _renamed(form: Operand) -> Operand:
    return dataclasses.replace(form, name=f"{form.name}_prepared")


def _aligned(array: np.ndarray) -> np.ndarray:
    in_place = array.flags.carray and array.ctypes.data % arrays.CACHE_LINE == 0
    return array if in_place else arrays.aligned_copy(array)
