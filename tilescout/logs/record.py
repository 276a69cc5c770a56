"""One trial, as one line of a log. docs/tuning.md has the format."""

import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.errors import LogError
from tilescout.space import Candidate, Knobs
from tilescout.targets import Target
from tilescout.version import VERSION, tvm_version

FORMAT_VERSION = 1
OUTCOMES = ("ok", "wrong", "build_error", "crash", "timeout")
_NUMBER = (int, float)
_TYPES: dict[str, Any] = {
    "workload": str,
    "target": dict,
    "family": str,
    "knobs": dict,
    "outcome": str,
    "seconds": (*_NUMBER, type(None)),
    "samples": list,
    "details": dict,
}


@dataclass(frozen=True, kw_only=True)
class Record:
    workload: str
    target: dict[str, Any]
    family: str
    knobs: Knobs
    outcome: str
    # What the search ranks by: the median of `samples`, corrected for drift by racing the best kernel so far.
    seconds: float | None = None
    samples: list[float] = field(default_factory=list)
    modelled: bool = False
    checked: str | None = None
    # The largest difference from the reference.
    error: float | None = None
    # Why the trial failed, if it did.
    cause: str | None = None
    # The structural hash of the scheduled program.
    program: str | None = None
    trace: Any = None
    details: dict[str, Any] = field(default_factory=dict)
    tvm: str = field(default_factory=tvm_version)
    tilescout: str = VERSION
    # The host that measured it, and when, in seconds since 1970.
    machine: str | None = None
    time: float | None = None

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.family, self.knobs)

    def measured_on(self, target: Target) -> bool:
        """Whether the time holds for this target, with the TVM that is installed."""
        return self.target == target.identity and self.tvm == tvm_version()

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION} | {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def to_line(self) -> bytes:
        return json.dumps(self.to_json(), separators=(",", ":"), allow_nan=False).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        """Raises ValueError for a damaged line, and LogError for one from a later format."""
        data = json.loads(line)
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise ValueError("it is not a record")
        if data["format"] > FORMAT_VERSION:
            raise LogError(f"has format {data['format']}, and this tilescout reads up to {FORMAT_VERSION}. Upgrade it.")
        for name, kind in _TYPES.items():
            if not isinstance(data.get(name), kind):
                raise ValueError(f"its {name} is missing or of the wrong type")
        if data["outcome"] == "ok" and not 0 < (data.get("seconds") or 0) < math.inf:
            raise ValueError("it has no time")
        if not all(isinstance(value, (str, *_NUMBER)) for value in data["knobs"].values()):
            raise ValueError("a knob is not a number or text")
        # Later releases may add fields without changing the format.
        return cls(**({"tvm": ""} | {name: value for name, value in data.items() if name in cls.__dataclass_fields__}))


def fastest(records: Iterable[Record]) -> Record | None:
    return min((record for record in records if record.ok), key=lambda record: record.seconds or 0.0, default=None)
