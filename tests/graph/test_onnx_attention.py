"""Attention in the many ways that exporters spell it, against ONNX's own evaluator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx_models import model, normal, random, setup_function, workloads

import tilescout as ts

LOWEST = float(np.finfo(np.float32).min)
TYPES = {"float32": "float", "bool": "bool"}


def matches(lines, inputs, outputs=("y",), opset=23, **weights):
    """The evaluator has NaN for a row that sees no key, where tilescout has zeros."""
    declared = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape)} {name}" for name, x in inputs.items())
    proto = model(f"({declared}) => ({', '.join(f'float[] {name}' for name in outputs)})", lines, opset, **weights)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(proto).run(None, inputs)
    compiled = ts.compile(proto, threads=1)
    for (name, actual), wanted in zip(compiled(**inputs).items(), expected, strict=True):
        assert actual.shape == wanted.shape
        # A score beside -1e4 keeps three digits.
        tolerance = 5e-3 if any(np.any(x == -1e4) for x in (*weights.values(), *inputs.values())) else 1e-4
        np.testing.assert_allclose(actual, np.where(np.isnan(wanted), 0, wanted), 1e-5, tolerance, err_msg=name + lines)
    return compiled


def fused(compiled):
    return [work.op for work in workloads(compiled)] == ["attention"]


def mask_shape(chooser, scores):
    """Any shape that broadcasts to the scores'."""
    shape = [size if chooser.random() < 0.6 else 1 for size in scores[:-1]] + [scores[-1]]
    return tuple(shape[chooser.choice([0, 0, 0, 1, 2]) :])


def visibility(chooser, shape):
    """Holes, left padding, which leaves causal rows empty, or a triangle."""
    keys = np.arange(shape[-1])
    kind = chooser.choice(["holes", "left", "causal"] if len(shape) > 1 else ["holes", "left"])
    if kind == "holes":
        return random.random(shape) < 0.6
    if kind == "left":
        return keys >= random.integers(1, shape[-1], (*shape[:-1], 1))
    return np.broadcast_to(keys <= np.arange(shape[-2])[:, None], shape).copy()


def sizes(chooser):
    """Equal sizes let a mistaken axis go unnoticed by anything but the values."""
    if chooser.random() < 0.3:
        return 4, 4, chooser.choice([2, 4]), 4, 4, 4
    heads, kv_heads = chooser.choice([(1, 1), (3, 3), (4, 2), (3, 1)])
    return chooser.choice([1, 2]), heads, kv_heads, chooser.choice([1, 5, 7]), 7, 8


def split_heads(name, heads, order):
    return f"{name}_split = Reshape({name}, split{heads}) {name}_heads = Transpose<perm={order}>({name}_split) "


@settings(max_examples=2 * settings.default.max_examples)
@given(st.randoms(use_true_random=True))
def test_attention_spelt_out(chooser):
    setup_function()
    batch, heads, kv_heads, q_len, kv_len, dim = sizes(chooser)
    weights = {"zero": 0.0, "axis": [2], "merged": [batch, q_len, -1], "grouped": [batch, heads, kv_len, dim]}
    weights["repeats"] = [1, 1, heads // kv_heads, 1, 1]
    weights |= {f"split{count}": [0, 0, count, dim] for count in (heads, kv_heads)}
    inputs, lines, projected = {}, "", chooser.random() < 0.6
    for name, count, length in (("q", heads, q_len), ("k", kv_heads, kv_len), ("v", kv_heads, kv_len)):
        inputs[name] = normal(batch, length, count * dim) if projected else normal(batch, count, length, dim)
        lines += split_heads(name, count, [0, 2, 1, 3]) if projected else f"{name}_heads = Identity({name}) "
        if count == heads or (count == 1 and chooser.random() < 0.5):
            lines += f"{name}0 = Identity({name}_heads) "
        else:
            lines += f"{name}_a = Unsqueeze({name}_heads, axis) {name}_b = Expand({name}_a, repeats) "
            lines += f"{name}0 = Reshape({name}_b, grouped) "
    turns = [
        "kt = Transpose<perm=[0, 1, 3, 2]>(k0) ",
        "k1 = Transpose<perm=[2, 3, 0, 1]>(k0) kt = Transpose<perm=[2, 3, 1, 0]>(k1) ",
        *["kt = Transpose<perm=[0, 2, 3, 1]>(k_split) "] * (projected and kv_heads == heads),
    ]
    scalings = [
        "raw = MatMul(q0, kt) s0 = Div(raw, scale) ",
        "raw = MatMul(q0, kt) s0 = Mul(scale, raw) ",
        "q1 = Mul(q0, scale) k2 = Mul(kt, scale) s0 = MatMul(q1, k2) ",
        "q1 = Div(q0, scale) s0 = MatMul(q1, kt) ",
        "s0 = MatMul(q0, kt) ",
    ]
    lines += chooser.choice(turns) + chooser.choice(scalings)
    weights["scale"] = chooser.choice([dim**0.5, dim**-0.5, 0.7, -0.6])

    steps = chooser.choices(["bias", "padding", "keep", "hide"], k=chooser.choice([0, 1, 1, 2, 2, 3]))
    for number, step in enumerate(steps):
        shape, fill = mask_shape(chooser, (batch, heads, q_len, kv_len)), chooser.choice([LOWEST, -np.inf, -1e4])
        visible, before, mask = visibility(chooser, shape), f"s{number}", f"mask{number}"
        masks = {"bias": normal(*shape), "padding": np.float32(np.where(visible, 0, fill)), "keep": visible}
        chooser.choice([inputs, inputs, weights])[mask] = masks.get(step, ~visible)
        weights[f"fill{number}"] = fill
        forms = {"bias": f"Add({mask}, {before})", "padding": f"Add({before}, {mask})"}
        forms |= {"keep": f"Where({mask}, {before}, fill{number})", "hide": f"Where({mask}, fill{number}, {before})"}
        lines += f"s{number + 1} = {forms[step]} "
    lines += f"p = Softmax(s{len(steps)}) "
    lines += chooser.choice(["c = MatMul(p, v0) ", "bad = IsNaN(p) safe = Where(bad, zero, p) c = MatMul(safe, v0) "])
    lines += "c1 = Transpose<perm=[0, 2, 1, 3]>(c) y = Reshape(c1, merged)" if projected else "y = Identity(c)"
    matches(lines, inputs, ["y", *chooser.sample(["s0", "p", "c", "kt"], chooser.choice([0, 0, 1]))], **weights)


@given(st.randoms(use_true_random=True))
def test_the_attention_operator(chooser):
    setup_function()
    batch, heads, kv_heads, q_len, kv_len, dim = sizes(chooser)
    flat, inputs = chooser.random() < 0.6, {}
    for name, count, length in (("q", heads, q_len), ("k", kv_heads, kv_len), ("v", kv_heads, kv_len)):
        inputs[name] = normal(batch, length, count * dim) if flat else normal(batch, count, length, dim)
    attributes = [f"is_causal={chooser.choice([0, 1])}", *chooser.choice([[], ["scale=0.6"]])]
    attributes += [f"q_num_heads={heads}", f"kv_num_heads={kv_heads}"] * flat
    shape = (*mask_shape(chooser, (batch, heads, q_len, kv_len))[:-2], q_len, kv_len)
    visible, fill = visibility(chooser, shape), chooser.choice([LOWEST, -np.inf, -1e4])
    masks = [{}, {"mask": visible}, {"mask": normal(*shape)}, {"mask": np.where(visible, normal(*shape), fill)}]
    inputs |= chooser.choice(masks)
    assert fused(matches(f"y = Attention<{', '.join(attributes)}>({', '.join(inputs)})", inputs))


@pytest.mark.parametrize("spelt", [False, True])
def test_a_mask_for_each_head(spelt):
    inputs = {name: normal(2, 8, 64) for name in "qkv"} | {"mask": normal(1, 4, 8, 8)}
    lines = "y = Attention<q_num_heads=4, kv_num_heads=4>(q, k, v, mask)"
    if spelt:
        lines = "".join(split_heads(name, 4, [0, 2, 3, 1] if name == "k" else [0, 2, 1, 3]) for name in "qkv")
        lines += "s = MatMul(q_heads, k_heads) biased = Add(s, mask) p = Softmax(biased) y = MatMul(p, v_heads)"
    assert fused(matches(lines, inputs, split4=[2, 8, 4, 16]))


def masked(steps, fill, **inputs):
    """A causal mask and left padding, which leave the first two rows without a key."""
    padded = np.arange(6) < 2
    inputs = {name: normal(2, 3, 6, 8) for name in "qkv"} | {"causal": np.tri(6, dtype=bool), "real": ~padded} | inputs
    inputs |= {"padding": np.float32(np.where(padded, LOWEST, 0)), "bias": normal(3, 6, 6)}
    lines = f"kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) {steps} p = Softmax(t) y = MatMul(p, v)"
    return matches(lines, inputs, fill=fill)


@pytest.mark.parametrize(
    "steps", ["a = Add(s, padding) t = Where(causal, a, fill)", "a = Where(causal, s, fill) t = Add(a, padding)"]
)
def test_a_fill_replaces_the_masks_before_it_and_not_those_after(steps):
    assert fused(masked(steps, LOWEST))


@pytest.mark.parametrize(
    ("steps", "fill"),
    [
        ("t = Where(real, s, fill)", -np.inf),
        ("t = Where(real, s, fill)", LOWEST),
        ("a = Add(s, bias) t = Where(real, a, fill)", -np.inf),
        ("a = Where(real, s, fill) b = Where(causal, a, fill) t = Add(b, bias)", LOWEST),
    ],
)
def test_a_hidden_key_may_hold_anything(steps, fill):
    keys = normal(2, 3, 6, 8)
    keys[0, :, 0], keys[1, :, 0], keys[:, :, 1] = np.nan, np.inf, 3e38
    assert fused(masked(steps, fill, k=keys))
