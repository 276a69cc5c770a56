"""The GPU's runner, on a stand-in driver whose launches the emulator runs."""

import ctypes
import dataclasses
import math

import cuda_emulator
import fake_driver
import numpy as np
import pytest

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.runner import CudaRunner
from tilescout.deploy.cuda import kernel, launch_plan
from tilescout.ir.dtypes import numpy_type
from tilescout.measure.runner import FULLY_CHECKED
from tilescout.search.space import Space

TARGET = ts.target("cuda:sm_80")
PRODUCT = "matmul:m=9,n=24,k=32,dtype=uint8,out_dtype=int8,const_b=1,bias=1"


class Driver(fake_driver.Driver):
    def cuMemsetD8Async(self, address, byte, size, stream):
        self.queue(stream, lambda: ctypes.memset(address, byte, size.value))


def emulated(work, monkeypatch, stray=None):
    """The default kernel. After each call, it inverts the byte at `stray`: an operand's name and an offset."""
    driver, space = Driver(monkeypatch), Space(work, TARGET)
    candidate = space.defaults()[0]
    program = write_program(space.families[candidate.family], work, TARGET, candidate.knobs)
    monkeypatch.setattr(toolchain, "find_tool", lambda name: None)
    artifact = compile_program(program, work, TARGET)
    plan = launch_plan.unpack(artifact.library)[0]
    sizes = {each.name: each.bytes for each in (*work.inputs, work.output)}
    sizes |= {
        f"{name}_prepared": math.prod(shape) * numpy_type(dtype).itemsize
        for name, (shape, dtype) in plan.prepared.items()
    }

    class Launcher:
        def __init__(self, library, device):
            self.device = device

        def run(self, addresses, stream=0, stage="main", values=None):
            driver.finish(stream)
            memories = {name: np.zeros(size, np.uint8) for name, size in plan.workspaces.items()}
            for name, address in addresses.items():
                memories[name] = np.ctypeslib.as_array((ctypes.c_uint8 * sizes[name]).from_address(address))
            with np.errstate(all="ignore"):
                for launch in plan.stages[stage]:
                    cuda_emulator.Grid(program.module[launch.kernel], launch, memories)
            if stray and stage == "main":
                ctypes.c_uint8.from_address(addresses[stray[0]] + stray[1]).value ^= 0xFF

    monkeypatch.setattr(kernel, "Launcher", Launcher)
    monkeypatch.setattr(CudaRunner, "clock", staticmethod(lambda call, seconds: 1.0))
    return dataclasses.replace(artifact, library=launch_plan.pack(plan, b"code"))


@pytest.mark.parametrize("text", [PRODUCT, "attention:batch=2,heads=1,q_len=2,kv_len=16,dim=8,page=8,mask=1"])
def test_a_right_kernel_passes_the_full_check(text, monkeypatch):
    work = ts.workload(text)
    result = CudaRunner(work, TARGET).measure(emulated(work, monkeypatch))
    assert result.verdict.problem is None and FULLY_CHECKED in result.verdict.checked


@pytest.mark.parametrize(
    ("stray", "problem"),
    [(("out", 9 * 24), "past the end of out"), (("out", -1), "before the start of out"), (("a", 3), "its input a")],
)
def test_a_stray_write_is_seen(stray, problem, monkeypatch):
    work = ts.workload(PRODUCT)
    assert problem in CudaRunner(work, TARGET).measure(emulated(work, monkeypatch, stray)).verdict.problem
