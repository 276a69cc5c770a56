"""Which kernels a target takes. An NPU takes what its unit can multiply, and the CPU beside it runs the rest."""

import functools

from tilescout.backends import Target
from tilescout.errors import WorkloadError
from tilescout.graph.algebra import cast
from tilescout.graph.kernels import kernel, operands_of
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.dtypes import HALVES
from tilescout.ops import Workload
from tilescout.search.space import Space


@functools.lru_cache(maxsize=4096)
def has_family(work: Workload, target: Target) -> bool:
    return bool(Space(work, target).defaults(every=False))


def on_npu(work: Workload, target: Target) -> Workload | None:
    """The workload in a type that the NPU supports, or None. Its matmul unit has no float32."""
    return next((each for each in _in_npu_types(work) if has_family(each, target)), None)


def refusal(work: Workload, target: Target) -> str:
    """Why a workload stays on the CPU."""
    declined = Space(_in_npu_types(work)[-1], target).declined
    return " ".join(dict.fromkeys(declined.values())) or f"No schedule for this {work.op} fits the NPU."


def move_to_npu(graph: Graph, target: Target) -> None:
    """Mark the kernels that the NPU runs. Between two of them a tensor stays in the NPU's type."""
    for tensor in graph.order():
        if tensor.op == "kernel" and not tensor["work"].light and (work := on_npu(tensor["work"], target)):
            given = operands_of(tensor)
            operands = {each.name: _as_type(given[each.name], each.dtype) for each in work.inputs}
            moved = kernel(work, tensor.shape, **operands)
            moved.attributes["npu"] = True
            tensor.become(cast(moved, tensor.dtype))


def _in_npu_types(work: Workload) -> list[Workload]:
    if work.dtype != "float32":
        return [work]
    try:
        return [work, *(work.replace(dtype=half) for half in HALVES)]
    except WorkloadError:
        return [work]


def _as_type(tensor: Tensor, dtype: str) -> Tensor:
    stored = tensor.storage
    widened = stored.op == "cast" and (stored.inputs[0].dtype, stored.dtype) == (dtype, "float32")
    return stored.inputs[0] if widened else cast(tensor, dtype)
