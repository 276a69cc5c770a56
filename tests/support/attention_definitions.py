"""Attention as users write it in TE, in many spellings, each with its value by NumPy."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
from tvm import te, tirx

_TE = SimpleNamespace(
    tanh=tirx.tanh,
    both=tirx.all,
    either=tirx.any,
    abs=tirx.abs,
    real=lambda x: x.astype("float32"),
)
_NUMPY = SimpleNamespace(tanh=np.tanh, both=np.logical_and, either=np.logical_or, abs=np.abs, real=np.float64)
# Each takes the scaled product and a namespace with functions, positions and operands. `own` is the query's own key.
SCORES = {
    "plain": lambda s, x: s,
    "softcap": lambda s, x: 2.5 * x.tanh(s / 2.5),
    "alibi": lambda s, x: s - x.slopes[x.h] * x.real(x.abs(x.own - x.j)) / 8,
    "table": lambda s, x: s + x.table[x.h, x.i - x.j + (x.kv_len - 1)],
    "buckets": lambda s, x: s + x.table[0, (x.j - x.i + x.q_len) // 3],
    "bias": lambda s, x: s + x.bias[x.h, x.i, x.j],
    "gain": lambda s, x: x.tanh(s * x.gains[x.b, x.j]) * 3,
}
MASKS = {
    "none": None,
    "causal": lambda x: x.j <= x.own,
    "window": lambda x: x.both(x.own >= x.j, x.own - x.j < x.reach),
    "band": lambda x: x.abs(x.own - x.j) <= x.reach,
    "prefix": lambda x: x.either(x.j < x.reach, x.j <= x.own),
    "sinks": lambda x: x.both(x.j <= x.own, x.either(x.j < 2, x.own - x.j < x.reach)),
    "blocks": lambda x: x.i // x.reach == x.j // x.reach,
    "ahead": lambda x: x.j > x.i + x.reach * x.h,
    "documents": lambda x: x.both(x.j <= x.own, x.documents[x.b, x.own + x.q_len] == x.documents[x.b, x.j + x.q_len]),
    "spans": lambda x: x.either(x.j < x.documents[x.b, x.i] * x.reach, x.gains[x.b, x.j] > 0.9),
    "tiles": lambda x: x.either(x.bias[x.h, x.i // 64, x.j // 32] > 0.3, x.abs(x.own - x.j) < x.reach),
    "operand": lambda x: x.shown[x.b, x.i, x.j],
}


class _Used(SimpleNamespace):
    """Makes a placeholder when it is first read."""

    def __getattr__(self, name):
        shape, dtype = self.shapes[name]
        setattr(self, name, self.made.setdefault(name, te.placeholder(shape, dtype, name)))
        return self.made[name]


@dataclass(frozen=True)
class Spelling:
    score: str = "plain"
    mask: str = "none"
    batch: int = 2
    heads: int = 4
    group: int = 1
    q_len: int = 24
    kv_len: int = 40
    dim: int = 16
    reach: int = 7
    dtype: str = "float32"
    layout: str = "bhld"
    fill: float = -math.inf
    # Whether the mask is a term that is added.
    added: bool = False
    row_max: bool = True
    divides_first: bool = False
    # What the scale multiplies: "q", "term" or "product".
    scaled: str = "product"
    transposed_k: bool = False
    # One way to be not quite attention.
    fault: str = ""

    def laid_out(self, b, h, i, d):
        return (b, h, i, d) if self.layout == "bhld" else (b, i, h, d)

    def tensors(self):
        scale, made = self.dim**-0.5, {}
        cache = self.laid_out(self.batch, self.heads // self.group, self.kv_len, self.dim)
        q = te.placeholder(self.laid_out(self.batch, self.heads, self.q_len, self.dim), self.dtype, "q")
        k = te.placeholder((*cache[:2], cache[3], cache[2]) if self.transposed_k else cache, self.dtype, "k")
        v = te.placeholder(cache, self.dtype, "v")
        shapes = {
            "slopes": ((self.heads,), "float32"),
            "table": ((self.heads, self.q_len + self.kv_len - 1), "float32"),
            "bias": ((self.heads, self.q_len, self.kv_len), "float32"),
            "gains": ((self.batch, self.kv_len), "float32"),
            "documents": ((self.batch, self.q_len + self.kv_len), "int32"),
            "shown": ((self.batch, self.q_len, self.kv_len), "bool"),
        }

        def term(b, h, i, j, d):
            at = self.laid_out(b, h // self.group, j, d)
            left = _TE.real(q[self.laid_out(b, h, i, d)])
            right = _TE.real(k[(*at[:2], at[3], at[2]) if self.transposed_k else at])
            return {"q": left * scale * right, "term": left * right * scale, "product": left * right}[self.scaled]

        def score(b, h, i, j):
            x = _Used(**vars(_TE), **self._positions(b, h, i, j), shapes=shapes, made=made)
            value = SCORES[self.score](products[b, h, i, j] * (scale if self.scaled == "product" else 1), x)
            if not MASKS[self.mask]:
                return value
            shown, fill = MASKS[self.mask](x), tirx.const(self.fill, "float32")
            return value + tirx.if_then_else(shown, 0.0, fill) if self.added else tirx.if_then_else(shown, value, fill)

        def weight(b, h, i, j):
            shift = peak[b, h, j % self.q_len if self.fault == "max by key" else i] if self.row_max else 0
            return (tirx.sigmoid if self.fault == "sigmoid" else tirx.exp)(scores[b, h, i, j] - shift)

        def total_at(b, h, i):
            return total[b, h, (i + 1) % self.q_len if self.fault == "another row's sum" else i]

        def mixed_term(b, h, i, d):
            left = normalised if self.divides_first else weights
            rounded = _TE.real(left[b, h, i, third].astype(self.dtype))
            return rounded * _TE.real(v[self.laid_out(b, h // self.group, third, d)])

        def result(*index):
            b, h, i, d = self.laid_out(*index)
            return (mixed[b, h, i, d] / (1 if self.divides_first else total_at(b, h, i))).astype(self.dtype)

        shape, feature = (self.batch, self.heads, self.q_len, self.kv_len), te.reduce_axis((0, self.dim))
        first, third = te.reduce_axis((0, self.kv_len)), te.reduce_axis((0, self.kv_len))
        second = te.reduce_axis((0, self.kv_len - (self.fault == "short sum")))
        products = te.compute(shape, lambda b, h, i, j: te.sum(term(b, h, i, j, feature), feature), "products")
        scores = te.compute(shape, score, "scores")
        peak = te.compute(shape[:3], lambda b, h, i: te.max(scores[b, h, i, first], first), "peak")
        weights = summed = te.compute(shape, weight, "weights")
        if self.fault == "sum of other weights":
            summed = te.compute(shape, lambda b, h, i, j: tirx.exp(products[b, h, i, j] * scale - peak[b, h, i]))
        total = te.compute(shape[:3], lambda b, h, i: te.sum(summed[b, h, i, second], second), "total")
        normalised = te.compute(shape, lambda b, h, i, j: weights[b, h, i, j] / total_at(b, h, i), "normalised")
        mixed = te.compute((*shape[:3], self.dim), lambda b, h, i, d: te.sum(mixed_term(b, h, i, d), third), "mixed")
        out = te.compute(q.shape, result, "result")
        return [q, k, v, *made.values(), out]

    def inputs(self):
        generator, found = np.random.default_rng(5), {}
        for tensor in self.tensors()[:-1]:
            shape, dtype = tuple(map(int, tensor.shape)), str(tensor.dtype)
            values = generator.uniform(-1, 1, shape) if "float" in dtype else generator.integers(0, 3, shape)
            # Documents are in runs, so that they hide blocks.
            found[tensor.name] = (np.sort(values) if tensor.name == "documents" else values).astype(dtype)
        return found

    def reference(self, inputs):
        order = self.laid_out(0, 1, 2, 3)
        arrays = inputs | ({"k": inputs["k"].swapaxes(2, 3)} if self.transposed_k else {})
        q, k, v = (arrays[name].astype(np.float64).transpose(order) for name in "qkv")
        k, v = k.repeat(self.group, 1), v.repeat(self.group, 1)
        positions = np.ogrid[: self.batch, : self.heads, : self.q_len, : self.kv_len]
        x = SimpleNamespace(**vars(_NUMPY), **self._positions(*positions), **inputs)
        scores = SCORES[self.score](q @ k.swapaxes(2, 3) / math.sqrt(self.dim), x)
        if MASKS[self.mask]:
            scores = np.where(MASKS[self.mask](x), scores, self.fill)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(axis=3, keepdims=True) * self.row_max)
            return (weights @ v / weights.sum(axis=3, keepdims=True)).transpose(order)

    def _positions(self, b, h, i, j):
        own = i + (self.kv_len - self.q_len)
        return {
            "b": b,
            "h": h,
            "i": i,
            "j": j,
            "own": own,
            "reach": self.reach,
            "q_len": self.q_len,
            "kv_len": self.kv_len,
        }
