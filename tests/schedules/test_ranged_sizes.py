"""Kernels whose sizes are given at call time: drawn ranges, sizes and knobs, against independent references."""

import math

import cuda_cases
import cuda_emulator
import emulated_layers
import hopper_emulator
import kernels
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import special

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import toolchain
from tilescout.deploy import Kernel, load
from tilescout.ir.expression import apply
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import symbol
from tilescout.logs.store import Store
from tilescout.ops import layers, movement
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, StatedRows, StridedRead
from tilescout.search.build import choose
from tilescout.search.ranges import samples
from tilescout.search.space import Space

reference = cuda_cases.reference
HOPPER = ts.target("cuda:sm_90")
FEW = settings(max_examples=max(4, settings().max_examples // 3))


def ranges(most):
    return st.tuples(st.integers(1, most - 1), st.integers(1, most)).map(
        lambda ends: f"{min(ends[0], ends[1] // 2 + 1)}..{max(ends[0] + 1, ends[1])}"
    )


def sizes_of(work):
    return st.fixed_dictionaries({each.name: st.integers(each.lowest, each.highest) for each in work.symbols})


@st.composite
def matmuls(draw, types, rows=70):
    batch = draw(st.sampled_from([None, None, 2, "1..3"]))
    layout = {"trans_b": draw(st.booleans()), "const_b": batch != "1..3" and draw(st.booleans())}
    sizes = {name: draw(st.sampled_from([3, 16, 40, 72, 133, 256]), label=name) for name in "nk"}
    return ts.matmul(batch=batch, m=draw(ranges(draw(st.sampled_from([8, rows])))), **sizes, **layout, **draw(types))


@st.composite
def convolutions(draw, dtypes):
    def pick(*values):
        return draw(st.sampled_from(values))

    groups = pick(1, 1, 4)
    channels = {"ic": groups * pick(1, 8, 16), "oc": groups * pick(1, 12), "groups": groups}
    window = {"kernel": pick(1, 3, 3), "stride": pick(1, 1, 2), "pad": pick(0, 1)}
    rest = {"layout": pick("nchw", "nhwc"), "dtype": pick(*dtypes), "bias": pick(0, 1)}
    return pick(ts.conv2d, ts.conv2d, ts.conv2d_transpose)(
        n=draw(ranges(4)), h=5, w=pick(4, 9), **channels, **window, **rest
    )


@st.composite
def attentions(draw, dtypes):
    def pick(*values):
        return draw(st.sampled_from(values))

    lengths = {"q_len": pick(1, draw(ranges(6)), draw(ranges(80))), "kv_len": pick(90, draw(ranges(150)))}
    hiding = {"causal": pick(0, 1), "mask": pick(0, 1, "add"), "lengths": pick(0, 1), "window": pick(0, 0, 17)}
    shape = {"heads": 2, "kv_heads": pick(1, 2), "dim": pick(8, 24), "layout": pick("bhld", "blhd")}
    work = ts.attention(batch=pick(1, "1..2"), **lengths, **hiding, **shape, dtype=pick(*dtypes))
    assume(work.symbols)
    return work


def drawn_candidate(draw, space):
    family = draw(st.sampled_from(list(space.families)))
    wanted = {name: draw(st.sampled_from(values), label=name) for name, values in space.ranges[family].items()}
    return space.nearest(family, wanted) or space.nearest(family, {})


def assert_right_on_a_cpu(data, work):
    target = ts.target(data.draw(st.sampled_from(kernels.RUNNABLE)), data.draw(st.integers(1, 3)))
    candidate = drawn_candidate(data.draw, Space(work, target))
    kernel = ts.build(work, target, family=candidate.family, knobs=candidate.knobs)
    for _ in range(3):
        kernels.assert_matches(kernel, reference, sizes=data.draw(sizes_of(work)))


def assert_emulates(program, work, sizes, family):
    fixed = work.at(sizes)
    inputs = fixed.sample_inputs(seed=3)
    actual = (hopper_emulator if "wgmma" in family else cuda_emulator).run(program, fixed, inputs, sizes)
    cuda_cases.assert_right(fixed, actual, reference(fixed, inputs))


def assert_right_on_the_emulator(data, work):
    space = Space(work, HOPPER)
    candidate = drawn_candidate(data.draw, space)
    program = write_program(space.families[candidate.family], work, HOPPER, candidate.knobs)
    for _ in range(2):
        assert_emulates(program, work, data.draw(sizes_of(work)), candidate.family)


@FEW
@given(st.data(), matmuls(kernels.types_and_epilogue()))
def test_cpu_matmul(data, work):
    assert_right_on_a_cpu(data, work)


@FEW
@given(st.data(), convolutions(["float32", "float32", "uint8"]))
def test_cpu_convolution(data, work):
    assert_right_on_a_cpu(data, work)


@FEW
@given(st.data(), attentions(["float32", "float16"]))
def test_cpu_attention(data, work):
    assert_right_on_a_cpu(data, work)


@given(
    st.data(),
    matmuls(
        st.fixed_dictionaries({"dtype": st.just("float16"), "bias": st.booleans(), "residual": st.booleans()}), 300
    ),
)
def test_cuda_matmul(data, work):
    assert_right_on_the_emulator(data, work)


@FEW
@given(st.data(), convolutions(["float16"]))
def test_cuda_convolution(data, work):
    assert_right_on_the_emulator(data, work)


@given(st.data(), attentions(["float16"]))
def test_cuda_attention(data, work):
    assert_right_on_the_emulator(data, work)


@pytest.mark.parametrize(("family", "knobs"), [("stream", {}), ("stream", {"split": 2}), ("decoded_wgmma", {})])
def test_cuda_coded_weights(family, knobs):
    work = ts.matmul(m="1..70", n=24, k=516, dtype="float16", weights="int4", group=64, bias=1)
    space = Space(work, HOPPER)
    program = write_program(space.families[family], work, HOPPER, space.exact(family, knobs).knobs)
    for m in (1, 67):
        assert_emulates(program, work, {"m": m}, family)


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("matmul:m=1..7,n=37,k=75,dtype=float16", "gemv"),
        ("matmul:batch=1..2,m=2..4,n=37,k=75,trans_b=1", "gemv"),
        ("conv2d:n=1..3,ic=16,h=5,w=6,oc=16,groups=2,kernel=3,layout=nhwc,dtype=float16", "grouped"),
    ],
)
def test_narrow_cuda_families(text, family):
    space = Space(work := ts.workload(text), HOPPER, family)
    program = write_program(space.families[family], work, HOPPER, space.defaults()[0].knobs)
    for step in (0, 1):
        assert_emulates(program, work, {each.name: each.lowest + step for each in work.symbols}, family)


@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=1..8,n=50,k=37,const_b=1,dtype=bfloat16",
        "conv2d:n=1..3,ic=8,h=5,w=4,oc=20,kernel=1,layout=nhwc,dtype=bfloat16",
        "attention:batch=1,heads=2,q_len=1..40,kv_len=1..50,dim=10,mask=add,causal=1,dtype=bfloat16",
    ],
)
def test_the_bfloat16_extension(text):
    work = ts.workload(text)
    if not (families := [name for name in Space(work, ts.target("cpu")).families if name.endswith("_bf16")]):
        pytest.skip("this CPU has no bfloat16 products")
    for family in families:
        kernel = ts.build(work, family=family, knobs={})
        fixed = work.at({each.name: min(each.highest, 19) - 1 for each in work.symbols})
        inputs = {name: kernels.fenced(array) for name, array in fixed.sample_inputs(seed=7).items()}
        cuda_cases.assert_right(fixed, kernel(**inputs), reference(fixed, inputs))


def test_stream_k_leaves_the_rows_that_a_call_lacks():
    work = ts.matmul(m="1..200", n=64, k=2048, dtype="float16", bias=1)
    space = Space(work, HOPPER)
    candidate = space.exact(
        "wgmma", {"rows": 64, "consumers": 1, "schedule": "stream", "splits": 1, "multicast": "none"}
    )
    program = write_program(space.families["wgmma"], work, HOPPER, candidate.knobs)
    for m in (1, 67, 200):
        assert_emulates(program, work, {"m": m}, "wgmma")


def test_each_size_launches_the_kernels_of_its_own_band(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    work = ts.matmul(m="1..70", n=40, k=37, trans_b=1, const_b=1, dtype="float16")
    choice = choose(work, ts.target("cuda:sm_80"), Store(tmp_path))
    assert "+" in choice.candidate.family
    assert len(choice.artifact.prepared) == 1
    for m in (1, 2, 16, 17, 32, 33, 70):
        assert_emulates(choice.program, work, {"m": m}, "mma")


@pytest.mark.parametrize(
    ("text", "target", "fields", "expected"),
    [
        ("matmul:m=3..140,n=8,k=8", "cpu", ["m"], [(4,), (8,), (32,), (140,)]),
        ("conv2d:n=1..4,ic=1,h=40,w=40,oc=1,kernel=1", "cuda:sm_90", ["n"], [(1,), (2,), (3,), (4,)]),
        ("attention:batch=1..8,heads=1,q_len=9..99,kv_len=9..99,dim=8", "cpu", ["batch", "kv_len"], [(4, 32), (4, 99)]),
        ("attention:batch=1,heads=1,q_len=9..99,kv_len=1..120,dim=8", "cpu", ["kv_len"], [(60,), (99,)]),
    ],
)
def test_each_band_is_sampled_at_its_top(text, target, fields, expected):
    found = samples(ts.workload(text), ts.target(target))
    assert [tuple(getattr(each, name) for name in fields) for each in found] == expected


def test_threads_share_every_size_of_a_large_range():
    kernel = ts.build("matmul:m=1..140,n=192,k=400,const_b=1", threads=3)
    assert "+" in kernel.family
    for m in (1, 2, 3, 4, 5, 8, 9, 13, 32, 33, 101, 129, 140):
        kernels.assert_matches(kernel, kernels.matmul, sizes={"m": m})


BATCH, LENGTH = symbol("batch", 1, 3), symbol("length", 1, 700)


def softmax_over_a_range():
    shape = (BATCH * 2, LENGTH)
    read = StridedRead(Operand("x", (math.prod(shape),), "float32"), (LENGTH, 1))
    total = Reduction("total", "sum", apply("exp", read.element))
    out = RowOutput(Operand("out", read.operand.shape, "float32"), total.term / total.result)
    return StatedRows.of(RowStatement(shape, (read,), (total,), (out,)))


def transpose_of_a_range():
    read = StridedRead(Operand("x", (BATCH * LENGTH * 20,), "float32"), (LENGTH * 20, 1, 20))
    return layers.Elementwise(shape=(BATCH, 20, LENGTH), reads=(read,), value=read.element, dtype="float32")


LAYERS = {
    "softmax": (softmax_over_a_range(), lambda b, n, x: special.softmax(x.reshape(-1, n), 1)),
    "transpose": (transpose_of_a_range(), lambda b, n, x: x.reshape(b, n, 20).swapaxes(1, 2)),
    "mean": (
        layers.Reduce(kind="mean", outer=BATCH, extent=LENGTH, inner=11, dtype="float32"),
        lambda b, n, x: x.reshape(b, n, 11).mean(1),
    ),
    "concat": (
        movement.Concat(rows=BATCH, widths=(LENGTH, 5), dtype="float32"),
        lambda b, n, x, y: np.hstack([x.reshape(b, n), y.reshape(b, 5)]),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_products_of_symbols(name):
    (work, expected), target = LAYERS[name], ts.target("cpu", 2)
    space = Space(work, target)
    (default,) = space.defaults()
    artifact = compile_program(write_program(space.families[default.family], work, target, default.knobs), work, target)
    for batch, length in [(1, 1), (2, 7), (3, 33), (1, 613), (3, 700)]:
        sizes = {"batch": batch, "length": length}
        inputs = [kernels.fenced(each) for each in work.at(sizes).sample_inputs().values()]
        wanted = expected(batch, length, *map(kernels.wide, inputs)).reshape(-1)
        on_cpu = Kernel(artifact.at(sizes), {})(*inputs, out=kernels.fenced(np.zeros(wanted.shape, "float32")))
        for actual in (on_cpu, emulated_layers.run_layer(work, inputs, sizes=sizes)):
            np.testing.assert_allclose(actual, wanted, 1e-4, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=1..300,n=200,k=520,dtype=float16,const_b=1,bias=1,act=gelu",
        "matmul:batch=1..3,m=1..70,n=45,k=37,residual=1",
        "conv2d:n=1..9,ic=16,h=9,w=8,oc=24,kernel=3,pad=1,layout=nhwc,dtype=float16",
        "attention:batch=1..2,heads=4,kv_heads=2,q_len=1..140,kv_len=1..300,dim=64,causal=1,dtype=float16",
        "attention:batch=1,heads=4,kv_heads=2,q_len=1..70,kv_len=600,dim=64,lengths=1,mask=add,layout=blhd,dtype=bfloat16",
    ],
)
def test_on_a_gpu(text, tmp_path):
    try:
        target = ts.target("cuda")
    except ts.TargetError:
        pytest.skip("there is no CUDA GPU")
    work, generator = ts.workload(text), np.random.default_rng(0)
    ts.build(work, target).export(tmp_path / "ranged.tsk")
    kernel = load(tmp_path / "ranged.tsk")
    for _ in range(8):
        fixed = work.at({each.name: int(generator.integers(each.lowest, each.highest + 1)) for each in work.symbols})
        inputs = fixed.sample_inputs(seed=5)
        cuda_cases.assert_right(fixed, kernel(**inputs), reference(fixed, inputs))
