"""ONNX's Attention: the attention workload where that can express it, else matmuls and a softmax."""

import math
from typing import Any

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, broadcast, cast, reshape, transpose
from tilescout.graph.kernels import kernel, matmul
from tilescout.graph.onnx.converters.reductions import softmax
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Tensor, filled
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent, highest
from tilescout.ops.attention.workload import SOFTCAPS, Attention

# Between [batch, heads, length, dim] and [batch, length, heads, dim].
SWAP_HEADS = (0, 2, 1, 3)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    fills: bool = False,
    lengths: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """An attention kernel. q, k and v are [batch, heads, length, dim], and the mask broadcasts to the scores.

    `fills` says that a mask of floats hides keys by replacing their scores, which may be NaN. `fields` are further
    ones of the workload.
    """
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, v_dim) = q.shape, v.shape
    shape, operands = (batch, heads, q_len, v_dim), {"q": q, "k": k, "v": v}
    if 0 in (kv_len, *shape):
        return filled(shape, 0, q.dtype)
    fields |= {"q_len": q_len, "kv_len": kv_len, "dim": dim, "v_dim": v_dim, "dtype": q.dtype}
    # A scale that was stored as float32 is the default one, and shares its records.
    if not math.isclose(scale, dim**-0.5, rel_tol=5e-7):
        fields["scale"] = scale
    if lengths is not None:
        fields["lengths"], operands["lengths"] = True, lengths
    if mask is not None:
        fields["mask"] = True if mask.dtype == "bool" else "fill" if fills else "add"
        mask = algebra.with_rank(mask, 4)
        operands["mask"] = broadcast(mask, (batch, mask.shape[1], q_len, kv_len))
        fields["mask_heads"] = mask.shape[1] > 1
    return kernel(Attention.create({"batch": batch, "heads": heads, "kv_heads": kv_heads, **fields}), shape, **operands)


@converts("Attention")
def _attention(node: Node) -> list[Tensor | None]:
    if node[0].dtype not in FLOATS:
        raise ValueError(f"{node[0].dtype} is unsupported")
    q = split_heads(node[0], node.get("q_num_heads"))
    k, v = (split_heads(node[number], node.get("kv_num_heads")) for number in (1, 2))
    past = 0 if node[4] is None else node[4].shape[2]
    if node[4] is not None:
        k, v = algebra.concat([node[4], k], 2), algebra.concat([node[5], v], 2)
    q_len, kv_len, scale = q.shape[2], k.shape[2], node.get("scale", q.shape[3] ** -0.5)

    softcap = abs(node.get("softcap", 0.0))
    fusable = not any(node.wanted[3:]) and (not softcap or SOFTCAPS[0] <= softcap <= SOFTCAPS[1])
    # The workload's causal mask ends at the last key. ONNX's starts after the past, which is not always the same.
    causal = bool(fusable and node.get("is_causal") and node[6] is None and past + q_len == kv_len)
    mask = _mask(node, q_len, kv_len, past, causal)
    if fusable:
        result, qk_output = attention(q, k, cast(v, q.dtype), mask, scale, causal=causal, softcap=softcap), None
    else:
        result, qk_output = _unfused(node, q, k, v, mask, scale)
    return [merge_heads(result) if node[0].rank == 3 else result, k, v, qk_output]


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, dim = x.shape
    return reshape(transpose(x, SWAP_HEADS), (batch, length, heads * dim))


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.rank == 4 else transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), SWAP_HEADS)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    batch, own, *rest = x.shape
    repeated = broadcast(reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return reshape(repeated, (batch, heads, *rest))


def _mask(node: Node, q_len: Extent, kv_len: Extent, past: Extent, kernel_is_causal: bool) -> Tensor | None:
    """Everything that hides or biases a score, as one boolean or additive mask."""
    mask, dtype = node[3], node[0].dtype
    if mask is not None and mask.dtype != "bool":
        mask = cast(mask, dtype)
    if mask is not None and mask.rank and highest(mask.shape[-1] - kv_len) < 0:
        hidden = filled((*mask.shape[:-1], kv_len - mask.shape[-1]), -np.inf if mask.dtype == dtype else 0, mask.dtype)
        mask = algebra.concat([mask, hidden], mask.rank - 1)

    keys, queries = algebra.positions((kv_len,), 0), algebra.positions((q_len, 1), 0)
    conditions = []
    if node[6] is None:
        queries = apply("add", queries, past)
    else:
        lengths = reshape(node[6], (node[6].size, 1, 1, 1))
        queries = apply("add", queries, apply("subtract", lengths, q_len))
        conditions.append(apply("less", keys, lengths))
    if node.get("is_causal") and not kernel_is_causal:
        conditions.append(apply("less_equal", keys, queries))
    if (left := node.get("left_window_size", -1)) >= 0:
        conditions.append(apply("less_equal", apply("subtract", queries, left), keys))
    if (right := node.get("right_window_size", -1)) >= 0:
        conditions.append(apply("less_equal", keys, apply("add", queries, right)))
    for visible in conditions:
        if mask is None:
            mask = visible
        else:
            mask = apply("and", visible, mask) if mask.dtype == "bool" else apply("where", visible, mask, -np.inf)
    return mask


def _unfused(node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and the scores at the stage that the node asks to see."""
    k, v = (_repeat_heads(cast(each, "float32"), q.shape[1]) for each in (k, v))
    capped = scores = apply("multiply", matmul(cast(q, "float32"), algebra.swap_last(k)), scale)
    if cap := node.get("softcap"):
        capped = apply("multiply", apply("tanh", apply("divide", scores, cap)), cap)
    masked = capped
    if mask is not None:
        boolean = mask.dtype == "bool"
        masked = apply("where", mask, capped, -np.inf) if boolean else apply("add", capped, cast(mask, "float32"))
    weights = softmax(masked)
    qk_output = (scores, capped, masked, weights)[node.get("qk_matmul_output_mode", 0)]
    return cast(matmul(weights, v), q.dtype), cast(qk_output, q.dtype)
