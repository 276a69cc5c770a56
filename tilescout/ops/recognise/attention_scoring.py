"""Say a definition's score in the fields of attention, and what they cannot say as a `Scoring`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.ir.dtypes import TYPES, is_float
from tilescout.ir.expression import Apply, Constant, Expression, Load, Position, apply, replace, rewrite
from tilescout.ir.operand import Operand
from tilescout.ops.attention.scoring import (
    KEY,
    POSITIONS,
    PRODUCT,
    QUERY,
    Lookup,
    Scoring,
    conjunction,
    operands_of,
    split_factor,
)
from tilescout.ops.attention.workload import SOFTCAPS, Attention, ScoredAttention
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.softmax_product import before_rounding, half_of
from tilescout.ops.recognise.stages import Access, Buffer, Declined, accesses, at, axes_of

# The exponential of a score this far below what is subtracted is 0 in float32, with room for a bias.
_UNDERFLOW = 1000
# A fill this low hides a key from a query that sees any ordinary score. Before a scale it is usually -1e9 or less.
# float16 has nothing lower than its own fill.
_LOW_FILL, _LOW_HALF_FILL = -1e7, -6e4
# A larger constant in a score may be the fill of another mask.
_ORDINARY = 2e4


def positions_of(work: Attention) -> tuple[Position, ...]:
    extents = (work.batch, work.heads, work.q_len, work.kv_len)
    return tuple(Position(each.name, extent) for each, extent in zip(POSITIONS, extents, strict=True))


@dataclass(frozen=True)
class ScoreReader:
    """`work` has the sizes and types. Expressions are over its `positions_of`."""

    work: Attention

    def read(
        self, score: Expression, conditions: Sequence[Expression], floor: float, guarded: bool
    ) -> tuple[Attention, list[Buffer]]:
        """The whole workload, and the buffers that it reads after q, k and v."""
        # Where a low fill may be all that a row has, it gives that row's value, and so stays in the score.
        low = _LOW_HALF_FILL if TYPES[self.work.dtype].overflows_early else _LOW_FILL
        for fill in (max(low, floor - _UNDERFLOW), min(floor * 1.001, floor - _UNDERFLOW)):
            rest, found = _without_masks(score, fill)
            tests = [each for condition in (*conditions, *found) for each in _conjuncts(condition)]
            if never_empty := self._never_empty(rest, tests):
                break
        if any(PRODUCT in each.loads for each in tests):
            rest, tests = score, list(conditions)
        placed = [each for each in tests if _of_positions(each)]
        loaded = [each for each in tests if each not in placed]
        rest, loaded_mask, fields, reads = self._mask_operand(rewrite(rest, _folded), loaded)
        rest, scaling = self._scaling(rest)
        mask, band = self._band(conjunction(map(_loading, placed)))
        scoring, buffers = _scoring(rest, mask, loaded_mask, not (guarded or never_empty))
        fields |= self.work.fields | scaling | band
        work = (
            Attention.create(fields) if scoring == Scoring() else ScoredAttention.create(fields | {"scoring": scoring})
        )
        return work, [*reads, *buffers]

    def _never_empty(self, score: Expression, tests: Sequence[Expression]) -> bool:
        """Whether each query sees a key with an ordinary score."""
        work, (*_, query, key) = self.work, positions_of(self.work)
        numbers = [each.value for each in score.nodes if isinstance(each, Constant) and is_float(each.dtype)]
        # An operand may be a mask, unless it is the same for a whole head.
        steps = [{each: Index.of(each) + 1} for each in (query, key)]
        steady = all(each.offset.at(step) == each.offset for each in accesses(score) for step in steps)
        if not steady or max(map(abs, numbers), default=0) > _ORDINARY:
            return False
        placed = [_loading(each) for each in tests if _of_positions(each)]
        diagonal = work.kv_len - work.q_len
        if loaded := [at(each, {key: Index.of(query) + diagonal}) for each in tests if not _of_positions(each)]:
            # A query is in its own document.
            sides = [operands_of(each, "equal") for each in loaded]
            if not all(each and each[0] == each[1] and not is_float(each[0].dtype) for each in sides):
                return False
            placed.append(apply("equal", KEY, QUERY + diagonal))
        return not placed or bool(work.visibility(conjunction(placed)).least.all())

    def _mask_operand(
        self, score: Expression, tests: list[Expression]
    ) -> tuple[Expression, Expression | None, dict[str, Any], list[Buffer]]:
        """A dense mask becomes the operand `mask`, which the families read in long runs. The rest is given back."""
        options: list[tuple[Any, Expression, Expression]] = [(True, each, score) for each in tests]
        terms = operands_of(score, "add")
        options += [("add", half_of(term) or term, rest) for term, rest in zip(terms, terms[::-1], strict=True)]
        fields, reads = {}, []
        for kind, access, rest in options:
            if isinstance(access, Access) and access.dtype == ("bool" if kind is True else self.work.dtype):
                for per_head in self._dense(access):
                    score, tests = rest, [each for each in tests if each != access]
                    fields, reads = {"mask": kind, "mask_heads": per_head}, [access.buffer]
            if fields:
                break
        if of_scores := conjunction(each for each in tests if PRODUCT in each.loads):
            score = apply("where", of_scores, score, -math.inf)
        return score, conjunction(each for each in tests if PRODUCT not in each.loads), fields, reads

    def _dense(self, access: Access) -> list[bool]:
        """The value of `mask_heads` with which it is the operand `mask`, if any."""
        sequence, head, query, key = positions_of(self.work)
        layouts = {False: (sequence, query, key), True: (sequence, head, query, key)}
        return [per_head for per_head, axes in layouts.items() if is_dense(access, axes)][:1]

    def _scaling(self, score: Expression) -> tuple[Expression, dict[str, float]]:
        """The score of the scaled product, and the fields `scale` and `softcap`."""
        users = [each for each in score.nodes if isinstance(each, Apply) and PRODUCT in each.operands]
        rest, scale = split_factor(users[0]) if len(users) == 1 else (PRODUCT, 1.0)
        score, scale = (replace(score, {users[0]: PRODUCT}), scale) if rest == PRODUCT and scale != 1 else (score, 1.0)
        rest, softcap = split_factor(score)
        if rest == apply("tanh", PRODUCT) and SOFTCAPS[0] <= softcap <= SOFTCAPS[1]:
            score, scale = PRODUCT, scale * softcap
        else:
            softcap = 0.0
        # A scale that was stored as float32 is the default one, and shares its records.
        usual = math.isclose(scale, self.work.scale, rel_tol=5e-7)
        return score, {"scale": self.work.scale if usual else scale, "softcap": softcap}

    def _band(self, mask: Expression | None) -> tuple[Expression | None, dict[str, int]]:
        """The mask, unless it is what `causal` and `window` say."""
        work = self.work
        if mask is None or ((seen := work.visibility(mask)).least == work.kv_len).all():
            return None, {}
        window = int(seen.least.max())
        end = np.maximum(np.arange(work.q_len) + work.kv_len - work.q_len + 1, 0)
        first = np.maximum(end - window, 0)
        if window and (seen.end == end).all() and (seen.first >= first).all() and (seen.least == end - first).all():
            return None, {"causal": True, "window": window}
        return mask, {}


def is_dense(access: Access, axes: Sequence[Position]) -> bool:
    """Whether it reads its whole buffer as an array with these axes."""
    shape = [each.extent for each in axes]
    return access.buffer.size == math.prod(shape) and access.offset == Index.flat(axes, shape)


def _without_masks(score: Expression, fill: float) -> tuple[Expression, list[Expression]]:
    """The score where it is not replaced by, or added to, `fill` or less, and the conditions for that."""
    inner, factor = split_factor(score)
    if inner != score and factor > 0:
        rest, conditions = _without_masks(inner, fill / factor)
        return rest * factor, conditions
    match before_rounding(score):
        case Apply("where", (condition, kept, Constant(low))) if low <= fill:
            pass
        case Apply("where", (hidden, Constant(low), kept)) if low <= fill:
            condition = apply("not", hidden)
        case Apply("add", (left, right)):
            (first, before), (second, after) = _without_masks(left, fill), _without_masks(right, fill)
            terms = [each for each in (first, second) if not (isinstance(each, Constant) and each.value == 0)]
            return (
                (first + second if len(terms) == 2 else (terms or [first])[0], before + after)
                if before or after
                else (score, [])
            )
        case Apply("subtract", (left, right)):
            rest, conditions = _without_masks(left, fill)
            return (rest - right if conditions else score), conditions
        case _:
            return score, []
    rest, conditions = _without_masks(kept, fill)
    return rest, [*conditions, condition]


def _folded(node: Expression) -> Expression:
    rest, factor = split_factor(node) if node.dtype == "float32" else (node, 1.0)
    return rest if factor == 1 else rest * factor


def _conjuncts(condition: Expression) -> Iterator[Expression]:
    match condition:
        case Apply("and", parts):
            pass
        case Apply("not", (Apply("or", denied),)):
            parts = tuple(apply("not", each) for each in denied)
        case Apply("not", (Apply("not", parts),)):
            pass
        case _:
            yield condition
            return
    for part in parts:
        yield from _conjuncts(part)


def _of_positions(condition: Expression) -> bool:
    return all(isinstance(each, Position) for each in condition.loads)


def _loading(expression: Expression) -> Expression:
    """With a workload's positions, which have no extents, so that a part of it can have the same expression."""
    return replace(expression, {each: Load(each.name, each.dtype) for each in axes_of(expression)})


def _scoring(
    score: Expression, mask: Expression | None, loaded_mask: Expression | None, unguarded: bool
) -> tuple[Scoring, list[Buffer]]:
    if PRODUCT not in score.loads:
        raise Declined("its scores do not depend on the product")
    read = list(dict.fromkeys([*accesses(score), *(accesses(loaded_mask) if loaded_mask else ())]))
    buffers = list(dict.fromkeys(each.buffer for each in read))
    operands = {each: Operand(f"operand{number}", each.shape, each.dtype) for number, each in enumerate(buffers)}
    lookups = {
        each: Lookup(f"lookup{number}", operands[each.buffer], _loading(each.offset.expression))
        for number, each in enumerate(read)
    }
    loads = {access: lookup.load for access, lookup in lookups.items()}
    loaded_mask = loaded_mask and _loading(replace(loaded_mask, loads))
    return Scoring(_loading(replace(score, loads)), mask, tuple(lookups.values()), unguarded, loaded_mask), buffers
