"""What works for a CUDA target on a machine with no GPU."""

import dataclasses
import random

import cuda_cases
import numpy as np
import pytest
import tvm
from folders import ROOT

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.cuda import runner, toolchain
from tilescout.backends.cuda.target import TYPICAL
from tilescout.deploy import load
from tilescout.deploy.cuda import launch_plan
from tilescout.family import families
from tilescout.logs.record import fastest
from tilescout.logs.store import SHIPPED, Store
from tilescout.search.build import choose
from tilescout.search.job_files import read_workloads
from tilescout.search.space import Space
from tilescout.search.validity import RecordValidator

HOPPER = TYPICAL["sm_90"]
BENCHMARK = read_workloads([str(ROOT / "benchmarks/workloads/cuda.txt")])
HARD = read_workloads([str(ROOT / "benchmarks/workloads/cuda_hard.txt")])
# Between them, every family takes one.
SAMPLES = [
    "matmul:m=1000,n=1000,k=1000,dtype=bfloat16,bias=1,act=gelu",
    "conv2d:n=4,ic=64,h=14,w=14,oc=64,kernel=3,pad=1,layout=nhwc,dtype=float16",
    "conv2d:n=4,ic=32,h=14,w=14,oc=32,groups=32,kernel=3,pad=1,layout=nhwc,dtype=uint8,zero_point=3,out_dtype=int8",
    "conv2d_transpose:n=1,ic=32,h=8,w=8,oc=32,kernel=4,stride=2,dtype=int8",
    "attention:batch=2,heads=4,q_len=30,kv_len=1000,dim=64,causal=1,dtype=float16",
    "conv2d:n=4,ic=64,h=14,w=14,oc=64,groups=8,kernel=3,pad=1,layout=nhwc,dtype=float16",
    "matmul:m=4,n=1001,k=1000,dtype=float16",
]
needs_nvcc = pytest.mark.skipif(not toolchain.find_tool("nvcc"), reason="nvcc is not installed")
without_gpu = pytest.mark.skipif(ts.target("cuda:sm_90").runnable, reason="this machine has such a GPU")


def every_family():
    found = {}
    for work in map(ts.workload, SAMPLES):
        for name in Space(work, HOPPER).families:
            found.setdefault((work.op, name), work)
    return found


def test_the_samples_reach_every_family():
    """`traced` joins a space only when it is named, and has tests of its own."""
    everyone = ((work, families(work, HOPPER)) for work in map(ts.workload, SAMPLES))
    offered = {(work.op, name) for work, found in everyone for name, family in found.items() if not family.on_request}
    assert set(every_family()) == offered


@needs_nvcc
@pytest.mark.parametrize(("op", "family"), every_family())
def test_every_family_compiles_without_spills(op, family):
    details = choose(every_family()[op, family], HOPPER, Store(), family=family).artifact.details
    assert details["spill_bytes"] == 0
    assert 0 < details["registers"] <= 255
    assert 0 < details["occupancy"] <= 1


@pytest.mark.parametrize("text", cuda_cases.ALL)
def test_every_emulated_kernel_also_becomes_cuda(text):
    """The emulator runs TensorIR that TVM's own passes may still refuse."""
    space = Space(ts.workload(text), HOPPER)
    for candidate in space.defaults():
        program = write_program(space.families[candidate.family], space.work, HOPPER, candidate.knobs)
        source, plan = toolchain.generate(program.module, space.work, HOPPER)
        assert all(launch.kernel in source for launch in plan.stages["main"])


@needs_nvcc
@pytest.mark.parametrize("fields", ["n=8,dtype=float16", "n=8,dtype=bfloat16", "n=7,dtype=bfloat16"])
def test_halves_compile_for_a_gpu_without_their_conversions(fields):
    details = choose(ts.workload(f"matmul:m=8,k=8,{fields}"), TYPICAL["sm_75"], Store()).artifact.details
    assert details["architecture"] == "sm_75"


@pytest.mark.parametrize("target", TYPICAL.values(), ids=TYPICAL)
def test_every_gpu_has_a_schedule_that_fits_for_every_workload(target):
    extremes = ["attention:batch=1,heads=1,q_len=9,kv_len=9,dim=300", "conv2d:n=1,ic=3,h=224,w=224,oc=64,kernel=7"]
    for work in (*BENCHMARK, *map(ts.workload, SAMPLES + extremes)):
        space = Space(work, target)
        assert space.defaults()
        assert len(space.defaults()) == len(space.families)


def shared_bytes(space, candidate):
    program = write_program(space.families[candidate.family], space.work, space.target, candidate.knobs)
    plan = launch_plan.LaunchPlan.from_text(program.module.attrs["tilescout.plan"])
    return max(launch.shared_bytes for launch in plan.stages["main"])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100"])
def test_defaults_fit_the_later_gpus_that_run_their_ptx(architecture):
    named, later, changed = TYPICAL[architecture], TYPICAL["sm_120"].shared_bytes, 0
    wide = "attention:batch=8,heads=16,q_len=2048,kv_len=2048,dim=256"
    for work in (*BENCHMARK, *map(ts.workload, [*SAMPLES, wide, f"{wide},dtype=float16"])):
        space, local = Space(work, named), Space(work, dataclasses.replace(named, name="cuda"))
        for portable, own in zip(space.defaults(), local.defaults(), strict=True):
            assert space.contains(own), "records may use all that the GPU has"
            family = space.families[portable.family]
            if hasattr(family, "footprint"):
                subject = family.gemm(work) if hasattr(family, "gemm") else work
                assert family.footprint(subject, portable.knobs).shared_bytes <= later, (work, portable)
            if portable != own and (changed := changed + 1) <= 2:
                assert shared_bytes(space, portable) <= later < shared_bytes(local, own)
    assert changed


@pytest.mark.parametrize("text", SAMPLES)
def test_shared_memory_is_ruled_out_before_building(text):
    work, target, generator = ts.workload(text), TYPICAL["sm_86"], random.Random(0)
    space = Space(work, target)
    for family in [*space.families] * 6:
        if candidate := space.sample(family, generator):
            assert shared_bytes(space, candidate) <= target.shared_bytes


@pytest.mark.parametrize(
    ("text", "target", "family", "knobs", "reason"),
    [
        (SAMPLES[0], "cuda:sm_86", "mma", {"rows": 256, "columns": 128, "stages": 6}, "shared memory"),
        (SAMPLES[0], "cuda:sm_90", "mma", {"rows": 256, "columns": 256, "warp_columns": 64}, "registers"),
        (SAMPLES[0], "cuda:sm_75", "mma", None, "sm_80 or later"),
        ("matmul:m=64,n=64,k=64", "cuda:sm_80", "mma", None, "TF32"),
        (
            "attention:batch=1,heads=1,q_len=9,kv_len=9,dim=20,dtype=float16",
            "cuda:sm_80",
            "mma",
            None,
            "multiples of 8",
        ),
    ],
)
def test_a_refusal_gives_its_reason(text, target, family, knobs, reason):
    with pytest.raises(ts.ScheduleError, match=reason):
        ts.build(text, target, family=family, knobs=knobs)


@pytest.mark.skipif(any(ts.target(each.name).runnable for each in TYPICAL.values()), reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there(cli):
    assert "cuda:sm_90" in cli("tune", "matmul:m=8,n=8,k=8", "--target", "cuda", status=2).stderr
    with pytest.raises(ts.TargetError, match="cuda:sm_90"):
        ts.target("cuda:sm90")


@without_gpu
def test_without_nvcc_the_source_is_still_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    for text in ("matmul:m=4000,n=4096,k=2048,dtype=float16", SAMPLES[1], str(BENCHMARK[-4])):
        facts = ts.explain(text, "cuda:sm_90").to_json()
        assert "wgmma.mma_async" in facts["source"]
    assert "mma.sync" in ts.explain(SAMPLES[0], "cuda:sm_80").to_json()["source"]
    kernel = ts.build(SAMPLES[0], "cuda:sm_90")
    assert "generated only" in kernel.checked
    with pytest.raises(ts.TargetError, match="nvcc"):
        kernel.export(tmp_path / "layer.tsk")


@needs_nvcc
def test_a_layer_is_exported_without_a_gpu(tmp_path):
    kernel = ts.build("conv2d:n=1,ic=8,h=4,w=4,oc=8,kernel=1", "cuda:sm_75")
    weight = np.arange(64, dtype=np.float32).reshape(8, 8, 1, 1)
    kernel.bind(weight=weight).export(tmp_path / "layer.tsk")
    loaded = load(tmp_path / "layer.tsk")
    assert loaded.operands == ("x",)
    np.testing.assert_array_equal(loaded._constants["weight"], weight)


def test_a_schedule_of_the_definition_becomes_a_plan():
    work = ts.workload("matmul:m=8,n=32,k=4,bias=1,dtype=bfloat16")
    schedule = tvm.s_tir.Schedule(work.definition().with_attr("global_symbol", "main"))
    with pytest.raises(ts.BuildError, match="blockIdx"):
        toolchain.generate(schedule.mod, work, HOPPER)
    for block in ("matmul", "epilogue"):
        for loop, axis in zip(
            schedule.get_loops(schedule.get_sblock(block)), ("blockIdx.y", "threadIdx.x"), strict=False
        ):
            schedule.bind(loop, axis)
    _, plan = toolchain.generate(schedule.mod, work, HOPPER)
    [(between, size)] = plan.workspaces.items()
    assert size == 4 * 8 * 32
    assert [set(each.arguments) for each in plan.stages["main"]] == [{"a", "b", between}, {"bias", "out", between}]
    assert {(each.grid, each.block) for each in plan.stages["main"]} == {((1, 8, 1), (32, 1, 1))}


@pytest.mark.parametrize("text", cuda_cases.ALL[:13:3] + cuda_cases.ALL[1:2] + cuda_cases.ATTENTIONS)
def test_a_reference_made_in_shares_is_the_whole_one(text, monkeypatch):
    monkeypatch.setattr(runner, "_SMALL_FLOPS", 0)
    monkeypatch.setattr(runner, "_PIECE", 8)
    work = ts.workload(text)
    cuda = runner.CudaRunner(work, HOPPER)
    np.testing.assert_allclose(cuda.expected, work.reference(cuda.inputs), atol=1e-9)
    assert cuda.compare(cuda.expected, cuda.expected).problem is None
    if work.output.size:
        spoilt = cuda.expected.copy()
        spoilt[(-1,) * spoilt.ndim] = np.nan
        assert cuda.compare(spoilt, cuda.expected).problem.startswith("1 of")


@pytest.mark.parametrize("work", [*BENCHMARK, *HARD], ids=str)
def test_the_shipped_records_are_legal_and_the_best_builds(work, monkeypatch):
    records = [each for each in Store(SHIPPED).records(work.key) if each.ok and each.measured_on(HOPPER)]
    assert records and all(map(RecordValidator(Space(work, HOPPER)).is_valid, records))
    # nvcc takes seconds for each, and other tests compile every family.
    monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    choice, best = choose(work, HOPPER, Store(), require="tuned"), fastest(records)
    assert choice.candidate.family == best.family and choice.candidate.knobs.items() >= best.knobs.items()
