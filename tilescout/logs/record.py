"""One trial, as one line of a log. docs/tuning.md has the format."""

import itertools
import json
import math
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.backends import BACKENDS, Target
from tilescout.errors import LogError
from tilescout.family import Candidate, Knobs
from tilescout.tables import MOST_DEPTH, levels
from tilescout.version import VERSION, tvm_version

FORMAT_VERSION = 1
_NUMBER = (int, float)
# A later release may add kinds of target. Each is part of a file's name.
_KIND = re.compile(r"\w[\w.:+-]{0,63}")
_REQUIRED: dict[str, Any] = {"workload": str, "target": dict, "family": str, "knobs": dict, "outcome": str}
# These may be null or left out.
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(("seconds", "drift", "predicted", "error", "time"), _NUMBER),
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
    # The measured time: the median of `samples`.
    seconds: float | None = None
    # How many times slower the machine was than for the records before it, as racing the best of them showed.
    drift: float = 1.0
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
    # On a failure, a hash of the code that failed: once that has changed, the candidate is tried again.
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
    def score(self) -> float:
        """What ranks the records of one group, lowest first: the time with the machine's drift cancelled."""
        return self.seconds / self.drift if self.ok and self.seconds else math.inf

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.family, self.knobs)

    @property
    def title(self) -> str:
        """What reports call its workload. The key of a user's function says little, so that has its signature."""
        signature = self.details.get("signature")
        return signature if isinstance(signature, str) and self.workload.startswith("function:") else self.workload

    @property
    def placement(self) -> dict[str, Any]:
        """The knobs that put an operand elsewhere than in the device's main memory."""
        backend = BACKENDS.get(self.target.get("kind", ""))
        return backend.placement(self.knobs) if backend else {}

    @property
    def group(self) -> tuple[str, str, str]:
        """The same for records whose times can be compared: the workload, the target with any placement, and TVM."""
        return self.workload, json.dumps(self.target | self.placement, sort_keys=True), self.tvm

    def measured_on(self, target: Target) -> bool:
        """Whether the time holds for this target, with the TVM that is installed."""
        return self.target == target.identity and self.tvm == tvm_version()

    def to_json(self) -> dict[str, Any]:
        data = _plain({"format": FORMAT_VERSION} | vars(self))
        if self.drift == 1 and _was_measured(data["seconds"], data["samples"]):
            del data["drift"]
        return data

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
        kind, op = data["target"].get("kind"), data["workload"].partition(":")[0]
        if not (isinstance(kind, str) and _KIND.fullmatch(kind) and op.isidentifier()):
            raise ValueError("its operator or its kind of target is not a name")
        if line.count(b"[") + line.count(b"{") > MOST_DEPTH and sum(1 for _ in levels(data)) > MOST_DEPTH:
            raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
        if data["outcome"] == "ok" and not 0 < fields.get("seconds", 0) < 1e300:
            raise ValueError("it has no time")
        if not all(isinstance(value, (str, *_NUMBER)) for value in data["knobs"].values()):
            raise ValueError("a knob is not a number or text")
        if not all(isinstance(each, _NUMBER) and 0 <= each < 1e300 for each in fields.get("samples", ())):
            raise ValueError("a sample is not a time")
        if "drift" not in fields and not _was_measured(fields.get("seconds"), fields.get("samples", [])):
            # Release 0.1 logged the score as `seconds`.
            measured = statistics.median(fields["samples"])
            fields |= {"seconds": measured, "drift": measured / fields["seconds"]}
        if not 0 < fields.get("drift", 1) < 1e300:
            raise ValueError("its drift is not a positive number")
        fields.setdefault("tvm", "")
        return cls(**fields)


def _was_measured(seconds: float | None, samples: list[float]) -> bool:
    """Whether a time lies among its samples, which are logged to five figures."""
    return not (seconds and samples and all(samples)) or min(samples) * 0.9999 <= seconds <= max(samples) * 1.0001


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
    return min((record for record in records if record.ok), key=lambda record: record.score, default=None)


def ranked(records: Iterable[Record]) -> list[Record]:
    """Those that work, fastest first."""
    return sorted((record for record in records if record.ok), key=lambda record: record.score)


def replaced(records: Iterable[Record]) -> Callable[[Record], bool]:
    """A predicate for the records that one of these supersedes, by timing their knobs again on a changed program."""
    later: dict[object, list[Record]] = {}
    for record in records:
        if isinstance(program := record.details.get("replaces"), str):
            later.setdefault((record.group, record.family, program), []).append(record)

    def test(old: Record) -> bool:
        again = later.get((old.group, old.family, old.program or ""), ()) if later else ()
        return any(old.knobs.items() <= new.knobs.items() and (old.time or 0) < (new.time or 0) for new in again)

    return test


def may_replace(line: bytes) -> bool:
    """A quick test of a raw line: whether its record may supersede another."""
    return b'"replaces"' in line


def without_replaced(records: Iterable[Record]) -> list[Record]:
    listed = list(records)
    return list(itertools.filterfalse(replaced(listed), listed))
