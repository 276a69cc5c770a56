"""Compute several products of one input in one kernel: a gated pair, as in SwiGLU, or the projections of attention."""

from collections import Counter, defaultdict
from typing import Any, TypeGuard

import numpy as np

from tilescout.backends import Target
from tilescout.graph.kernels import kernel
from tilescout.graph.passes.partition import has_family
from tilescout.graph.passes.patterns import operand_orders
from tilescout.graph.tensor import Graph, Tensor, constant, joint_source
from tilescout.ir.dtypes import FLOATS, HALVES
from tilescout.ir.expression import Load, apply
from tilescout.ir.operand import Operand
from tilescout.ops import Matmul
from tilescout.ops.einsum import Einsum
from tilescout.ops.epilogue import ACCUMULATOR, ACCUMULATORS, Epilogue, EpilogueOperand
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.ops.rows import StridedRead

_PLAIN_FIELDS = {*"mnk", "dtype", "const_b", "trans_b"}
# With fewer rows, reading the weights takes all the time, and a matmul has families for that.
_FEWEST_ROWS = 64
# Kernels expect an operand to start on this many bytes.
_ALIGNMENT = 64


def gated_product(uses: Counter[Tensor], tensor: Tensor) -> Tensor | None:
    """act(x @ first) * (x @ second), whose two products are then never stored."""
    for gate, gated in operand_orders(tensor, "multiply"):
        work, first = gated.attributes.get("work"), gate.attributes.get("work")
        if not (_is_plain(work) and _is_plain(first, "act")):
            continue
        private = uses[gate] == uses[gated] == 1 and gate.shape == gated.shape
        if private and first == work.replace(act=first.act) and gate.inputs[0].storage is gated.inputs[0].storage:
            operands = {"a": gate.inputs[0], "b": gate.inputs[1], "second_b": gated.inputs[1]}
            return kernel(_gate(first), tensor.shape, **operands)
    return None


def stack_products(graph: Graph, target: Target) -> None:
    """Equal products of halves with one input become a batch, and each is then a part of its result.

    No other pass knows of such parts, so this is the last.
    """
    groups, results = defaultdict(list), {each.storage for each in graph.roots}
    for tensor in graph.computed():
        work = tensor.attributes.get("work")
        if _is_plain(work, "bias") and tensor not in results and all(each.storage.known for each in tensor.inputs[1:]):
            groups[tensor.inputs[0].storage, tensor.inputs[0].offset, work].append(tensor)
    for (_, _, work), products in groups.items():
        if len(products) == 1 or work.output.bytes % _ALIGNMENT or work.output.size * len(products) > MOST_ELEMENTS:
            continue
        if work.dtype in HALVES and has_family(stack := _stack(work, len(products)), target):
            weights = {
                operand.name: constant(np.stack([each.inputs[place].storage.data.ravel() for each in products]))
                for place, operand in enumerate(stack.inputs[1:], 1)
            }
            whole = kernel(stack, stack.output.shape, a=products[0].inputs[0], **weights)
            whole.credit(joint_source(products))
            for number, each in enumerate(products):
                each.become(Tensor("reshape", (whole,), each.shape, each.dtype, {"offset": number * each.bytes}))


def _is_plain(work: Any, *fields: str) -> TypeGuard[Matmul]:
    if not isinstance(work, Matmul) or not work.fields.keys() <= {*_PLAIN_FIELDS, *fields} or work.symbols:
        return False
    return work.m >= _FEWEST_ROWS and work.const_b and work.dtype in FLOATS


def _weight_strides(work: Matmul) -> tuple[int, ...]:
    return (0, work.k, 1) if work.trans_b else (0, 1, work.n)


def _stack(work: Matmul, count: int) -> Einsum:
    m, n, k = work.m, work.n, work.k
    a = StridedRead(Operand("a", (m * k,), work.dtype), (0, k, 0, 1))
    b = StridedRead(Operand("b", (count * n * k,), work.dtype, True), (n * k, *_weight_strides(work)))
    total, bias = (
        Load(ACCUMULATOR, work.sum_dtype),
        EpilogueOperand.along("bias", work.dtype, (count, m, n), (0, 2), True),
    )
    epilogue = Epilogue(total + bias.load, (bias,)) if work.bias else Epilogue(total)
    return Einsum.of((count, m, n, k), "bmnk", (a, b), epilogue, work.dtype, 0)


def _gate(work: Matmul) -> Einsum:
    m, n, k, strides = work.m, work.n, work.k, _weight_strides(work)
    reads = [StridedRead(Operand("a", (m * k,), work.dtype), (k, 0, 1))]
    reads += [StridedRead(Operand(name, (n * k,), work.dtype, True), strides) for name in ("b", "second_b")]
    first, second = (Load(name, work.sum_dtype) for name in ACCUMULATORS)
    epilogue = Epilogue((first if work.act == "none" else apply(work.act, first)) * second)
    return Einsum.of((m, n, k), "mnk", reads, epilogue, work.dtype, 0)
