"""Cut an FX graph into the regions that tilescout runs, and the rest."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils._pytree import tree_leaves

from tilescout.graph.tensor import Graph, Tensor, in_order
from tilescout.torch_backend.convert import Sizes, convert, stand_in

# A region copies its inputs and its outputs, which takes as long as two elementwise operators.
_FEWEST_LIGHT_NODES = 3
REGION = "region_"


def partition(module: GraphModule, sizes: Sizes, device: torch.device) -> list[tuple[Node, str]]:
    """Make each region a submodule. Gives the nodes that PyTorch has to compute, each with the reason."""
    _drop_idle_restriding(module)
    reasons: dict[Node, str] = {}
    heavy: set[Node] = set()
    for node in (calls := [node for node in module.graph.nodes if node.op == "call_function"]):
        try:
            if _is_heavy(_tried(node, sizes, device)):
                heavy.add(node)
        except Exception as error:
            # A form that a converter does not expect can fail anywhere in it.
            reasons[node] = str(error).rstrip(".") or type(error).__name__
        if node.target is operator.getitem and node.args[0] in reasons:
            reasons[node] = reasons[node.args[0]]
    supported = set(calls) - reasons.keys()
    _repeat_views_outside(module, supported)
    support = create_op_support(lambda _, node: node in supported)
    partitioner, regions = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True), []
    for region in partitioner.propose_partitions():
        computing = list(filter(_computes, region.nodes))
        if heavy.intersection(computing) or len(computing) >= _FEWEST_LIGHT_NODES:
            regions.append(region)
        else:
            reasons |= dict.fromkeys(computing, "it is too little work for a region of its own")
    left = [(node, reason) for node, reason in reasons.items() if _computes(node)]
    partitioner.fuse_partitions(regions, REGION)
    return left


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [each for each in tree_leaves([node.meta.get("val") for node in nodes]) if isinstance(each, torch.Tensor)]


def _drop_idle_restriding(module: GraphModule) -> None:
    """A global pool gives its axes of size 1 the strides of a channels-last image, which would end a region."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        before, after = (each.meta["val"] for each in (node.args[0], node))
        walks = [
            (
                x.storage_offset(),
                *((size, str(size) != "1" and step) for size, step in zip(x.shape, x.stride(), strict=True)),
            )
            for x in (before, after)
        ]
        # As text, since comparing symbolic sizes would add guards.
        if str(walks[0]) == str(walks[1]):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _tried(node: Node, sizes: Sizes, device: torch.device) -> Any:
    """Convert a node by itself."""
    if node.target is operator.getitem:
        return None
    result = convert(node, lambda each: stand_in(each.meta["val"], sizes), sizes, Graph())
    # Only the first result counts: a GPU's attention also gives seeds, which are on the CPU.
    operands = [each for each in tensors_of(node.all_input_nodes) if each.ndim or each.device.type != "cpu"]
    for each in (*tensors_of([node])[:1], *operands):
        if each.device != device:
            raise ValueError(f"it has a tensor on {each.device}, and the regions run on {device}")
    return result


def _is_heavy(result: Any) -> bool:
    tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    return any(each.op == "kernel" for each in in_order(tensors))


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def _computes(node: Node) -> bool:
    return node.target is not operator.getitem and not _is_view(node) and bool(tensors_of([node]))


def _repeat_views_outside(module: GraphModule, supported: set[Node]) -> None:
    """PyTorch takes the views that it reads or returns. They then cost no copy, and share memory as they should."""
    for node in reversed(list(module.graph.nodes)):
        if node in supported and _is_view(node) and not supported.issuperset(node.users):
            with module.graph.inserting_after(node):
                outside = module.graph.node_copy(node)
            node.replace_all_uses_with(outside, lambda user: user not in supported)
            if not node.users:
                module.graph.erase_node(node)
