"""What an entry of the elementwise table holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# Writes an operation as TensorIR. It takes an `Emitter`, then the operands: all scalars, or all vectors of one length.
Form = Callable[..., Any]
# Says a function of x in simpler operations. It takes a namespace that has the table's operations by name, then x.
Spelling = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Operation:
    name: str
    # The meaning, on NumPy arrays. The caller rounds the result to the operation's type.
    numpy: Callable[..., Any]
    # Right for every type and target.
    portable: Form
    # Roughly how many vector instructions the fastest form takes.
    cost: int = 1
    arity: int = 1
    # The result's type, or the number of the operand that has it.
    result: int | str = 0
    # Replacements for `portable`, except in float64, by the emitter's kind: "cpu", "cuda" or "te".
    forms: Mapping[str, Form] = field(default_factory=dict)
    # The forms bind any operand that they use twice, so the caller need not.
    inline: bool = False
    # The rest is for activations. Each spelling is recognised in models, and the first stands in where a library has
    # no operator of its own.
    spellings: tuple[Spelling, ...] = ()
    # That operator, with its options, for "onnx", "torch", "numpy", "triton" and "cublas".
    libraries: Mapping[str, tuple[str, Mapping[str, Any]]] = field(default_factory=dict)
    # It is exact on integers, and a positive factor passes through it, so it may come before requantisation.
    exact: bool = False
