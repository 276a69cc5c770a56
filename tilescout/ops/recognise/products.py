"""What the two kinds of contraction share: a sum's two factors, their types, and the epilogue that follows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilescout.ir.dtypes import BYTES, FLOAT8S, FLOATS, HALVES
from tilescout.ir.expression import Apply, Constant, Expression, Load, Position, apply, replace
from tilescout.ops.epilogue import Epilogue, EpilogueOperand
from tilescout.ops.matrix_layout import Side, merged
from tilescout.ops.recognise.indices import Index, unflatten
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.stages import Access, Buffer, Declined, Stage, accesses, axes_for, axes_of, unrounded
from tilescout.ops.workload import Workload

# Positions that are walked as one axis, outermost first.
Group = Sequence[Position]
_EXACT_CASTS = {
    *((half, "float32") for half in HALVES),
    *((narrow, wide) for narrow in FLOAT8S for wide in FLOATS),
    *((byte, wide) for byte in BYTES for wide in ("int16", "int32")),
    ("int16", "int32"),
}


@dataclass(frozen=True)
class Sums:
    """`value`, over the sums along `terms` of `shared` times each of `others`. One product's factors may swap."""

    output: Buffer
    # The output's axes, split as finely as the indices need.
    axes: tuple[Position, ...]
    terms: tuple[Position, ...]
    shared: Expression
    others: tuple[Expression, ...]
    value: Expression
    # The type in which the definition keeps a factor that it computes.
    computed_dtype: str


def factors(term: Expression, terms: Iterable[Position]) -> tuple[Expression, Expression, list[Expression]]:
    """Two factors, and further ones that are the same in every term of the sum."""
    for half in HALVES:
        term = unrounded(term, half)
    terms = frozenset(terms)
    match term:
        case Apply("where", (condition, kept, Constant(0))):
            return _masked(condition, *factors(kept, terms))
        case Apply("where", (hidden, Constant(0), kept)):
            return _masked(apply("not", hidden), *factors(kept, terms))
        case Apply("divide", (Apply("multiply") as product, divisor), "float32") if axes_of(divisor) < axes_of(term):
            term = product * apply("divide", 1.0, divisor)
    if not (isinstance(term, Apply) and term.op == "multiply"):
        raise Declined("its terms are not products")
    for inner, outer in (term.operands, term.operands[::-1]):
        if not axes_of(outer) & terms:
            first, second, scales = factors(inner, terms)
            return first, second, [*scales, outer]
        if isinstance(inner, Apply) and inner.op == "multiply" and axes_of(inner) == axes_of(term):
            try:
                first, second, scales = factors(inner, terms)
            except Declined:
                # It is one factor and its scales, such as the weights of a single row.
                continue
            for host, other in sorted([(first, second), (second, first)], key=lambda pair: size(axes_of(pair[0]))):
                if axes_of(outer) <= axes_of(host) != axes_of(term):
                    return host * outer, other, scales
    return term.operands[0], term.operands[1], []


def _masked(
    condition: Expression, first: Expression, second: Expression, scales: list[Expression]
) -> tuple[Expression, Expression, list[Expression]]:
    """With the condition in each factor that has all of its axes. The rest is then read for every term."""
    takes = [axes_of(condition) <= axes_of(each) for each in (first, second)]
    rest = [each for each, taken in zip((first, second), takes, strict=True) if not taken]
    if not any(takes) or scales or not all(is_inside(read) for each in rest for read in accesses(each)):
        raise Declined("the condition in its terms belongs to neither factor")
    first, second = (
        apply("where", condition, each, Constant(0, each.dtype)) if taken else each
        for each, taken in zip((first, second), takes, strict=True)
    )
    return first, second, scales


def size(axes: Iterable[Position]) -> int:
    return math.prod(each.extent for each in axes)


def bare(value: Expression) -> Expression:
    """Without the casts that only widen it."""
    while isinstance(value, Apply) and value.op == "cast" and (value.operands[0].dtype, value.dtype) in _EXACT_CASTS:
        value = value.operands[0]
    return value


def stored_dtype(factor: Expression, sums: Sums) -> str:
    value = bare(factor)
    return sums.computed_dtype if value.dtype == "float32" and not isinstance(value, Access) else value.dtype


def without_zero_point(value: Expression) -> tuple[Expression, int]:
    if isinstance(value, Apply) and value.op in ("subtract", "add") and value.dtype == "int32":
        inner, zero_point = value.operands
        if isinstance(zero_point, Constant) and bare(inner).dtype in BYTES:
            return inner, int(zero_point.value) * (1 if value.op == "subtract" else -1)
    return value, 0


def require_types(activations: str, weights: str) -> None:
    if not ({activations, weights} <= {*FLOATS, *FLOAT8S} or (activations in BYTES and weights == "int8")):
        raise Declined(f"no family multiplies {activations} by {weights}")


def side(index: Index, axes: Group) -> Side:
    return merged((each.extent, index.stride(each)) for each in axes)


def by_stride(index: Index, axes: Iterable[Position]) -> list[Position]:
    return sorted(axes, key=lambda each: -abs(index.stride(each)))


def is_inside(access: Access) -> bool:
    """Whether no index leaves its axis, as one under a `where` may."""
    ends = zip((each.bounds for each in access.indices), access.buffer.shape, strict=True)
    return all(lowest >= 0 and highest < extent for (lowest, highest), extent in ends)


class Operands:
    """Collects the buffers that a workload reads, and the new stages that fill some of them."""

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.reads: list[Buffer] = []
        self.stages: list[Stage] = []

    def stored(self, value: Expression, axes: Group, dtype: str) -> Access:
        stage = Stage.storing(unrounded(value, dtype), axes, dtype)
        self.stages.append(stage)
        return Access.of(stage.output, axes)

    def epilogue(self, groups: Sequence[Group]) -> Epilogue:
        """For an output with an axis for each group."""
        shape, operands, loads = tuple(map(size, groups)), list[EpilogueOperand](), {}
        for load in self.sums.value.loads:
            if not isinstance(load, Access | Position):
                continue
            walked = [number for number, group in enumerate(groups) if axes_of(load) & {*group}]
            access, order = self._dense(load, groups, walked)
            operand = EpilogueOperand.along(
                f"operand{len(operands)}", load.dtype, shape, order or [None], access.buffer.constant
            )
            operands.append(operand)
            self.reads.append(access.buffer)
            loads[load] = operand.load
        return Epilogue(replace(self.sums.value, loads), tuple(operands))

    def match(self, workload: Workload, order: Group) -> Match:
        """`order` has the output's axes as the workload writes them."""
        sums = self.sums
        if tuple(order) == sums.axes:
            return Match(workload, tuple(self.reads), (sums.output,), tuple(self.stages))
        shape = tuple(each.extent for each in order)
        written = Buffer(f"{sums.output.name}_transposed", shape, sums.output.dtype, sums.output.constant)
        transpose = Stage.storing(Access.of(written, order).value, sums.axes, written.dtype)
        filled = Stage(sums.output, transpose.element(_reshaped(sums.output, transpose.output.shape)))
        return Match(workload, tuple(self.reads), (written,), (*self.stages, filled))

    def _dense(self, load: Load, groups: Sequence[Group], walked: list[int]) -> tuple[Access, list[int]]:
        """An array of just these values, and the groups along its axes."""
        if isinstance(load, Access):
            if not is_inside(load):
                raise Declined("its epilogue pads an operand")
            order = sorted(walked, key=lambda number: -load.offset.stride(groups[number][-1]))
            axes = [each for number in order for each in groups[number]]
            if load.offset == Index.flat(axes, [each.extent for each in axes]) and load.buffer.size == size(axes):
                return load, order
        value = load.value if isinstance(load, Access) else load
        return self.stored(value, [each for number in walked for each in groups[number]], load.dtype), walked


def _reshaped(buffer: Buffer, shape: Sequence[int]) -> list[Index]:
    return list(unflatten(Index.flat(axes_for(buffer.shape), buffer.shape), shape))
