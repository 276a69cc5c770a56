"""The CUDA emulator, for kernels that TVM has lowered from a schedule. It also finds races on shared memory."""

import math

import numpy as np
import tvm
import tvm_ffi
from cuda_emulator import POISON, Grid, dtype_of
from tvm import tirx

from tilescout.backends.cuda.lowering import lower
from tilescout.ir.dtypes import numpy_type

NOBODY, SEVERAL = -1, -2
LIBRARY = {"expf": np.exp, "__expf": np.exp}


def serial(loop):
    """The emulator has no vector types."""
    vectorised = loop.kind == tirx.ForKind.VECTORIZED
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body) if vectorised else loop


def run(program, work, target, inputs):
    names = {f"prepare_{name}": (name, f"{name}_prepared") for name in inputs}
    names["main"] = (*(name + "_prepared" * (f"prepare_{name}" in program.module) for name in inputs), "out")
    scalar = {
        name: tvm_ffi.structural_map(each, [(tirx.For, serial)]) for name, each in program.module.functions.items()
    }
    kernels, plan = lower(tvm.IRModule(scalar), target.tvm_target(), names)
    memories = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in inputs.items()}
    memories["out"] = np.full(work.output.bytes, POISON, np.uint8)
    for name, (shape, dtype) in plan.prepared.items():
        memories[f"{name}_prepared"] = np.full(math.prod(shape) * numpy_type(dtype).itemsize, POISON, np.uint8)
    with np.errstate(all="ignore"):
        for stage in sorted(plan.stages, reverse=True):
            for launch in plan.stages[stage]:
                LoweredGrid(kernels[launch.kernel], launch, memories)
    return memories["out"].view(numpy_type(work.output.dtype)).reshape(work.output.shape)


class LoweredGrid(Grid):
    def __init__(self, function, launch, memories):
        self.width = launch.block[0]
        # The warp that has written each byte of shared memory since the last barrier, and the one that has read it.
        self.writer, self.reader = np.full((2, launch.grid[0], launch.shared_bytes), NOBODY)
        super().__init__(function, type(launch)(**vars(launch) | {"block": (math.prod(launch.block),)}), memories)

    def access(self, space, address, size, mask, writing):
        if space == "shared":
            _, places = self.locate(space, address, size, mask)
            warp = np.broadcast_to(self.thread[mask, None] // 32, places[1].shape)
            for earlier in (self.writer[places], self.reader[places])[: 1 + writing]:
                assert ((earlier == NOBODY) | (earlier == warp)).all(), "a barrier is missing"
            record = self.writer if writing else self.reader
            before, record[places] = record[places], warp
            shared = (record[places] != warp) | ((before != NOBODY) & (before != warp))
            record[tuple(np.broadcast_to(each, shared.shape)[shared] for each in places)] = SEVERAL

    def read(self, space, address, size, mask):
        self.access(space, address, size, mask, False)
        return super().read(space, address, size, mask)

    def write(self, space, address, data, mask):
        self.access(space, address, data.shape[1], mask, True)
        super().write(space, address, data, mask)

    def address(self, buffer, index):
        place, size = self.translate(index), numpy_type(str(buffer.ty.dtype.dtype)).itemsize
        return lambda mask: size * place(mask)

    def TensorLoad(self, node):
        if node.source.scope() != "shared.dyn":
            return super().TensorLoad(node)
        address, dtype = self.address(node.source, node.indices[0]), dtype_of(node)
        return lambda mask: self.read("shared", address(mask), dtype.itemsize, mask).view(dtype)[:, 0]

    def setter(self, buffer, index):
        if buffer.scope() != "shared.dyn":
            return super().setter(buffer, index)
        address = self.address(buffer, index)
        return lambda value, mask: self.write("shared", address(mask), self.bytes_of([value]), mask)

    def DeclBuffer(self, node):
        source = node.data.args[0] if isinstance(node.data, tvm.ir.Call) else node.data
        self.cells[hash(node.buffer)] = self.cell(source)
        return lambda mask: None

    def Let(self, node):
        cell, value, body = self.cell(node.var), self.translate(node.value), self.translate(node.body)
        return lambda mask: (cell.__setitem__(0, value(mask)), body(mask))[1]

    def Call(self, node):
        if node.op.name.endswith("tvm_storage_sync"):
            return self.barrier
        if not node.op.name.endswith("call_pure_extern"):
            return super().Call(node)
        if node.args[0].value == "__cvta_generic_to_shared":
            element = node.args[1].args[0]
            return self.address(element.source, element.indices[0])
        function, argument = LIBRARY[node.args[0].value], self.translate(node.args[1])
        return lambda mask: function(argument(mask))

    def barrier(self, mask):
        assert mask.all(), "some threads miss a barrier"
        self.writer[:] = self.reader[:] = NOBODY

    def AttrStmt(self, node):
        if node.attr_key == "thread_extent":
            y, x = np.divmod(self.thread, self.width)
            axes = {"threadIdx.x": x, "threadIdx.y": y, "blockIdx.x": self.block}
            self.cell(node.node.var)[0] = axes[node.node.thread_tag].astype(np.int32)
        return self.translate(node.body)
