"""Rewrites for a model that takes a token at a time, where every copy and every pass through the threads counts."""

import dataclasses
from collections import defaultdict

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, narrow, reshape, resized
from tilescout.graph.kernels import kernel, operands_of, revised
from tilescout.graph.passes.patterns import operand_orders, split_scale
from tilescout.graph.tensor import Graph, Tensor, constant, is_ranged, joint_source
from tilescout.graph.transposes import transposed_by
from tilescout.graph.walks import Walk, walks
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent, Size, highest
from tilescout.ops import Attention, Matmul
from tilescout.ops.matrix_layout import merged
from tilescout.ops.movement import Gather

# The axis of a key's position, in [batch, heads, length, dim].
_LENGTH = 2
# Those of a matmul with no batch and no epilogue.
_PRODUCT_FIELDS = {*"mnk", "dtype", "const_b", "weights", "group", "weight_zeros", "activations"}


def unrepeated_heads(tensor: Tensor) -> Tensor | None:
    """Attention reads its keys and values from before the exporter repeated or rearranged them."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Attention) or work.layout != "bhld":
        return None
    keys, values = (_by_heads(each) for each in tensor.inputs[1:3])
    heads = min(keys.keys() & values.keys())
    return revised(tensor, {"kv_heads": heads}, k=keys[heads], v=values[heads])


def _by_heads(x: Tensor) -> dict[int, Tensor]:
    """The earliest tensor with each number of heads that gives x when each head is repeated."""
    found, heads = {x.shape[1]: x}, x.shape[1]
    for source, walk in walks(x):
        if source.rank == 4 and resized(source.shape, 1, heads) == x.shape and heads % source.shape[1] == 0:
            batch, own, *rest = Walk.dense(source.shape).sides
            if walk == Walk(0, (batch, merged([*own, (heads // source.shape[1], 0)]), *rest)):
                found[source.shape[1]] = source
    return found


def grow_in_place(graph: Graph) -> None:
    """A state that is only ever joined with new entries becomes a cache, to which they are appended."""
    uses = graph.uses()
    for name, state in graph.state.items():
        joined, before = state.after, state.before
        if joined.op not in ("concat", "splice") or joined.inputs[0] is not before or uses[before] != 1:
            continue
        axis, start = joined["axis"], before.shape[joined["axis"]]
        if not isinstance(start, Size):
            continue
        capacity = highest(joined.shape[axis])
        if joined.op == "splice":
            shape = resized(joined.shape, axis, capacity)
            cache = Tensor("splice", joined.inputs[1:], shape, joined.dtype, {"length": joined.shape[axis]})
        else:
            cache = _appended(algebra.concat(joined.inputs[1:], axis), axis, start, capacity)
        joined.become(algebra.part(cache, axis, 0, joined.shape[axis]))
        graph.state[name] = dataclasses.replace(state, after=cache, in_place=True)


def attention_over_caches(tensor: Tensor) -> Tensor | None:
    """Attention reads the filled part of two caches where it lies."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Attention) or work.layout != "bhld":
        return None
    keys, values = map(_cache_behind, tensor.inputs[1:3])
    if keys is None or values is None or keys.shape[_LENGTH] != values.shape[_LENGTH]:
        return None
    capacity, lengths = keys.shape[_LENGTH], algebra.broadcast(constant(work.kv_len, "int32"), (work.batch,))
    operands = {"k": keys, "v": values, "lengths": operands_of(tensor).get("lengths", lengths)}
    if work.mask:
        operands["mask"] = _appended(reshape(operands_of(tensor)["mask"], work.mask_shape), 3, 0, capacity)
    return revised(tensor, {"kv_len": capacity, "lengths": True}, **operands)


def _appended(new: Tensor, axis: int, start: Extent, capacity: int) -> Tensor:
    return Tensor("append", (new,), resized(new.shape, axis, capacity), new.dtype, {"axis": axis, "start": start})


def _cache_behind(x: Tensor) -> Tensor | None:
    if (
        x.op != "view"
        or (cache := x.inputs[0]).op not in ("append", "splice")
        or x["picks"] != algebra.identity(x.shape)
    ):
        return None
    return cache if resized(cache.shape, _LENGTH, x.shape[_LENGTH]) == x.shape else None


def merge_products(graph: Graph) -> None:
    """Products of one input with several weights become one, such as q, k and v, or a gate and what it gates."""
    siblings = defaultdict(list)
    for tensor in graph.order():
        work = tensor.attributes.get("work")
        if not isinstance(work, Matmul) or not work.fields.keys() <= _PRODUCT_FIELDS:
            continue
        if work.const_b and work.dtype in FLOATS and tensor.inputs[1].rank == 2 and tensor.shape[-1] == work.n:
            siblings[tensor.inputs[0], tensor.shape[:-1], work.replace(n=1)].append(tensor)
    for (x, rows, kind), products in siblings.items():
        if len(products) > 1:
            work = kind.replace(n=sum(each.shape[-1] for each in products))
            weights = {
                operand.name: algebra.concat([operands_of(each)[operand.name] for each in products], 1 - work.trans_b)
                for operand in work.inputs[1:]
            }
            whole, start = kernel(work, (*rows, work.n), a=x, **weights), 0
            whole.credit(joint_source(products))
            for each in products:
                each.become(narrow(whole, whole.rank - 1, range(start, start := start + each.shape[-1])))


def tie_embeddings(graph: Graph) -> None:
    """A product with the transpose of a table that is also gathered from reads that table, so a file has it once."""
    works = [(tensor, tensor["work"]) for tensor in graph.order() if tensor.op == "kernel"]
    tables = [x.inputs[0] for x, work in works if isinstance(work, Gather) and x.inputs[0].known]
    for tensor, work in works:
        if isinstance(work, Matmul) and work.const_b and work.dtype in FLOATS and not work.trans_b:
            weight = operands_of(tensor)["b"]
            for table in (each for each in tables if (each.shape[::-1], each.dtype) == (weight.shape, weight.dtype)):
                if np.array_equal(table.data.T, weight.data):
                    tensor.become(revised(tensor, {"trans_b": True}, b=table))


def rotary_in_one_pass(tensor: Tensor) -> Tensor | None:
    """x * cos + concat(-second half, first half) * sin, with the halves as an axis that is read backwards."""
    for straight, crossed in operand_orders(tensor, "add"):
        for turned, sine in operand_orders(crossed, "multiply"):
            x = _turned_from(turned)
            cosine = next((other for each, other in operand_orders(straight, "multiply") if x and _same(each, x)), None)
            if x and cosine and x.shape == tensor.shape and cosine.shape[-1:] == sine.shape[-1:] == x.shape[-1:]:
                return _rotated(x, cosine, sine)
    return None


def _rotated(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    if (order := transposed_by(x)) and order[-1] == x.rank - 1 and not is_ranged(x.shape):
        # The heads stay where the projection left them, and attention reads them there.
        stored = (algebra.stored_in(each, order) for each in (cosine, sine))
        return algebra.in_layout(_rotated(x.inputs[0], *stored), order)
    halves, cosine, sine = (reshape(each, (*each.shape[:-1], 2, x.shape[-1] // 2)) for each in (x, cosine, sine))
    swapped = apply("multiply", narrow(halves, x.rank - 1, range(1, -1, -1)), constant([[-1], [1]], x.dtype))
    return reshape(apply("add", apply("multiply", halves, cosine), apply("multiply", swapped, sine)), x.shape)


def _same(first: Tensor, second: Tensor) -> bool:
    views = ((each.op, each.inputs, each.shape, each.attributes.get("picks")) for each in (first, second))
    return first is second or (first.op == "view" and len(set(views)) == 1)


def _turned_from(turned: Tensor) -> Tensor | None:
    """The x of concat(-x[..., half:], x[..., :half]), as a view if the slices were composed with one."""
    if turned.op != "concat" or turned["axis"] != turned.rank - 1 or len(turned.inputs) != 2:
        return None
    (second, factor), first = split_scale(turned.inputs[0]), turned.inputs[1]
    if factor != -1 or (first.op, first.shape, first.inputs) != ("view", second.shape, second.inputs):
        return None
    half, last = first.shape[-1], turned.rank - 1
    moved = tuple((axis, start + half * step * (axis == last), step) for axis, start, step in first["picks"])
    if second.op != "view" or second["picks"] != moved or isinstance(half, Size):
        return None
    return algebra.view(first.inputs[0], turned.shape, first["picks"])
