"""Twelve definitions as a user would write them in TE, each with the same thing in PyTorch.

Each function takes `gpu`, which picks a GPU's sizes and float16 instead of a CPU's sizes and float32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.nn import functional
from tvm import te, tirx


@dataclass(frozen=True)
class Definition:
    tensors: list
    in_torch: Callable
    constants: tuple[str, ...] = ()
    # Where NumPy has one call for it.
    in_numpy: Callable | None = None
    # For attention, what FlexAttention needs: from the operands after q, k and v, its `mask_mod` and `score_mod`.
    flex: Callable | None = None


def placeholders(gpu, **shapes):
    return [te.placeholder(shape, "float16" if gpu else "float32", name) for name, shape in shapes.items()]


def wide(value):
    return value.astype("float32")


def result(like, shape, value):
    return te.compute(shape, lambda *index: value(*index).astype(like.dtype), "y")


def product(x, w, name="product"):
    k = te.reduce_axis((0, w.shape[0]), "k")
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(wide(x[i, k]) * wide(w[k, j]), k), name)


def matmul(gpu):
    size = 4096 if gpu else 512
    a, b = placeholders(gpu, a=(size, size), b=(size, size))
    c = product(a, b)
    return Definition([a, b, result(a, c.shape, c)], torch.matmul, in_numpy=lambda a, b: a @ b)


def weight_gradient(gpu):
    tokens, inputs, outputs = (8192, 2048, 4096) if gpu else (640, 384, 768)
    x, dy = placeholders(gpu, x=(tokens, inputs), dy=(tokens, outputs))
    t = te.reduce_axis((0, tokens), "t")
    dw = te.compute((inputs, outputs), lambda i, o: te.sum(wide(x[t, i]) * wide(dy[t, o]), t), "dw")
    return Definition([x, dy, result(x, dw.shape, dw)], lambda x, dy: x.T @ dy, in_numpy=lambda x, dy: x.T @ dy)


def head_projection(gpu):
    batch, length, width, heads, dim = (8, 1024, 2048, 16, 128) if gpu else (2, 128, 512, 8, 64)
    x, w, bias = placeholders(gpu, x=(batch, length, width), w=(width, heads, dim), bias=(heads, dim))
    d = te.reduce_axis((0, width), "d")
    q = te.compute((batch, heads, length, dim), lambda b, h, s, e: te.sum(wide(x[b, s, d]) * wide(w[d, h, e]), d), "q")
    y = result(x, q.shape, lambda b, h, s, e: q[b, h, s, e] + wide(bias[h, e]))

    def in_torch(x, w, bias):
        return (torch.einsum("bsd,dhe->bhse", x, w) + bias[:, None]).contiguous()

    return Definition([x, w, bias, y], in_torch, ("w", "bias"))


def gated_residual(gpu):
    m, n, k = (8192, 2048, 1024) if gpu else (256, 768, 384)
    x, w, gate, skip = placeholders(gpu, x=(m, k), w=(k, n), gate=(m, 1), skip=(m, n))
    z = product(x, w)
    y = result(x, z.shape, lambda i, j: wide(skip[i, j]) + wide(gate[i, 0]) * te.tanh(z[i, j] * 0.05))
    return Definition([x, w, gate, skip, y], lambda x, w, gate, skip: skip + gate * torch.tanh(x @ w * 0.05), ("w",))


def swiglu(gpu):
    m, n, k = (4096, 5632, 2048) if gpu else (128, 1536, 576)
    x, gate, up = placeholders(gpu, x=(m, k), gate=(k, n), up=(k, n))
    g, u = product(x, gate, "g"), product(x, up, "u")
    y = result(x, g.shape, lambda i, j: g[i, j] * te.sigmoid(g[i, j]) * u[i, j])
    return Definition([x, gate, up, y], lambda x, gate, up: functional.silu(x @ gate) * (x @ up), ("gate", "up"))


def padded(x, spatial_axes):
    """A border of one zero on the last axes."""
    lead, sizes = len(x.shape) - spatial_axes, x.shape[-spatial_axes:]

    def element(*index):
        inner = [each - 1 for each in index[lead:]]
        inside = tirx.all(*(tirx.all(each >= 0, each < size) for each, size in zip(inner, sizes, strict=True)))
        return tirx.if_then_else(inside, x(*index[:lead], *inner), tirx.const(0, x.dtype))

    return te.compute((*x.shape[:lead], *(size + 2 for size in sizes)), element, "padded")


def conv1d_gelu(gpu):
    n, ic, length, oc = (16, 512, 3000, 512) if gpu else (1, 80, 3000, 384)
    x, w, bias = placeholders(gpu, x=(n, ic, length), w=(oc, ic, 3), bias=(oc,))
    image, c, r = padded(x, 1), te.reduce_axis((0, ic), "c"), te.reduce_axis((0, 3), "r")
    z = te.compute((n, oc, length), lambda b, o, t: te.sum(wide(image[b, c, t + r]) * wide(w[o, c, r]), [c, r]), "z")
    biased = te.compute(z.shape, lambda b, o, t: z[b, o, t] + wide(bias[o]), "biased")
    y = result(x, z.shape, lambda *i: 0.5 * biased(*i) * (1 + te.erf(biased(*i) * math.sqrt(0.5))))

    def in_torch(x, w, bias):
        return functional.gelu(functional.conv1d(x, w, bias, padding=1))

    return Definition([x, w, bias, y], in_torch, ("w", "bias"))


def conv3d_relu(gpu):
    n, channels, depth, size = (8, 128, 16, 28) if gpu else (1, 32, 8, 28)
    x, w = placeholders(gpu, x=(n, channels, depth, size, size), w=(channels, channels, 3, 3, 3))
    volume = padded(x, 3)
    c, p, q, r = axes = [te.reduce_axis((0, extent)) for extent in (channels, 3, 3, 3)]
    z = te.compute(
        x.shape, lambda b, o, d, i, j: te.sum(wide(volume[b, c, d + p, i + q, j + r]) * wide(w[o, c, p, q, r]), axes)
    )
    y = result(x, z.shape, lambda *index: te.max(z(*index), 0.0))
    return Definition([x, w, y], lambda x, w: functional.conv3d(x, w, padding=1).relu_(), ("w",))


def attention_shape(gpu):
    return (2, 16, 4096, 128) if gpu else (1, 8, 1024, 64)


IN_TE = SimpleNamespace(
    exp=te.exp, tanh=te.tanh, log=te.log, abs=te.abs, where=tirx.Select, both=tirx.all, either=tirx.any, real=wide
)
IN_TE.whole, IN_TE.clamp = lambda x: x.astype("int32"), lambda x, low, high: tirx.min(tirx.max(x, low), high)
IN_TORCH = SimpleNamespace(**{name: getattr(torch, name) for name in ("exp", "tanh", "log", "abs", "where", "clamp")})
IN_TORCH.both, IN_TORCH.either = torch.logical_and, torch.logical_or
IN_TORCH.real, IN_TORCH.whole = lambda x: x.float(), lambda x: x.long()


def attention(gpu, visible, score=None, capped=False, operands=()):
    """`visible(f, b, i, j, *operands)` and `score(f, value, h, i, j, *operands)` take IN_TE or IN_TORCH as `f`."""
    batch, heads, length, dim = shape = attention_shape(gpu)
    q, k, v = placeholders(gpu, q=shape, k=shape, v=shape)
    d, (first, second, third) = te.reduce_axis((0, dim), "d"), (te.reduce_axis((0, length)) for _ in range(3))
    pairs, scale = (batch, heads, length, length), dim**-0.5
    changed = score or (lambda f, value, *_: value)

    def masked(b, h, i, j):
        value = changed(IN_TE, dots[b, h, i, j] * scale, h, i, j, *operands)
        return tirx.if_then_else(visible(IN_TE, b, i, j, *operands), value, tirx.const(-math.inf, "float32"))

    dots = te.compute(pairs, lambda b, h, i, j: te.sum(wide(q[b, h, i, d]) * wide(k[b, h, j, d]), d), "dots")
    scores = te.compute(pairs, masked, "scores")
    top = te.compute(pairs[:3], lambda b, h, i: te.max(scores[b, h, i, first], first), "top")
    e = te.compute(pairs, lambda b, h, i, j: te.exp(scores[b, h, i, j] - top[b, h, i]), "e")
    total = te.compute(pairs[:3], lambda b, h, i: te.sum(e[b, h, i, second], second), "total")
    mixed = te.compute(shape, lambda b, h, i, f: te.sum(e[b, h, i, third] * wide(v[b, h, third, f]), third), "mixed")
    y = result(q, shape, lambda b, h, i, f: mixed[b, h, i, f] / total[b, h, i])

    device, dtype = ("cuda", torch.float16) if gpu else ("cpu", torch.float32)
    b, h, i, j = torch.meshgrid(*(torch.arange(each, device=device) for each in pairs), indexing="ij")
    b, h, i, j, made = b[:, :1, :1, :1], h[:1, :, :1, :1], i[:1, :1, :, :1], j[:1, :1, :1], []

    def in_torch(q, k, v, *given):
        # PyTorch makes its mask, and a score that is only a bias, in its first call, which is not timed.
        if not made:
            mask = visible(IN_TORCH, b, i, j, *given)
            biased = score and not capped
            made.append(
                torch.where(mask, score(IN_TORCH, 0.0, h, i, j, *given), -math.inf).to(dtype) if biased else mask
            )
        if not capped:
            return functional.scaled_dot_product_attention(q, k, v, made[0])
        return score(IN_TORCH, q @ k.mT * scale, h, i, j).masked_fill(~made[0], -math.inf).softmax(-1) @ v

    def flex(*given):
        return (
            lambda b, h, i, j: visible(IN_TORCH, b, i, j, *given),
            lambda value, b, h, i, j: changed(IN_TORCH, value, h, i, j, *given),
        )

    return Definition([q, k, v, *operands, y], in_torch, flex=flex)


def causal(f, b, i, j, *operands):
    return j <= i


def alibi(gpu):
    return attention(
        gpu, causal, lambda f, value, h, i, j: value + f.exp(-0.35 * (f.real(h) + 1)) * (f.real(j) - f.real(i))
    )


def sliding_window(gpu):
    window = 1024 if gpu else 256
    return attention(gpu, lambda f, b, i, j: f.both(j <= i, j > i - window))


def softcap(gpu):
    return attention(gpu, causal, lambda f, value, h, i, j: 30 * f.tanh(value / 30), capped=True)


def documents(gpu):
    """The sample inputs pack eight documents of random lengths into each sequence."""
    batch, _, length, _ = attention_shape(gpu)
    ids = te.placeholder((batch, length), "int32", "ids")
    return attention(gpu, lambda f, b, i, j, ids: f.both(j <= i, ids[b, i] == ids[b, j]), operands=[ids])


def sinks(gpu):
    window = 1024 if gpu else 256
    return attention(gpu, lambda f, b, i, j: f.both(j <= i, f.either(j < 4, j > i - window)))


def relative_buckets(gpu):
    """T5's decoder: a bucket for each near distance, and wider ones for far distances."""

    def score(f, value, h, i, j, table):
        distance = f.clamp(i - j, 0, 127)
        far = 16 + f.whole(f.log(f.real(f.clamp(distance, 16, 127)) / 16) * 7.69)
        return value + f.real(table[f.where(distance < 16, distance, far), h])

    return attention(gpu, causal, score, operands=placeholders(gpu, table=(32, attention_shape(gpu)[1])))


def add_rms_norm(gpu):
    rows, columns = (16384, 4096) if gpu else (512, 2048)
    x, skip, weight = placeholders(gpu, x=(rows, columns), skip=(rows, columns), weight=(columns,))
    c = te.reduce_axis((0, columns), "c")
    added = te.compute(x.shape, lambda i, j: x[i, j] + skip[i, j], "added")
    squares = te.compute((rows,), lambda i: te.sum(wide(added[i, c]) * wide(added[i, c]), c), "squares")
    y = result(x, x.shape, lambda i, j: wide(added[i, j]) * te.rsqrt(squares[i] / columns + 1e-6) * wide(weight[j]))

    def in_torch(x, skip, weight):
        return (added := x + skip), functional.rms_norm(added, (columns,), weight, 1e-6)

    return Definition([x, skip, weight, added, y], in_torch, ("weight",))


def log_softmax(gpu):
    rows, columns = (2048, 32000) if gpu else (64, 32000)
    (x,) = placeholders(gpu, x=(rows, columns))
    first, second = te.reduce_axis((0, columns)), te.reduce_axis((0, columns))
    top = te.compute((rows,), lambda i: te.max(wide(x[i, first]), first), "top")
    total = te.compute((rows,), lambda i: te.sum(te.exp(wide(x[i, second]) - top[i]), second), "total")
    y = result(x, x.shape, lambda i, j: wide(x[i, j]) - top[i] - te.log(total[i]))
    return Definition([x, y], lambda x: x.log_softmax(-1))


DEFINITIONS = {
    each.__name__: each
    for each in (
        *(matmul, weight_gradient, head_projection, gated_residual, swiglu, conv1d_gelu, conv3d_relu),
        *(alibi, sliding_window, softcap, add_rms_norm, log_softmax),
    )
}
# Attention that is not in the mean of the twelve.
FURTHER = {each.__name__: each for each in (documents, sinks, relative_buckets)}
