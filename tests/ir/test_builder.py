import numpy as np
import pytest
import tvm
import tvm_ffi

import tilescout as ts
from tilescout.backends.cpu.toolchain import build_for_cpu
from tilescout.ir.builder import both, select, smaller
from tilescout.ir.operand import Operand
from tilescout.schedules.cpu.writer import Writer, module
from tilescout.schedules.cuda.common.writer import Call


def run(write, size):
    writer = Writer()
    write(writer, writer.parameter(Operand("out", (size,), "int64")))
    out = tvm.runtime.tensor(np.full(size, -1, np.int64))
    build_for_cpu(module(main=writer), ts.target("cpu").tvm_target())["main"](out)
    return out.numpy().tolist()


def test_branches_loops_and_indices_compute_what_python_does():
    def write(writer, out):
        for item in writer.loop("item", 24):
            image, row, column = writer.unflatten(item, 2, 3, 4)
            with writer.when(both(True, row < 2)):
                with writer.when(column < 1):
                    out.store(item, image + 100)
                with writer.otherwise():
                    out.store(item, smaller(column, 2))
            with writer.otherwise():
                power = writer.variable("power", 1)
                with writer.repeat_while(power.value < item):
                    power.set(power.value * 2)
                out.store(item, select(image < 1, power.value, 7))

    def expected(item):
        image, row, column = np.unravel_index(item, (2, 3, 4))
        if row < 2:
            return image + 100 if column < 1 else min(column, 2)
        return 7 if image else 1 << (item - 1).bit_length()

    assert run(write, 24) == [expected(item) for item in range(24)]


@pytest.mark.parametrize("condition", [True, False])
def test_a_known_condition_writes_one_arm_and_no_branch(condition):
    branched, plain = Writer(), Writer()
    out, plain_out = (each.parameter(Operand("out", (1,), "int64")) for each in (branched, plain))
    with branched.when(condition):
        out.store(0, branched.scratch("taken", 2000, "int64").load(0))
    with branched.otherwise():
        out.store(0, branched.scratch("other", 3000, "int64").load(0))
    plain_out.store(0, plain.scratch("only", 2000 if condition else 3000, "int64").load(0))
    assert branched.scratch_bytes == plain.scratch_bytes
    assert tvm_ffi.structural_equal(branched.function("main"), plain.function("main"))


def test_a_dead_branch_takes_no_parameter_and_no_shared_memory():
    def write(dead):
        writer = Call(ts.workload("matmul:m=4,n=4,k=4")).kernel("copy", 1, 32)
        if dead:
            with writer.when(False), writer.when(writer.thread < 4):
                writer.shared(4096)
                writer.array("out").store(0, writer.array("b").load(0))
        writer.array("out").store(0, writer.array("a").load(0))
        return writer

    assert write(True).finish()[0] == write(False).finish()[0]
    assert tvm_ffi.structural_equal(write(True).finish()[1], write(False).finish()[1])


def test_otherwise_needs_a_when_just_before():
    writer = Writer()
    with writer.when(False):
        pass
    writer.variable("between", 0)
    with pytest.raises(ValueError, match="straight after"), writer.otherwise():
        pass
