"""Shared by the CPU kernel tests: draws of knobs, and references that share no code with tilescout."""

import ctypes
import itertools
import math
import mmap

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from scipy import special

import tilescout as ts
from tilescout import backends
from tilescout.search.space import Space

# Every instruction set that this machine can run has its own vector width or multiply-add unit.
RUNNABLE = [name for name in backends.names() if name.startswith("cpu:") and ts.target(name).runnable]
FLOATS = ["float32", "float32", "float16", "bfloat16"]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
    "hardswish": lambda x: np.where(x <= -3, 0, np.where(x >= 3, x, x * (x + 3) / 6)),
    "relu6": lambda x: np.clip(x, 0, 6),
}


def build_drawn(draw, work, family):
    """A kernel of this family with drawn knobs, instruction set and thread count, or None if the family declines."""
    target = ts.target(draw(st.sampled_from(RUNNABLE)), draw(st.integers(1, 3)))
    space = Space(work, target)
    if family not in space.families:
        return None
    wanted = {name: draw(st.sampled_from(values), label=name) for name, values in space.ranges[family].items()}
    candidate = space.nearest(family, wanted) or space.nearest(family, {})
    return ts.build(work, target, family=family, knobs=candidate.knobs)


@st.composite
def types_and_epilogue(draw, quantised=None):
    fields = {"bias": draw(st.booleans())}
    if draw(st.integers(0, 2)) == 2 if quantised is None else quantised:
        fields |= {"dtype": draw(st.sampled_from(["int8", "uint8"])), "narrow_weights": draw(st.booleans())}
        fields |= {"zero_point": draw(st.sampled_from([0, 3, 127]))}
        fields["out_dtype"] = draw(st.sampled_from(["int32", "int8", "uint8", "float32"]))
        if fields["out_dtype"] != "float32":
            shift = 0 if fields["out_dtype"] == "int32" else draw(st.sampled_from([0, 17]))
            return fields | {"act": draw(st.sampled_from(["none", "relu"])), "out_zero_point": shift}
    else:
        fields |= {"dtype": draw(st.sampled_from(FLOATS)), "out_dtype": draw(st.sampled_from([None, None, "float32"]))}
    return fields | {"act": draw(st.sampled_from(list(ACTIVATIONS))), "residual": draw(st.booleans())}


def wide(array):
    return array.astype(np.float64)


def finished(work, sums, inputs):
    """The epilogue, on sums whose last axis is the channel."""
    floats = "float" in work.out_dtype
    value = sums * wide(inputs["scale"]) if floats and "scale" in inputs else sums
    value = value + wide(inputs["bias"]) if work.bias else value
    value = value + wide(inputs["residual"]) if work.residual else value
    value = ACTIVATIONS[work.act](value)
    if work.out_dtype in ("int8", "uint8"):
        limits = np.iinfo(work.out_dtype)
        return np.clip(np.round(value * wide(inputs["scale"])) + work.out_zero_point, limits.min, limits.max)
    return value


def coded_matmul(work, inputs):
    """A group at a time."""
    a, b, group = inputs["a"].astype("f"), inputs["b"].astype(int), work.group or max(work.k, 1)
    codes = np.dstack([b % 16, b // 16]).reshape(work.n, 2 * b.shape[1]) if work.weights == "int4" else b
    sums = np.zeros((len(a), work.n))
    for number, start in enumerate(range(0, work.k, group)):
        x = a[:, start : start + group]
        if work.activations == "int8":
            largest = np.abs(x).max(axis=1, keepdims=True)
            x = np.round(x * (np.float32(127) / np.where(largest, largest, np.float32(1)))) * wide(largest) / 127
        zero = inputs["zeros"][:, [number]] if work.weight_zeros else 8 * (work.weights == "int4")
        sums += wide(x) @ (codes[:, start : start + x.shape[1]] - zero).T * wide(inputs["scales"][:, number])
    return finished(work, sums, inputs)


def matmul(work, inputs):
    if work.weights != "none":
        return coded_matmul(work, inputs)
    spelling = "...mk,...nk->...mn" if work.trans_b else "...mk,...kn->...mn"
    a, b = wide(inputs["a"]) - work.zero_point, wide(inputs["b"])
    if work.scaling == "block":
        a = a * inputs["a_scale"].repeat(128, -1)[..., : work.k]
        b = b * inputs["b_scale"].repeat(128, -1).repeat(128, -2)[..., : b.shape[-2], : b.shape[-1]]
    sums = np.einsum(spelling, a, b)
    if work.scaling in ("tensor", "row"):
        sums = sums * inputs["a_scale"][..., None] * inputs["b_scale"][..., None, :]
    return finished(work, sums, inputs)


def convolution(work, inputs):
    """A pixel and a tap at a time. The transpose swaps which of the two pixels is the output's."""
    if work.layout == "nchw":
        inputs = inputs | {name: np.moveaxis(inputs[name], 1, 3) for name in ("x", "residual") if name in inputs}
    x = (wide(inputs["x"]) - work.zero_point).reshape(work.n, work.h, work.w, work.groups, -1)
    weight = wide(inputs["weight"]).reshape(work.groups, -1, *inputs["weight"].shape[1:])
    sums = np.zeros((work.n, work.out_h, work.out_w, work.groups, work.oc // work.groups))
    forward = work.op == "conv2d"
    strided, dense = (sums, x) if forward else (x, sums)
    for row, column, down, across in itertools.product(*map(range, (*strided.shape[1:3], *work.kernel))):
        y = row * work.stride[0] + down * work.dilation[0] - work.pad[0]
        z = column * work.stride[1] + across * work.dilation[1] - work.pad[1]
        if 0 <= y < dense.shape[1] and 0 <= z < dense.shape[2]:
            if forward:
                sums[:, row, column] += np.einsum("ngi,goi->ngo", x[:, y, z], weight[..., down, across])
            else:
                sums[:, y, z] += np.einsum("ngi,gio->ngo", x[:, row, column], weight[..., down, across])
    result = finished(work, sums.reshape(work.n, work.out_h, work.out_w, work.oc), inputs)
    return np.moveaxis(result, 3, 1) if work.layout == "nchw" else result


def attention(work, inputs):
    """A query at a time."""
    q, k, v = (wide(inputs[name]).swapaxes(1, 2) if work.layout == "blhd" else wide(inputs[name]) for name in "qkv")
    if work.page:
        k, v = (np.concatenate(each[inputs["table"]].swapaxes(0, 1), axis=2) for each in (k, v))
    result = np.zeros((work.batch, work.heads, work.q_len, work.v_dim))
    for sequence, head, query in np.ndindex(result.shape[:3]):
        length = inputs["lengths"][sequence] if work.lengths else work.kv_len
        keys = np.arange(length - (work.q_len - 1 - query) * work.causal)
        keys = keys[-work.window :]
        mask = inputs["mask"][sequence, head if work.mask_heads else 0, query] if work.mask else None
        keys = keys[mask[keys]] if work.mask is True else keys
        if len(keys):
            terms = wide(mask[keys]) if work.mask in ("add", "fill") else 0
            place = (sequence, head // (work.heads // work.kv_heads), keys)
            scores = k[place] @ q[sequence, head, query] * work.scale
            scores = (work.softcap * np.tanh(scores / work.softcap) if work.softcap else scores) + terms
            scores = np.where(terms <= -1e30, terms, scores) if work.mask == "fill" else scores
            weights = np.exp(scores - scores.max())
            result[sequence, head, query] = weights @ v[place] / weights.sum()
    return result.swapaxes(1, 2) if work.layout == "blhd" else result


def fenced(array):
    """A copy that ends where readable memory does, so that a kernel which runs past it crashes."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_matches(kernel, reference, inputs=None, sizes=None):
    work = ts.workload(kernel.workload).at(sizes or {})
    inputs = inputs or work.sample_inputs(seed=7)
    expected = reference(work, inputs)
    out = fenced(np.full(expected.shape, 77, work.out_dtype))
    actual = kernel(**{name: fenced(array) for name, array in inputs.items()}, out=out)
    if "int" in work.out_dtype:
        np.testing.assert_array_equal(actual, expected)
    else:
        relative = max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-5)
        np.testing.assert_allclose(wide(actual), expected, rtol=relative, atol=2e-4, equal_nan=False)
