"""The passes over a graph, in order."""

import functools
from collections.abc import Callable
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.errors import ModelError
from tilescout.graph import algebra
from tilescout.graph.onnx.importer import import_graph
from tilescout.graph.onnx.reader import OnnxFile, Shapes
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes import (
    activations,
    attention,
    coded_weights,
    decoding,
    epilogues,
    normalisations,
    patterns,
    quantisation,
    rearrangements,
    rescaling,
    scatters,
    siblings,
)
from tilescout.graph.passes.dead_rows import drop_dead_rows
from tilescout.graph.passes.formulas import make_layers
from tilescout.graph.passes.lineups import Lineup, latest_race
from tilescout.graph.passes.packed_heads import unpack_heads
from tilescout.graph.passes.partition import has_family, move_to_npu, on_npu
from tilescout.graph.tensor import Graph, Tensor, is_ranged
from tilescout.graph.transposes import shortened
from tilescout.ir.dtypes import is_integer
from tilescout.ir.elementwise import OPERATIONS
from tilescout.ir.sizes import Size, lowest, symbols_of
from tilescout.logs.store import Store
from tilescout.ops import Conv2d, Workload

# Constants of up to this many integers are compared: each layer makes its own positions, for the same mask.
_MOST_COMPARED = 8192
_REWRITES = (
    activations.spelt_activation,
    normalisations.spelt_norm,
    normalisations.spelt_softmax,
    attention.fuse_attention,
    quantisation.integer_kernel,
    quantisation.float8_kernel,
    coded_weights.coded_kernel,
    coded_weights.spread_blocks,
    scatters.transposed_scatter,
)
# Each is taken only if the target has a family for it.
_KERNEL_VARIANTS = (
    attention.without_constant_mask,
    attention.token_major_attention,
    patterns.transposed_operand,
    patterns.padded_convolution,
    quantisation.narrow_weights,
)


def optimised_graph(
    file: OnnxFile,
    shapes: Shapes | None,
    target: Target | None,
    store: Store | None,
    winograd: bool = True,
    state: StateNames = None,
    fallback: str | None = None,
) -> Graph:
    """A graph of nothing but inputs, constants, reshapes, kernels and Relax's functions.

    Without a target, every variant and fusion is taken.
    """
    graph = import_graph(file, shapes, state, fallback)
    if graph.measured and (target is None or backend_of(target).host):
        raise ModelError(f"A model for {target or 'an NPU'} needs fixed shapes, and data decide {min(graph.measured)}.")
    if graph.ranges and (backend_of(target).host if target else not graph.state):
        remedy = f"Give {' and '.join(graph.ranges)} one size."
        raise ModelError(f"A model for {target or 'an NPU'} needs fixed shapes. {remedy}")
    optimise(graph, target, winograd, decoder=bool(graph.ranges))
    if store and target:
        Lineup.of(latest_race(graph, target, store)).apply(graph)
    return graph


def optimise(graph: Graph, target: Target | None, winograd: bool, decoder: bool) -> None:
    """`decoder` adds the rewrites that spare a transformer its copies, for ranged sizes or for a graph of PyTorch's."""
    _eliminate_common_subexpressions(graph)
    for rule in _REWRITES:
        _rewrite(graph, rule)
    _rewrite(graph, _fold_constants)
    _rewrite(graph, functools.partial(coded_weights.float_activations, target))
    _rewrite(graph, quantisation.pool_of_bytes)
    _rewrite(graph, quantisation.concat_of_bytes)
    _rewrite(graph, functools.partial(epilogues.folded_batch_norm, graph.uses()))
    if decoder:
        _rewrite_for_decoding(graph)
    elif target and not backend_of(target).host:
        _rewrite(graph, decoding.unrepeated_heads)
        _rewrite(graph, decoding.rotary_in_one_pass)
    if decoder and not graph.ranges:
        unpack_heads(graph)
    # Chips share out each product's heads, which a merged product would mix.
    if graph.growth and target:
        decoding.merge_products(graph)
    _choose_kernel_variants(graph, target)
    _eliminate_common_subexpressions(graph)
    for fusion in (epilogues.absorbed, epilogues.requantised):
        _fuse(graph, fusion, target)
    # A plan for several chips cuts plain products.
    if decoder and target:
        _fuse_gates(graph, target)
    if target and target.kind == "cuda":
        _rewrite(graph, functools.partial(patterns.reduction_of_halves, graph.uses()))
    if target and backend_of(target).host:
        move_to_npu(graph, target)
        _eliminate_common_subexpressions(graph)
    else:
        _fuse_rescalings(graph, target)
        if not (graph.ranges or graph.measured) and target:
            drop_dead_rows(graph)
    rearrangements.gather_rows(graph)
    make_layers(graph, through_reshapes=decoder)
    if graph.ranges:
        decoding.tie_embeddings(graph)
    _rule_out_empty_kernels(graph)
    if not winograd:
        _rule_out_winograd(graph)


def _rewrite(graph: Graph, rule: Callable[[Tensor], Tensor | None]) -> None:
    for tensor in graph.order():
        if (equal := rule(tensor)) is not None:
            _replace(tensor, equal)


def _rewrite_for_decoding(graph: Graph) -> None:
    _rewrite(graph, decoding.unrepeated_heads)
    decoding.grow_in_place(graph)
    _rewrite(graph, decoding.attention_over_caches)
    _rewrite(graph, decoding.rotary_in_one_pass)


def _choose_kernel_variants(graph: Graph, target: Target | None) -> None:
    for tensor in graph.order():
        for variant in _KERNEL_VARIANTS:
            if (equal := variant(tensor)) is not None and _available(tensor, equal, target):
                tensor.become(equal)
        if (equal := _without_copies(tensor)) is not None:
            _replace(tensor, equal)


def _rule_out_empty_kernels(graph: Graph) -> None:
    """The range of a tunable kernel starts at 1."""
    for tensor in graph.computed():
        for size in (getattr(tensor["work"], name) for name in tensor["work"].ranged) if tensor.op == "kernel" else ():
            # A step with nothing to write is left out, if a measured size is the reason.
            measured = any(each.name in graph.measured for each in symbols_of(size))
            if isinstance(size, Size) and lowest(size) < 1 and not (measured and tensor.size % size == 0):
                graph.conditions.setdefault(size - 1, f"{size} to be at least 1 for the node {tensor.source}")


def _rule_out_winograd(graph: Graph) -> None:
    for tensor in graph.computed():
        if isinstance(work := tensor.attributes.get("work"), Conv2d):
            tensor.attributes = tensor.attributes | {"work": work.replace(algo="no_winograd")}


def _available(original: Tensor, variant: Tensor, target: Target | None) -> bool:
    kernel = variant if variant.op == "kernel" else variant.inputs[0]
    return _stays_supported(original["work"], kernel["work"], target)


def _stays_supported(before: Workload, after: Workload, target: Target | None) -> bool:
    if target is None:
        return True

    def runs(work: Workload) -> bool:
        return on_npu(work, target) is not None if backend_of(target).host else has_family(work, target)

    return runs(after) or not runs(before)


def _replace(tensor: Tensor, equal: Tensor) -> None:
    if equal.shape != tensor.shape or equal.op == "input":
        equal = Tensor("reshape", (equal,), tensor.shape, tensor.dtype)
    tensor.become(equal)


def _without_copies(tensor: Tensor) -> Tensor | None:
    if tensor.op == "view" and tensor.inputs[0].op == "view":
        equal = algebra.view(tensor.inputs[0], tensor.shape, tensor["picks"])
        tensor.become(equal if equal.op == "view" else Tensor("reshape", (equal,), tensor.shape, tensor.dtype))
    return shortened(tensor) or rearrangements.sunk(tensor)


def _fold_constants(tensor: Tensor) -> Tensor | None:
    """Dequantise the weights that no integer kernel took, and fold what is computed from them."""
    if tensor.op == "kernel" and tensor["work"].op == "matmul" and tensor.inputs[1].known:
        tensor.attributes = {"work": tensor["work"].replace(const_b=True)}
    if not all(each.known for each in tensor.inputs) or is_ranged(tensor.shape):
        return None
    if tensor.op in OPERATIONS:
        return algebra.fold(tensor)
    if tensor.op == "view":
        return algebra.view(tensor.inputs[0], tensor.shape, tensor["picks"])
    return algebra.reshape(tensor.inputs[0], tensor.shape) if tensor.op == "reshape" else None


def _eliminate_common_subexpressions(graph: Graph) -> None:
    """Exporters repeat work: for example, they compute the mask again in every layer."""
    seen: dict[Any, Tensor] = {}
    first: dict[Tensor, Tensor] = {}
    for tensor in graph.order():
        tensor.inputs = tuple(first[each] for each in tensor.inputs)
        key: Any = tensor
        if tensor.known and is_integer(tensor.dtype) and tensor.size <= _MOST_COMPARED:
            key = tensor.shape, tensor.dtype, tensor.data.tobytes()
        elif tensor.op not in ("input", "constant") or tensor.scalar is not None:
            value = tuple(tensor.data.flat) if tensor.op == "sizes" else repr(tensor.scalar)
            key = tensor.op, tensor.inputs, tensor.shape, tensor.dtype, value, *tensor.attributes.items()
        first[tensor] = seen.setdefault(key, tensor)
    graph.named.update({name: first.get(tensor, tensor) for name, tensor in graph.named.items()})


def _fuse(graph: Graph, fusion: Callable[[Tensor, int], Tensor | None], target: Target | None) -> None:
    uses = graph.uses()
    for tensor in graph.order():
        # The later input first: the earlier one is then ready to be its residual.
        for side, producer in reversed(list(enumerate(tensor.inputs))):
            fused = fusion(tensor, side) if uses[producer] == 1 else None
            if fused and (fused.op != "kernel" or _can_fuse(producer["work"], fused["work"], target)):
                tensor.become(fused)
                break


def _fuse_gates(graph: Graph, target: Target | None) -> None:
    uses = graph.uses()
    for tensor in graph.order():
        if (gate := siblings.gated_product(uses, tensor)) and _available(tensor.inputs[0], gate, target):
            tensor.become(gate)


def _fuse_rescalings(graph: Graph, target: Target | None) -> None:
    uses = graph.uses()
    for tensor in graph.order():
        if (found := rescaling.rescaled(tensor, uses)) and _can_fuse(found[0]["work"], found[1]["work"], target):
            tensor.become(found[1])


def _can_fuse(plain: Workload, fused: Workload, target: Target | None) -> bool:
    return plain.light or _stays_supported(plain, fused, target)
