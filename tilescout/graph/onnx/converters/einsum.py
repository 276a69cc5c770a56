"""An Einsum of two tensors, as a matmul between transposes. Other forms go through Relax."""

import math
from collections.abc import Sequence

from tilescout.graph.algebra import apply, reshape, transpose
from tilescout.graph.extents import broadcast_shapes
from tilescout.graph.onnx.node import Node, converts, require
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    require(len(node.inputs) == 2 and node[0].dtype in FLOATS and not any(x.empty for x in node.inputs))
    (a, b), (left, right, result) = node.inputs, _labels(node)
    require(all(len(set(each)) == len(each) for each in (left, right, result)))
    # A label of one operand alone is summed before the product, and one that is 1 in one operand alone broadcasts.
    require(set(left) ^ set(right) <= set(result) <= set(left + right))
    of_a, of_b = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    batch, summed = [x for x in result if x in of_a and x in of_b], [x for x in left if x not in result]
    require(all(of_a[x] == of_b[x] or 1 not in (of_a[x], of_b[x]) for x in summed))
    sizes = {x: broadcast_shapes([of_a.get(x, 1)], [of_b.get(x, 1)])[0] for x in left + right}
    if not summed:
        return apply("multiply", _grouped(a, of_a, *zip(result)), _grouped(b, of_b, *zip(result)))
    rows, columns = [x for x in result if x not in of_b], [x for x in result if x not in of_a]
    factors = [_grouped(a, of_a, *zip(batch), rows, summed), _grouped(b, of_b, *zip(batch), summed, columns)]
    order = [*batch, *rows, *columns]
    product = reshape(node.convert("MatMul", factors), [sizes[x] for x in order])
    return transpose(product, [order.index(x) for x in result])


def _labels(node: Node) -> list[list[str]]:
    """Of both operands and the result. The axes of an ellipsis are numbered from its end, as they broadcast."""
    given, arrow, result = node.get("equation").replace(" ", "").partition("->")
    require(len(terms := given.split(",")) == 2)
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, node.inputs, strict=True)]
    require(all(count >= 0 if "..." in term else count == 0 for term, count in zip(terms, hidden, strict=True)))
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))

    def spelt(term: str, count: int) -> list[str]:
        front, dots, back = term.partition("...")
        return [*front, *map(str, reversed(range(count if dots else 0))), *back]

    return list(map(spelt, (*terms, result), (*hidden, max(hidden))))


def _grouped(x: Tensor, sizes: dict[str, Extent], *groups: Sequence[str]) -> Tensor:
    """With one axis for each group of labels."""
    order = [list(sizes).index(label) for group in groups for label in group if label in sizes]
    return reshape(transpose(x, order), [math.prod(sizes.get(label, 1) for label in group) for group in groups])
