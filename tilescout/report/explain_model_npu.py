"""How a model divides between an NPU and the CPU, and what moving its tensors costs. Every cost is modelled."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tilescout.graph.partition import refusal
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ops.layers import Elementwise
from tilescout.report import units
from tilescout.report.display import Block, Table, Text


def split(graph: Graph, layers: list[dict[str, Any]], target: Any) -> dict[str, Any]:
    """Set each layer's device and time, and give the regions, the moves and the total time."""
    from tilescout.npu.estimate import move_seconds

    computed = graph.computed()
    by_tensor = dict(zip(computed, (each for each in layers if not each["op"].startswith("lay out")), strict=True))
    readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in (*graph.inputs.values(), *computed)}
    for tensor in computed:
        for source in _sources(tensor):
            readers[source].append(tensor)
    results = {each.storage for each in graph.roots}

    moves = []

    def move(kind: str, tensor: Tensor, reader: str, detail: str, memory: str = "dram") -> float:
        seconds = move_seconds(target, tensor.bytes, memory, memory)
        names = {"kind": kind, "from": tensor.source, "to": reader, "detail": detail}
        moves.append(names | {"bytes": tensor.bytes, "seconds": seconds})
        return seconds

    kernels = {tensor for tensor in computed if tensor.attributes.get("npu")}
    # Moving a tensor from one of the NPU's kernels to another is not worth two crossings.
    copies = {
        tensor
        for tensor in computed
        if _only_moves(tensor) and tensor not in results and {*_sources(tensor), *readers[tensor]} <= kernels
    }
    resident = kernels | copies
    for tensor, users in readers.items():
        layer = by_tensor.get(tensor, {})
        if tensor in kernels:
            layer |= {"device": "npu", "seconds": layer["modelled"]["seconds"]}
        elif tensor in copies:
            # Its time is counted with the moves.
            layer |= {"device": "npu", "seconds": 0.0}
            move("layout change", tensor, users[0].source, "a transpose, slice or broadcast between two kernels")
        elif layer:
            layer["reason"] = (
                refusal(tensor["work"], target) if tensor.op == "kernel" else "The NPU has no such kernel."
            )
        across = [each.source for each in users if (each in resident) != (tensor in resident)]
        if across or (tensor in resident and tensor in results):
            move(
                "crossing",
                tensor,
                next(iter(across), "the output"),
                "NPU to CPU" if tensor in resident else "CPU to NPU",
            )
        for user in (each for each in users if each in kernels):
            before, after = _form(by_tensor.get(tensor) if tensor in kernels else None), _form(by_tensor[user])
            if tensor not in resident:
                continue
            if tensor in kernels and before["layout"] != after["layout"]:
                move("layout change", tensor, user.source, f"{before['layout']} to {after['layout']}")
            elif tensor in kernels and before["sharding"] != after["sharding"]:
                move("resharding", tensor, user.source, f"{before['sharding']} to {after['sharding']}", "l1")
    regions = list(_regions(layers))
    seconds = sum(each["seconds"] for each in (*regions, *moves))
    return {"seconds": seconds, "modelled": True, "regions": regions, "moves": moves}


def blocks(facts: dict[str, Any]) -> Iterable[Block]:
    rows = [
        (each["device"], each["layers"], each["first"], each["last"], units.duration(each["seconds"]), each["reason"])
        for each in facts["regions"]
    ]
    yield Text("Regions. The NPU's times are modelled, and the CPU's are measured on this machine.", strong=True)
    yield Table(("device", "layers", "first", "last", "time", "why not on the NPU"), rows)
    moves = facts["moves"]
    total = units.duration(sum(each["seconds"] for each in moves))
    yield Text(f"Crossings, layout changes and reshardings: {len(moves)}, modelled at {total} together.", strong=True)
    yield Table(
        ("kind", "from", "to", "size", "modelled time", "detail"),
        [
            (x["kind"], x["from"], x["to"], units.size(x["bytes"]), units.duration(x["seconds"]), x["detail"])
            for x in moves
        ],
    )


def _sources(tensor: Tensor) -> list[Tensor]:
    return [each for each in dict.fromkeys(each.storage for each in tensor.inputs) if not each.known]


def _only_moves(tensor: Tensor) -> bool:
    layer = tensor.attributes.get("layer")
    return isinstance(layer, Elementwise) and {*layer.operations} <= {"cast"}


def _form(layer: dict[str, Any] | None) -> dict[str, str]:
    """How a kernel's tensors lie in the grid's memories."""
    if layer is None:
        return {"layout": "rows", "sharding": "none"}
    direct = layer["schedule"].startswith("direct")
    return {
        "layout": "nc1hwc0" if direct else "tiles",
        "sharding": layer["modelled"]["knobs"].get("sharding", "height"),
    }


def _regions(layers: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for device, group in itertools.groupby(layers, lambda layer: layer["device"]):
        members = list(group)
        yield {
            "device": device,
            "layers": len(members),
            "first": members[0]["name"],
            "last": members[-1]["name"],
            "seconds": sum(each["seconds"] for each in members),
            "reason": " ".join(dict.fromkeys(each["reason"] for each in members if "reason" in each)),
        }
