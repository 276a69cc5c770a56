"""How many ways a model is split, what is asked of the search, and where its parts lie among the chips."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilescout.backends.npu.model.chips.estimate import send_seconds
from tilescout.backends.npu.target import MOST_CHIPS, Npu
from tilescout.errors import Error, suggest

OBJECTIVES = ("latency", "throughput")
_PINNED = ("data", "tensor", "pipeline", "microbatches")


class Split(NamedTuple):
    # The chips that share an inference's batch, each layer's weights, and the list of layers.
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    # The pieces in which a pipeline takes its share of the batch.
    microbatches: int = 1
    # Copies of all that, which take whole inferences in turn.
    copies: int = 1

    @property
    def chips(self) -> int:
        return self.data * self.tensor * self.pipeline * self.copies

    def __str__(self) -> str:
        return ", ".join(f"{name}={ways}" for name, ways in self._asdict().items() if ways > 1) or "one chip"


@dataclass(frozen=True)
class Goal:
    objective: str = "latency"
    # The pinned ways, or None to search.
    split: Mapping[str, int] | None = None

    @classmethod
    def read(cls, objective: Any, split: Any) -> "Goal":
        """`split` is a dict, or text such as "tensor=4,pipeline=2"."""
        if objective is not None and objective not in OBJECTIVES:
            raise Error(f"There is no objective {str(objective)[:40]}. {suggest(str(objective), OBJECTIVES)}")
        return cls(objective or "latency", None if split is None else _ways(split))

    def seconds(self, plan: Any) -> float:
        """What is made least, of a plan for one chip or for several."""
        return plan.seconds if self.objective == "latency" else plan.interval_seconds


def _ways(split: Any) -> dict[str, int]:
    if isinstance(split, str):
        texts = (map(str.strip, each.partition("=")) for each in split.split(","))
        pairs = [(name, int(ways) if ways.isdecimal() and len(ways) < 10 else ways) for name, _, ways in texts]
    elif isinstance(split, Mapping):
        pairs = list(split.items())
    else:
        raise Error(f'split is a dict, as in {{"tensor": 4, "pipeline": 2}}, and not {repr(split)[:40]}.')
    found: dict[str, int] = {}
    for name, ways in pairs:
        if name not in _PINNED:
            raise Error(f"A split has no {str(name)[:40]!r}. {suggest(str(name), _PINNED)}")
        if name in found:
            raise Error(f"The split gives {name} twice.")
        if isinstance(ways, bool) or not isinstance(ways, numbers.Integral) or not 1 <= int(ways) <= MOST_CHIPS:
            raise Error(f"A split's {name} is a whole number from 1 to {MOST_CHIPS}, and not {repr(ways)[:40]}.")
        found[name] = int(ways)
    return found


def chip_at(box: Npu, place: int) -> int:
    """Places run to and fro along a mesh's rows, so that each is next to the one before.

    The chips that share a layer talk most, so they take neighbouring places. Stages come next, and then the data.
    """
    row, column = divmod(place, columns := box.chip_grid[1])
    return row * columns + (columns - 1 - column if row % 2 else column)


def handover_seconds(box: Npu, tensor: int, stage: int, pieces: float, whole: float) -> float:
    """From a stage's chips to the next's. Each chip has `pieces` bytes of its own, and `whole` that all have.

    Stages of whole rows meet along a row of links, and others at one link, which all the pieces cross.
    """
    columns = box.chip_grid[1]
    lanes, first = (columns if tensor % columns == 0 else 1), stage * tensor
    ends = (first, first + tensor) if lanes > 1 else (chip_at(box, first), chip_at(box, first + tensor))
    return send_seconds(box, whole + pieces * tensor / lanes, *ends)


def link_slowdown(box: Npu, split: Split) -> float:
    """Each chip has its own link to the host, whose memory must feed all that load at once."""
    link = min(box.host_link_gb_per_s, box.dram_gb_per_s)
    return max(1.0, split.chips // split.pipeline * link / max(link, box.host_gb_per_s))
