"""The wgmma families against independent references: on the emulator, and on a Hopper GPU where there is one."""

import dataclasses
import random

import hopper_emulator
import kernels
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.target import TYPICAL
from tilescout.search.space import Space

HOPPER = TYPICAL["sm_90"]
# With so few multiprocessors, persistent blocks take several tiles of a small workload.
SMALL_HOPPER = dataclasses.replace(HOPPER, multiprocessors=4)
REFERENCES = {"matmul": kernels.matmul, "conv2d": kernels.convolution, "attention": kernels.attention}
# A workload, which is float16 unless it says otherwise, and the knobs that it is here for.
CASES = [
    "matmul:m=300,n=200,k=200,trans_b=1 rows=64 columns=96 consumers=2 stages=3 schedule=persistent multicast=b",
    "matmul:m=330,n=264,k=72,bias=1,act=gelu rows=64 columns=64 consumers=3 schedule=turns multicast=a band=2",
    "matmul:m=70,n=72,k=264,trans_b=1,const_b=1 rows=64 columns=48 consumers=1 multicast=a",
    "matmul:m=20,n=280,k=72,batch=2,const_b=1 swapped rows=64 columns=24 consumers=2",
    "matmul:m=131,n=45,k=77,batch=2,bias=1,residual=1,act=relu,dtype=bfloat16 rows=128 columns=64 consumers=1",
    "matmul:m=20,n=104,k=768,trans_b=1,out_dtype=float32,residual=1 columns=112 depth=128 splits=3",
    "matmul:m=100,n=40,k=260,const_b=1,residual=1 consumers=2 columns=64 splits=2",
    "matmul:m=100,n=130,k=1100,bias=1 rows=64 columns=64 consumers=2 schedule=stream",
    "matmul:m=60,n=200,k=1500,trans_b=1 rows=64 columns=32 consumers=1 schedule=stream",
    "matmul:m=250,n=24,k=900,trans_b=1 rows=128 columns=32 consumers=1 schedule=stream multicast=b",
    "matmul:m=3,n=32,k=2000,residual=1,out_dtype=float32 columns=64 consumers=1 schedule=stream",
    "matmul:m=170,n=200,k=100,bias=1,act=relu swapped rows=64 columns=88 consumers=2 multicast=a",
    "matmul:m=90,n=328,k=72,batch=2,trans_b=1 swapped rows=128 columns=48 consumers=2 schedule=turns",
    "matmul:m=3,n=8,k=16,trans_b=1 swapped rows=64 columns=8 consumers=1 store=direct",
    "matmul:m=5,n=70,k=520,bias=1 swapped rows=64 columns=8 consumers=1 splits=3",
    "matmul:m=6,n=72,k=250,trans_b=1 swapped rows=64 columns=8 consumers=1 depth=128 stages=6",
    "matmul:m=20,n=190,k=1300,dtype=int8 swapped rows=64 columns=32 consumers=1 schedule=stream",
    "matmul:m=150,n=100,k=300,dtype=int8,trans_b=1 rows=64 columns=48 consumers=2 multicast=b",
    "matmul:m=70,n=160,k=144,dtype=uint8,out_dtype=int8,bias=1,const_b=1 rows=64 columns=96 consumers=1",
    "matmul:m=40,n=72,k=512,dtype=int8,out_dtype=float16,bias=1,act=gelu,trans_b=1 columns=80 splits=2",
    "matmul:m=140,n=136,k=272,dtype=float8_e4m3,trans_b=1,scaling=row,bias=1 rows=128 columns=80 consumers=1",
    "matmul:m=70,n=40,k=200,dtype=float8_e4m3,scaling=tensor,fast_accum=1 rows=64 columns=48 consumers=2",
    "matmul:m=24,n=100,k=300,batch=2,dtype=float8_e4m3,scaling=row swapped rows=64 columns=24 consumers=2",
    "matmul:m=130,n=200,k=1200,dtype=float8_e4m3,trans_b=1,scaling=block rows=128 columns=128 consumers=2",
    "matmul:m=9,n=150,k=1400,dtype=float8_e4m3,scaling=block,out_dtype=float32 columns=64 consumers=1 schedule=stream",
    "matmul:m=9,n=150,k=600,batch=2,dtype=float8_e4m3,scaling=block columns=32 consumers=1 splits=2",
    "conv2d:n=1,ic=128,h=9,w=7,oc=72,kernel=3,layout=nhwc rows=64 columns=32 consumers=1 schedule=stream",
    "conv2d:n=3,ic=72,h=9,w=7,oc=48,kernel=3,pad=1,layout=nhwc,bias=1,act=relu rows=64 consumers=1 schedule=persistent",
    "conv2d:n=2,ic=35,h=11,w=9,oc=50,kernel=3x2,stride=2x1,dilation=1x2,pad=1x0x2x1,residual=1 columns=32 multicast=a",
    "conv2d:n=2,ic=3,h=14,w=17,oc=16,kernel=7,stride=2,pad=3,layout=nhwc",
    "conv2d:n=2,ic=8,h=6,w=9,oc=9,kernel=1x3,dilation=2,pad=0x1x0x2",
    "conv2d:n=2,ic=64,h=6,w=6,oc=24,kernel=1,layout=nhwc,dtype=bfloat16",
    "attention:batch=1,heads=2,kv_heads=1,q_len=300,kv_len=333,dim=80,causal=1 consumers=2 keys=96 schedule=paired",
    "attention:batch=2,heads=1,q_len=200,kv_len=70,dim=64,v_dim=40,causal=1,mask=1,dtype=bfloat16 consumers=3 keys=32",
    "attention:batch=3,heads=2,q_len=70,kv_len=130,dim=16,mask=add,lengths=1,layout=blhd keys=64 overlap=none",
    "attention:batch=3,heads=3,q_len=130,kv_len=70,dim=8 consumers=3 keys=32 turns=1 overlap=tiles schedule=persistent",
    "attention:batch=3,heads=8,kv_heads=2,q_len=1,kv_len=128,dim=256,scale=-0.1,out_dtype=float32 keys=32",
    "attention:batch=2,heads=1,q_len=260,kv_len=300,dim=16,window=75,softcap=2,lengths=1 consumers=2 keys=32",
    "attention:batch=2,heads=4,kv_heads=2,q_len=1,kv_len=200,dim=16,window=70 keys=32",
    "attention:batch=2,heads=2,kv_heads=1,q_len=128,kv_len=128,dim=16,window=33,mask=add,mask_heads=1 keys=64",
]
LARGE = [
    "matmul:m=4096,n=4096,k=4096,dtype=float16",
    "conv2d:n=32,ic=128,h=28,w=28,oc=128,kernel=3,pad=1,dtype=float16",
    "attention:batch=4,heads=16,q_len=4096,kv_len=4096,dim=128,dtype=float16,causal=1",
]


def read_case(case):
    text, *settings = case.split()
    knobs = dict(setting.replace("swapped", "family=wgmma_swapped").split("=") for setting in settings)
    knobs = {name: int(value) if value.isdigit() else value for name, value in knobs.items()}
    work = ts.workload(text if ",dtype" in text else f"{text},dtype=float16")
    plain = {"schedule": "once", "stages": 2} | (
        {"turns": 0, "query_stages": 1, "overlap": "steps"}
        if work.op == "attention"
        else {"multicast": "none", "splits": 1, "depth": 64 if "16" in work.dtype else 128}
    )
    return work, plain | knobs


def emulate(work, knobs, inputs):
    family = (knobs := dict(knobs)).pop("family", "wgmma")
    space = Space(work, SMALL_HOPPER, family)
    program = write_program(space.families[family], work, SMALL_HOPPER, space.exact(family, knobs).knobs)
    return hopper_emulator.run(program, work, inputs)


def assert_right(work, compute, inputs=None):
    inputs = inputs or work.sample_inputs(seed=3)
    # Attention's weights are rounded to the inputs' type, and its results are averages of values under 1.
    absolute = float(ml_dtypes.finfo(work.dtype).eps) / 2 if work.op == "attention" else 1e-3
    if "float8" in work.dtype:
        absolute = 0.1 if work.fast_accum else 0.03
    relative = max(float(ml_dtypes.finfo(work.out_dtype).eps), 1e-5) if "float" in work.out_dtype else 0
    expected = REFERENCES[work.op](work, inputs)
    np.testing.assert_allclose(kernels.wide(compute(inputs)), expected, rtol=relative, atol=absolute, equal_nan=False)


@pytest.mark.parametrize("case", CASES)
def test_each_path_is_right_on_the_emulator(case):
    work, knobs = read_case(case)
    assert_right(work, lambda inputs: emulate(work, knobs, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_each_path_is_right_on_a_gpu(case):
    if not (target := ts.target("cuda:sm_90")).runnable:
        pytest.skip("needs a Hopper GPU")
    work, knobs = read_case(case)
    # On a whole GPU these are too small for consumers to take turns with.
    knobs["schedule"] = knobs["schedule"].replace("turns", "persistent")
    family = knobs.pop("family", "wgmma")
    assert_right(work, lambda inputs: ts.build(work, target, family=family, knobs=knobs)(**inputs))


@pytest.mark.parametrize("fields", ["kv_len=512", "kv_len=516,window=460"])
def test_steps_that_a_boolean_mask_hides_whole_are_skipped(fields):
    work, knobs = read_case(f"attention:batch=2,heads=1,q_len=68,dim=8,mask=1,{fields} consumers=1 keys=32")
    inputs = work.sample_inputs(seed=3)
    inputs["mask"][..., :100], inputs["mask"][0, ..., 150:], inputs["mask"][1, :, 64:] = False, True, False
    # A step that ran would multiply these by zero.
    poisoned = inputs | {"v": inputs["v"].copy()}
    poisoned["v"][:, :, 33:36] = np.nan
    assert_right(work, lambda _: emulate(work, knobs, poisoned), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [256, 251])
def test_a_call_that_overlaps_the_one_before_waits_for_its_result(size):
    torch = pytest.importorskip("torch")
    if not (target := ts.target("cuda:sm_90")).runnable:
        pytest.skip("needs a Hopper GPU")
    kernel = ts.build(ts.matmul(m=size, n=size, k=size, dtype="float16", residual=1), target, family="wgmma")
    start, steps = np.random.default_rng(0).integers(0, 2, (size, size)), 9
    shift = np.roll(np.eye(size), 1, axis=0)
    first, factor = (torch.tensor(each, dtype=torch.float16, device="cuda") for each in (start, shift))
    values, graph = [first, torch.empty_like(first)], torch.cuda.CUDAGraph()
    # Only in a graph do the launches follow each other closely enough.
    with torch.cuda.graph(graph):
        for step in range(steps):
            kernel(factor, values[step % 2], values[step % 2], out=values[1 - step % 2])
    graph.replay()
    expected = np.linalg.matrix_power(shift + np.eye(size), steps) @ start
    np.testing.assert_array_equal(values[steps % 2].cpu().numpy(), expected)


@st.composite
def workloads(draw):
    def size(most):
        return draw(st.integers(1, most))

    def either(*choices):
        return draw(st.sampled_from(choices))

    common = {"dtype": either("float16", "bfloat16"), "out_dtype": either(None, None, "float32")}
    if (op := either(*REFERENCES)) == "attention":
        shape = {"batch": size(2), "heads": 2, "kv_heads": size(2), "q_len": size(200), "kv_len": size(200)}
        hiding = {"causal": either(0, 1), "mask": either(0, 0, 1, "add"), "lengths": either(0, 0, 1)}
        hiding |= {"window": either(0, 0, 1, 70), "softcap": either(0, 0, 1.5)}
        return ts.attention(**shape, **hiding, **common, dim=8 * size(10), layout=either("bhld", "blhd"))
    common |= {"bias": either(0, 1), "residual": either(0, 1), "act": either(*kernels.ACTIVATIONS)}
    if op == "matmul":
        return ts.matmul(
            m=size(300), n=size(30) * either(7, 8), k=size(40) * either(7, 8), trans_b=either(0, 1), **common
        )
    window = {"kernel": (size(3), size(2)), "stride": (size(2), size(3)), "dilation": size(2), "pad": size(3) - 1}
    shape = {"n": size(2), "ic": size(80), "h": 4 + size(6), "w": 4 + size(6), "oc": size(10) * either(7, 8)}
    return ts.conv2d(**shape, **window, **common, layout=either("nchw", "nhwc"))


@settings(max_examples=settings().max_examples // 2)
@given(workloads(), st.integers(0, 1000))
def test_drawn_shapes_and_knobs_are_right_on_the_emulator(work, seed):
    candidate = Space(work, SMALL_HOPPER, "wgmma").sample("wgmma", random.Random(seed))
    assume(candidate)
    assert_right(work, lambda inputs: emulate(work, candidate.knobs, inputs))


@pytest.mark.parametrize("lazy", [0, 1])
@pytest.mark.parametrize("slope", [-0.7, 0.02, 0.7])
def test_softmax_follows_scores_that_drift_far_from_zero(slope, lazy):
    work, knobs = read_case(f"attention:batch=1,heads=1,q_len=9,kv_len=160,dim=8,scale=1,causal=1 keys=32 lazy={lazy}")
    inputs = work.sample_inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 1, -200 + slope * np.arange(160)
    assert_right(work, lambda inputs: emulate(work, knobs, inputs), inputs)


def test_a_fill_replaces_a_score_that_is_nan():
    work, knobs = read_case("attention:batch=1,heads=1,q_len=70,kv_len=130,dim=16,mask=fill keys=64")
    inputs = work.sample_inputs()
    inputs["mask"][..., ::7] = -np.inf
    keys = np.where(np.arange(130)[:, None] % 7, inputs["k"], np.float16("nan"))
    assert_right(work, lambda inputs: emulate(work, knobs, inputs | {"k": keys}), inputs)


def test_keys_past_a_sequences_length_are_never_read():
    work, knobs = read_case("attention:batch=3,heads=1,q_len=4,kv_len=100,dim=16,lengths=1 keys=64")
    inputs = work.sample_inputs() | {"lengths": np.array([0, 37, 100], np.int32)}
    for sequence, length in enumerate(inputs["lengths"]):
        inputs["k"][sequence, :, length:] = inputs["v"][sequence, :, length:] = np.nan
    assert_right(work, lambda inputs: emulate(work, knobs, inputs), inputs)


@pytest.mark.parametrize("text", LARGE)
def test_large_workloads_default_to_wgmma_and_compile_cleanly(text):
    work = ts.workload(text)
    space = Space(work, HOPPER)
    default = space.defaults()[0]
    program = write_program(space.families[default.family], work, HOPPER, default.knobs)
    source, _ = toolchain.generate(program.module, work, HOPPER)
    assert "wgmma.mma_async" in source and "cp.async.bulk.tensor" in source
    if not toolchain.find_tool("nvcc"):
        pytest.skip("compiling needs nvcc")
    details = compile_program(program, work, HOPPER).details
    assert details["spill_bytes"] == 0 and "serialised" not in details


@pytest.mark.parametrize(
    ("text", "target", "reason"),
    [
        (LARGE[0], "sm_80", "only on sm_90"),
        (LARGE[0], "sm_100", "only on sm_90"),
        ("matmul:m=64,n=64,k=64", "sm_90", "not float32"),
        ("matmul:m=4,n=4,k=0,dtype=float16", "sm_90", "empty"),
        (f"{LARGE[1]},groups=2", "sm_90", "groups=1"),
        (f"{LARGE[1]},stride=9", "sm_90", "strides up to 8"),
        (f"{LARGE[2]},v_dim=20", "sm_90", "multiples of 8"),
        (f"{LARGE[2]},page=16", "sm_90", "paged"),
    ],
)
def test_it_declines_with_a_reason_and_another_family_serves(text, target, reason):
    space = Space(ts.workload(text), TYPICAL[target])
    assert reason in space.declined["wgmma"]
    assert space.defaults()


@pytest.mark.parametrize(
    ("text", "knobs", "reason"),
    [
        (LARGE[0], {"rows": 256, "columns": 256}, "registers"),
        (LARGE[0], {"rows": 64, "columns": 256, "consumers": 3}, "192 columns"),
        (LARGE[0], {"stages": 16}, "shared memory"),
        (LARGE[2], {"keys": 192, "consumers": 3}, "registers"),
        (LARGE[2], {"keys": 128, "consumers": 2, "stages": 4}, "shared memory"),
    ],
)
def test_knobs_that_do_not_fit_are_refused_before_building(text, knobs, reason):
    with pytest.raises(ts.Error, match=reason):
        Space(ts.workload(text), HOPPER).exact("wgmma", knobs)
