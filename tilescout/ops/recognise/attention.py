"""The form "attention": which axes are the batch, the heads and the queries, and which operands are read in place."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilescout.ir.dtypes import FLOATS
from tilescout.ir.expression import Expression, Position, replace
from tilescout.ops.attention.workload import Attention
from tilescout.ops.recognise.attention_scoring import ScoreReader, is_dense, positions_of
from tilescout.ops.recognise.indices import Index, digits, in_digits, unflatten
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.softmax_product import SoftmaxProduct, before_rounding, canonical, find, half_of
from tilescout.ops.recognise.stages import Access, Buffer, Declined, Definition, Stage, accesses, at, axes_of

Axes = tuple[Position, ...]


@dataclass(frozen=True)
class _Roles:
    """The output's axes, by what they are to the workload. Each group is flattened, outermost first."""

    batch: Axes
    kv_heads: Axes
    # The query heads that share a head of keys.
    group: Axes
    queries: Axes
    features: Axes
    layout: str

    def axes(self, found: SoftmaxProduct) -> tuple[Axes, ...]:
        """Those of q, k, v and the result."""

        def laid_out(heads: Axes, tokens: Axes, features: Axes) -> Axes:
            return (*self.batch, *(heads + tokens if self.layout == "bhld" else tokens + heads), *features)

        heads, keys, feature = self.kv_heads + self.group, (found.key,), (found.feature,)
        return (
            laid_out(heads, self.queries, feature),
            laid_out(self.kv_heads, keys, feature),
            laid_out(self.kv_heads, keys, self.features),
            laid_out(heads, self.queries, self.features),
        )


def match(stage: Stage, definition: Definition) -> Match:
    found, node = find(stage, definition)
    finer = digits(stage.axes, [each.offset for value in (found.q, found.k, found.v) for each in accesses(value)])
    found = _moved(found, in_digits(finer))
    order, operands = tuple(each for axis in stage.axes for each in finer[axis]), (found.q, found.k, found.v)
    types = {(half_of(each) or each).dtype for each in operands}
    dtype = types.pop() if len(types) == 1 else "float32"

    tests = [*found.conditions, *(each for each in found.score.nodes if each.dtype == "bool")]
    compared = {load for each in tests for load in each.loads}

    def preference(roles: _Roles) -> tuple[int, ...]:
        """The fewest copies, and then the roles that the axes usually have."""
        *inputs, result = roles.axes(found)
        copied = [axes for value, axes in zip(operands, inputs, strict=True) if not _in_place(value, axes, dtype)]
        first = finer[stage.axes[0]] if len(stage.axes) > 3 else ()
        split = any(each in roles.queries and len(parts) > 1 for parts in finer.values() for each in parts)
        size = sum(map(_size, copied)) + _size(order) * (result != order)
        return (
            size,
            split,
            compared.isdisjoint(roles.queries),
            -_size(roles.queries),
            roles.layout != "bhld",
            roles.batch != first,
        )

    roles = min(_possible_roles(found, order), key=preference)
    *inputs, result = roles.axes(found)
    whole = node is None or node == before_rounding(stage.value)
    out_dtype = stage.output.dtype if whole and stage.output.dtype in FLOATS else "float32"
    work, further = _workload(found, roles, dtype, out_dtype)
    sources = [
        _in_place(value, axes, dtype) or Stage.storing(value, axes, dtype)
        for value, axes in zip(operands, inputs, strict=True)
    ]
    reads = (*(each.output if isinstance(each, Stage) else each for each in sources), *further)
    stages = tuple(each for each in sources if isinstance(each, Stage))
    if whole and result == order and out_dtype == stage.output.dtype:
        return Match(work, reads, stage.writes, stages)
    written = Buffer(f"{stage.output.name}.attention{len(definition.stages)}", _shape(result), out_dtype)
    places = {each: index for axis in stage.axes for each, index in _unflattened(axis, finer[axis]).items()}
    value = Access.of(written, [places[each] for each in result]).value
    rest = Stage(stage.output, value if node is None else replace(stage.value, {node: value}))
    return Match(work, reads, (written,), (*stages, rest))


def _possible_roles(found: SoftmaxProduct, order: Axes) -> Iterator[_Roles]:
    cached = axes_of(found.k) | axes_of(found.v)
    scored = frozenset().union(*map(axes_of, (found.q, found.k, found.score, *found.conditions)))
    shared = tuple(each for each in order if each in scored and each in cached)
    own = tuple(each for each in order if each in scored and each not in cached)
    features = tuple(each for each in order if each not in scored)
    if not features:
        # It would be a softmax and a weighted sum, with nothing for a second product to gain.
        raise Declined("each weight meets one value only")
    for queries in ((), *((each,) for each in own)):
        group = tuple(each for each in own if each not in queries)
        for split in range(len(shared) + 1):
            yield from (
                _Roles(shared[:split], shared[split:], group, queries, features, each) for each in ("bhld", "blhd")
            )


def _workload(found: SoftmaxProduct, roles: _Roles, dtype: str, out_dtype: str) -> tuple[Attention, list[Buffer]]:
    groups = (roles.batch, roles.kv_heads + roles.group, roles.queries, (found.key,))
    sizes = dict(zip(("batch", "heads", "q_len", "kv_len"), map(_size, groups), strict=True))
    sizes |= {"kv_heads": _size(roles.kv_heads), "dim": found.feature.extent, "v_dim": _size(roles.features)}
    plain = Attention.create({**sizes, "dtype": dtype, "out_dtype": out_dtype, "layout": roles.layout})
    places = [_unflattened(position, axes) for position, axes in zip(positions_of(plain), groups, strict=True)]
    found = _moved(found, {axis: index for each in places for axis, index in each.items()})
    return ScoreReader(plain).read(found.score, found.conditions, found.floor, found.guarded)


def _moved(found: SoftmaxProduct, positions: dict[Position, Index]) -> SoftmaxProduct:
    q, k, v, score, *conditions = (
        canonical(at(each, positions)) for each in (found.q, found.k, found.v, found.score, *found.conditions)
    )
    return dataclasses.replace(found, q=q, k=k, v=v, score=score, conditions=tuple(conditions))


def _in_place(value: Expression, axes: Axes, dtype: str) -> Buffer | None:
    access = half_of(value) or value
    return access.buffer if isinstance(access, Access) and access.dtype == dtype and is_dense(access, axes) else None


def _unflattened(whole: Position, axes: Axes) -> dict[Position, Index]:
    return dict(zip(axes, unflatten(Index.of(whole), _shape(axes)), strict=True))


def _shape(axes: Sequence[Position]) -> tuple[int, ...]:
    return tuple(each.extent for each in axes)


def _size(axes: Sequence[Position]) -> int:
    return math.prod(_shape(axes))
