"""Where a model's kernels keep their operands, and the modelled time of moving a tensor between them."""

from typing import Any

from tilescout.backends.npu.model.costs import cost
from tilescout.backends.npu.model.tasks import GridPass
from tilescout.backends.npu.target import Npu
from tilescout.search.build import Choice


def move_seconds(target: Npu, size: float, source: str = "dram", destination: str = "dram") -> float:
    """One pass of `size` bytes through the grid, between "dram" and "l1"."""
    empty = {"dram": 0.0, "l1": 0.0}
    read, written = empty | {source: size}, empty | {destination: size}
    move = GridPass(name="move", cores=target.cores, operations=0, functions=0, read=read, written=written)
    return target.seconds(cost(move, 1, target).cycles)


def placement(choice: Choice) -> dict[str, Any]:
    """A kernel's time and where its operands lie, from which the moves between kernels are planned."""
    details, knobs = choice.artifact.details, choice.candidate.knobs
    return {
        "seconds": details["seconds"],
        "layout": getattr(choice.space.families[choice.candidate.family], "layout", "tiles"),
        "layout_seconds": details["seconds"] * details["stalls"]["layout"] / details["cycles"],
        "sharding": knobs.get("sharding", "height"),
        **{name: knobs.get(name, "dram") for name in ("input_in", "out_in")},
    }
