"""Take a sum of three or more factors, such as the einsum "ij,jk,kl->il", two factors at a time."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import mul

from tilescout.ir.expression import Apply, Expression, Position
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.products import size
from tilescout.ops.recognise.stages import Access, Buffer, Stage, accesses, at, axes_for, axes_of

# Beside a scale, an inner sum must save this factor in operations, since it costs a kernel and its memory.
_LEAST_SAVING = 2
# Its result may be this many times the largest of the stage's own buffers.
_MOST_GROWTH = 64


def pairwise(stage: Stage) -> list[Stage]:
    """Stages that end in the same output. Each is the cheapest pair that alone has some of the summed axes."""
    factors = list(_factors(stage.value))
    if stage.reducer != "sum" or stage.value.dtype != "float32" or sum(bool(axes_of(each)) for each in factors) < 3:
        return [stage]
    whole, room = size(axes_of(stage.value)), _MOST_GROWTH * max(each.size for each in (*stage.reads, stage.output))
    # A factor inside another is a scale, which a contraction takes. Without one, even a dear pair is a GEMM gained.
    scaled = any(axes_of(one) <= axes_of(other) for one, other in itertools.permutations(filter(axes_of, factors), 2))
    options = []
    for pair in itertools.combinations(range(len(factors)), 2):
        inner = factors[pair[0]] * factors[pair[1]]
        rest = reduce(mul, (each for place, each in enumerate(factors) if place not in pair))
        summed = [each for each in stage.reduce_axes if each in axes_of(inner) - axes_of(rest)]
        kept = [each for each in (*stage.axes, *stage.reduce_axes) if each in axes_of(inner) and each not in summed]
        cost = size(axes_of(inner)) + size({*kept} | axes_of(rest))
        if summed and kept and size(kept) <= room and (_LEAST_SAVING * cost <= whole or not scaled):
            options.append((cost, inner, rest, summed, kept))
    if not options:
        return [stage]
    _, inner, rest, summed, kept = min(options, key=lambda each: each[0])
    first = _inner_sum(f"{stage.output.name}.pair{len(factors)}", inner, kept, summed)
    left = tuple(each for each in stage.reduce_axes if each not in summed)
    value = Access.of(first.output, kept) * rest
    return [
        first,
        *pairwise(dataclasses.replace(stage, value=value, reducer="sum" if left else None, reduce_axes=left)),
    ]


def _factors(value: Expression) -> Iterator[Expression]:
    if isinstance(value, Apply) and value.op == "multiply":
        for operand in value.operands:
            yield from _factors(operand)
    else:
        yield value


def _inner_sum(name: str, term: Expression, kept: Sequence[Position], summed: Sequence[Position]) -> Stage:
    shape = tuple(each.extent for each in kept)
    terms = tuple(Position(f"{name}.k{number}", each.extent) for number, each in enumerate(summed))
    places = dict(zip((*kept, *summed), map(Index.of, (*axes_for(shape), *terms)), strict=True))
    buffer = Buffer(name, shape, term.dtype, all(each.buffer.constant for each in accesses(term)))
    return Stage(buffer, at(term, places), "sum", terms)
