"""The family `traced`, and steps that are printed, edited, logged and replayed."""

import json
import subprocess
import sys

import kernels
import lowered_emulator
import numpy as np
import pytest
import tvm
from scipy import special
from tvm import te, topi

import tilescout as ts
from tilescout import intrinsics
from tilescout.backends.compiler import write_program
from tilescout.intrinsics import npu
from tilescout.schedules import stock_trace
from tilescout.search.space import Space

SMALL = "matmul:m=24,n=32,k=32,const_b=1,bias=1,act=relu"
ON_NPU = "matmul:m=64,n=64,k=64,dtype=float16"


def pasted(source):
    scope = {}
    exec(source, scope)
    return scope["steps"]


def on_the_unit(sch):
    block = sch.get_sblock("matmul")
    (m, row), (n, column), (k, term) = (sch.split(loop, [None, 32]) for loop in sch.get_loops(block))
    sch.reorder(m, n, k, row, column, term)
    for operand in (0, 1):
        sch.compute_at(load := sch.cache_read(block, operand, npu.L1), k)
        sch.annotate(load, npu.DEPTH, 2)
    sch.reverse_compute_at(sch.cache_write(block, 0, npu.ACCUMULATOR), n)
    sch.decompose_reduction(block, k)
    sch.tensorize(row, npu.intrinsic(ts.workload(ON_NPU), ts.target("npu")))


@pytest.mark.parametrize(
    ("work", "knobs"),
    [
        ("matmul:m=25,n=70,k=64,bias=1,act=gelu,const_b=1", {"rows": 3, "vectors": 2, "k_block": 16, "unroll": 2}),
        ("matmul:batch=2,m=37,n=40,k=33,trans_b=1,dtype=bfloat16,residual=1", {"rows": 4, "vectors": 1}),
        ("matmul:batch=2,m=12,n=64,k=48,trans_b=1,act=silu", {"rows": 4, "vectors": 2}),
        ("matmul:m=64,n=96,k=128,dtype=uint8,zero_point=3,out_dtype=int8", {"k_block": 32, "m_block": 16}),
        ("conv2d:n=1,ic=32,h=6,w=6,oc=16,kernel=3,pad=1,bias=1,act=relu", {"rows": 3, "k_block": 16}),
        ("conv2d:n=2,ic=8,h=13,w=11,oc=12,kernel=3,stride=2,groups=2,layout=nhwc", {}),
        ("conv2d_transpose:n=1,ic=4,h=5,w=4,oc=16,kernel=4,stride=2,pad=1,residual=1", {"rows": 2}),
    ],
)
def test_it_matches_the_reference(work, knobs):
    kernel = ts.build(work, threads=2, family="traced", knobs=knobs)
    kernels.assert_matches(kernel, kernels.matmul if work.startswith("matmul") else kernels.convolution)


@pytest.mark.parametrize("act", ["gelu", "tanh"])
def test_a_curved_activation_calls_no_library(act):
    kernel = ts.build(f"matmul:m=8,n=64,k=16,act={act}", threads=1, family="traced")
    kernels.assert_matches(kernel, kernels.matmul)
    assert not any(name in kernel._artifact.library for name in (b"\0erff\0", b"\0tanhf\0", b"\0expf\0"))


def own_product(rows, dtype):
    x, w = te.placeholder((2, rows, 32), dtype, "x"), te.placeholder((32, 64), dtype, "w")
    bias, k = te.placeholder((64,), name="bias"), te.reduce_axis((0, 32), "k")
    y = te.compute((2, rows, 64), lambda b, i, j: te.sum(x[b, i, k].astype("float32") * w[k, j].astype("float32"), k))
    return [w, x, bias, topi.sigmoid(y + bias)]


@pytest.mark.parametrize("rows", [12, 13])
def test_it_takes_a_users_own_product(rows):
    work = ts.workload(own_product(rows, "float32"), constants=["w"] * (rows == 12))
    given, attempt = work.sample_inputs(), ts.explore(work, threads=1).attempt("traced", rows=4, vectors=2)
    assert attempt.ok and "sch.split(" in attempt.python
    expected = special.expit(given["x"].astype(float) @ given["w"] + given["bias"])
    np.testing.assert_allclose(ts.build(work, threads=1, require="tuned")(**given), expected, atol=1e-5)


def test_a_users_product_is_tensorized_on_mma_and_another_function_is_declined():
    work, target = ts.workload(own_product(40, "float16")), ts.target("cuda:sm_80")
    space, given = Space(work, target, "traced"), work.sample_inputs()
    program = write_program(space.families["traced"], work, target, space.defaults()[0].knobs)
    expected = special.expit(given["x"].astype(float) @ given["w"] + given["bias"])
    np.testing.assert_allclose(lowered_emulator.run(program, work, target, given), expected, atol=1e-4)
    assert "mma_multiply" in json.dumps(program.trace)
    x = te.placeholder((8, 8), name="x")
    with pytest.raises(ts.ScheduleError, match="traced declines"):
        ts.build([x, topi.nn.softmax(x)], family="traced")


def test_it_joins_only_when_named():
    work, target = ts.workload(SMALL), ts.target("cpu")
    assert "traced" not in Space(work, target).families
    assert "rows" in ts.explore(work).families["traced"]
    with pytest.raises(ts.ScheduleError, match="traced"):
        ts.build(work, family="tracd")
    with pytest.raises(ts.ScheduleError, match="empty"):
        ts.build("matmul:m=0,n=4,k=4", family="traced")


def test_its_steps_are_pasted_changed_attempted_and_built_by_another_process(logs):
    space = ts.explore(SMALL, threads=1)
    source = ts.explain(SMALL, threads=1, family="traced", knobs={"rows": 4, "vectors": 1}).python
    assert "m_0, m_1, m_2 = sch.split(m, factors=[None, 6, 4])" in source
    edited = space.attempt(pasted(source.replace("[None, 6, 4]", "[None, 4, 6]")))
    assert edited.ok and "[None, 4, 6]" in edited.python
    tensorized = ts.explore(ON_NPU, "npu").attempt(on_the_unit)
    assert tensorized.ok and "intrinsics.register(" in tensorized.python
    script = f"""
import tilescout as ts
kernel = ts.build({SMALL!r}, threads=1)
print(kernel.family, kernel.origin, [each.name for each in kernel._artifact.prepared])
kernel = ts.build({ON_NPU!r}, "npu")
print(kernel.family, kernel.origin)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["steps tuned ['b']", "on_the_unit tuned"]


def test_stock_tvm_replays_an_attempt():
    work = ts.workload(SMALL)
    attempt = ts.explore(work, threads=1).attempt("traced", rows=5)
    assert "def steps(sch):" in str(attempt)
    assert ts.build(work, threads=1).family == "traced"
    schedule = tvm.s_tir.Schedule(work.definition())
    tvm.s_tir.Trace.apply_json_to_schedule(json.loads(json.dumps(attempt.record.trace)), schedule)
    inputs = work.sample_inputs()
    arrays = [tvm.runtime.tensor(each) for each in (*inputs.values(), np.zeros((24, 32), "float32"))]
    tvm.compile(schedule.mod, "llvm")(*arrays)
    np.testing.assert_allclose(arrays[-1].numpy(), kernels.matmul(work, inputs), atol=1e-4)


def test_an_index_map_that_calls_a_function_is_not_replayed():
    work = ts.workload("matmul:m=4,n=6,k=4")
    schedule = tvm.s_tir.Schedule(work.definition())
    copy = schedule.cache_read("matmul", 1, "global")
    schedule.transform_layout(copy, ("write", 0), lambda k, n: (n // 4, k, n % 4), pad_value=0.0)
    trace = stock_trace.to_json(schedule.trace)
    assert stock_trace.replay(trace, work).mod.script() == schedule.mod.script()
    calling = tvm.tirx.IndexMap.from_func(lambda a, b, c: [tvm.tirx.call_extern("float32", "getpid")])
    trace[0][-1][2][2] = json.dumps(json.loads(tvm.ir.save_json(calling)), separators=(",", ":"))
    with pytest.raises(ts.ScheduleError, match="could carry code"):
        stock_trace.replay(trace, work)


def test_an_attempt_says_when_the_log_cannot_keep_it():
    def annotated(sch):
        sch.annotate(sch.get_sblock("matmul"), "mine", 1)

    attempt = ts.explore("matmul:m=4,n=4,k=4", threads=1).attempt(annotated)
    assert attempt.ok and attempt.python is None and "cannot return this schedule" in str(attempt)


def test_an_unknown_intrinsic_is_named():
    for name in ("mine", "npu_mac_1", "npu_mac_odd_odd_1_1_1_0.global"):
        with pytest.raises(ts.ScheduleError, match=f"{name} is not tilescout's"):
            intrinsics.register(name)
