"""The family `traced` on CUDA: emulated as TVM lowers it, compiled, and run where there is a GPU."""

import json
import subprocess
import sys

import cuda_cases
import lowered_emulator
import pytest
import tvm

import tilescout as ts
from tilescout import intrinsics
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import toolchain
from tilescout.schedules import stock_trace
from tilescout.search.space import Space

TARGET = ts.target("cuda:sm_80")
CASES = [
    ("matmul:m=64,n=64,k=96,dtype=float16", {}),
    ("matmul:m=50,n=70,k=40,dtype=bfloat16,bias=1,act=silu,const_b=1", {"warp_m": 16, "warp_n": 64}),
    ("matmul:batch=2,m=1,n=33,k=64,trans_b=1,dtype=float16,residual=1,out_dtype=float32", {}),
    ("conv2d:n=1,ic=8,h=6,w=7,oc=32,kernel=3,pad=1,dtype=float16,layout=nhwc,bias=1", {"block_k": 16}),
    ("conv2d:n=2,ic=8,h=9,w=8,oc=12,kernel=3,stride=2,groups=2,dtype=float16,residual=1", {}),
    ("conv2d_transpose:n=1,ic=4,h=5,w=3,oc=8,kernel=3,stride=2,pad=1,bias=1", {}),
]


def written(text, knobs):
    space = Space(ts.workload(text), TARGET, "traced")
    return space.work, write_program(space.families["traced"], space.work, TARGET, space.exact("traced", knobs).knobs)


@pytest.mark.parametrize(("text", "knobs"), CASES)
def test_the_lowered_kernel_is_right_and_has_its_barriers(text, knobs):
    work, program = written(text, knobs)
    inputs = work.sample_inputs(seed=3)
    cuda_cases.assert_right(
        work, lowered_emulator.run(program, work, TARGET, inputs), cuda_cases.reference(work, inputs)
    )
    assert program.trace is not None


def test_its_printed_steps_and_its_trace_give_the_same_schedule():
    work, program = written(*CASES[3])
    source, scope = stock_trace.to_python(program.trace, work), {}
    assert 'intrinsics.register("mma_multiply_32x32_float16_nk")' in source
    exec(source, scope)
    pasted, replayed = tvm.s_tir.Schedule(work.definition()), tvm.s_tir.Schedule(work.definition())
    scope["steps"](pasted)
    tvm.s_tir.Trace.apply_json_to_schedule(json.loads(json.dumps(program.trace)), replayed)
    tvm.ir.assert_structural_equal(pasted.mod, replayed.mod)


def test_it_says_what_it_declines():
    assert "float16" in ts.explore("matmul:m=8,n=8,k=8", TARGET).declined["traced"]
    assert "sm_80" in ts.explore(CASES[0][0], "cuda:sm_75").declined["traced"]
    for name in ("mma_fill_24x16", "mma_multiply_16x16", "mma_fill_16x16_float16_kn", "mma_store_00x16"):
        with pytest.raises(ts.ScheduleError, match=name):
            intrinsics.register(name)


@pytest.mark.skipif(toolchain.find_compiler() is None, reason="there is no CUDA compiler")
def test_the_accumulators_stay_in_registers():
    work, program = written("matmul:m=2048,n=2048,k=512,dtype=bfloat16,bias=1", {})
    details = compile_program(program, work, TARGET).details
    assert details["spill_bytes"] == 0 and details["registers"] > 128


@pytest.mark.gpu
@pytest.mark.skipif(
    not any(ts.target(f"cuda:sm_{each}").runnable for each in (80, 86, 89, 90)), reason="there is no GPU"
)
class TestOnAGpu:
    @pytest.mark.parametrize(("text", "knobs"), [*CASES, ("matmul:m=2000,n=2048,k=520,dtype=float16,bias=1", {})])
    def test_it_is_right(self, text, knobs):
        work = ts.workload(text)
        inputs = work.sample_inputs(seed=3)
        kernel = ts.build(work, "cuda", family="traced", knobs=knobs)
        cuda_cases.assert_right(work, kernel(**inputs), cuda_cases.reference(work, inputs))

    def test_pasted_steps_are_built_by_another_process(self):
        space, scope = ts.explore(CASES[0][0], "cuda"), {}
        exec(ts.explain(CASES[0][0], "cuda", family="traced").python, scope)
        assert space.attempt(scope["steps"]).ok
        script = (
            f"import tilescout as ts; kernel = ts.build({CASES[0][0]!r}, 'cuda'); print(kernel.family, kernel.origin)"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        assert done.stdout.strip() == "steps tuned"
