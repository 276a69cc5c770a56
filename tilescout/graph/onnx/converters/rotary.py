"""Rotary position embedding, in ONNX's form and in ONNX Runtime's. It is one pass over its input."""

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, narrow, reshape, transpose
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Shape, Tensor, constant


def rotated(x: Tensor, cosine: Tensor, sine: Tensor, interleaved: bool, order: Shape = (0, 1, 2, 3)) -> Tensor:
    """Four axes, transposed by `order`, with the first features turned in pairs. The angles broadcast to the pairs."""
    half, features = cosine.shape[-1], x.shape[3]
    if 2 * half > features:
        raise ValueError(f"{half} angles are too many for a head of {features}")
    if 2 * half < features:
        turned = rotated(narrow(x, 3, range(2 * half)), cosine, sine, interleaved, order)
        return algebra.concat([turned, transpose(narrow(x, 3, range(2 * half, features)), order)], 3)
    pair, axis, signs = ((half, 2), 4, [-1, 1]) if interleaved else ((2, half), 3, [[-1], [1]])
    pairs = transpose(reshape(x, (*x.shape[:3], *pair)), (*order, 4))
    angles = (*cosine.shape[:-1], *((half, 1) if interleaved else (1, half)))
    cosine, sine = (cast(reshape(each, angles), x.dtype) for each in (cosine, sine))
    swapped = apply("multiply", narrow(pairs, axis, range(1, -1, -1)), constant(signs, x.dtype))
    result = apply("add", apply("multiply", pairs, cosine), apply("multiply", swapped, sine))
    return reshape(result, (*pairs.shape[:3], features))


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    if node[3] is None:
        return _embedded(node, node[1], node[2])
    node.guard(node[3], node[1].shape[0])
    return _embedded(node, gather(node[1], node[3], 0), gather(node[2], node[3], 0))


@converts("com.microsoft.RotaryEmbedding")
def _runtime_rotary_embedding(node: Node) -> Tensor:
    if node.get("is_packed_batching"):
        raise ValueError("is_packed_batching is unsupported")
    positions, rows, length = node[1], node[2].shape[0], node[0].shape[-2]
    if positions.rank < 2:
        # It is the first token's.
        node.guard(positions, rows - length + 1)
        positions = apply("add", reshape(positions, (1, 1)), algebra.positions((length,), 0))
    else:
        node.guard(positions, rows)
    return _embedded(node, gather(node[2], positions, 0), gather(node[3], positions, 0))


def _embedded(node: Node, cosine: Tensor, sine: Tensor) -> Tensor:
    """The angles are [batch, length, pairs]."""
    x = node[0]
    if x.rank == 3:
        heads = node.get("num_heads") or x.shape[2] // (2 * cosine.shape[2])
        x = reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    half, heads_axis = (node.get("rotary_embedding_dim") or x.shape[3]) // 2, 2 if node[0].rank == 3 else 1
    if half > cosine.shape[2]:
        raise ValueError(f"it turns {half} pairs, and its caches have {cosine.shape[2]} angles")
    shape = (*cosine.shape[:heads_axis], 1, *cosine.shape[heads_axis:])
    cosine, sine = (narrow(reshape(each, shape), 3, range(half)) for each in (cosine, sine))
    return reshape(rotated(x, cosine, sine, node.get("interleaved")), node[0].shape)
