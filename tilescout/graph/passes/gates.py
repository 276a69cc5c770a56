"""Compute a gated pair of products, as in SwiGLU, in one kernel."""

from collections import Counter

from tilescout.graph.kernels import kernel
from tilescout.graph.passes.patterns import operand_orders
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.expression import Load, apply
from tilescout.ir.operand import Operand
from tilescout.ops import Matmul
from tilescout.ops.einsum import Einsum
from tilescout.ops.epilogue import ACCUMULATORS, Epilogue
from tilescout.ops.rows import StridedRead

_PLAIN_FIELDS = {*"mnk", "dtype", "const_b", "trans_b"}
# With fewer rows, reading the weights takes all the time, and a matmul has families for that.
_FEWEST_ROWS = 64


def gated_product(uses: Counter[Tensor], tensor: Tensor) -> Tensor | None:
    """act(x @ first) * (x @ second), whose two products are then never stored."""
    for gate, gated in operand_orders(tensor, "multiply"):
        work, first = gated.attributes.get("work"), gate.attributes.get("work")
        if not isinstance(work, Matmul) or not isinstance(first, Matmul) or not work.fields.keys() <= _PLAIN_FIELDS:
            continue
        if work.symbols or work.m < _FEWEST_ROWS or not work.const_b or work.dtype not in FLOATS:
            continue
        private = uses[gate] == uses[gated] == 1 and gate.shape == gated.shape
        if private and first == work.replace(act=first.act) and gate.inputs[0].storage is gated.inputs[0].storage:
            operands = {"a": gate.inputs[0], "b": gate.inputs[1], "second_b": gated.inputs[1]}
            return kernel(_gate(first), tensor.shape, **operands)
    return None


def _gate(work: Matmul) -> Einsum:
    m, n, k = work.m, work.n, work.k
    strides = (0, k, 1) if work.trans_b else (0, 1, n)
    reads = [StridedRead(Operand("a", (m * k,), work.dtype), (k, 0, 1))]
    reads += [StridedRead(Operand(name, (n * k,), work.dtype, True), strides) for name in ("b", "second_b")]
    first, second = (Load(name, work.sum_dtype) for name in ACCUMULATORS)
    epilogue = Epilogue((first if work.act == "none" else apply(work.act, first)) * second)
    return Einsum.of((m, n, k), "mnk", reads, epilogue, work.dtype, 0)
