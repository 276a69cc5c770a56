"""Run the parts that were recognised in a definition, one after another."""

import emulated_layers
import numpy as np
import tvm
from tvm import te

import tilescout as ts
from tilescout.backends.cpu import toolchain
from tilescout.backends.npu.model.timing import time_program
from tilescout.ir.dtypes import numpy_type
from tilescout.ops.recognise import recognise
from tilescout.search.space import Space

CPU, NPU = ts.target("cpu", 1), ts.target("npu")


def parts_of(tensors, constants=()):
    return recognise(te.create_prim_func(tensors) if isinstance(tensors, list) else tensors, constants)


def called(module, inputs, outputs):
    results = [tvm.runtime.empty(each.shape, each.dtype) for each in outputs]
    module["main"](*map(tvm.runtime.tensor, inputs), *results)
    return tuple(each.numpy() for each in results)


def by_reference(work, inputs):
    return work.reference(dict(zip((each.name for each in work.inputs), inputs, strict=True)))


def by_definition(work, inputs):
    return called(tvm.tirx.build(work.definition(), "llvm"), inputs, work.outputs)


def scheduled(work, target):
    space = Space(work, target)
    return space.families["rows"].schedule(work, target, space.nearest("rows", {}).knobs).module


def on_the_cpu(work, inputs):
    return called(toolchain.build_for_cpu(scheduled(work, CPU), CPU.tvm_target()), inputs, work.outputs)


def on_the_npu(work, inputs):
    module = scheduled(work, NPU)
    assert time_program(module, work, NPU)["bytes_moved"]["dram"] >= sum(each.bytes for each in work.outputs)
    return called(toolchain.build_for_cpu(module, CPU.tvm_target()), inputs, work.outputs)


def on_the_emulator(work, inputs):
    return emulated_layers.run_layer(work, inputs)


ON_TARGETS = (on_the_cpu, on_the_emulator, on_the_npu)


def run(parts, inputs, how=by_reference):
    """`inputs` are the function's first parameters. Gives the others."""
    memory = {
        each: inputs[each.parameter] for part in parts for each in part.reads if each.parameter in range(len(inputs))
    }
    for part in parts:
        work, arrays = part.workload, [memory[each] for each in part.reads]
        if work is None:
            results = called(tvm.tirx.build(part.function, "llvm"), arrays, part.writes)
        else:
            results = how(work, [array.reshape(each.shape) for array, each in zip(arrays, work.inputs, strict=True)])
        for each, result in zip(part.writes, results if isinstance(results, tuple) else [results], strict=True):
            memory[each] = np.ascontiguousarray(result, numpy_type(each.dtype)).reshape(each.shape)
    written = {each.parameter: array for each, array in memory.items() if each.parameter is not None}
    return [written[place] for place in sorted(written) if place >= len(inputs)]
