"""How a model divides between an NPU and the CPU, and what moving its tensors costs. Every cost is modelled."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tilescout.backends.npu.estimate import move_seconds
from tilescout.graph.passes.partition import refusal
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ops.layers import Elementwise
from tilescout.report import units
from tilescout.report.display import Block, Paragraph, Table


def split(graph: Graph, layers: list[dict[str, Any]], target: Any) -> dict[str, Any]:
    """Set each layer's device and time, and give the regions, the moves and the total time."""
    computed = graph.computed()
    by_tensor = dict(zip(computed, (each for each in layers if not each["op"].startswith("lay out")), strict=True))
    readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in (*graph.inputs.values(), *computed)}
    for tensor in computed:
        for source in _sources(tensor):
            readers[source].append(tensor)
    results = {each.storage for each in graph.roots}
    kernels = {tensor: by_tensor[tensor]["modelled"] for tensor in computed if tensor.attributes.get("npu")}
    # Rearranging a tensor between two of the NPU's kernels is not worth two crossings.
    copies = {
        tensor
        for tensor in computed
        if _only_moves(tensor) and tensor not in results and {*_sources(tensor), *readers[tensor]} <= kernels.keys()
    }
    resident = copies | kernels.keys()

    moves = []
    for tensor, users in readers.items():
        layer, whole_pass = by_tensor.get(tensor, {}), move_seconds(target, tensor.bytes)
        if tensor in kernels:
            layer |= {"device": "npu", "seconds": kernels[tensor]["seconds"]}
            if seconds := kernels[tensor]["layout_seconds"]:
                detail = f"rows to {kernels[tensor]['layout']} and back"
                moves.append(_move("layout change", tensor.inputs[0], tensor.source, detail, seconds, inside=True))
        elif tensor in copies:
            layer |= {"device": "npu", "seconds": whole_pass}
            moves.append(_move("layout change", tensor, users[0].source, "a transpose or slice", whole_pass, True))
        elif layer:
            heavy = tensor.op == "kernel" and not tensor["work"].light
            layer["reason"] = refusal(tensor["work"], target) if heavy else "No NPU kernel computes it."
        across = [each.source for each in users if (each in resident) != (tensor in resident)]
        if across or (tensor in resident and tensor in results):
            detail = "NPU to CPU" if tensor in resident else "CPU to NPU"
            moves.append(_move("crossing", tensor, next(iter(across), "the output"), detail, whole_pass))
        for user in users if tensor in kernels else ():
            if user in kernels:
                moves += _resharding(tensor, user, kernels[tensor], kernels[user], target)
    regions = list(_regions(layers))
    seconds = sum(each["seconds"] for each in (*regions, *moves) if not each.get("within_layers"))
    return {"seconds": seconds, "modelled": True, "regions": regions, "moves": moves}


def region_blocks(facts: dict[str, Any]) -> Iterable[Block]:
    rows = [
        (each["device"], each["layers"], each["first"], each["last"], units.duration(each["seconds"]), each["reason"])
        for each in facts["regions"]
    ]
    yield Paragraph("Regions. The NPU's times are modelled, and the CPU's are measured on this machine.", strong=True)
    yield Table(("device", "layers", "first", "last", "time", "why not on the NPU"), rows)
    yield Paragraph(
        "Moves. The NPU's description has no host link, so a crossing costs one pass through DRAM.", strong=True
    )
    costs = [
        (
            units.size(x["bytes"]),
            units.duration(x["seconds"]),
            "in the layers' times" if x["within_layers"] else "extra",
        )
        for x in facts["moves"]
    ]
    yield Table(
        ("kind", "from", "to", "detail", "size", "modelled time", "counted"),
        [(x["kind"], x["from"], x["to"], x["detail"], *cost) for x, cost in zip(facts["moves"], costs, strict=True)],
    )


def _move(kind: str, tensor: Tensor, reader: str, detail: str, seconds: float, inside: bool = False) -> dict[str, Any]:
    names = {"kind": kind, "from": tensor.storage.source, "to": reader, "detail": detail}
    return names | {"bytes": tensor.bytes, "seconds": seconds, "within_layers": inside}


def _resharding(
    tensor: Tensor, user: Tensor, writer: dict[str, Any], reader: dict[str, Any], target: Any
) -> Iterator[dict[str, Any]]:
    source, destination = writer["out_in"], reader["input_in"]
    if (source, writer["sharding"]) == (destination, reader["sharding"]):
        return
    detail = f"{writer['sharding']} in {source} to {reader['sharding']} in {destination}"
    if source == destination == "dram":
        # One kernel's stores and the other's loads already do it.
        seconds = move_seconds(target, tensor.bytes, "l1", "dram") + move_seconds(target, tensor.bytes, "dram", "l1")
        yield _move("resharding", tensor, user.source, detail, seconds, inside=True)
    else:
        yield _move("resharding", tensor, user.source, detail, move_seconds(target, tensor.bytes, source, destination))


def _sources(tensor: Tensor) -> list[Tensor]:
    return [each for each in dict.fromkeys(each.storage for each in tensor.inputs) if not each.known]


def _only_moves(tensor: Tensor) -> bool:
    work = tensor.attributes.get("work")
    return isinstance(work, Elementwise) and {*work.value.operations} <= {"cast"}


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
