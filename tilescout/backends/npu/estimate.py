"""Where a compiled model's kernels keep their operands."""

from typing import Any

from tilescout.search.build import Choice


def placement(choice: Choice) -> dict[str, Any]:
    """A kernel's time and where its operands lie."""
    details, knobs = choice.artifact.details, choice.candidate.knobs
    return {
        "seconds": details["seconds"],
        "layout": getattr(choice.space.families[choice.candidate.family], "layout", "tiles"),
        "layout_seconds": details["seconds"] * details["stalls"]["layout"] / details["cycles"],
        "sharding": knobs.get("sharding", "height"),
        **{name: knobs.get(name, "dram") for name in ("input_in", "out_in")},
    }
