"""What a search reports, as it goes and at its end."""

import collections
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescout.backends import Target
from tilescout.logs.record import Record, ranked
from tilescout.ops import Workload


@dataclass(frozen=True)
class Progress:
    """How a search stands after a trial."""

    workload: Workload
    latest: Record
    best: Record | None
    trials: int
    trial_limit: int | None
    seconds_left: float


@dataclass(frozen=True)
class SearchResult:
    workload: Workload
    target: Target
    best: Record
    # Every record of this workload and target in the user's log, failures too.
    records: list[Record] = field(repr=False)
    log: Path

    @property
    def gflops(self) -> float:
        return self.workload.flops / (self.best.seconds or math.inf) / 1e9

    @property
    def families(self) -> dict[str, Record]:
        """Each family's fastest record, fastest first."""
        best: dict[str, Record] = {}
        for record in ranked(self.records):
            best.setdefault(record.family, record)
        return best

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": str(self.workload),
            "target": self.target.identity,
            "best": self.best.to_json(),
            "gflops": self.gflops,
            "trials": len(self.records),
            "failures": dict(collections.Counter(record.outcome for record in self.records if not record.ok)),
            "families": {
                name: {
                    "seconds": record.seconds,
                    "knobs": record.knobs,
                    "scratch_bytes": record.details.get("scratch_bytes"),
                }
                for name, record in self.families.items()
            },
            "log": str(self.log),
        }
