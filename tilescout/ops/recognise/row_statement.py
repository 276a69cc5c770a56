"""From expressions of accesses to a `RowStatement`, whose reads are strides."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilescout.ir.expression import Apply, Constant, Expression, Position, apply, replace, rewrite
from tilescout.ir.operand import Operand
from tilescout.ops.recognise.indices import Index, digits, in_digits
from tilescout.ops.recognise.simplify import as_in_tensorir
from tilescout.ops.recognise.stages import Access, Buffer, Declined, accesses, at
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, StridedPosition, StridedRead


class Row(NamedTuple):
    rows: Sequence[Position]
    # None without a reduction.
    column: Position | None
    reductions: Sequence[Reduction]
    # Each buffer, with the offset and the value of its elements.
    outputs: Sequence[tuple[Buffer, Index, Expression]]


def as_statement(row: Row) -> tuple[RowStatement, tuple[Buffer, ...]]:
    """And the buffer of each of its reads."""
    expressions = [*(each.term for each in row.reductions), *(value for *_, value in row.outputs)]
    written = [offset for _, offset, _ in row.outputs]
    axes = [*row.rows, *([row.column] if row.column else [])]
    finer = digits(axes, [*written, *(each.offset for value in expressions for each in accesses(value))])
    expressions = [rewrite(rewrite(at(each, in_digits(finer)), _unwrapped), as_in_tensorir) for each in expressions]
    written = [each.at(in_digits(finer)) for each in written]
    if row.column and len(finer[row.column]) > 1:
        raise Declined("the elements of a row are not evenly spaced")
    loaded = [each for value in expressions for each in accesses(value)]
    places = list(dict.fromkeys((each.buffer, each.offset) for each in loaded))
    if uneven := [buffer.name for buffer, offset in places if not offset.is_affine]:
        raise Declined(f"it does not walk {uneven[0]} in even strides")
    if not all(each.is_affine for each in written):
        raise Declined("the elements of a row are not evenly spaced")
    positions = list(dict.fromkeys(each for value in expressions for each in value.loads if isinstance(each, Position)))
    offsets = [*written, *(offset for _, offset in places), *map(Index.of, positions)]
    runs = _merged([each for axis in row.rows for each in finer[axis]], offsets)
    runs += [(row.column, row.column.extent)] if row.column else [] if runs else [(Position("only", 1), 1)]

    def strides(offset: Index) -> tuple[int, ...]:
        return tuple(offset.stride(axis) for axis, _ in runs)

    reads = {
        (buffer, offset): StridedRead(
            Operand(f"x{number}", (buffer.size,), buffer.dtype, buffer.constant),
            strides(offset),
            offset.constant,
            clamped=offset.bounds[0] < 0 or offset.bounds[1] >= buffer.size,
        )
        for number, (buffer, offset) in enumerate(places)
    }
    counted = {
        each: StridedPosition(Position(f"position{number}", each.extent), strides(Index.of(each)))
        for number, each in enumerate(positions)
    }
    changes = {each: reads[each.buffer, each.offset].element for each in loaded}
    expressions = [replace(each, changes | {old: new.element for old, new in counted.items()}) for each in expressions]
    reductions = [dataclasses.replace(each, term=term) for each, term in zip(row.reductions, expressions, strict=False)]
    outputs = [
        RowOutput(
            Operand(f"out{number or ''}", buffer.shape, buffer.dtype),
            value,
            per_row=bool(row.column) and not strides(offset)[-1],
            strides=strides(offset) if row.column and strides(offset)[-1] > 1 else None,
        )
        for number, ((buffer, *_), offset, value) in enumerate(
            zip(row.outputs, written, expressions[len(reductions) :], strict=True)
        )
    ]
    shape = tuple(extent for _, extent in runs)
    statement = RowStatement(shape, tuple(reads.values()), tuple(reductions), tuple(outputs), tuple(counted.values()))
    return statement, tuple(buffer for buffer, _ in places)


def _unwrapped(node: Expression) -> Expression:
    """An index that wraps around once, as (i + 3) % n does, is a choice between two strided reads."""
    if not isinstance(node, Access) or len(quotients := list(node.offset.quotients)) != 1:
        return node
    quotient = Index(((quotients[0], 1),))
    (lowest, highest), factor = quotient.bounds, dict(node.offset.terms)[quotients[0]]
    if highest != lowest + 1:
        return node
    offsets = (node.offset + (Index.of(each) - quotient) * factor for each in (lowest, highest))
    # The last index alone gives the offset, which is all that a statement keeps.
    reads = (Access.of(node.buffer, [*[0] * (len(node.indices) - 1), each]) for each in offsets)
    return apply("where", quotients[0].dividend.expression < highest * quotients[0].divisor, *reads)


def _merged(axes: Sequence[Position], offsets: Sequence[Index]) -> list[tuple[Position, int]]:
    """Neighbouring axes that every offset walks as one: the innermost of them, and their number of elements."""
    runs = [(each, each.extent) for each in axes[:1]]
    for outer, inner in itertools.pairwise(axes):
        joined = all(each.stride(outer) == each.stride(inner) * inner.extent for each in offsets)
        runs.append((inner, inner.extent * (runs.pop()[1] if joined else 1)))
    return runs


def with_softmax_shortcuts(
    reductions: Sequence[Reduction], values: Sequence[Expression]
) -> tuple[list[Reduction], list[Expression]]:
    """A term less the row's maximum is not positive. A row's divisor whose reciprocal cannot overflow becomes that."""
    done: dict[Expression, Reduction] = {}

    def is_maximum_of(bound: Expression, term: Expression) -> bool:
        if isinstance(bound, Apply) and bound.op == "maximum":
            return any(is_maximum_of(each, term) for each in bound.operands)
        return bound in done and done[bound].kind == "max_number" and done[bound].term == term

    def is_moderate(divisor: Expression) -> bool:
        term = done[divisor].term if divisor in done and done[divisor].kind == "sum" else None
        return _is(term, "exp_nonpositive") or (
            _is(divisor, "sqrt") and bool(divisor.loads) and done.keys() >= {*divisor.loads}
        )

    def shortened(node: Expression) -> Expression:
        if not isinstance(node, Apply) or node.dtype != "float32":
            return node
        first, last = node.operands[0], node.operands[-1]
        if (
            node.op == "exp"
            and isinstance(first, Apply)
            and first.op == "subtract"
            and is_maximum_of(*first.operands[::-1])
        ):
            return apply("exp_nonpositive", first)
        return (
            first * (1 / last)
            if node.op == "divide" and not isinstance(first, Constant) and is_moderate(last)
            else node
        )

    for reduction in reductions:
        done[reduction.result] = dataclasses.replace(reduction, term=rewrite(reduction.term, shortened))
    return list(done.values()), [rewrite(each, shortened) for each in values]


def _is(node: Expression | None, op: str) -> bool:
    return isinstance(node, Apply) and node.op == op
