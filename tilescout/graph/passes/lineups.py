"""What a race in the whole model decided, and its record in the log."""

import hashlib
import platform
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.backends import Target
from tilescout.family import Candidate
from tilescout.graph.algebra import apply, reshape
from tilescout.graph.kernels import operands_of, revised
from tilescout.graph.passes.formulas import make_layers
from tilescout.graph.tensor import Graph, Tensor
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.ops import OPERATORS, Workload
from tilescout.ops.contraction import Contraction

_FAMILY = "lineup"


@dataclass(frozen=True)
class Lineup:
    """How a model's workloads run, by their keys."""

    # None is the schedule of the untuned model. A workload that is left out takes the log's fastest.
    schedules: dict[str, Candidate | None] = field(default_factory=dict)
    # Those whose residual and activation are a pass of their own.
    apart: frozenset[str] = frozenset()

    def apply(self, graph: Graph) -> None:
        graph.schedules = self.schedules
        for tensor in graph.computed() if self.apart else ():
            if (work := tunable(tensor)) and work.key in self.apart and without_epilogue(work):
                tensor.become(_taken_apart(tensor))
        if self.apart:
            make_layers(graph)

    def record(self, graph: Graph, target: Target, seconds: float, details: dict[str, Any]) -> Record:
        """It replaces the model's earlier ones, as a trial does whose program has changed."""
        schedules = {key: each and [each.family, each.knobs] for key, each in self.schedules.items()}
        return Record(
            workload=model_key(graph),
            target=target.identity,
            family=_FAMILY,
            knobs={},
            outcome="ok",
            seconds=seconds,
            program=_FAMILY,
            details=details | {"replaces": _FAMILY, "schedules": schedules, "apart": sorted(self.apart)},
            machine=platform.node(),
            time=round(time.time(), 6),
        )

    @classmethod
    def of(cls, record: Record | None) -> Self:
        """Nothing is decided by a record that is missing or damaged."""
        try:
            details = record.details if record else {}
            schedules = {
                key: each and Candidate(str(each[0]), dict(each[1])) for key, each in details["schedules"].items()
            }
            return cls(schedules, frozenset(details["apart"]))
        except (LookupError, TypeError, ValueError, AttributeError):
            return cls()


def latest_race(graph: Graph, target: Target, store: Store) -> Record | None:
    own = (each for each in store.records(model_key(graph)) if each.ok and each.measured_on(target))
    return max(own, key=lambda each: each.time or 0, default=None)


def model_key(graph: Graph) -> str:
    """Models with the same workloads share a race, whatever their names and weights."""
    counts = sorted((work.key, count) for work, count in workloads_of(graph).items())
    return f"model:{hashlib.blake2b(repr(counts).encode(), digest_size=8).hexdigest()}"


def workloads_of(graph: Graph) -> Counter[Workload]:
    return Counter(filter(None, map(tunable, graph.computed())))


def tunable(tensor: Tensor) -> Workload | None:
    work = tensor["work"] if tensor.op == "kernel" else None
    return work.with_own_symbols()[0] if work and work.op in OPERATORS else None


def without_epilogue(work: Workload) -> Workload | None:
    """If it has a residual or an activation that a second pass would compute with the same rounding."""
    if not isinstance(work, Contraction) or work.symbols or work.out_dtype != "float32":
        return None
    return work.replace(act="none", residual=False) if work.residual or work.act != "none" else None


def _taken_apart(tensor: Tensor) -> Tensor:
    work, result = tensor["work"], revised(tensor, {"act": "none", "residual": False})
    if work.residual:
        result = apply("add", result, reshape(operands_of(tensor)["residual"], tensor.shape))
    return result if work.act == "none" else apply(work.act, result)
