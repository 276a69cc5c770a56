"""One trial, as one line of a log. docs/tuning.md has the format."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.errors import LogError
from tilescout.space import Candidate, Knobs
from tilescout.targets import KINDS, Target
from tilescout.version import VERSION, tvm_version

FORMAT_VERSION = 1
_NUMBER = (int, float)
_REQUIRED: dict[str, Any] = {"workload": str, "target": dict, "family": str, "knobs": dict, "outcome": str}
# These may be null or left out.
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(("seconds", "predicted", "error", "time"), _NUMBER),
    **dict.fromkeys(("checked", "cause", "program", "revision", "tvm", "tilescout", "machine"), str),
    "samples": list,
    "modelled": bool,
    "trace": list,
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
    # What the cost model expected when it proposed the trial, if it had anything to go on.
    predicted: float | None = None
    modelled: bool = False
    checked: str | None = None
    # The largest difference from the reference.
    error: float | None = None
    # Why the trial failed, if it did.
    cause: str | None = None
    # The structural hash of the scheduled program.
    program: str | None = None
    # A hash of the family's own code, on a failure: one that has since been edited is tried again.
    revision: str | None = None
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

    @property
    def group(self) -> tuple[str, str, str]:
        """The same for records whose times can be compared."""
        return self.workload, json.dumps(self.target, sort_keys=True), self.tvm

    def measured_on(self, target: Target) -> bool:
        """Whether the time holds for this target, with the TVM that is installed."""
        return self.target == target.identity and self.tvm == tvm_version()

    def to_json(self) -> dict[str, Any]:
        return _plain({"format": FORMAT_VERSION} | vars(self))

    def to_line(self) -> bytes:
        return json.dumps(self.to_json(), separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        """Raises ValueError for a damaged line, and LogError for one from a later format."""
        data = _DECODER.decode(line.decode())
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise ValueError("it is not a record")
        if data["format"] > FORMAT_VERSION:
            raise LogError(f"has format {data['format']}, and this tilescout reads up to {FORMAT_VERSION}. Upgrade it.")
        # Later releases may add fields without changing the format, so unknown ones are passed over.
        fields = {name: value for name in (*_REQUIRED, *_OPTIONAL) if (value := data.get(name)) is not None}
        for name, kind in (*_REQUIRED.items(), *_OPTIONAL.items()):
            if (name in fields or name in _REQUIRED) and not isinstance(fields.get(name), kind):
                raise ValueError(f"its {name} is missing or of the wrong type")
        if data["target"].get("kind") not in KINDS or not data["workload"].partition(":")[0].isidentifier():
            raise ValueError("its operator or its kind of target is unknown")
        if data["outcome"] == "ok" and not 0 < fields.get("seconds", 0) < 1e300:
            raise ValueError("it has no time")
        if not all(isinstance(value, (str, *_NUMBER)) for value in data["knobs"].values()):
            raise ValueError("a knob is not a number or text")
        fields.setdefault("tvm", "")
        return cls(**fields)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}, which is not JSON")


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and what JSON cannot hold as null, so that no family's figures cost a trial."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else None


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def fastest(records: Iterable[Record]) -> Record | None:
    return min((record for record in records if record.ok), key=lambda record: record.seconds or 0.0, default=None)
