"""A recurrent layer's steps on any target, apart from the products of its state and its weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilescout.ir.builder import Builder, Index, select
from tilescout.ir.emitter import Emitter, Value
from tilescout.ir.sizes import Extent
from tilescout.ir.vectors import constant, convert, splat
from tilescout.ops.layers import PANEL
from tilescout.ops.recurrence import Recurrence

# The memory "state" is [slot, direction, sequence, unit]. Steps take turns to read the hidden state from slots 0 and 1.
# An LSTM's cell. A GRU that resets first keeps the product of its update gate there, and its reset state in the next.
_CARRIED, _RESET, _SLOTS = 2, 3, 4


def state_size(work: Recurrence) -> Extent:
    return _SLOTS * work.directions * work.sequences * work.width


def phases(work: Recurrence) -> list[range]:
    """The gates of each part of a step. Every unit must finish a part before any starts the next."""
    return [range(2), range(2, 3)] if work.resets_first else [range(work.gates)]


@dataclass(frozen=True)
class Cells:
    """One direction. A method that takes a `unit` is for `lanes` units from that one on."""

    writer: Builder
    emitter: Emitter
    work: Recurrence
    direction: Index
    # Gives an operand, "out" or "state".
    array: Callable[[str], Any]
    lanes: int = 1

    def start(self, sequence: Index, unit: Index) -> None:
        for number, slot in enumerate((0, _CARRIED)[: self.work.states]):
            self._store("state", slot, sequence, unit, self._load("initial", self._offset(number, sequence, unit)))

    def source(self, gates: range, step: Index, sequence: Index) -> Index:
        """Where in the state the row starts that these gates' weights multiply."""
        return self.writer.let("source", self._offset(_RESET if gates.start else step % 2, sequence, 0))

    def panel(self, number: Index, gate: int) -> Index:
        """Where it starts in the weights."""
        work = self.work
        return ((self.direction * (work.width // PANEL) + number) * work.gates + gate) * (work.hidden * PANEL)

    def finish(self, gates: range, step: Index, sequence: Index, unit: Index, products: Sequence[Value]) -> None:
        """What follows from these gates' products."""
        work, let = self.work, self.writer.let
        backward = self.direction > 0 if work.directions > 1 else work.backward[0]
        time = let("time", select(backward, self._index(work.steps - 1) - step, self._index(step)))
        row = let("row", ((time * work.sequences + sequence) * work.directions + self.direction) * work.gates)
        projected = [self._load("projected", (row + gate) * work.width + unit) for gate in range(work.gates)]
        hidden = self._load("state", self._offset(step % 2, sequence, unit))
        if gates.stop < work.gates:
            self._store("state", _CARRIED, sequence, unit, products[0])
            reset = work.activated(self._apply, 0, projected[1] + products[1])
            self._store("state", _RESET, sequence, unit, reset * hidden)
            return
        carries = work.states > 1 or work.resets_first
        carried = self._load("state", self._offset(_CARRIED, sequence, unit)) if carries else None
        products = [carried, None, *products] if work.resets_first else products
        first = self.direction * work.vectors
        vectors = [self._load("vectors", (first + each) * work.width + unit) for each in range(work.vectors)]
        for running in self._within_length(time, sequence):
            states = [hidden]
            if running:
                before = carried if work.states > 1 else hidden
                states = [let("next", x) for x in work.next_states(self._apply, projected, products, vectors, before)]
            for slot, value in zip(((step + 1) % 2, _CARRIED), states, strict=False):
                self._store("state", slot, sequence, unit, value)
            self._store("out", time, sequence, unit, states[0] if running else splat(0.0, self.lanes))

    def end(self, sequence: Index, unit: Index) -> None:
        """A sequence of no steps ends with zeros, as in ONNX Runtime."""
        work = self.work
        for ran in self._within_length(0, sequence):
            for number, slot in enumerate((work.steps % 2, _CARRIED)[: work.states]):
                value = self._load("state", self._offset(slot, sequence, unit)) if ran else splat(0.0, self.lanes)
                self._store("out", work.steps + number, sequence, unit, value)

    def _within_length(self, time: Index, sequence: Index) -> Iterator[bool]:
        if not self.work.ragged:
            return self.writer.cases(True)
        length = convert(self.array("lengths").load(sequence), self.writer.index_type)
        return self.writer.cases(tirx.LT(self._index(time), length))

    def _apply(self, name: str, *values: Value) -> Value:
        let, hold = self.writer.let, self.emitter.hold
        return let(name, hold(name, self.emitter.apply(name, *(let("operand", each) for each in values))))

    def _index(self, value: Index) -> Value:
        return constant(value, self.writer.index_type)

    def _offset(self, slot: Index, sequence: Index, unit: Index) -> Index:
        work = self.work
        return ((slot * work.directions + self.direction) * work.sequences + sequence) * work.width + unit

    def _load(self, name: str, offset: Index) -> Value:
        array = self.array(name)
        return self.writer.let(name, array.load(offset, self.lanes) if self.lanes > 1 else array.load(offset))

    def _store(self, name: str, slot: Index, sequence: Index, unit: Index, value: Value) -> None:
        self.array(name).store(self._offset(slot, sequence, unit), value)
