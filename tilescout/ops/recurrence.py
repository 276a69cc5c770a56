"""The part of a recurrent layer that must go step by step. The products of its inputs are a matmul before it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilescout.ir.builder import round_up
from tilescout.ir.elementwise import operation
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent
from tilescout.ops.fields import workload_class
from tilescout.ops.flat import FlatWorkload, flat
from tilescout.ops.layers import PANEL

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
# Takes the name of an elementwise operation and its operands, which may be NumPy's or TensorIR's.
Apply = Callable[..., Any]


@workload_class
class Recurrence(FlatWorkload):
    """ONNX's RNN, GRU or LSTM, with gates in its order. Every axis of units is padded to `width`. The operands are:

    projected   [step, sequence, direction, gate, unit]: the products of the inputs, with the biases
    weights     [direction, panel, gate, hidden, unit of the panel]
    initial     [state, direction, sequence, unit]: the hidden state, and an LSTM's cell
    vectors     [direction, vector, unit]: an LSTM's three peepholes, or the bias that a GRU's reset gate multiplies
    lengths     [sequence], if it is `ragged`. Past its length a sequence gives zeros, and keeps its state.
    out         [step and then state, direction, sequence, unit]
    """

    op = "recurrence"

    cell: str
    steps: Extent
    sequences: Extent
    hidden: int
    # For each direction, whether it runs from the last step.
    backward: tuple[bool, ...]
    # Elementwise operations: for the gates, the candidate and an LSTM's output.
    activations: tuple[str, ...]
    clip: float | None = None
    ragged: bool = False
    vectors: int = 0
    # Whether an LSTM forgets what its input gate lets in.
    coupled: bool = False

    @property
    def label(self) -> str:
        return self.cell

    @property
    def directions(self) -> int:
        return len(self.backward)

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def width(self) -> int:
        return round_up(self.hidden, PANEL)

    @property
    def resets_first(self) -> bool:
        """Whether a GRU's candidate multiplies the state after the reset, and so must wait for that gate."""
        return self.cell == "gru" and not self.vectors

    @property
    def inputs(self) -> tuple[Operand, ...]:
        units = self.directions * self.width
        sizes = {
            "projected": self.steps * self.sequences * self.gates * units,
            "weights": self.gates * self.hidden * units,
            "initial": self.states * self.sequences * units,
        }
        sizes |= {"vectors": self.vectors * units} if self.vectors else {}
        return *flat(self.dtype, **sizes), *(flat("int32", lengths=self.sequences) if self.ragged else ())

    @property
    def output(self) -> Operand:
        return self._out((self.steps + self.states) * self.directions * self.sequences * self.width)

    @property
    def flops(self) -> int:
        return 2 * self.steps * self.sequences * self.directions * self.gates * self.hidden**2

    def activated(self, apply: Apply, number: int, value: Any) -> Any:
        if self.clip is not None:
            value = apply("minimum", apply("maximum", value, -self.clip), self.clip)
        return apply(self.activations[number], value)

    def next_states(
        self, apply: Apply, projected: Sequence[Any], products: Sequence[Any], vectors: Sequence[Any], before: Any
    ) -> list[Any]:
        """`products` are those of each gate's weights, and `before` is the last of the states."""

        def gate(number: int, activation: int = 0, peeped: Any = None) -> Any:
            total = projected[number] + products[number]
            return self.activated(
                apply, activation, total + vectors[number] * peeped if vectors and peeped is not None else total
            )

        if self.cell == "rnn":
            return [gate(0)]
        if self.cell == "gru":
            recurrent = products[2] if self.resets_first else gate(1) * (products[2] + vectors[0])
            update, candidate = gate(0), self.activated(apply, 1, projected[2] + recurrent)
            return [apply("subtract", 1.0, update) * candidate + update * before]
        admitted = gate(0, peeped=before)
        remembered = apply("subtract", 1.0, admitted) if self.coupled else gate(2, peeped=before)
        cell = apply("add", remembered * before, admitted * gate(3, 1))
        return [gate(1, peeped=cell) * apply(self.activations[2], cell), cell]

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        def apply(name: str, *values: Any) -> np.ndarray:
            return operation(name).numpy(*values)

        wide, by_direction = (
            {name: self._wide(each) for name, each in arrays.items()},
            (self.directions, -1, self.width),
        )
        projected = wide["projected"].reshape(self.steps, self.sequences, *by_direction).transpose(2, 0, 3, 1, 4)
        panels = wide["weights"].reshape(self.directions, -1, self.gates, self.hidden, PANEL).transpose(0, 2, 3, 1, 4)
        lengths = arrays["lengths"][:, None] if self.ragged else self.steps
        out = np.zeros(self.output.size).reshape(-1, self.directions, self.sequences, self.width)
        for direction, backward in enumerate(self.backward):
            states = wide["initial"].reshape(self.states, *by_direction)[:, direction]
            weights = panels[direction].reshape(self.gates, self.hidden, self.width)
            vectors = list(wide["vectors"].reshape(by_direction)[direction]) if self.vectors else []
            for step in range(self.steps)[:: -1 if backward else 1]:
                given, products = projected[direction, step], states[0, :, : self.hidden] @ weights
                if self.resets_first:
                    reset = self.activated(apply, 0, given[1] + products[1]) * states[0]
                    products[2] = reset[:, : self.hidden] @ weights[2]
                states = np.where(step < lengths, self.next_states(apply, given, products, vectors, states[-1]), states)
                out[step, direction] = np.where(step < lengths, states[0], 0)
            out[self.steps :, direction] = np.where(lengths > 0, states, 0)
        return out.reshape(-1)
