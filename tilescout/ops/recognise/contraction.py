"""The form "contraction": a sum of products of two operands, or two that share one, and an elementwise epilogue."""

import contextlib
from collections.abc import Sequence
from functools import reduce
from operator import mul

from tilescout.ir.dtypes import FLOATS, HALVES, working_type
from tilescout.ir.expression import Expression, Load, Position, replace
from tilescout.ops.epilogue import ACCUMULATORS
from tilescout.ops.recognise import block_scaled, coded, convolution, einsum, pieces
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.parts import Factors, Match
from tilescout.ops.recognise.products import Sums, bare, factors, is_inside
from tilescout.ops.recognise.stages import Access, Declined, Definition, Stage, accesses, at, refined


def match(stage: Stage, definition: Definition, given: Factors = Factors.AS_WRITTEN) -> Match:
    if stage.reducer:
        definition = Definition(definition.stages, definition.stored - {stage.output})
        own = Access.of(stage.output, stage.axes)
        return _single(stage, own.value, own, definition, given)
    found = [each for each in accesses(stage.value) if _is_used_once(each, stage, definition)]
    if not found:
        raise Declined("it follows no sum")
    if len(found) == len(ACCUMULATORS):
        with contextlib.suppress(Declined):
            sums = _sums(stage, stage.value, found, definition)
            if not (convolution.slides(sums) or (given is Factors.AS_WRITTEN and coded.decodes(sums))):
                return einsum.match(pieces.in_pieces(sums) if _needs_pieces(sums, given) else sums)
    # One sum takes the epilogue, which reads the others from memory.
    for access in found[:-1]:
        with contextlib.suppress(Declined):
            return _single(stage, stage.value, access, definition, given)
    return _single(stage, stage.value, found[-1], definition, given)


def _needs_pieces(sums: Sums, given: Factors) -> bool:
    return given is Factors.PIECES and pieces.has_float32(sums)


def _is_used_once(access: Access, stage: Stage, definition: Definition) -> bool:
    reduction = definition.reduction(access)
    return bool(reduction and reduction.reducer == "sum" and access.buffer.size >= stage.output.size)


def _single(stage: Stage, value: Expression, access: Access, definition: Definition, given: Factors) -> Match:
    sums = _sums(stage, value, [access], definition)
    if _needs_pieces(sums, given):
        return einsum.match(pieces.in_pieces(sums))
    # What a convolution cannot do as it reads, such as an activation or a reflected padding, is stored first.
    apart = Definition(definition.stages, definition.stored | {*definition.stages[access.buffer].reads})
    for each in (definition, apart):
        with contextlib.suppress(Declined):
            return convolution.match(sums if each is definition else _sums(stage, value, [access], each))
    for form in (coded, block_scaled) if given is Factors.AS_WRITTEN else ():
        with contextlib.suppress(Declined):
            return form.match(sums)
    return einsum.match(sums)


def _sums(stage: Stage, value: Expression, products: Sequence[Access], definition: Definition) -> Sums:
    pairs, changes, terms = [], dict[Expression, Expression](), definition.stages[products[0].buffer].reduce_axes
    for access, name in zip(products, ACCUMULATORS, strict=False):
        first, second, scales = factors(_term(access, terms, definition), terms)
        total = reduce(mul, scales, Load(name, working_type(access.dtype)))
        changes |= {access: total.astype(access.dtype), access.value: total}
        pairs.append((first, second))
    shared = [each for each in pairs[0] if all(each in pair for pair in pairs)]
    if not shared:
        raise Declined("its two sums share no factor")
    others = [second if first == shared[0] else first for first, second in pairs]
    finer, (value, common, *others) = refined([*stage.axes, *terms], [replace(value, changes), shared[0], *others])
    axes, terms = (tuple(each for axis in part for each in finer[axis]) for part in (stage.axes, terms))
    computed = _computed_dtype(definition.stages[products[0].buffer])
    return Sums(stage.output, axes, terms, common, tuple(others), value, computed)


def _computed_dtype(reduction: Stage) -> str:
    """A half, which tensor cores need, only where the definition itself multiplies halves."""
    if reduction.output.dtype in HALVES:
        return reduction.output.dtype
    with contextlib.suppress(Declined):
        first, second = (bare(each).dtype for each in factors(reduction.value, reduction.reduce_axes)[:2])
        if first == second and first in HALVES:
            return first
    return "float32"


def _term(access: Access, terms: Sequence[Position], definition: Definition) -> Expression:
    """One term of the sum that it reads, along these axes."""
    stage = definition.inlined(access.buffer)
    if stage.reducer != "sum" or not stage.reduce_axes:
        raise Declined("it is not a sum of several terms")
    if access.dtype not in (*FLOATS, "int32"):
        raise Declined(f"it sums in {access.dtype}")
    if not is_inside(access):
        raise Declined("it pads a sum")
    if [each.extent for each in stage.reduce_axes] != [each.extent for each in terms]:
        raise Declined("its two sums differ in length")
    return at(stage.element(access.indices), dict(zip(stage.reduce_axes, map(Index.of, terms), strict=True)))
