"""The table of elementwise operations. Epilogues, a model's fused layers and constant folding all read it."""

from tilescout.ir import activations, arithmetic
from tilescout.ir.operation import Operation

ACTIVATIONS = {entry.name: entry for entry in activations.ENTRIES}
OPERATIONS = {entry.name: entry for entry in arithmetic.ENTRIES} | ACTIVATIONS


def operation(name: str) -> Operation:
    if name not in OPERATIONS:
        raise ValueError(f"{name!r} is not an elementwise operation. They are {', '.join(sorted(OPERATIONS))}.")
    return OPERATIONS[name]


def result_type(name: str, *operand_types: str) -> str:
    entry = operation(name)
    if len(operand_types) != entry.arity:
        raise ValueError(f"{name} takes {entry.arity} operands, not {len(operand_types)}.")
    return entry.result if isinstance(entry.result, str) else operand_types[entry.result]
