"""Every family evaluates whatever expression a workload's epilogue is, and every activation keeps its tails."""

import dataclasses
import functools

import cuda_emulator
import hopper_emulator
import kernels
import numpy as np
import pytest

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.target import TYPICAL
from tilescout.ir import elementwise
from tilescout.ir.expression import Load, apply
from tilescout.ops import Conv2d, Conv2dTranspose, Matmul
from tilescout.ops.corner import corner_of
from tilescout.ops.epilogue import ACCUMULATOR, Epilogue, EpilogueOperand
from tilescout.search.space import Space

CPU, AMPERE = ts.target("cpu", 1), ts.target("cuda:sm_80")
HOPPER = dataclasses.replace(TYPICAL["sm_90"], multiprocessors=4)
needs_gpu = pytest.mark.skipif(not AMPERE.runnable and not ts.target("cuda:sm_90").runnable, reason="needs a CUDA GPU")
# Each operand's type, and the output's axes that it varies along.
OPERANDS = {
    "first": ("int8", [0]),
    "last": ("float16", [None, -1]),
    "second": ("bfloat16", [1]),
    "third": ("float32", [2]),
    "turned": ("int16", [-1, -2]),
    "outer": ("float32", [0, -1]),
    "keep": ("bool", None),
    "count": ("int64", [1, 2]),
    "gain": ("float64", [None]),
}


def unusual(base):
    class Unusual(base):
        @functools.cached_property
        def epilogue(self):
            shape, axes = self.output.shape, range(len(self.output.shape))
            operands = tuple(
                EpilogueOperand.along(name, dtype, shape, [each and axes[each] for each in walked or axes])
                for name, (dtype, walked) in OPERANDS.items()
            )
            given = {each.name: each.load for each in operands}
            wide = {name: load.astype("float32") for name, load in given.items()}
            total = Load(ACCUMULATOR, self.sum_dtype).astype("float32")
            gated = apply("silu", total * given["last"] + wide["first"] / 64) * given["second"] - total * wide["gain"]
            capped = apply("minimum", given["count"], 7).astype("float32")
            other = apply("maximum", wide["turned"] / 2**14, given["third"]) + capped
            return Epilogue(apply("where", given["keep"], gated, other) + given["outer"], operands)

    return Unusual


def unusual_case(base, fields):
    """The workload, its inputs, and the result by index arithmetic of the test's own."""
    work, plain, random = unusual(base)(**fields), base(**fields), np.random.default_rng(5)
    inputs, index = plain.sample_inputs(3), np.indices(work.output.shape)
    total = (kernels.matmul if base is Matmul else kernels.convolution)(plain, inputs)
    at = {}
    for operand in work.inputs[2:]:
        reach = {"int8": 127, "int16": 30000, "int64": 20, "bool": 2}.get(operand.dtype, 1)
        values = random.uniform(-reach, reach, operand.shape)
        inputs[operand.name] = values > -1 if operand.dtype == "bool" else values.astype(operand.dtype)
        walked = OPERANDS[operand.name][1] or range(len(index))
        at[operand.name] = kernels.wide(inputs[operand.name])[
            tuple(0 if each is None else index[each] for each in walked)
        ]
    gated = kernels.ACTIVATIONS["silu"](total * at["last"] + at["first"] / 64) * at["second"] - total * at["gain"]
    other = np.maximum(at["turned"] / 2**14, at["third"]) + np.minimum(at["count"], 7)
    return work, inputs, np.where(at["keep"], gated, other) + at["outer"]


def on_cpu(work, family, knobs, inputs):
    return ts.build(work, CPU, family=family, knobs=knobs)(**{name: kernels.fenced(x) for name, x in inputs.items()})


def emulated(space, candidate, inputs):
    program = write_program(space.families[candidate.family], space.work, space.target, candidate.knobs)
    return (hopper_emulator if candidate.family == "wgmma" else cuda_emulator).run(program, space.work, inputs)


def assert_close(actual, expected, label=""):
    np.testing.assert_allclose(
        kernels.wide(actual), expected, 2e-3 if actual.itemsize == 2 else 1e-5, 2e-4, err_msg=label
    )


IMAGE = {"n": 2, "ic": 8, "h": 2, "w": 3, "oc": 2}
CASES = [
    (Matmul, {"batch": 2, "m": 2, "n": 12, "k": 40}),
    (Matmul, {"batch": 2, "m": 3, "n": 11, "k": 24, "trans_b": True, "dtype": "float16"}),
    (Conv2d, IMAGE | {"kernel": 3, "pad": 1}),
    (Conv2d, IMAGE | {"kernel": 1}),
    (Conv2d, IMAGE | {"kernel": 1, "layout": "nhwc", "dtype": "float16"}),
    (Conv2d, IMAGE | {"kernel": 3, "pad": 1, "ic": 2, "groups": 2, "layout": "nhwc"}),
    (Conv2dTranspose, IMAGE | {"kernel": 2, "stride": 2}),
]


@pytest.mark.parametrize(("base", "fields"), CASES)
def test_cpu_families_serve_any_epilogue(base, fields):
    work, inputs, expected = unusual_case(base, fields)
    assert_close(work.reference(inputs), expected)
    candidates = Space(work, CPU).defaults()
    assert candidates
    for candidate in candidates:
        assert_close(on_cpu(work, candidate.family, candidate.knobs, inputs), expected, candidate.family)


@pytest.mark.parametrize(("base", "fields"), CASES)
def test_cuda_families_serve_any_epilogue(base, fields):
    work, inputs, expected = unusual_case(base, fields)
    space = Space(work, AMPERE)
    split = space.nearest("simt", {"split": 2, "depth": 8}) if base is Matmul else None
    for candidate in [*space.defaults(), *filter(None, [split])]:
        assert_close(emulated(space, candidate, inputs), expected, str(candidate))


@pytest.mark.parametrize(("base", "fields"), [CASES[0], CASES[2], CASES[4]])
def test_wgmma_serves_any_epilogue(base, fields):
    work, inputs, expected = unusual_case(base, fields | {"dtype": "float16"})
    space = Space(work, HOPPER, "wgmma")
    assert_close(emulated(space, space.defaults()[0], inputs), expected)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("base", "fields"), CASES)
def test_a_gpu_serves_any_epilogue(base, fields):
    work, inputs, expected = unusual_case(base, fields)
    for candidate in Space(work, ts.target("cuda")).defaults():
        kernel = ts.build(work, "cuda", family=candidate.family, knobs=candidate.knobs)
        assert_close(kernel(**inputs), expected, candidate.family)


def test_the_npu_serves_any_epilogue():
    work, inputs, expected = unusual_case(*CASES[1])
    assert_close(ts.build(work, "npu")(**inputs), expected)


def test_a_corner_has_its_share_of_each_operand():
    work, inputs, expected = unusual_case(Matmul, {"batch": 2, "m": 300, "n": 400, "k": 200})
    corner, parts = corner_of(work)
    assert corner.output.size < work.output.size
    assert_close(corner.reference({name: x[parts[name]] for name, x in inputs.items()}), expected[parts["out"]])


def test_the_tests_know_every_activation():
    assert {"none", *elementwise.ACTIVATIONS} == set(kernels.ACTIVATIONS)


@pytest.mark.parametrize("place", ["cpu", "npu", "emulated", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("act", elementwise.ACTIVATIONS)
def test_an_activation_from_its_bend_to_its_tails(act, place):
    sizes = np.concatenate([np.linspace(0, 12, 97), np.geomspace(1e-30, 1e38, 69), [20, 50, 87, 89, 104, np.inf]])
    x = np.concatenate([sizes, -sizes[:-1], [np.nan]]).astype(np.float32)
    # The residual carries the values, since an NPU's unit takes only halves.
    work = ts.matmul(m=1, n=len(x), k=1, dtype="float16", out_dtype="float32", residual=True, act=act)
    inputs = {"a": np.zeros((1, 1), np.float16), "b": np.zeros((1, len(x)), np.float16), "residual": x[None]}
    if place == "emulated":
        space = Space(work, AMPERE)
        actual = emulated(space, space.defaults()[0], inputs)
    else:
        actual = ts.build(work, place)(**inputs)
    np.testing.assert_allclose(actual[0], kernels.ACTIVATIONS[act](kernels.wide(x)), 5e-7, 1e-6, equal_nan=True)


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_any_epilogue_compiles_for_a_gpu(family):
    if not toolchain.find_tool("nvcc"):
        pytest.skip("compiling needs nvcc")
    work, target = unusual(Matmul)(**CASES[1][1]), TYPICAL["sm_90"]
    space = Space(work, target, family)
    program = write_program(space.families[family], work, target, space.defaults()[0].knobs)
    assert compile_program(program, work, target).inputs == work.inputs
