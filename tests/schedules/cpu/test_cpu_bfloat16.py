from contextlib import nullcontext

import bfloat16_emulator
import kernels
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.search.space import Space

TARGET = ts.target("cpu:avx512vnni+bf16", 2)


@pytest.fixture
def target():
    if not ts.target("cpu:avx2").runnable:
        pytest.skip("this CPU is not an x86 with AVX2")
    with nullcontext(TARGET) if TARGET.runnable else bfloat16_emulator.emulated(TARGET) as runnable:
        yield runnable


@settings(max_examples=settings().max_examples // 2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_pairs_are_multiplied_for_any_shape_and_knobs(target, data):
    sizes = {name: data.draw(st.integers(1, most)) for name, most in (("m", 30), ("n", 100), ("k", 400))}
    flags = {name: data.draw(st.booleans()) for name in ("trans_b", "const_b", "bias")}
    space = Space(work := ts.matmul(**sizes, **flags, dtype="bfloat16", out_dtype="float32"), target)
    wanted = {name: data.draw(st.sampled_from(values)) for name, values in space.ranges["packed_bf16"].items()}
    knobs = (space.nearest("packed_bf16", wanted) or space.nearest("packed_bf16", {})).knobs
    kernels.assert_matches(ts.build(work, target, family="packed_bf16", knobs=knobs), kernels.matmul)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("stream", "matmul:m=2,n=70,k=33,const_b=1"),
        ("direct", "conv2d:n=1,ic=3,h=9,w=21,oc=20,kernel=3,stride=2,pad=1"),
        ("direct", "conv2d:n=2,ic=10,h=5,w=6,oc=8,kernel=3,groups=2,layout=nhwc"),
        ("pointwise", "conv2d:n=1,ic=9,h=5,w=6,oc=18,kernel=1,layout=nhwc"),
        ("shares", "conv2d_transpose:n=1,ic=5,h=4,w=4,oc=6,kernel=3,stride=2"),
    ],
)
def test_an_odd_sum_is_padded_with_zeros_and_not_with_what_memory_held(target, family, text):
    kernel = ts.build(f"{text},dtype=bfloat16", target, family=f"{family}_bf16")
    kernel(*(np.full_like(each, np.nan) for each in ts.workload(kernel.workload).sample_inputs().values()))
    kernels.assert_matches(kernel, kernels.matmul if family == "stream" else kernels.convolution)


@pytest.mark.parametrize("fields", ["dim=34,v_dim=19,causal=1,mask=1", "dim=8,page=8,layout=blhd,softcap=3"])
def test_attention_rounds_only_its_probabilities(target, fields):
    work = ts.workload(f"attention:batch=2,heads=2,kv_heads=1,q_len=21,kv_len=75,dtype=bfloat16,{fields}")
    kernel, inputs = ts.build(work, target, family="fused_bf16", knobs={"key_block": 32}), work.sample_inputs()
    actual = kernel(**{name: kernels.fenced(each) for name, each in inputs.items()})
    np.testing.assert_allclose(kernels.wide(actual), kernels.attention(work, inputs), rtol=2**-8, atol=2**-9)


def test_only_code_that_uses_the_extension_needs_it():
    def needs(family):
        return ts.build("matmul:m=8,n=16,k=8,dtype=bfloat16", TARGET, family=family)._artifact.features

    assert set(needs("packed_bf16")) - set(needs("packed")) == {"avx512_bf16"}
    assert (
        "packed_bf16" in Space(ts.workload("matmul:m=8,n=16,k=8,dtype=bfloat16"), ts.target("cpu:avx512vnni")).declined
    )


def test_an_unknown_extension_is_refused():
    with pytest.raises(ts.TargetError, match="no extension 'bf16'"):
        ts.target("cpu:avx2+bf16")
