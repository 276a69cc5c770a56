import ml_dtypes
import numpy as np
import pytest
import tvm
from kernels import convolution, matmul

import tilescout as ts
from tilescout.backends.cpu.toolchain import build_for_cpu
from tilescout.intrinsics.cpu.vector import narrow, widen
from tilescout.ir.dtypes import BLOCK_FLOATS, TYPES, DType, is_float, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.writer import Writer, module
from tilescout.search.space import Space


@pytest.mark.parametrize("name", sorted(TYPES.keys() - BLOCK_FLOATS))
def test_an_entry_agrees_with_numpy(name):
    entry, dtype = TYPES[name], numpy_type(name)
    assert (dtype.name, dtype.itemsize) == (name, entry.bytes)
    assert numpy_type(entry.cpu_storage).itemsize == numpy_type(entry.cuda_storage).itemsize == entry.bytes
    assert entry.epsilon == (float(ml_dtypes.finfo(dtype).eps) if is_float(name) else 0)


def test_a_new_float_converts_on_the_cpu_from_its_entry_alone(monkeypatch):
    name = "float8_e5m2"
    monkeypatch.setitem(TYPES, name, DType(name, 8, 2, truncates="float16"))
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    writer = Writer()
    array, stored = writer.parameter(Operand("x", values.shape, "float32")), writer.scratch("stored", 8, name)
    for start, _ in writer.pieces("start", values.size, 8):
        stored.store(0, narrow(writer.let, array.load(start, 8), name))
        array.store(start, widen(stored.load(0, 8), name))
    tensor = tvm.runtime.tensor(values)
    build_for_cpu(module(main=writer), ts.target("cpu").tvm_target())["main"](tensor)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tensor.numpy(), values.astype(ml_dtypes.float8_e5m2).astype(np.float32))


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("matmul:m=5,n=7,k=40", matmul),
        ("conv2d:n=1,ic=4,h=6,w=6,oc=5,kernel=3,pad=1", convolution),
        ("conv2d:n=1,ic=4,h=3,w=3,oc=5,kernel=1", convolution),
        ("conv2d:n=1,ic=4,h=5,w=5,oc=4,groups=4,kernel=3,layout=nhwc", convolution),
        ("conv2d_transpose:n=1,ic=4,h=3,w=3,oc=5,kernel=3,stride=2", convolution),
    ],
)
def test_cpu_families_read_the_weights_own_format(monkeypatch, text, reference):
    monkeypatch.setattr(Contraction, "weight_dtype", "float16")
    work, target = ts.workload(text), ts.target("cpu", 1)
    inputs, space = work.sample_inputs(), Space(work, target)
    assert [array.dtype for array in inputs.values()] == [np.float32, np.float16]
    for candidate in space.defaults():
        if candidate.family == "stock":
            continue
        functions = space.families[candidate.family].schedule(work, target, dict(candidate.knobs)).module
        library = build_for_cpu(functions, ts.target("cpu").tvm_target())
        x, weights, out = map(tvm.runtime.tensor, (*inputs.values(), np.zeros(work.output.shape, "f")))
        if len(functions.functions) > 1:
            form = functions["prepare_weight"].params[1].ty
            prepared = tvm.runtime.empty([int(size) for size in form.shape], str(form.dtype.dtype))
            library["prepare_weight"](weights, prepared)
            weights = prepared
        library["main"](x, weights, out)
        np.testing.assert_allclose(out.numpy(), reference(work, inputs), atol=2e-4, err_msg=candidate.family)


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_tensor_cores_decline_factors_that_no_instruction_multiplies(monkeypatch, family):
    work, target = ts.workload("matmul:m=64,n=64,k=64,dtype=float16"), ts.target("cuda:sm_90")
    schedules = Space(work, target).families[family]
    monkeypatch.setattr(Contraction, "weight_dtype", "bfloat16")
    with pytest.raises(ts.ScheduleError, match="multiplies float16 by bfloat16"):
        schedules.knobs(work.replace(m=128), target)
