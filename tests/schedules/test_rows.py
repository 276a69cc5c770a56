"""The norms, softmax and any other row statement, on the CPU, on the CUDA emulator and on a GPU."""

import dataclasses
from functools import cached_property

import emulated_layers
import kernels
import ml_dtypes
import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import tilescout as ts
from tilescout.backends.cuda.toolchain import find_compiler
from tilescout.ir.expression import apply
from tilescout.ir.operand import Operand
from tilescout.ops import layers, movement, pooling
from tilescout.ops.edge_cases import edge_cases
from tilescout.ops.fields import workload_class
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedRead
from tilescout.schedules.cpu.rows.family import CpuRows
from tilescout.search.space import Space

OPERATORS = ["rms_norm", "layer_norm", "softmax"]
CPU = ts.target("cpu", 2)


def reference(work, inputs):
    x = kernels.wide(inputs["x"])
    if work.op == "softmax":
        return special.softmax(x, axis=1)
    if work.op == "rms_norm":
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + work.epsilon) * kernels.wide(inputs["weight"])
    normal = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + work.epsilon)
    return normal * kernels.wide(inputs["weight"]) + kernels.wide(inputs["bias"])


def assert_close(actual, expected):
    relative = max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-5)
    absolute = 2e-5 * np.abs(expected).mean() + 1e-7 * (actual.dtype == np.float16)
    np.testing.assert_allclose(kernels.wide(actual).reshape(expected.shape), expected, relative, absolute, False)


@st.composite
def workloads(draw):
    columns = draw(st.integers(1, 70) | st.integers(1, 130).map(lambda n: 8 * n) | st.sampled_from([2056, 4099, 9000]))
    types = {"dtype": draw(st.sampled_from(kernels.FLOATS)), "out_dtype": draw(st.sampled_from([None, "float32"]))}
    rows = draw(st.integers(1, 3 if columns > 2000 else 21))
    return getattr(ts, draw(st.sampled_from(OPERATORS)))(rows=rows, columns=columns, **types)


def drawn_knobs(draw, work):
    ranges = Space(work, emulated_layers.TARGET).ranges["rows"]
    knobs = {name: draw(st.sampled_from(values[::-1]), label=name) for name, values in ranges.items()}
    return knobs | {"block": max(knobs["block"], knobs.get("threads", 1))}


@settings(max_examples=2 * settings().max_examples)
@given(workloads(), st.data())
def test_on_the_cpu(work, data):
    kernels.assert_matches(kernels.build_drawn(data.draw, work, "rows"), reference)


@settings(max_examples=3 * settings().max_examples)
@given(workloads(), st.data())
def test_on_the_cuda_emulator(work, data):
    inputs = work.sample_inputs(seed=7)
    assert_close(
        emulated_layers.run_layer(work, inputs.values(), drawn_knobs(data.draw, work)), reference(work, inputs)
    )


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ("rows=5,columns=776,dtype=float16", {}),
        ("rows=3,columns=1000", {"threads": 64, "block": 128, "row_in": "registers"}),
        ("rows=2,columns=4100", {"threads": 8, "split": 4, "row_in": "l2"}),
        ("rows=1,columns=40000,dtype=bfloat16", {}),
    ],
)
def test_the_emulator_passes_the_edge_cases(op, shape, knobs):
    work = ts.workload(f"{op}:{shape}")
    for case in edge_cases(work, work.sample_inputs()):
        actual = emulated_layers.run_layer(work, case.inputs.values(), knobs).reshape(work.output.shape)
        assert (np.abs(kernels.wide(actual[case.region]) - case.expected) <= case.tolerance).all(), case.name


@workload_class
class Chain(RowWorkload):
    """Of a transposed slice, scaled for each row: three reductions that no built-in operator has."""

    op = "chain"
    per_row: bool

    @cached_property
    def statement(self):
        x = StridedRead(Operand("x", (38, 11), "float32"), (1, 11), offset=11)
        gain = StridedRead(Operand("gain", (11,), "float32"), (1, 0))
        lowest = Reduction("lowest", "min", x.element)
        highest = Reduction("highest", "max", x.element - lowest.result)
        total = Reduction("total", "sum", apply("tanh", x.element / highest.result))
        value = (gain.element if self.per_row else total.term * gain.element) + total.result * lowest.result
        out = RowOutput(Operand("out", (11,) if self.per_row else (11, 37), "float32"), value, self.per_row)
        return RowStatement((11, 37), (x, gain), (lowest, highest, total), (out,))


@pytest.mark.parametrize("per_row", [False, True])
def test_any_statement_is_scheduled(per_row):
    work = Chain(per_row=per_row, dtype="float32", out_dtype="float32")
    inputs = work.sample_inputs()
    x, gain = kernels.wide(inputs["x"])[1:].T, inputs["gain"][:, None]
    terms = np.tanh(x / np.ptp(x, axis=1, keepdims=True))
    expected = (1 if per_row else terms) * gain + terms.sum(1, keepdims=True) * x.min(1, keepdims=True)
    assert_close(ts.build(work, CPU)(**inputs), expected)
    assert_close(emulated_layers.run_layer(work, inputs.values()), expected)


POOL = {"images": 2, "channels": 5, "size": (6, 7), "out_size": (3, 7), "kernel": (3, 2), "stride": (2, 1)}
POOL |= {"dilation": (1, 2), "pad_before": (1, 1), "dtype": "float32"}
SLICE = StridedRead(Operand("x0", (60,), "float16"), (-10, 2), offset=50)
LAYERS = [
    *(ts.workload(f"{op}:rows=3,columns=21,dtype=float16") for op in OPERATORS),
    Chain(per_row=True, dtype="float32", out_dtype="float32"),
    layers.Elementwise(shape=(6, 5), reads=(SLICE,), value=apply("sigmoid", SLICE.element), dtype="float16"),
    layers.Reduce(kind="norm", outer=2, extent=9, inner=11, dtype="float32"),
    layers.Reduce(kind="max", outer=3, extent=40, inner=1, dtype="int32"),
    movement.Concat(rows=3, widths=(2, 9, 1), dtype="int8"),
    movement.Gather(outer=2, extent=7, inner=9, count=10, dtype="float32"),
    movement.Gather(outer=2, extent=7, inner=16, count=3, dtype="float16"),
    movement.Scatter(kind=None, outer=2, extent=7, inner=3, count=9, into_zeros=True, dtype="float32"),
    movement.Scatter(kind="sum", extent=4, inner=3, count=9, dtype="int32"),
    pooling.Extremes(size=5000, dtype="float32"),
    *(pooling.Pool(kind=kind, **POOL) for kind in ("max", "sum")),
]


@pytest.mark.parametrize("work", LAYERS, ids=lambda work: work.label)
def test_a_layer_is_a_whole_workload(work):
    """Its definition, its reference and its kernels are three separate computations."""
    inputs = work.sample_inputs()
    expected, out = work.reference(inputs), tvm.runtime.empty(work.output.shape, work.out_dtype)
    tvm.tirx.build(work.definition(), "llvm")(*map(tvm.runtime.tensor, inputs.values()), out)
    for actual in (out.numpy(), ts.build(work, CPU)(**inputs), emulated_layers.run_layer(work, inputs.values())):
        assert (np.abs(kernels.wide(actual).reshape(expected.shape) - expected) <= work.tolerance(expected)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_pools_and_averages_halves_as_they_are(dtype):
    pools = (pooling.Pool(kind=kind, **POOL | {"channels": 24, "dtype": dtype}) for kind in ("max", "sum"))
    for work in (*pools, layers.Reduce(kind="mean", outer=2, extent=9, inner=8, dtype=dtype)):
        inputs = work.sample_inputs()
        expected, actual = work.reference(inputs), kernels.wide(emulated_layers.run_layer(work, inputs.values()))
        assert (np.abs(actual.reshape(expected.shape) - expected) <= work.tolerance(expected)).all()


def without_the_maximum(x, *vectors):
    total = Reduction("total", "sum", apply("exp", x))
    return [total], total.term / total.result


def with_one_pass_for_the_variance(x, weight, bias):
    total, squares = Reduction("total", "sum", x), Reduction("squares", "sum", x * x)
    mean = total.result / 768
    return [total, squares], (x - mean) / apply("sqrt", squares.result / 768 - mean * mean + 1e-5) * weight + bias


def without_epsilon(x, weight):
    squares = Reduction("squares", "sum", x * x)
    return [squares], x / apply("sqrt", squares.result / 768) * weight


@pytest.mark.parametrize(
    ("text", "state", "case"),
    [
        ("softmax:rows=4", without_the_maximum, "large values"),
        ("softmax:rows=900,dtype=float16", without_the_maximum, "large values"),
        ("layer_norm:rows=4", with_one_pass_for_the_variance, "a mean far from zero"),
        ("layer_norm:rows=900,dtype=float16", with_one_pass_for_the_variance, "a mean far from zero"),
        ("rms_norm:rows=4,dtype=float16", without_epsilon, "values as small as epsilon"),
    ],
)
def test_the_check_catches(text, state, case):
    @ts.register
    class Naive(CpuRows):
        name = "naive"

        def schedule(self, work, target, knobs):
            wrong = type("Wrong", (type(work),), {"_state": staticmethod(state)})(**dataclasses.asdict(work))
            return super().schedule(wrong, target, knobs)

    with pytest.raises(ts.BuildError, match=f"with {case}"):
        ts.build(f"{text},columns=768", CPU, family="naive")


@pytest.mark.parametrize("text", ["softmax:rows=0,columns=8", "layer_norm:rows=3,columns=0"])
def test_an_empty_workload(text):
    work = ts.workload(text)
    assert ts.build(work, CPU)(**work.sample_inputs()).shape == work.output.shape


def test_the_verdict_does_not_take_a_softmax_for_a_matmul():
    verdict = ts.explain("softmax:rows=256,columns=1000", CPU).to_json()["verdict"]
    assert "peak" not in verdict["sentence"]
    assert verdict["knobs"].keys() <= {"threads", "accumulators", "prefetch"}


@pytest.mark.parametrize(("op", "dtype"), list(zip(OPERATORS, ["float32", "float16", "bfloat16"], strict=True)))
def test_on_an_npu(op, dtype):
    work = ts.workload(f"{op}:rows=1001,columns=70,dtype={dtype}")
    kernels.assert_matches(ts.build(work, "npu"), reference)


def test_an_npu_moves_a_row_once_if_it_fits():
    def passes(columns):
        work = ts.softmax(rows=4096, columns=columns, dtype="float16")
        return ts.explain(work, "npu").bytes_moved["dram"] / work.output.bytes

    assert (passes(1024), round(passes(2**18))) == (2, 4)


@pytest.mark.skipif(find_compiler() is None, reason="needs a CUDA compiler")
def test_a_long_row_stays_in_the_registers():
    facts = ts.explain("layer_norm:rows=4096,columns=8192,dtype=bfloat16", "cuda:sm_90").to_json()
    assert (facts["knobs"]["row_in"], facts["knobs"]["vector"], facts["spill_bytes"]) == ("registers", 8, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ("rows=4097,columns=64", None),
        ("rows=33,columns=50257,dtype=float16", None),
        ("rows=301,columns=776,dtype=bfloat16", {"threads": 64, "block": 256, "row_in": "registers"}),
        ("rows=3,columns=100000", {"threads": 256, "block": 256, "split": 16, "row_in": "l2"}),
    ],
)
def test_on_a_gpu(op, shape, knobs):
    try:
        target = ts.target("cuda")
    except ts.TargetError as error:
        pytest.skip(str(error))
    work = ts.workload(f"{op}:{shape}")
    inputs = work.sample_inputs(seed=7)
    assert_close(np.asarray(ts.build(work, target, family="rows", knobs=knobs)(**inputs)), reference(work, inputs))
