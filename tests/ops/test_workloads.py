import kernels
import numpy as np
import pytest
import tvm

import tilescout as ts
from tilescout.backends.cpu.runner import CpuRunner

EXAMPLES = [
    "matmul:batch=2,m=3,n=5,k=7,trans_b=1,bias=1,act=gelu,residual=1",
    "matmul:m=3,n=5,k=7,dtype=uint8,out_dtype=int8,bias=1,act=relu,zero_point=9,out_zero_point=-3",
    "conv2d:n=2,ic=4,h=7,w=6,oc=6,kernel=3x2,stride=2x1,pad=1x0x2x1,dilation=1x2,groups=2,bias=1",
    "conv2d:n=1,ic=4,h=7,w=6,oc=6,kernel=3,pad=1,groups=2,layout=nhwc,algo=im2col",
    "conv2d_transpose:n=1,ic=4,h=3,w=4,oc=6,kernel=3,stride=2,pad=1,groups=2,output_pad=1",
    "attention:batch=2,heads=4,q_len=3,kv_len=9,dim=5,kv_heads=2,v_dim=6,causal=1,mask=1",
    "attention:batch=2,heads=2,q_len=3,kv_len=9,dim=5,mask=add,page=4,layout=blhd",
]


@pytest.mark.parametrize("text", EXAMPLES)
def test_the_definition_and_the_reference_agree_with_an_independent_one(text):
    work = ts.workload(text)
    assert ts.workload(str(work)) == work
    inputs = work.sample_inputs()
    expected = getattr(kernels, "convolution" if "conv" in work.op else work.op)(work, inputs)
    np.testing.assert_allclose(work.reference(inputs), expected, atol=1e-9)
    out = tvm.runtime.empty(work.output.shape, work.out_dtype)
    tvm.tirx.build(work.definition(), "llvm")(*map(tvm.runtime.tensor, inputs.values()), out)
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-5)


def test_spellings_of_one_workload_are_equal():
    plain = ts.conv2d(n=1, ic=3, h=8, w=8, oc=4, kernel=3, pad=1)
    assert ts.workload(" Conv2D: N=1, ic=3.0, h=8, w=8, oc=4, kernel=3X3, pad=SAME, bias=false, ") == plain
    assert plain.replace(algo="direct").key == plain.key


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmull:m=1,n=1,k=1", "Did you mean matmul"),
        ("matmul:m=1,n=1,k=1,transb=1", "Did you mean trans_b"),
        ("matmul:m=1,n=1,k=1,act=gleu", "Did you mean gelu"),
        ("matmul:m=1,n=1", "needs a value for k"),
        ("matmul:m=-1,n=1,k=1", "m=-1 must be a whole number"),
        ("matmul:m=1,m=2,n=1,k=1", "m is given twice"),
        ("matmul:m=32769,n=65536,k=16,dtype=int8", "the limit is 2,147,483,647 elements"),
        ("matmul:m=1,n=1,k=70000,dtype=uint8", "can overflow int32"),
        ("matmul:" + "m=1," * 1000, "at most 1000 characters"),
        ("conv2d:n=1,ic=6,h=8,w=8,oc=8,kernel=3,groups=4", "groups=4 does not divide ic=6"),
        ("conv2d:n=1,ic=1,h=4,w=4,oc=1,kernel=7,pad=1", "kernel=7 .* more than the padded image"),
        ("attention:batch=1,heads=6,kv_heads=4,q_len=1,kv_len=1,dim=8", "kv_heads=4 does not divide heads=6"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ts.WorkloadError, match=message):
        ts.workload(text)


def test_a_workload_too_big_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(CpuRunner, "memory_needed", classmethod(lambda cls, work: 1 << 60))
    monkeypatch.setattr(CpuRunner, "inputs", property(lambda self: pytest.fail("the operands were allocated")))
    with pytest.raises(ts.Error, match="memory"):
        ts.build("matmul:m=40000,n=40000,k=40000")


@pytest.mark.parametrize("k", [1, 64, 4096, 200_000])
def test_the_check_catches_one_dropped_term(k):
    runner = CpuRunner(ts.matmul(m=2, n=2, k=k), ts.target("cpu"))
    a, b = runner.inputs["a"], runner.inputs["b"]
    assert runner.compare(a @ b, runner.expected).problem is None
    assert "4 of 4 elements are wrong" in runner.compare(a[:, 1:] @ b[1:], runner.expected).problem
