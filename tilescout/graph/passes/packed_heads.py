"""One product that gives queries, keys and values side by side becomes three, which attention reads in place."""

from tilescout.graph.algebra import apply, part, reshape, transpose
from tilescout.graph.kernels import kernel
from tilescout.graph.onnx.converters.attention import SWAP_HEADS
from tilescout.graph.passes.patterns import operand_orders
from tilescout.graph.tensor import Graph, Tensor
from tilescout.graph.walks import Walk, walks
from tilescout.ops import Attention, Matmul
from tilescout.ops.matrix_layout import merged

_PLAIN_FIELDS = {*"mnk", "dtype", "const_b", "trans_b"}


def unpack_heads(graph: Graph) -> None:
    """For a graph of fixed sizes."""
    replaced = []
    for tensor in graph.order():
        if isinstance(work := tensor.attributes.get("work"), Attention) and work.layout == "bhld":
            found = list(filter(None, map(_own_product, tensor.inputs[:3])))
            if len(found) == 3:
                replaced.append((tensor, tensor.inputs, {whole for whole, _ in found}))
                tensor.inputs = (*(own for _, own in found), *tensor.inputs[3:])
    # If something else reads the whole product, as a cache does, it would be computed twice.
    needed = set(graph.order())
    for tensor, inputs, wholes in replaced:
        if wholes & needed:
            tensor.inputs = inputs


def _own_product(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The product of which these heads are some columns, and the heads as a product of those columns alone."""
    source, walk = [(x, None), *walks(x)][-1]
    product, bias = next(((a.storage, b) for a, b in operand_orders(source, "add") if b.known), (source, None))
    work = product.attributes.get("work")
    if walk is None or x.rank != 4 or not isinstance(work, Matmul) or not work.fields.keys() <= _PLAIN_FIELDS:
        return None
    (batch, heads, length, dim), (a, weight), start = x.shape, product.inputs, walk.offset
    width, runs = heads * dim, zip(x.shape, (length * work.n, dim, work.n, 1), strict=True)
    if walk != Walk(start, tuple(merged([run]) for run in runs)) or work.m != batch * length or not weight.known:
        return None
    if width == work.n or start + width > work.n or (bias and not bias.shape == source.shape[-1:] == (work.n,)):
        return None
    columns = part(reshape(weight, work.inputs[1].shape), 1 - work.trans_b, start, width)
    own = kernel(work.replace(n=width), (work.m, width), a=a, b=columns)
    own = apply("add", own, part(bias, 0, start, width)) if bias else own
    result = transpose(reshape(own, (batch, length, heads, dim)), SWAP_HEADS)
    result.credit(product.source)
    return product, result
