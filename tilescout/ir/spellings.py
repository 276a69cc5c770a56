"""An activation's spellings as expressions of `x`."""

import functools
from collections.abc import Collection
from types import SimpleNamespace

from tilescout.ir.elementwise import ACTIVATIONS, OPERATIONS
from tilescout.ir.expression import Expression, Load, apply

X = Load("x", "float32")


def spellings(name: str) -> list[Expression]:
    functions = SimpleNamespace(**{each: functools.partial(apply, each) for each in OPERATIONS})
    return [spelling(functions, X) for spelling in ACTIVATIONS[name].spellings]


def spelt_with(name: str, available: Collection[str]) -> Expression:
    """An activation for a library that has only the `available` ones. The others become their first spellings."""

    def call(op: str, *operands: Expression) -> Expression:
        if op in available or op not in ACTIVATIONS:
            return apply(op, *operands)
        return ACTIVATIONS[op].spellings[0](functions, *operands)

    functions = SimpleNamespace(**{each: functools.partial(call, each) for each in OPERATIONS})
    return call(name, X)


def offered_by(library: str) -> list[str]:
    """The activations for which a library has an operator of its own."""
    return [name for name, entry in ACTIVATIONS.items() if library in entry.libraries]
