"""Families that are wrong on purpose, each in one way. With no fault, the same programs are right."""

import math

from tvm import te, tirx

import tilescout as ts
from tilescout.schedules.cpu.writer import Writer, module

_FLOAT = "matmul:m=8,n=16,k=24"
_BYTES = "matmul:m=64,n=64,k=64,dtype=int8,out_dtype=int8"
_HEAD = "attention:batch=1,heads=1,dim=16"
# Each fault, the workload that has its feature, and words from the check's verdict.
WRONG = {
    "past the output": (_FLOAT, "past the end of out"),
    "before the output": (_FLOAT, "before the start of out"),
    "changed input": (_FLOAT, "changed its input a"),
    "write past an input": (_FLOAT, "past the end of b"),
    "read past an input": (_FLOAT, "is nan"),
    "stale output": (_FLOAT, "is nan"),
    "stale maximum": (_FLOAT, "with large sums"),
    "last term": ("matmul:m=4,n=4,k=4096", "are wrong"),
    "16-bit sums": ("matmul:m=8,n=16,k=512,dtype=float16", "are wrong"),
    "through float16": ("matmul:m=8,n=16,k=24,dtype=bfloat16", "with large sums"),
    "truncates": ("matmul:m=8,n=16,k=24,dtype=bfloat16", "with small values"),
    "truncates float16": ("matmul:m=8,n=16,k=512,dtype=float16", "with small values"),
    "small activations": ("matmul:m=4,n=4,k=4096", "with small values"),
    "small weights": ("matmul:m=4,n=4,k=4096", "with large sums"),
    "tanh": ("matmul:m=8,n=16,k=4096,act=gelu", "with the activation's bend"),
    "relu6": ("matmul:m=8,n=16,k=4,act=relu", "with large sums"),
    "zero point": (f"{_BYTES},zero_point=1", "are wrong"),
    "wraps": (_BYTES, "with clipping"),
    "no lower clip": (_BYTES, "with clipping"),
    "ties away": (_BYTES, "with clipping"),
    "float32 scaling": (_BYTES, "with clipping"),
    "late relu": (f"{_BYTES},act=relu", "with clipping"),
    "float sums": ("matmul:m=4,n=8,k=2048,dtype=int8", "with the largest sums"),
    "16-bit bias": ("matmul:m=4,n=8,k=8,dtype=int8,bias=1", "with the largest sums"),
    "lengths": (f"{_HEAD},q_len=1,kv_len=64,lengths=1", "with needles"),
    "empty sequence": (f"{_HEAD},q_len=1,kv_len=64,lengths=1", "with short lengths"),
    "no maximum": (f"{_HEAD},q_len=4,kv_len=32", "with large scores"),
    "one key ahead": (f"{_HEAD},q_len=4,kv_len=8192,causal=1,dtype=bfloat16", "are wrong"),
    "one key behind": (f"{_HEAD},q_len=4,kv_len=8192,causal=1,dtype=bfloat16", "are wrong"),
    "maximum from zero": (f"{_HEAD},q_len=4,kv_len=32", "with low scores"),
    "finite fill": (f"{_HEAD},q_len=2,kv_len=32,mask=1", "with low scores"),
    "empty row": (f"{_HEAD},q_len=2,kv_len=32,mask=1", "with no visible key"),
    "whole page": (f"{_HEAD},q_len=1,kv_len=16,page=8", "with short lengths"),
    "mask": (f"{_HEAD},q_len=2,kv_len=32,mask=1", "are wrong"),
    "added mask": (f"{_HEAD},q_len=2,kv_len=32,mask=1", "with hidden keys"),
    "wider window": (f"{_HEAD},q_len=1,kv_len=8192,window=4096,lengths=1,dtype=bfloat16", "are wrong"),
    "narrower window": (f"{_HEAD},q_len=1,kv_len=8192,window=4096,lengths=1,dtype=bfloat16", "are wrong"),
    "no softcap": (f"{_HEAD},q_len=2,kv_len=32,softcap=50,dtype=bfloat16", "with large scores"),
    "table": (f"{_HEAD},q_len=1,kv_len=16,page=8", "are wrong"),
}


def register(operator, *faults):
    @ts.register
    class Wrong(ts.Family):
        name, op, target = "wrong", operator, "cpu"

        def knobs(self, work, target):
            return {"fault": list(faults)}

        def default(self, work, target):
            return {"fault": faults[0]}

        def schedule(self, work, target, knobs):
            return program(work, knobs["fault"])


def program(work, fault):
    if str(work) == _FLOAT:
        return _stray(work, fault)
    tensors = {each.name: te.placeholder(each.shape, each.dtype, each.name) for each in work.inputs}
    out = (_attention if work.op == "attention" else _matmul)(work, fault, **tensors)
    return te.create_prim_func([*tensors.values(), out])


def _stray(work, fault):
    writer = Writer()
    a, b, out = map(writer.parameter, (*work.inputs, work.output))
    zero = tirx.const(0, "float32")
    for place in writer.loop("place", work.output.size):
        total = writer.variable("total", out.load(place) if fault == "stale output" else zero)
        for term in writer.loop("term", work.k):
            total.set(total.value + a.load(place // work.n * work.k + term) * b.load(term * work.n + place % work.n))
        if fault == "read past an input":
            total.set(total.value + tirx.min(zero, tirx.abs(a.load(work.m * work.k))))
        out.store(place, tirx.max(out.load(place), total.value) if fault == "stale maximum" else total.value)
    strays = {
        "past the output": (out, work.output.size),
        "before the output": (out, -1),
        "changed input": (a, 5),
        "write past an input": (b, work.k * work.n),
    }
    if fault in strays:
        array, place = strays[fault]
        # TVM refuses a negative index that it can see.
        array.store(writer.variable("stray", place).value, zero)
    return module(main=writer)


def _dropped(x):
    return tirx.Select(tirx.abs(x) < 0.01, 0.0, x)


def _matmul(work, fault, a, b, bias=None, scale=None):
    term = te.reduce_axis((0, work.k - (fault == "last term")))
    wide = {"16-bit sums": "float16", "float sums": "float32"}.get(fault, work.sum_dtype)

    def product(i, j):
        left = a[i, term].astype("float32").astype("float16") if fault == "through float16" else a[i, term]
        zero_point = 0 if fault == "zero point" else work.zero_point
        left = _dropped(left) if fault == "small activations" else left
        right = _dropped(b[term, j]) if fault == "small weights" else b[term, j]
        return te.sum((left.astype(wide) - zero_point) * right.astype(wide), term)

    sums = te.compute(work.output.shape, product)

    def finish(i, j):
        x = sums[i, j].astype(work.sum_dtype)
        if work.bias:
            x += bias[j].astype("int16") if fault == "16-bit bias" else bias[j]
        if work.act == "gelu":
            tanh = tirx.tanh(tirx.min(tirx.max(0.7978845608 * (x + 0.044715 * x * x * x), -9.0), 9.0))
            x = x * 0.5 * (1 + (tanh if fault == "tanh" else tirx.erf(x * math.sqrt(0.5))))
        if work.act == "relu" and fault != "late relu":
            x = tirx.min(tirx.max(x, 0), 6) if fault == "relu6" else tirx.max(x, 0)
        if work.scaled:
            x = x.astype("float32" if fault == "float32 scaling" else "float64") * scale[j]
            x = (tirx.floor(x + 0.5) if fault == "ties away" else tirx.nearbyint(x)).astype("int64")
            x = x if fault in ("wraps", "no lower clip") else tirx.max(x, 0 if fault == "late relu" else -128)
            x = (
                x
                if fault == "wraps"
                else tirx.Select(j < 16, x, tirx.min(x, 127))
                if fault == "first tile"
                else tirx.min(x, 127)
            )
        if fault.startswith("truncates"):
            kept = tirx.const(-(2**13) if work.out_dtype == "float16" else -(2**16), "int32")
            x = tirx.reinterpret("float32", tirx.reinterpret("int32", x) & kept)
        return x.astype(work.out_dtype)

    return te.compute(work.output.shape, finish)


def _attention(work, fault, q, k, v, mask=None, lengths=None, table=None):
    length = lengths[0] if work.lengths and fault != "lengths" else work.kv_len
    length = tirx.max(length, 1) if fault == "empty sequence" else length
    length = tirx.Select(length == work.page, length - 1, length) if fault == "whole page" else length
    hidden = tirx.const(-1e4 if fault == "finite fill" else -math.inf, "float32")
    least_peak, least_total = 0.0 if fault == "maximum from zero" else -1e30, 0.0 if fault == "empty row" else 1e-30

    def cached(cache, key, feature):
        page = (key // work.page if fault == "table" else table[0, key // work.page]) if work.page else 0
        value = cache[page, 0, key % (work.page or work.kv_len), feature].astype("float32")
        return tirx.if_then_else(key < length, value, 0.0)

    def hide(i, j):
        ahead = {"one key ahead": 1, "one key behind": -1}.get(fault, 0)
        end, score = length + (i + 1 + ahead - work.q_len) * int(work.causal), scores[i, j]
        if work.softcap and fault != "no softcap":
            score = work.softcap * (1 - 2 / (tirx.exp(2 * score / work.softcap) + 1))
        window = (work.window or work.kv_len + 2) + {"wider window": 1, "narrower window": -1}.get(fault, 0)
        score = tirx.Select(tirx.all(j < end, j >= end - window), score, hidden)
        if fault == "added mask":
            return score + tirx.Select(mask[0, 0, i, j], 0.0, hidden)
        return tirx.Select(mask[0, 0, i, j], score, hidden) if work.mask and fault != "mask" else score

    shape, feature = (work.q_len, work.kv_len), te.reduce_axis((0, work.dim))
    first, second, third = (te.reduce_axis((0, work.kv_len)) for _ in range(3))
    scores = te.compute(
        shape, lambda i, j: te.sum(q[0, 0, i, feature].astype("float32") * cached(k, j, feature) * work.scale, feature)
    )
    masked = te.compute(shape, hide)
    peak = te.compute(shape[:1], lambda i: te.max(masked[i, first], first))
    weights = te.compute(
        shape, lambda i, j: tirx.exp(masked[i, j] - (0 if fault == "no maximum" else tirx.max(peak[i], least_peak)))
    )
    total = te.compute(shape[:1], lambda i: te.sum(weights[i, second], second))
    mixed = te.compute((work.q_len, work.v_dim), lambda i, d: te.sum(weights[i, third] * cached(v, third, d), third))
    return te.compute(
        work.output.shape, lambda b, h, i, d: (mixed[i, d] / tirx.max(total[i], least_total)).astype(work.out_dtype)
    )


def unpacking(nibbles=8):
    """A user's function that sums the nibbles of each word, or only the first few."""
    words, nibble = te.placeholder((16,), "int32", "words"), te.reduce_axis((0, nibbles))
    return [words, te.compute((16,), lambda i: te.sum((words[i] >> 4 * nibble) & 15, nibble))]
