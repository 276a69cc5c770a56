"""A stage as a PrimFunc again, for TVM's own schedules."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tilescout.ir.dtypes import working_type
from tilescout.ir.expression import Constant, Expression, Load, Position, apply, replace, rewrite
from tilescout.ops import stages
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.simplify import as_in_tensorir
from tilescout.ops.recognise.stages import Access, Buffer, Stage, accesses


def as_function(stage: Stage) -> Any:
    """Over its reads, then its output."""
    tensors = _placeholders(stage.reads)
    along = {each: te.reduce_axis((0, each.extent), f"k{number}") for number, each in enumerate(stage.reduce_axes)}

    def element(*position: Any) -> Any:
        known = dict(zip(stage.axes, position, strict=True)) | {axis: each.var for axis, each in along.items()}
        term = _lowered(stage.value, tensors, known)
        return stages.reduced(stage.reducer, term, list(along.values())) if stage.reducer and along else term

    def finished(*position: Any) -> Any:
        result: Expression = Load("total", stage.value.dtype)
        if stage.start is not None:
            result = apply(
                "maximum" if stage.reducer == "max" else "minimum", result, Constant(stage.start, result.dtype)
            )
        return stages.EMITTER.lower(result, lambda _: total(*position)).astype(stage.output.dtype)

    plain = stage.start is None and stage.value.dtype == stage.output.dtype
    total = (
        te.compute(stage.output.shape, element, stage.output.name + "_total" * (not plain))
        if plain or along
        else element
    )
    return te.create_prim_func(
        [*tensors.values(), total if plain else te.compute(stage.output.shape, finished, stage.output.name)]
    )


def as_gather(offsets: Stage, source: Buffer) -> Any:
    """The source's element at each flat offset, which is kept in range. Over the stage's reads and the source."""
    tensors = _placeholders((*offsets.reads, source))

    def element(*position: Any) -> Any:
        offset = _lowered(offsets.value, tensors, dict(zip(offsets.axes, position, strict=True)), guarded=True)
        return stages.element(tensors[source], tirx.max(tirx.min(offset, source.size - 1), 0)).astype(source.dtype)

    return te.create_prim_func([*tensors.values(), te.compute(offsets.output.shape, element, "gathered")])


def _placeholders(buffers: Sequence[Buffer]) -> dict[Buffer, Any]:
    return {each: te.placeholder(each.shape, each.dtype, each.name) for each in buffers}


def _lowered(value: Expression, tensors: dict[Buffer, Any], place: dict[Position, Any], guarded: bool = False) -> Any:
    known = {axis.name: each for axis, each in place.items()}
    numbered = {str(number): each for number, each in enumerate(accesses(value))}
    value = replace(value, {each: Load(name, each.dtype) for name, each in numbered.items()})
    guarded = guarded or "where" in value.operations

    def load(name: str) -> Any:
        if name in known:
            return known[name]
        access = numbered[name]
        return tensors[access.buffer](*_indices(access, known, guarded)).astype(working_type(access.dtype))

    return stages.EMITTER.lower(rewrite(value, as_in_tensorir), load)


def _indices(access: Access, known: dict[str, Any], guarded: bool) -> Sequence[Any]:
    """Both branches of a `where` are computed, so an index in one is kept in range."""

    def lowered(index: Index) -> Any:
        terms = (
            (known[term.name] if isinstance(term, Position) else lowered(term.dividend) // term.divisor) * factor
            for term, factor in index.terms
        )
        return sum(terms, tirx.const(index.constant))

    return [
        tirx.max(tirx.min(lowered(index), size - 1), 0)
        if guarded and not 0 <= index.bounds[0] <= index.bounds[1] < size
        else lowered(index)
        for index, size in zip(access.indices, access.buffer.shape, strict=True)
    ]
