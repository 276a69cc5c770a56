"""Exact simplifications of one node, so that equal definitions give equal expressions."""

from collections.abc import Callable

from tilescout.ir.dtypes import NARROW_FLOATS, is_float, is_integer, working_type
from tilescout.ir.expression import Apply, Constant, Expression, Position, apply, evaluate
from tilescout.ops.recognise.indices import Index

_COMPARISONS = ("less", "less_equal", "equal")
_INT32 = range(-(2**31), 2**31)
_Bounds = tuple[int, int]
# Each takes its extremes at the corners of its operands' bounds.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "subtract": int.__sub__,
    "multiply": int.__mul__,
    "maximum": max,
    "minimum": min,
}


def simplified(node: Expression) -> Expression:
    """Its operands are simplified already. Arithmetic on positions is in int32 wherever that holds it."""
    if not isinstance(node, Apply):
        return node
    first = node.operands[0]
    if node.op == "cast":
        return _cast(first, node.dtype)
    if node.op == "where" and isinstance(first, Constant):
        return node.operands[1 if first.value else 2]
    if all(isinstance(each, Constant) for each in node.operands):
        return Constant(evaluate(node, {}).item(), node.dtype)
    if node.op in ("and", "or") and (known := [each for each in node.operands if isinstance(each, Constant)]):
        (other,) = (each for each in node.operands if each is not known[0])
        return other if known[0].value == (node.op == "and") else known[0]
    if node.op == "power" and node.operands[1] in (Constant(2, node.dtype), Constant(3, node.dtype)):
        return first * first if node.operands[1] == Constant(2, node.dtype) else first * first * first
    return _narrowed(node) or _decided(node) or node


def as_in_tensorir(node: Expression) -> Expression:
    """The table's maximum and minimum keep a NaN, at a cost. TensorIR's do not promise that."""
    if isinstance(node, Apply) and node.op in ("maximum", "minimum"):
        return Apply("larger" if node.op == "maximum" else "smaller", node.operands, node.dtype)
    return node


def as_index(node: Expression) -> Index | None:
    """An integer expression of positions as an index, if it is one."""
    if isinstance(node, Position | Constant):
        return Index.of(node if isinstance(node, Position) else int(node.value)) if is_integer(node.dtype) else None
    if not isinstance(node, Apply) or node.dtype not in ("int32", "int64"):
        return None
    operands = [index for each in node.operands if (index := as_index(each))]
    if len(operands) < len(node.operands):
        return None
    first, second = operands[0], operands[-1]
    if node.op in ("add", "subtract", "cast"):
        return {"add": first + second, "subtract": first - second, "cast": first}[node.op]
    if node.op == "multiply" and not (first.terms and second.terms):
        return second * first.constant if second.terms else first * second.constant
    floored = node.op in ("floor_divide", "mod") or (node.op in ("divide", "fmod") and first.bounds[0] >= 0)
    if floored and not second.terms and second.constant > 0:
        return first % second.constant if "mod" in node.op else first // second.constant
    return None


def bounds(node: Expression) -> _Bounds | None:
    """Of an integer expression of positions."""
    if index := as_index(node):
        return index.bounds
    if not isinstance(node, Apply) or node.dtype not in ("int32", "int64"):
        return None
    operands = [found for each in node.operands[-2:] if (found := bounds(each))]
    if len(operands) < len(node.operands[-2:]):
        return None
    if node.op in _MONOTONIC:
        ends = [_MONOTONIC[node.op](first, second) for first in operands[0] for second in operands[1]]
    else:
        ends = {"where": [*operands[0], *operands[-1]], "abs": [0, *map(abs, operands[0])]}.get(node.op, [])
    return (min(ends), max(ends)) if ends else None


def _cast(value: Expression, dtype: str) -> Expression:
    if isinstance(value, Constant):
        return Constant(evaluate(value.astype(dtype), {}).item(), dtype)
    inner = value.operands[0] if isinstance(value, Apply) and value.op == "cast" else None
    widened = inner and (
        (inner.dtype, value.dtype) == ("int32", "int64") or (inner.dtype in NARROW_FLOATS and value.dtype == "float32")
    )
    # A half goes through float32 on its way to any other type.
    if inner and widened and (dtype == inner.dtype or not is_float(inner.dtype)):
        return inner.astype(dtype)
    return value.astype(dtype) if value.dtype == working_type(value.dtype) else Apply("cast", (value,), dtype)


def _narrowed(node: Apply) -> Expression | None:
    """Relax indexes in int64, which would halve a vector's lanes."""
    if node.operands[-1].dtype != "int64":
        return None
    operands = [_cast(each, "int32") if each.dtype == "int64" else each for each in node.operands]
    wide = [each for each in (*node.operands, node) if each.dtype == "int64"]
    exact = [each.operands[0] if isinstance(each, Apply) and each.op == "cast" else each for each in wide]
    if not all((ends := bounds(each)) and ends[0] in _INT32 and ends[1] in _INT32 for each in exact):
        return None
    return simplified(apply(node.op, *operands)).astype(node.dtype)


def _decided(node: Apply) -> Expression | None:
    """A comparison, a maximum or a minimum of positions that always gives the same answer."""
    if node.op in ("maximum", "minimum") and (ends := bounds(node)) and ends[0] == ends[1]:
        return Constant(ends[0], node.dtype) if ends[0] in _INT32 else None
    if node.op not in _COMPARISONS or node.operands[0].dtype != "int32":
        return None
    sides = [bounds(each) for each in node.operands]
    if not all(ends and ends[0] in _INT32 and ends[1] in _INT32 for ends in sides):
        return None
    lowest, highest = bounds(node.operands[0] - node.operands[1]) or (-1, 1)
    signs = {(lowest > 0) - (lowest < 0), (highest > 0) - (highest < 0), *([0] if lowest < 0 < highest else [])}
    answers = {{"less": sign < 0, "less_equal": sign <= 0, "equal": sign == 0}[node.op] for sign in signs}
    return Constant(answers.pop(), "bool") if len(answers) == 1 else None
