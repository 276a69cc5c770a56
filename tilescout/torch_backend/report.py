"""What became of each graph that Dynamo captured."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    # For each region, the layers of its latest build, as in `Model.layers`. A region is built in its first call.
    regions: list[list[dict[str, Any]]] = field(default_factory=list)
    # How many nodes PyTorch runs, by their operator and the reason.
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    builds: int = 0

    def __str__(self) -> str:
        lines = [
            f"Region {number}: " + ", ".join(f"{n} {op}" for op, n in Counter(x["op"] for x in layers).most_common())
            for number, layers in enumerate(self.regions, 1)
            if layers
        ]
        lines += [f"PyTorch runs {count} {op}: {reason}." for (op, reason), count in self.left.items()]
        return "\n".join(lines)


REPORTS: list[Report] = []


def reports() -> list[Report]:
    """A report for each graph that was compiled since `torch.compiler.reset()`, oldest first."""
    return list(REPORTS)
