"""Built-in families on every kind of target: NaN, negative scales, memory that is not theirs, and the check's cases."""

import cuda_cases
import cuda_emulator
import hopper_emulator
import numpy as np
import pytest

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.cpu import llvm_faults
from tilescout.ops import corner
from tilescout.ops.edge_cases import edge_cases
from tilescout.search.space import Space

TARGETS = ["cpu", "npu", "cuda:sm_80", "cuda:sm_90"]
HEAD = "attention:batch=2,heads=2,kv_heads=1,q_len=5,kv_len=40,dim=16,dtype=float16"


def each_family(work, name):
    """Each family's name, and a function that runs its default on some inputs. Building has checked it, if it can."""
    space = Space(work, ts.target(name, 1) if name == "cpu" else ts.target(name))
    for candidate in space.defaults():
        if space.target.kind != "cuda":
            kernel = ts.build(work, space.target, family=candidate.family, knobs=candidate.knobs)
            yield candidate.family, lambda inputs, kernel=kernel: kernel(**inputs)
        elif ("wgmma" in candidate.family) == (name == "cuda:sm_90"):
            program = write_program(space.families[candidate.family], work, space.target, candidate.knobs)
            emulator = hopper_emulator if name == "cuda:sm_90" else cuda_emulator
            yield candidate.family, lambda inputs, run=emulator.run, program=program: run(program, work, inputs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("hiding", ["mask=1", "causal=1", "lengths=1,mask=1,causal=1", "page=8,causal=1"])
def test_only_a_visible_keys_nan_reaches_the_result(hiding, target):
    work = ts.workload(f"{HEAD},{hiding}")
    inputs = work.sample_inputs() | ({"lengths": np.array([40, 38], np.int32)} if work.lengths else {})
    inputs |= {"table": np.arange(10, dtype=np.int32).reshape(2, 5)} if work.page else {}
    if work.mask:
        inputs["mask"][..., 38] = [False, False, True, False, True]
    expected = cuda_cases.reference(work, inputs)
    seeing = np.ones((2, 2, 5), bool)
    seeing &= inputs["mask"][..., 38] if work.mask else True
    seeing &= np.arange(5) >= 3 if work.causal else True
    seeing[1] &= not work.lengths
    expected[seeing] = np.nan
    keys = inputs["k"].reshape(2, 40, 16)
    keys[0, 38, 3], keys[1, 38, :2] = np.nan, (np.inf, np.nan)
    for family, run in each_family(work, target):
        np.testing.assert_allclose(run(inputs), expected, atol=2e-3, err_msg=family)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("act", ["relu", "gelu"])
def test_nan_passes_through_an_activation(act, target):
    work = ts.matmul(m=3, n=24, k=16, dtype="float16", bias=1, act=act)
    inputs = work.sample_inputs()
    inputs["a"][1, 4] = inputs["bias"][7] = np.nan
    for family, run in each_family(work, target):
        np.testing.assert_allclose(run(inputs), cuda_cases.reference(work, inputs), atol=5e-3, err_msg=family)


@pytest.mark.parametrize("target", TARGETS[:3])
def test_relu_comes_before_a_negative_scale(target):
    work = ts.workload("matmul:m=1,n=2,k=1,dtype=int8,out_dtype=int8,act=relu,out_zero_point=3")
    inputs = {"a": np.int8([[10]]), "b": np.int8([[2, -2]]), "scale": np.float32([-1, -1])}
    assert work.reference(inputs).tolist() == [[-17, 3]]
    for family, run in each_family(work, target):
        assert run(inputs).tolist() == [[-17, 3]], family


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "cuda:sm_90"])
def test_an_activation_that_the_table_lacks_is_refused(target):
    work = ts.matmul(m=8, n=8, k=8, dtype="float16", act="relu")
    space, inputs = Space(work, ts.target(target)), work.sample_inputs()
    # Past the field's own check, as a new spelling without an entry would be.
    unknown = ts.matmul(**work.fields)
    vars(unknown).pop("epilogue", None)
    object.__setattr__(unknown, "act", "softsign")
    with pytest.raises(ValueError, match="'softsign' is not an elementwise operation"):
        unknown.reference(inputs)
    for candidate in space.defaults():
        with pytest.raises(ValueError, match="'softsign' is not an elementwise operation"):
            write_program(space.families[candidate.family], unknown, space.target, candidate.knobs)


@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=1,n=17,k=16,dtype=bfloat16",
        "matmul:m=3,n=25,k=16,dtype=int8,out_dtype=int8",
        "attention:batch=1,heads=1,q_len=3,kv_len=17,dim=9,v_dim=17,dtype=bfloat16",
    ],
)
def test_a_lone_last_lane_is_stored_at_its_own_width(text):
    work = ts.workload(text)
    for family in Space(work, ts.target("npu")).families:
        longer = np.full(work.output.size + 8, 7, work.out_dtype)
        ts.build(work, "npu", family=family)(**work.sample_inputs(), out=longer[:-8].reshape(work.output.shape))
        assert (longer[-8:] == 7).all()


def test_no_one_lane_masked_store_reaches_llvms_back_end():
    import tvm

    work, target = ts.workload("matmul:m=1,n=17,k=16,dtype=bfloat16"), ts.target("cpu:avx512", 1).tvm_target()
    space = Space(work, ts.target("npu"))
    module = write_program(space.families["blocked"], work, space.target, space.defaults()[0].knobs).module
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        assert llvm_faults._stores_one_lane(tvm.tirx.build(module, target))
        assert "masked.store" not in llvm_faults.build(module, target).inspect_source("ll")


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (text, "cuda:sm_80")
        for text in [*cuda_cases.MATMULS[5:8], cuda_cases.CONVOLUTIONS[0], *cuda_cases.ATTENTIONS[2:]]
    ]
    + [(text, "cuda:sm_90") for text in (cuda_cases.ATTENTIONS[0], cuda_cases.ATTENTIONS[4])],
)
def test_cuda_families_pass_the_checks_edge_cases(text, target):
    work = ts.workload(text)
    cases = list(edge_cases(work, work.sample_inputs()))
    for family, run in each_family(work, target):
        for case in cases:
            error = abs(run(case.inputs)[case.region].astype(float) - case.expected)
            assert (error <= case.tolerance).all(), (family, case.name)


@pytest.mark.parametrize(
    "text",
    [
        "matmul:batch=2,m=70,n=150,k=5,trans_b=1,bias=1,residual=1",
        "matmul:m=70,n=150,k=20,dtype=bfp4",
        "conv2d:n=2,ic=3,h=5,w=4,oc=20,kernel=3,layout=nhwc,dtype=int8,out_dtype=int8,bias=1",
        "conv2d:n=2,ic=18,h=5,w=4,oc=36,kernel=3,groups=6,residual=1",
        "conv2d_transpose:n=2,ic=3,h=2,w=3,oc=20,kernel=3,stride=2",
        "conv2d_transpose:n=1,ic=4,h=2,w=3,oc=40,kernel=3,groups=2",
        "attention:batch=4,heads=4,kv_heads=2,q_len=70,kv_len=80,dim=4,causal=1,mask=1,page=16,layout=blhd",
        "attention:batch=4,heads=2,q_len=3,kv_len=9,dim=4,mask=add,lengths=1",
    ],
)
def test_a_corners_reference_is_that_part_of_the_whole(text, monkeypatch):
    monkeypatch.setattr(corner, "_SMALL_FLOPS", 0)
    work = ts.workload(text)
    for case in edge_cases(work, work.sample_inputs()):
        assert 0 < case.expected.size < work.output.size
        np.testing.assert_allclose(case.expected, work.reference(case.inputs)[case.region], rtol=1e-9, atol=1e-6)
