"""What limits a workload on several chips."""

from collections import Counter
from typing import Any

from tilescout.backends.npu.compiler import program_figures
from tilescout.backends.npu.model.chips import timing
from tilescout.backends.npu.target import Npu
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.schedules.npu.chips.family import ChipsProgram
from tilescout.schedules.npu.chips.kernels import Local

# For each bottleneck: the kind of limit, its name in a sentence, and what would help.
_LIMITS = {
    "compute": ("compute", "the busiest chip's kernels", "Explain a shard on one chip to see what limits it."),
    "link": ("bandwidth", "the busiest link", "More or faster links, a ring or a narrower type would help."),
    "workers": ("bandwidth", "the cores that serve the links", "More or faster links, or a narrower type, would help."),
    "latency": ("dispatch", "launches, hops and waits", "Fewer chips, or one larger workload for many, would help."),
}


def details(program: ChipsProgram, work: Workload, box: Npu) -> dict[str, Any]:
    figures = program_figures(program, work, box)
    limit, name, advice = _LIMITS[figures["bottleneck"]]
    sentence = (
        f"Limited by {name}: {figures['busy'][figures['bottleneck']] / figures['cycles']:.0%} of "
        f"{units.duration(figures['seconds'])}, modelled on a {box.topology} of {box.chips}. "
        f"{figures['transfers']:,} transfers carry {units.size(figures['bytes_moved']['links'])} over the links."
    )
    if figures["unit_calls"]:
        sentence += f" The busiest chip's kernels hide all but {units.duration(figures['exposed_seconds'])}."
    if box.chips == 1:
        sentence, advice = f"{box} is one chip, so nothing is sent.", "Set chips.count, or use npu:t3000."
    shards = Counter(task.kernel for task in program.tasks.tasks if isinstance(task.kernel, Local))
    return figures | {
        "modelled": True,
        "verdict": {"limit": limit, "sentence": sentence, "advice": advice},
        "shards": {str(kernel): count for kernel, count in shards.items()},
        "timeline": timing.timeline(program.tasks),
    }
