"""Collectives that were measured on several chips, each as the schedule that tt-metal gives it."""

from dataclasses import dataclass
from typing import Any

from tilescout import tables
from tilescout.backends.npu.model.chips import estimate, timing
from tilescout.backends.npu.model.chips.estimate import Method
from tilescout.backends.npu.model.chips.tasks import TaskList
from tilescout.backends.npu.model.chips.topology import chain
from tilescout.backends.npu.target import MOST_CHIPS, Npu
from tilescout.backends.npu.validation.rows import TYPE_NAMES, Kind, Measured, choice, positive_number, whole_number
from tilescout.ir.dtypes import TYPES
from tilescout.ops.collectives import COLLECTIVES, AllGather, Collective, ReduceScatter
from tilescout.schedules.npu.chips.collective import CollectiveFamily
from tilescout.schedules.npu.chips.exchange import Exchange

_OPERATORS = {each.op: each for each in COLLECTIVES}
_TOPOLOGIES = {"line": "line", "linear": "line", "ring": "ring", "mesh": "mesh"}
# Up to this size, a ring's reduce-scatter sends each term straight to its owner.
_MOST_DIRECT_BYTES = 512 << 10


@dataclass(frozen=True)
class MeasuredCollective(Measured):
    work: Collective
    program: None

    @property
    def fold(self) -> tuple[Any, ...]:
        return self.setup["topology"], self.setup["chips"]

    def cycles(self, target: Npu) -> float:
        """In closed form, since a fit asks thousands of times."""
        box = self.machine(target)
        phases = self._phases(box)
        return sum(estimate.seconds(box, work.op, work.bytes, method) for work, method in phases) / box.seconds(1)

    def predict(self, target: Npu) -> dict[str, Any]:
        box, found = self.machine(target), []
        for work, method in self._phases(box):
            tasks = TaskList(box, work.output)
            CollectiveFamily().write(work, Exchange(tasks, method), {})
            found.append(timing.figures(tasks, {}))
        return max(found, key=lambda each: each["cycles"]) | {"cycles": sum(each["cycles"] for each in found)}

    def _phases(self, box: Npu) -> list[tuple[Collective, Method]]:
        kinds = [ReduceScatter] * self.work.reduces + [AllGather] * self.work.gathers
        return [(work, _method(work, box)) for work in (kind.create(self.work.fields) for kind in kinds)]


def _method(work: Collective, box: Npu) -> Method:
    """A ring reduces a step at a time. The other kernels stream, in chunks that are taken to be well chosen."""
    if work.reduces and chain(box)[1]:
        return Method("direct" if work.bytes <= _MOST_DIRECT_BYTES and box.topology == "ring" else "ring")
    streamed = (Method("ring", chunks) for chunks in estimate.chunk_counts(box))
    return min(streamed, key=lambda method: estimate.seconds(box, work.op, work.bytes, method))


def _read(row: tables.Row, target: Npu) -> Measured:
    cells = row.cells
    setup: dict[str, Any] = {
        "chips": whole_number(cells, "chips", highest=MOST_CHIPS),
        "topology": _TOPOLOGIES[choice(cells, "topology", list(_TOPOLOGIES), target.topology)],
        "links": whole_number(cells, "links_per_direction", target.links, 1024),
        "link_gb_per_s": positive_number(cells, "link_gb_per_s") or target.link_gb_per_s,
    }
    if setup["chips"] == 1:
        raise ValueError("chips=1 has nothing to send. A collective needs at least 2.")
    if setup["chips"] != target.chips:
        setup["mesh_rows"] = 0
    # Only bytes matter to the links, so any type is timed as one whose elements the bytes divide into.
    choice(cells, "dtype", [*TYPES, *TYPE_NAMES], "bfloat16")
    size = whole_number(cells, "bytes", highest=2**48)
    dtype = "float32" if cells.get("dtype", "").lower() == "float32" and size % 4 == 0 else "bfloat16"
    operator = _OPERATORS[choice(cells, "op", list(_OPERATORS))]
    work = operator(bytes=size + size % 2, dtype=dtype, chips=setup["chips"])
    return MeasuredCollective(row.line, work, None, setup, positive_number(cells, "time_ns"))


COLLECTIVE = Kind(
    required=("op", "chips", "bytes"),
    optional=("time_ns", "topology", "links_per_direction", "link_gb_per_s", "dtype", "memory"),
    read=_read,
    constants=(
        "chips.ring_efficiency",
        "chips.copy_share",
        "chips.add_share",
        "chips.handshake_cycles",
        "chips.skew_cycles",
    ),
)
