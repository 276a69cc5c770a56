"""Contractions in users' definitions are recognised, and every family that takes one computes what NumPy does."""

import dataclasses
import itertools

import cuda_emulator
import hopper_emulator
import kernels
import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, tirx, topi

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.cuda.target import TYPICAL
from tilescout.ops.recognise import parameters, recognise
from tilescout.search.space import Space

CPU, AMPERE = ts.target("cpu", 2), ts.target("cuda:sm_80")
HOPPER = dataclasses.replace(TYPICAL["sm_90"], multiprocessors=4)
needs_gpu = pytest.mark.skipif(not AMPERE.runnable and not ts.target("cuda:sm_90").runnable, reason="needs a CUDA GPU")
GPU = pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpu])
PLACES = ["cpu", "emulated", GPU]


def wide(value):
    return value.astype("int32" if "int" in str(value.ty.dtype) else "float32")


def einsum(spelling, sizes, dtype="float32", second=None, name="sums"):
    """The factors and their sums in TE. A `second` product shares this first factor."""
    first_axes, second_axes, out_axes = spelling.replace("->", ",").split(",")
    a = te.placeholder([sizes[each] for each in first_axes], dtype, "a") if second is None else second
    b = te.placeholder([sizes[each] for each in second_axes], dtype, "b" if second is None else "up")
    terms = {each: te.reduce_axis((0, sizes[each]), each) for each in first_axes if each not in out_axes}

    def element(*index):
        at = dict(zip(out_axes, index, strict=True)) | terms
        return te.sum(wide(a(*map(at.get, first_axes))) * wide(b(*map(at.get, second_axes))), list(terms.values()))

    return a, b, te.compute([sizes[each] for each in out_axes], element, name)


def results(work, place, inputs, vary):
    """The result by each family's default, and by the points that `vary` draws."""
    if place == "npu":
        yield "npu", ts.build(work, "npu")(**inputs)
        return
    targets = {"cpu": [(CPU, None)], "emulated": [(AMPERE, None), (HOPPER, "wgmma")]}.get(place)
    for target, only in targets or [(ts.target("cuda"), None)]:
        space = Space(work, target)
        space.require_any()
        for family in (each for each in space.families if only in (None, each)):
            for candidate in filter(None, vary(space, family)):
                if place == "emulated":
                    program = write_program(space.families[family], work, target, candidate.knobs)
                    yield candidate, (hopper_emulator if only else cuda_emulator).run(program, work, inputs)
                else:
                    given = {name: kernels.fenced(each) for name, each in inputs.items()} if place == "cpu" else inputs
                    yield candidate, ts.build(work, target, family=family, knobs=candidate.knobs)(**given)


def check(tensors, reference, place, constants=(), vary=lambda space, family: [space.nearest(family, {})]):
    """Runs the contractions by the families and any other part by its reference. Gives the parts' workloads."""
    function, random = te.create_prim_func(tensors), np.random.default_rng(3)
    *given, out = parameters(function, constants)
    memory = {each: random.uniform(-1, 1, each.shape) * (100 if "int" in each.dtype else 1) for each in given}
    memory = {each: values.astype(each.dtype) for each, values in memory.items()}
    expected, parts = reference(*map(kernels.wide, memory.values())), recognise(function, constants)
    tolerance = 1e-2 if "float16" in {each.dtype for each in (*given, out)} else 1e-4
    for part in parts:
        work = part.workload
        assert work, part.reason
        inputs = {own.name: memory[each].reshape(own.shape) for own, each in zip(work.inputs, part.reads, strict=True)}
        exact = work.reference(inputs)
        for label, actual in results(work, place, inputs, vary) if work.op in ("einsum", "conv") else ():
            np.testing.assert_allclose(kernels.wide(actual), exact, tolerance, tolerance, err_msg=f"{work} {label}")
        for buffer, values in zip(part.writes, exact if part.writes[1:] else [exact], strict=True):
            memory[buffer] = values.astype(buffer.dtype)
    np.testing.assert_allclose(kernels.wide(memory[out]).reshape(out.shape), expected, tolerance, 3 * tolerance)
    return [part.workload for part in parts]


def operators(workloads):
    return [each.form or each.op for each in workloads]


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=5)
@given(st.data())
def test_any_order_of_axes(place, data):
    sides = [data.draw(st.sampled_from(each)) for each in (["", "z", "zy"], ["m", "mp", ""], ["n", "nq"], ["k", "kr"])]
    batch, m, n, k = sides
    sizes = {each: data.draw(st.sampled_from([2, 3, 8, 16] if each in "mnk" else [2, 3])) for each in "".join(sides)}
    a, b, out = ("".join(data.draw(st.permutations(each))) for each in (batch + m + k, batch + k + n, batch + m + n))
    spelling, walked = f"{a},{b}->{out}", data.draw(st.permutations(range(len(out))))[: data.draw(st.integers(1, 2))]
    *factors, sums = einsum(spelling, sizes, data.draw(st.sampled_from(["float32", "float16", "int8"])))
    gain = te.placeholder([sums.shape[each] for each in walked], "float32", "gain")
    result = te.compute(
        sums.shape, lambda *at: te.max(sums(*at).astype("float32"), -1) * gain(*(at[i] for i in walked))
    )

    def reference(a, b, gain):
        return np.einsum(f"{out},{''.join(out[i] for i in walked)}->{out}", np.einsum(spelling, a, b).clip(-1), gain)

    def vary(space, family):
        return [space.sample(family, data.draw(st.randoms(use_true_random=True)))]

    found = check([*factors, gain, result], reference, place, data.draw(st.sampled_from([(), ["b"]])), vary)
    assert operators(found).count("einsum") == 1


@pytest.mark.parametrize("place", [*PLACES, "npu"])
@pytest.mark.parametrize(
    ("spelling", "constants"),
    [("km,kn->mn", ()), ("bmk,khe->bhme", ["b"]), ("bhmk,bkhe->bmhe", ()), ("nk,bkm->bnm", ["a"]), ("nk,k->n", ())],
)
def test_usual_layouts_need_no_copy(spelling, constants, place):
    tensors = einsum(spelling, {"b": 2, "h": 2, "m": 48, "n": 24, "k": 40, "e": 64}, "float16")
    result = te.compute(tensors[2].shape, lambda *at: tensors[2](*at).astype("float16"))
    found = check([*tensors[:2], result], lambda a, b: np.einsum(spelling, a, b), place, constants)
    assert operators(found) == ["einsum"]


def gate(kind, m, n, k, dtype):
    """silu(x @ gate) * (x @ up), with the reference."""
    sizes, silu = {"m": m, "n": n * (1 if kind in ("kn", "nk") else 2), "k": k}, kernels.ACTIVATIONS["silu"]
    spelling = "mk,nk->mn" if kind == "nk" else "mk,kn->mn"
    x, weights, first = einsum(spelling, sizes, dtype)

    def gated(pair):
        return te.compute(
            (m, n), lambda i, j: (pair(i, j)[0] * te.sigmoid(pair(i, j)[0]) * pair(i, j)[1]).astype(dtype)
        )

    if kind == "halves":
        result = gated(lambda i, j: (first[i, j], first[i, j + n]))
        return [x, weights, result], lambda x, w: silu(x @ w[:, :n]) * (x @ w[:, n:])
    if kind == "alternating":
        result = gated(lambda i, j: (first[i, 2 * j], first[i, 2 * j + 1]))
        return [x, weights, result], lambda x, w: silu(x @ w[:, ::2]) * (x @ w[:, 1::2])
    _, up, second = einsum(spelling, sizes, dtype, x, "second")
    result = gated(lambda i, j: (first[i, j], second[i, j]))
    return [x, weights, up, result], lambda x, w, up: silu(np.einsum(spelling, x, w)) * np.einsum(spelling, x, up)


@pytest.mark.parametrize("place", [*PLACES, "npu"])
@pytest.mark.parametrize(
    ("kind", "m", "n", "constants"),
    [("kn", 21, 72, ()), ("nk", 3, 21, ()), ("halves", 2, 40, ["b"]), ("alternating", 9, 19, ["b"])],
)
def test_a_gate_is_one_gemm(kind, m, n, constants, place):
    def vary(space, family):
        split = space.nearest(family, {"split": 2, "depth": 8, "splits": 2, "k_block": 64, "schedule": "once"})
        return [split if kind == "kn" else space.nearest(family, {})]

    (work,) = check(*gate(kind, m, n, 136, "float16"), place, constants, vary)
    assert work.products == 2


def test_a_gate_from_its_definition_to_a_bound_kernel():
    tensors, reference = gate("halves", 9, 24, 40, "float32")
    x, weights = (np.random.default_rng(1).normal(size=shape).astype("float32") for shape in [(9, 40), (40, 48)])
    kernel = ts.build(ts.workload(tensors, constants=["b"]), CPU, family="packed").bind(b=weights)
    np.testing.assert_allclose(kernel(x), reference(kernels.wide(x), kernels.wide(weights)), 1e-4, 1e-4)


def convolution(
    sizes, ic, oc, kernel, stride=1, dilation=1, pad=(0, 0), groups=1, last=False, dtype="float32", batch=2
):
    """With inline padding and a bias. Channels-last weights have the taps first."""
    outs = [(each + sum(pad) - (kernel - 1) * dilation - 1) // stride + 1 for each in sizes]

    def placed(image, channel, pixel):
        return (image, *pixel, channel) if last else (image, channel, *pixel)

    def in_weight(output, member, taps):
        return (*taps, member, output) if last else (output, member, *taps)

    x, bias = te.placeholder(placed(batch, ic, sizes), dtype, "x"), te.placeholder((oc,), "float32", "bias")
    weight = te.placeholder(in_weight(oc, ic // groups, [kernel] * len(sizes)), dtype, "weight")
    member, taps = te.reduce_axis((0, ic // groups)), [te.reduce_axis((0, kernel)) for _ in sizes]

    def element(*index):
        channel, pixel = (index[-1], index[1:-1]) if last else (index[1], index[2:])
        place = [each * stride + tap * dilation - pad[0] for each, tap in zip(pixel, taps, strict=True)]
        inside = tirx.all(*(tirx.all(each >= 0, each < size) for each, size in zip(place, sizes, strict=True)))
        value = x(*placed(index[0], channel // (oc // groups) * (ic // groups) + member, place))
        value = tirx.if_then_else(inside, value, tirx.const(0, dtype))
        return te.sum(wide(value) * wide(weight(*in_weight(channel, member, taps))), [member, *taps])

    sums = te.compute(placed(batch, oc, outs), element, "sums")
    result = te.compute(sums.shape, lambda *at: sums(*at).astype("float32") + bias[at[-1 if last else 1]])

    def reference(x, weight, bias):
        x = np.pad(x if last else np.moveaxis(x, 1, -1), [(0, 0), *[pad] * len(sizes), (0, 0)])
        weight, total = weight if last else np.moveaxis(weight, (0, 1), (-1, -2)), 0
        for tap in itertools.product(range(kernel), repeat=len(sizes)):
            under = x[:, *np.ix_(*(np.arange(out) * stride + at * dilation for out, at in zip(outs, tap, strict=True)))]
            grouped = under.reshape(batch, *outs, groups, -1), weight[tap].reshape(-1, groups, oc // groups)
            total = total + np.einsum("...gi,igo->...go", *grouped).reshape(batch, *outs, oc)
        return total + bias if last else np.moveaxis(total + bias, -1, 1)

    return [x, weight, bias, result], reference


CONVOLUTIONS = [
    {"sizes": [301], "ic": 3, "oc": 5, "kernel": 3, "stride": 2, "pad": (2, 1), "dtype": "float16"},
    {"sizes": [290], "ic": 4, "oc": 4, "kernel": 4, "pad": (3, 0), "groups": 4, "last": True, "dtype": "float16"},
    {"sizes": [3, 4, 5], "ic": 4, "oc": 6, "kernel": 2, "dilation": 2, "pad": (1, 1), "groups": 2, "dtype": "float16"},
    {"sizes": [4, 3, 5], "ic": 40, "oc": 3, "kernel": 2, "stride": 2, "pad": (1, 0), "last": True, "dtype": "float16"},
]


@pytest.mark.parametrize("place", [*PLACES, "npu"])
@pytest.mark.parametrize(("fields", "constants"), list(zip(CONVOLUTIONS, [(), ["weight"]] * 2, strict=True)))
def test_a_convolution_of_one_to_three_axes(fields, constants, place):
    assert operators(check(*convolution(**fields), place, constants)) == ["conv"]


def placeholders(*shapes):
    return [te.placeholder(shape, "float32", name) for name, shape in zip("xw", shapes, strict=True)]


TOPI = {
    "matmul": (topi.matmul, [(5, 7), (7, 6)], "einsum"),
    "dense": (topi.nn.dense, [(5, 7), (6, 7)], "einsum"),
    "batch_matmul": (topi.nn.batch_matmul, [(2, 5, 7), (2, 6, 7)], "einsum"),
    "conv1d": (lambda x, w: topi.nn.conv1d_ncw(x, w, 1, 1), [(1, 3, 9), (4, 3, 3)], "conv"),
    "conv2d": (lambda x, w: topi.nn.conv2d_nhwc(x, w, 2, 1, 1), [(2, 6, 7, 3), (3, 3, 3, 4)], "conv"),
    "conv3d": (lambda x, w: topi.nn.conv3d_ncdhw(x, w, 1, 1, 1, 1), [(1, 1, 4, 4, 5), (4, 1, 3, 3, 3)], "conv"),
    "depthwise": (lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1), [(1, 3, 6, 6), (3, 2, 3, 3)], "conv"),
}


def unscheduled(tensors):
    """The definition as TVM itself runs it."""
    compiled = tvm.tirx.build(te.create_prim_func(tensors), "llvm")

    def reference(*arrays):
        given = [*(each.astype("float32") for each in arrays), np.zeros(tuple(map(int, tensors[-1].shape)), "float32")]
        placed = list(map(tvm.runtime.tensor, given))
        compiled(*placed)
        return placed[-1].numpy()

    return reference


def only_parts(space, family):
    return []


@pytest.mark.parametrize("name", TOPI)
def test_topi_is_recognised(name):
    define, shapes, op = TOPI[name]
    tensors = [*(inputs := placeholders(*shapes)), topi.nn.relu(define(*inputs))]
    assert operators(check(tensors, unscheduled(tensors), "cpu", vary=only_parts)) == [op]


def padded(x, at, lowest=0, fill=0.0):
    return tirx.if_then_else(tirx.all(at[1] >= lowest, at[1] < 40), x[at], fill)


# A term of out[o, i], and what its parts must be.
NEAR_MISSES = {
    "flipped": (lambda x, w, o, i, c, r: padded(x, (c, i - r + 1)) * w[o, c, r], ["conv"]),
    "scaled": (lambda x, w, o, i, c, r: padded(x, (c, i + r - 1)) * w[o, c, r] * 0.5, ["conv"]),
    "padded with ones": (lambda x, w, o, i, c, r: padded(x, (c, i + r - 1), fill=1.0) * w[o, c, r], ["rows", "einsum"]),
    "masks a pixel": (lambda x, w, o, i, c, r: padded(x, (c, i + r - 1), lowest=1) * w[o, c, r], ["rows", "einsum"]),
    "a prologue": (lambda x, w, o, i, c, r: te.exp(x[c, i]) * w[o, c, r] * w[0, c, r], ["rows", "einsum"] * 2),
    "adds": (lambda x, w, o, i, c, r: x[c, i] + w[o, c, r], None),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_meaning(name):
    (term, expected), (x, w) = NEAR_MISSES[name], placeholders((4, 40), (5, 4, 3))
    terms = [te.reduce_axis((0, 4), "c"), te.reduce_axis((0, 3), "r")]
    tensors = [x, w, te.compute((5, 40), lambda o, i: te.sum(term(x, w, o, i, *terms), terms))]
    if expected:
        assert operators(check(tensors, unscheduled(tensors), "cpu", vary=only_parts)) == expected
    else:
        found = [part.workload for part in recognise(te.create_prim_func(tensors))]
        assert not {"einsum", "conv"} & {each.op for each in found if each}
