"""Scaled dot-product attention, with grouped heads, masks, and a growing or paged cache of keys."""

import itertools
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tilescout.ir.dtypes import FLOATS, TYPES, is_float, numpy_type
from tilescout.ir.expression import Expression, apply
from tilescout.ir.operand import Bounds, Operand
from tilescout.ir.sizes import Size, highest, lowest
from tilescout.ops.attention.scoring import (
    HEAD,
    KEY,
    LENGTH,
    PRODUCT,
    QUERY,
    SEQUENCE,
    Scoring,
    conjunction,
    positions_at,
)
from tilescout.ops.attention.visibility import Visibility, visibility
from tilescout.ops.fields import (
    Converted,
    Flag,
    Ranged,
    TypeName,
    choice,
    extent,
    field,
    flag,
    real,
    whole,
    workload_class,
)
from tilescout.ops.workload import Workload

# The reference holds this many scores at a time, so that its memory too is linear in the length.
_REFERENCE_SCORES = 1 << 21
# Adding this, or less, to an ordinary float32 score gives the same as replacing the score with it.
FILL = -1e30
# Within these, dividing a score by the softcap neither overflows nor loses it.
SOFTCAPS = (1e-6, 1e6)
# Anything larger in a score is taken for the fill of a mask.
LARGEST_SCORE = 1e6
_ADDED_MASKS = ("add", "fill")
_SEGMENTS = 8


def _read_mask(value: Any) -> bool | str:
    if (word := str(value).strip().lower()) in _ADDED_MASKS:
        return word
    try:
        return flag(value)
    except ValueError:
        raise ValueError("must be 0, 1 (boolean, true to attend), add or fill.") from None


def segments(operand: Operand, generator: np.random.Generator) -> np.ndarray:
    """The ids of documents of random lengths that are packed along the last axis, so that some blocks are hidden."""
    length = operand.shape[-1] if operand.shape else 1
    lengths = generator.multinomial(length, generator.dirichlet([2] * _SEGMENTS, operand.size // length))
    ids = np.repeat(np.tile(np.arange(_SEGMENTS), len(lengths)), lengths.ravel())
    return ids.reshape(operand.shape).astype(numpy_type(operand.dtype))


@workload_class
class Attention(Workload):
    """Scaled dot-product attention: softmax(q @ k.T * scale) @ v, with `q` [batch,heads,q_len,dim]."""

    op = "attention"
    ranged: ClassVar[Mapping[str, int]] = {"q_len": 1, "kv_len": 128, "batch": 1}
    # Not a field here: only `ScoredAttention` has another.
    scoring = Scoring()

    batch: Ranged = field(extent("batch", 1), "Sequences in the batch. It may be a range, as the lengths may: '1..8'.")
    heads: int = field(whole(1), "Query heads.")
    q_len: Ranged = field(extent("q_len", 1), "Queries in each sequence.")
    kv_len: Ranged = field(extent("kv_len", 1), "Keys in each sequence, at most.")
    dim: int = field(whole(1), "The size of a query and of a key.")
    kv_heads: Converted[int | None, int] = field(
        whole(1), "Key and value heads, which must divide `heads`. By default `heads`.", default=None
    )
    v_dim: Converted[int | None, int] = field(whole(1), "The size of a value. By default `dim`.", default=None)
    scale: Converted[float | None, float] = field(real, "Multiplies the scores. By default 1/sqrt(dim).", default=None)
    causal: Flag = field(flag, "Query i sees keys 0 to i + length - q_len.", default=False)
    # False, True for a boolean mask, "add", or "fill": added too, but an entry of FILL or less replaces its score.
    mask: Converted[bool | int | str, bool | str] = field(
        _read_mask,
        "Adds the operand `mask`: 1 for a boolean one, true to attend, or 'add' or 'fill' for an additive one.",
        default=False,
    )
    dtype: TypeName = field(choice(*FLOATS), "The type of `q`, `k` and `v`.", default="float32")
    out_dtype: TypeName = field(choice(*FLOATS), "The type of the result. By default `dtype`.", default=None)
    lengths: Converted[bool | int | None, bool] = field(
        flag, "Adds the operand `lengths`: each sequence's number of keys.", default=None
    )
    page: int = field(
        whole(0), "Tokens in a page of a paged cache. Adds the operands `lengths` and `table`.", default=0
    )
    pages: Converted[int | None, int] = field(
        whole(0), "Pages in the cache. By default enough for every sequence.", default=None
    )
    layout: str = field(
        choice("bhld", "blhd"),
        "The order of batch, heads, length and dim in `q`, `k`, `v` and the result.",
        default="bhld",
    )
    window: int = field(
        whole(0), "A query sees only the last so many keys, its own included. It implies `causal`.", default=0
    )
    softcap: float = field(
        real, "Bounds each scaled score s, before the mask: softcap * tanh(s / softcap).", default=0.0
    )
    mask_heads: Flag = field(flag, "The operand `mask` has a mask for each head.", default=False)

    @cached_property
    def score(self) -> Expression:
        """What becomes of the scaled product, before the operand `mask` and whatever hides keys."""
        return apply("tanh", PRODUCT / self.softcap) * self.softcap if self.softcap else self.scoring.score

    @cached_property
    def shown(self) -> Expression | None:
        """The mask, beside `causal`, `lengths` and the operand `mask`, which the families test in their own ways."""
        return conjunction([self._placed, self.scoring.loaded_mask])

    @cached_property
    def _placed(self) -> Expression | None:
        """The part of `shown` that reads positions only."""
        behind = (QUERY + LENGTH if highest(self.q_len) > 1 else LENGTH) - KEY - self.q_len
        return conjunction([behind < self.window if self.window else None, self.scoring.mask])

    def visibility(self, mask: Expression | None) -> Visibility:
        assert mask is not None
        return visibility(mask, self.batch, self.heads, self.q_len, self.kv_len)

    def starting_at(self, sequence: int, head: int, query: int) -> Self:
        """This workload as the part of a larger one that starts there."""
        return self

    def sample_at(self, name: str, size: int) -> Self:
        """There is a key for each query, if the range allows. Equal ranges suggest that there are no more."""
        sample = super().sample_at(name, size)
        if name != "q_len" or not isinstance(self.kv_len, Size):
            return sample
        alike = self.kv_len.bounds == (lowest(self.q_len), highest(self.q_len))
        return sample.replace(kv_len=size if alike else max(sample.kv_len, min(size, highest(self.kv_len))))

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys."""
        return self.heads // self.kv_heads

    @property
    def least_row_sum(self) -> float:
        """The row max contributes 1, so a smaller row sum means a query that sees no key. With 1 it gives zeros."""
        return 0.0 if self.scoring.unguarded else 1.0

    @property
    def adds_mask(self) -> bool:
        return self.mask in _ADDED_MASKS

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads if self.mask_heads else 1, self.q_len, self.kv_len

    @property
    def table_width(self) -> int:
        return -(-self.kv_len // self.page) if self.page else 0

    def in_layout(self, block: Any, head: Any, token: Any, feature: Any) -> tuple[Any, ...]:
        return (block, head, token, feature) if self.layout == "bhld" else (block, token, head, feature)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        blocks, tokens = (self.pages, self.page) if self.page else (self.batch, self.kv_len)
        operands = [
            Operand("q", self.in_layout(self.batch, self.heads, self.q_len, self.dim), self.dtype),
            Operand("k", self.in_layout(blocks, self.kv_heads, tokens, self.dim), self.dtype),
            Operand("v", self.in_layout(blocks, self.kv_heads, tokens, self.v_dim), self.dtype),
        ]
        if self.mask:
            dtype = self.dtype if self.adds_mask else "bool"
            operands.append(Operand("mask", self.mask_shape, dtype))
        if self.lengths:
            operands.append(Operand("lengths", (self.batch,), "int32", bounds=Bounds(0, self.kv_len)))
        if self.page:
            bounds = Bounds(0, self.pages - 1, "lengths" if self.lengths else None, self.page)
            operands.append(Operand("table", (self.batch, self.table_width), "int32", bounds=bounds))
        return (*operands, *self.scoring.operands)

    @property
    def output(self) -> Operand:
        return Operand("out", self.in_layout(self.batch, self.heads, self.q_len, self.v_dim), self.out_dtype)

    @property
    def flops(self) -> int:
        return 2 * round(highest(self.batch) * self.heads * self.largest._pairs) * (self.dim + self.v_dim)

    @property
    def _pairs(self) -> float:
        """Of a query and a key that it sees, in one head."""
        if self.scoring.mask is not None:
            return self.visibility(conjunction([self._placed, self._end > KEY])).mean.sum()

        def under_diagonal(keys: int) -> int:
            rows = min(self.q_len, max(keys, 0))
            return rows * keys - rows * (rows - 1) // 2

        too_old = under_diagonal(self.kv_len - self.window) if self.window else 0
        return under_diagonal(self.kv_len) - too_old if self.causal else self.q_len * self.kv_len

    @property
    def _end(self) -> Expression:
        return QUERY + LENGTH - (self.q_len - 1) if self.causal else LENGTH

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        out = np.zeros(self.output.shape)
        result, *views = (
            each.transpose(self.in_layout(0, 1, 2, 3)) for each in (out, *(arrays[name] for name in "qkv"))
        )
        arrays = arrays | dict(zip("qkv", views, strict=True))
        step = max(1, _REFERENCE_SCORES // self.kv_len)
        for sequence, kv_head in itertools.product(range(self.batch), range(self.kv_heads)):
            length = int(arrays["lengths"][sequence]) if self.lengths else self.kv_len
            tokens = np.arange(length)
            index: Any = (sequence, kv_head, slice(length))
            if self.page:
                index = (arrays["table"][sequence, tokens // self.page], kv_head, tokens % self.page)
            keys, values = (arrays[name][index].astype(np.float64) for name in "kv")
            for member, start in itertools.product(range(self.group), range(0, self.q_len, step)):
                rows = (sequence, kv_head * self.group + member, slice(start, start + step))
                given = arrays | positions_at(*rows[:2], np.arange(self.q_len)[rows[2], None], tokens, length)
                given[PRODUCT.name] = arrays["q"][rows].astype(np.float64) @ keys.T * self.scale
                scores = self.scoring.evaluate(self.score, given)
                if self.mask:
                    scores = self._masked(scores, arrays["mask"][sequence, rows[1] * self.mask_heads, rows[2], :length])
                if visible := conjunction([self._end > KEY if self.causal else None, self.shown]):
                    scores = np.where(self.scoring.evaluate(visible, given), scores, -np.inf)
                row_max = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min)
                probabilities = np.exp(scores - row_max)
                row_sum = np.maximum(probabilities.sum(axis=1, keepdims=True), self.least_row_sum)
                with np.errstate(invalid="ignore"):
                    result[rows] = probabilities @ values / row_sum
        return out

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        # A row's size shows how many keys it averages. Tensor cores round the probabilities to the input type.
        size = np.sqrt(np.mean(np.square(expected), axis=-1, keepdims=True)) + 1 / math.sqrt(self._fewest_keys)
        scores = 16 * TYPES["float32"].epsilon * (4 + abs(self.scale) * self.dim) + self.score_rounding
        return (2 * TYPES[self.dtype].epsilon + scores) * size + TYPES[self.out_dtype].epsilon * np.abs(expected) + 1e-6

    @cached_property
    def score_rounding(self) -> float:
        """The error in float32 of a score that positions make large, as ALiBi's distances do."""
        if not self.scoring.positions(self.score):
            return 0.0
        sizes = (self.batch, self.heads, self.q_len, self.kv_len)
        given = positions_at(*np.ix_(*([0, size - 1] for size in sizes)), self.kv_len) | {PRODUCT.name: np.ones(())}
        given |= {each.name: np.ones(1, numpy_type(each.dtype)) for each in self.scoring.operands}
        scores = np.abs(self.scoring.evaluate(self.score, given))
        return 4 * TYPES["float32"].epsilon * scores.max(where=scores < LARGEST_SCORE, initial=0)

    @property
    def _fewest_keys(self) -> int:
        """A few values may cancel by chance, and leave a row far smaller than its rounding."""
        return 1 if self.scoring != Attention.scoring else min(self.window or self.kv_len, self.kv_len)

    def _masked(self, scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if not self.adds_mask:
            return np.where(mask, scores, -np.inf)
        terms = mask.astype(np.float64)
        return (np.where(terms <= np.float32(FILL), 0, scores) if self.mask == "fill" else scores) + terms

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        if operand.name == "mask" and not self.adds_mask:
            mask = generator.random(operand.shape, np.float32) < 0.8
            if self.q_len > 2 and not self.scoring.unguarded:
                mask[0, 0, 1] = False
            return mask
        if operand.name == "lengths":
            # One sequence is full, so that the time is that of a full cache; the others end anywhere.
            lengths = generator.integers(self.kv_len // 2, self.kv_len, operand.shape, np.int32, endpoint=True)
            lengths[0] = self.kv_len
            return lengths
        if operand.name == "table":
            return np.resize(generator.permutation(self.pages), operand.shape).astype(np.int32)
        if operand in self.scoring.segment_ids:
            return segments(operand, generator)
        if operand in self.scoring.operands and not is_float(operand.dtype):
            # Few values, so that some are equal.
            return generator.integers(0, 3, operand.shape).astype(numpy_type(operand.dtype))
        values = super()._sample(operand, generator)
        # Larger queries spread the scores, so that a wrong row max shows.
        return (values * 2).astype(numpy_type(self.dtype)) if operand.name == "q" else values

    def _implied(self) -> dict[str, Any]:
        return super()._implied() | {
            "kv_heads": self.heads,
            "v_dim": self.dim,
            "scale": 1 / math.sqrt(self.dim),
            "lengths": self.page > 0,
            "pages": highest(self.batch * self.table_width),
        }

    def _validate(self) -> None:
        self._require(self.heads % self.kv_heads == 0, f"kv_heads={self.kv_heads} does not divide heads={self.heads}.")
        self._require((self.pages > 0) == (self.page > 0), "a paged cache needs page and pages to be at least 1.")
        self._require(
            self.softcap == 0 or SOFTCAPS[0] <= self.softcap <= SOFTCAPS[1],
            "softcap must be from 1e-6 to 1e6, or 0 for none.",
        )
        self._require(
            not (self.page and isinstance(self.kv_len, Size)),
            "a paged cache needs a fixed kv_len: `lengths` says how many keys there are.",
        )
        self._require(self.mask or not self.mask_heads, "mask_heads=1 needs a mask: add mask=1, add or fill.")
        if self.window:
            self._set("causal", True)
            # One that holds every key hides none.
            self._set("window", self.window if self.window < highest(self.kv_len) else 0)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        """Matmul, softmax, matmul. Logged schedules find the stages by their names, so those are fixed."""
        from tvm import te, tirx

        from tilescout.ops.attention.scores import ScoreSite, add_mask, origin_of
        from tilescout.ops.stages import EMITTER, element

        lowest = tirx.min_value("float32")
        shape = (self.batch, self.heads, self.q_len, self.kv_len)

        def length(sequence: Any) -> Any:
            return tensors["lengths"](sequence) if self.lengths else self.kv_len

        def cached(name: str, sequence: Any, head: Any, token: Any, feature: Any) -> Any:
            block, slot = (
                (tensors["table"][sequence, token // self.page], token % self.page) if self.page else (sequence, token)
            )
            value = tensors[name][self.in_layout(block, head // self.group, slot, feature)].astype("float32")
            return tirx.if_then_else(token < length(sequence), value, 0.0) if self.lengths else value

        def masked_score(sequence: Any, head: Any, query: Any, key: Any) -> Any:
            # The operator would fold a scale of 0, and drop the scores' stage.
            score = scores[sequence, head, query, key]
            score = score * self.scale if self.scale else tirx.Mul(score, tirx.const(0, "float32"))
            origin = origin_of(sequence, head, query, key, length(sequence))
            site = ScoreSite(self, EMITTER, lambda name, offset: element(tensors[name], offset), origin)
            score, entry = site.lower(self.score, score), (sequence, head if self.mask_heads else 0, query, key)
            visible = [key < length(sequence), *([site.lower(self.shown)] if self.shown else [])]
            if self.adds_mask:
                score = add_mask(self, score, tensors["mask"][entry].astype("float32"))
            elif self.mask:
                visible.append(tensors["mask"][entry])
            if self.causal:
                visible.append(key <= query + length(sequence) - self.q_len)
            return tirx.Select(tirx.all(*visible), score, tirx.const(-math.inf, "float32"))

        feature = te.reduce_axis((0, self.dim), "d")
        first, second, third = (te.reduce_axis((0, self.kv_len), "k") for _ in range(3))
        scores = te.compute(
            shape,
            lambda b, h, i, j: te.sum(
                tensors["q"][self.in_layout(b, h, i, feature)].astype("float32") * cached("k", b, h, j, feature),
                feature,
            ),
            name="scores",
        )
        masked = te.compute(shape, masked_score, name="masked")
        row_max = te.compute(shape[:3], lambda b, h, i: te.max(masked[b, h, i, first], first), name="peak")
        probabilities = te.compute(
            shape, lambda b, h, i, j: tirx.exp(masked[b, h, i, j] - tirx.max(row_max[b, h, i], lowest)), name="weights"
        )
        row_sum = te.compute(shape[:3], lambda b, h, i: te.sum(probabilities[b, h, i, second], second), name="total")
        accumulator = te.compute(
            (*shape[:3], self.v_dim),
            lambda b, h, i, d: te.sum(probabilities[b, h, i, third] * cached("v", b, h, third, d), third),
            name="mixed",
        )

        def divide(b: Any, h: Any, i: Any, d: Any) -> Any:
            index = self.in_layout(b, h, i, d)
            return (accumulator[index] / tirx.max(row_sum[index[:3]], self.least_row_sum)).astype(self.out_dtype)

        return te.compute(self.output.shape, divide, name="attention")


@workload_class
class ScoredAttention(Attention):
    """Attention with a score or a mask that no field says, as a user's definition may have."""

    trailing = ("scoring",)

    scoring: Scoring = Scoring()

    def starting_at(self, sequence: int, head: int, query: int) -> Self:
        return self.replace(scoring=self.scoring.moved({SEQUENCE: sequence, HEAD: head, QUERY: query}))
