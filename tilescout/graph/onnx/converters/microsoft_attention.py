"""ONNX Runtime's attention operators, on the attention workload."""

import itertools

import ml_dtypes

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, narrow, positions, reshape, transpose
from tilescout.graph.extents import require_equal_ranges
from tilescout.graph.onnx.converters.attention import SWAP_HEADS, attention, merge_heads, split_heads
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.converters.microsoft import PREFIX, biased, scaled_integer_matmul
from tilescout.graph.onnx.converters.rotary import rotated
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import IndexGuard, Tensor, constant, filled
from tilescout.ir.sizes import Extent, highest
from tilescout.ops.attention.workload import FILL


@converts(f"{PREFIX}Attention")
def _attention(node: Node) -> list[Tensor]:
    q, k, v = (
        biased(node.convert("MatMul", [node[0], narrow(node[1], 1, part)]), node[2] and narrow(node[2], 0, part))
        for part in _parts(node)
    )
    return _with_stacked_past(node, q, k, v, node[3], node[4], node[5])


@converts(f"{PREFIX}QAttention")
def _quantised_attention(node: Node) -> list[Tensor]:
    def projection(part: range) -> Tensor:
        weights, scale, zero, bias = (
            each and (each if each.size == 1 else narrow(each, each.rank - 1, part))
            for each in (node[1], node[4], node[7], node[2])
        )
        return scaled_integer_matmul(node, node[0], weights, node[3], scale, node[6], zero, bias)

    q, k, v = map(projection, _parts(node))
    return _with_stacked_past(node, q, k, v, node[5], node[8], None)


def _parts(node: Node) -> list[range]:
    """The columns of the weights for q, k and v. Three products need no copy to part their results."""
    edges = itertools.accumulate(node.get("qkv_hidden_sizes", [node[1].shape[1] // 3] * 3), initial=0)
    return [range(*pair) for pair in itertools.pairwise(edges)]


def _with_stacked_past(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The past and the present are [2, batch, heads, length, dim]."""
    _refuse(node, "do_rotary", "past_present_share_buffer")
    q, k, v = (split_heads(each, node.get("num_heads")) for each in (q, k, v))
    if past is None and not any(node.wanted[1:]):
        return [_attended(node, q, k, v, mask, bias, 0)]
    present = algebra.concat([algebra.with_rank(each, 5) for each in (k, v)], 0)
    if past is not None:
        present = algebra.concat([past, present], 3)
        k, v = _unstacked(present, 0)
    return [_attended(node, q, k, v, mask, bias, k.shape[2] - q.shape[2]), present]


@converts(f"{PREFIX}MultiHeadAttention")
def _multi_head_attention(node: Node) -> list[Tensor]:
    _refuse(node, past_sequence_length=node[8], cache_indirection=node[9], qk=any(node.wanted[3:]))
    given = [each for each in node.inputs[:3] if each is not None]
    # An operand with five axes packs two or three of them.
    parts = [part for each in given for part in (map(_joined, _unstacked(each, 3)) if each.rank == 5 else [each])]
    if node[3] is not None:
        edges = (0, parts[0].shape[2], 2 * parts[0].shape[2], node[3].size)
        biases = (narrow(node[3], 0, range(*pair)) for pair in itertools.pairwise(edges))
        # Keys and values that come in heads have had theirs.
        parts = [biased(each, bias) if each.rank == 3 else each for each, bias in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(each, node.get("num_heads")) for each in parts)
    past = 0 if node[6] is None else node[6].shape[2]
    if node[6] is not None:
        k, v = algebra.concat([node[6], k], 2), algebra.concat([node[7], v], 2)
    return [_attended(node, q, k, v, node[4], node[5], past), k, v]


def _attended(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Extent
) -> Tensor:
    (batch, _, q_len, dim), kv_len = q.shape, k.shape[2]
    fill, lowest = node.get("mask_filter_value", -10000.0), float(ml_dtypes.finfo(q.dtype).min)
    visible = mask and _visible(mask, batch, q_len, kv_len, past)
    padding = visible and apply("where", visible, 0, constant(max(fill, lowest), q.dtype))
    causal = bool(node.get("unidirectional")) and q_len != 1
    # With so low a fill, ONNX Runtime spreads a query that sees no key over the later keys too.
    if causal and (past + q_len != kv_len or (padding and fill <= FILL)):
        queries = positions((q_len, 1), 0)
        earlier = apply("less_equal", positions((kv_len,), 0), apply("add", queries, past))
        # It hides no key from the last query, even if there are more keys than queries.
        earlier = apply("or", earlier, apply("equal", queries, q_len - 1))
        padding, causal = apply("where", earlier, padding or constant(0, q.dtype), lowest), False
    added = biased(padding, bias) if padding else bias
    return merge_heads(attention(q, k, v, added, node.get("scale") or dim**-0.5, causal=causal))


def _visible(mask: Tensor, batch: Extent, q_len: Extent, kv_len: Extent, past: Extent) -> Tensor | None:
    """Any of ONNX Runtime's kinds of mask, as booleans that broadcast to the scores."""
    if mask.rank == 1:
        if mask.size not in (batch, 2 * batch, 3 * batch + 2):
            require_equal_ranges([mask.size], [batch])
            raise ValueError(f"a mask of {mask.size} positions does not suit a batch of {batch}")
        # Where each sequence's keys end, and then perhaps where they start.
        ends, keys = reshape(algebra.part(mask, 0, 0, batch), (batch, 1, 1, 1)), positions((kv_len,), 0, mask.dtype)
        if mask.size != 2 * batch:
            return apply("less", keys, ends)
        starts = reshape(algebra.part(mask, 0, batch, batch), ends.shape)
        return apply("and", apply("less", keys, ends), apply("less_equal", starts, keys))
    if mask.rank == 2 and mask.shape[1] == 1 != kv_len:
        return None
    if mask.rank == 4:
        mask = algebra.part(algebra.part(mask, 2, past, q_len), 3, 0, kv_len)
    rows = mask.shape[-2] if mask.rank > 2 else 1
    return apply("less", 0, reshape(mask, (mask.shape[0], 1, rows, kv_len)))


@converts(f"{PREFIX}GroupQueryAttention")
def _group_query_attention(node: Node) -> list[Tensor]:
    unsupported = {"head_sink": node[11], "k_scale": node[12], "v_scale": node[13], "q_norm_weight": node[14]}
    unsupported |= {"k_norm_weight": node[15], "query_seqlens": node[16], "output_qk": any(node.wanted[3:])}
    unsupported |= {"smooth_softmax": node.get("smooth_softmax", 0) > 0, "causal=0": not node.get("causal", 1)}
    _refuse(node, "sliding_window_cache", **unsupported)
    q, k, v = _in_heads(node)
    (batch, length, _, dim), past = q.shape, 0 if node[3] is None else node[3].shape[2]
    total, present = _key_counts(node, past, length)
    # Sequences are padded on the right, so each one's new tokens follow its own past.
    node.guard(node[5], present)
    starts = apply("subtract", cast(reshape(node[5], (batch,)), "int64"), length - 1)
    starts = apply("minimum", apply("maximum", starts, 0), present - length)
    if node.get("do_rotary"):
        angles = _angles(node, starts, length, total)
        q, k = (rotated(each, *angles, node.get("rotary_interleaved"), SWAP_HEADS) for each in (q, k))
    else:
        q, k = transpose(q, SWAP_HEADS), transpose(k, SWAP_HEADS)
    k, v = _spliced(node[3], k, starts, present), _spliced(node[4], transpose(v, SWAP_HEADS), starts, present)
    bias = node[10]
    if bias is not None and bias.shape[3] != present:
        bias = algebra.concat([bias, filled((*bias.shape[:3], present - bias.shape[3]), 0, bias.dtype)], 3)
    lengths = cast(apply("add", starts, length), "int32")
    window = node.get("local_window_size", -1)
    fields = {"causal": True, "window": window if 0 < window < highest(present) else 0, "softcap": node.get("softcap")}
    return [merge_heads(attention(q, k, v, bias, node.get("scale") or dim**-0.5, lengths=lengths, **fields)), k, v]


def _in_heads(node: Node) -> list[Tensor]:
    """q, k and v as [batch, length, heads, dim]. The first operand may hold them all."""
    counts = (node.get("num_heads"), *[node.get("kv_num_heads")] * 2)

    def split(x: Tensor, heads: int) -> Tensor:
        return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))

    if node[1] is not None:
        return list(map(split, node.inputs[:3], counts))
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [narrow(split(node[0], sum(counts)), 2, range(*pair)) for pair in edges]


def _key_counts(node: Node, past: Extent, length: Extent) -> tuple[Extent, Extent]:
    """The total length, and the present's: the past grows by the new tokens, unless it has room for them."""
    grown = past + length
    total = node.numbers(6)[0] if node[6].folded else grown
    node.graph.usual_values |= {node[5].storage: total - 1, node[6].storage: total}
    if not node[6].folded:
        # Only zero is an even index into an axis of one.
        excess = apply("multiply", apply("subtract", node[6], grown), 2)
        node.graph.guards.append(IndexGuard(excess, 1, f"{node.name}, whose total_sequence_length must be {grown},"))
    if total != grown and highest(total - past) <= 0:
        return total, past
    require_equal_ranges([total], [grown])
    if total > grown:
        raise ValueError(f"its total length of {total} is more than the past and the new tokens, {grown}")
    return total, total


def _angles(node: Node, starts: Tensor, length: Extent, total: Extent) -> tuple[Tensor, Tensor]:
    places, rows = node[9], node[7].shape[0]
    if places is None:
        node.assume(rows - total, f"{total} to be at most {rows}, the length of cos_cache,")
        places = apply("add", reshape(starts, (starts.size, 1)), positions((length,), 0))
    else:
        node.guard(places, rows)
    cosine, sine = (reshape(gather(x, places, 0), (places.shape[0], 1, length, x.shape[1])) for x in node.inputs[7:9])
    return cosine, sine


def _spliced(past: Tensor | None, new: Tensor, starts: Tensor, length: Extent) -> Tensor:
    if past is None or past.empty:
        return new
    require_equal_ranges(past.shape[:2], new.shape[:2])
    if (algebra.resized(past.shape, 2, 0), past.dtype) != (algebra.resized(new.shape, 2, 0), new.dtype):
        raise ValueError(f"its past is {past.dtype}{list(past.shape)}, and its keys are {new.dtype}{list(new.shape)}")
    return Tensor("splice", (past, new, starts), algebra.resized(new.shape, 2, length), new.dtype, {"axis": 2})


def _unstacked(x: Tensor, axis: int) -> list[Tensor]:
    return [gather(x, constant(number), axis) for number in range(x.shape[axis])]


def _joined(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def _refuse(node: Node, *attributes: str, **features: object) -> None:
    if used := [name for name in attributes if node.get(name)] + [name for name, given in features.items() if given]:
        raise ValueError(f"{used[0]} is unsupported")
