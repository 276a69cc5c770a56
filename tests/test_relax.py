"""ApplySchedules: kernels inside a stock Relax build."""

import ctypes
import subprocess
import sys

import fake_driver
import numpy as np
import pytest
import scipy.special
import tvm
import tvm_ffi
from folders import ROOT
from tvm import relax

import tilescout as ts
from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.objects import objects
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import launch_plan
from tilescout.deploy.cuda.launch_plan import Launch, LaunchPlan, TensorMap
from tilescout.deploy.kernel import Kernel
from tilescout.ir.operand import Operand
from tilescout.relax import ApplySchedules

RANDOM = np.random.default_rng(0)


def mlp(rows=48, width=128, dtype="float32", fuse=True):
    """A legalised module, an input and its result. `take` is a function that no family takes."""
    x, first, bias, second = (
        (RANDOM.standard_normal(shape) / 8).astype(dtype)
        for shape in ((rows, width), (2 * width, width), (2 * width,), (2 * width, width))
    )
    builder, given = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, dtype))
    order = RANDOM.permutation(rows)
    with builder.function("main", [given]):
        with builder.dataflow():
            hidden = relax.op.linear(given, relax.const(first), relax.const(bias))
            result = relax.op.matmul(relax.op.nn.relu(hidden), relax.const(second))
            result = builder.emit_output(relax.op.take(result, relax.const(order), axis=0))
        builder.emit_func_output(result)
    names = ["LegalizeOps", *["AnnotateTIROpPattern", "FuseOps", "FuseTIR"] * fuse]
    module = tvm.transform.Sequential([getattr(relax.transform, name)() for name in names])(builder.get())
    wide = x.astype(np.float64)
    return module, x, (np.maximum(wide @ first.T + bias, 0) @ second)[order]


def run(executable, x, device):
    return relax.VirtualMachine(executable, device)["main"](tvm.runtime.tensor(x, device)).numpy()


def constant_shapes(module):
    found = []
    relax.analysis.post_order_visit(
        module["main"], lambda each: isinstance(each, tvm.ir.GenericConst) and found.append(each)
    )
    return [tuple(each.value.shape) for each in found]


def test_an_unfused_module_runs_our_kernels_on_weights_that_are_laid_out():
    module, x, expected = mlp(fuse=False)
    schedules = ApplySchedules("cpu", threads=2)
    scheduled = schedules(module)
    assert len(schedules.kernels) == 2
    np.testing.assert_allclose(run(tvm.compile(scheduled, "llvm"), x, tvm.cpu()), expected, atol=1e-4)
    assert [each.family for name, each in schedules.kernels.items() if "matmul" in name] == ["packed", "packed"]
    assert (
        list(schedules.left) == [each.name_hint for each in scheduled.functions if each.name_hint != "main"] == ["take"]
    )
    assert "_prepare" not in scheduled.script() and not {(128, 256), (256, 128)} & set(constant_shapes(scheduled))


@pytest.mark.parametrize("returns_weights", [False, True])
def test_two_products_around_a_softmax_become_attention_unless_more_needs_the_weights(returns_weights):
    x, mask = (RANDOM.standard_normal(shape).astype("float32") for shape in ((2, 19, 48), (19, 19)))
    builder, given = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with builder.function("main", [given]):
        with builder.dataflow():
            heads = builder.emit(relax.op.reshape(given, (2, 19, 3, 16)))
            q, k = (builder.emit(relax.op.permute_dims(heads, order)) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
            weights = builder.emit(relax.op.nn.softmax(relax.op.matmul(q, k) + relax.const(mask)))
            results = [relax.op.permute_dims(relax.op.matmul(weights, q), [0, 2, 1, 3]), weights][: 1 + returns_weights]
            result = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(result)
    schedules = ApplySchedules("cpu", threads=1)
    executable = tvm.compile(schedules(relax.transform.LegalizeOps()(builder.get())), "llvm")
    assert ("attention" in schedules.kernels) != returns_weights
    heads = x.reshape(2, 19, 3, 16).transpose(0, 2, 1, 3).astype(np.float64)
    weights = scipy.special.softmax(heads @ heads.swapaxes(2, 3) + mask, -1)
    found = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x))
    for ours, expected in zip(found, [(weights @ heads).transpose(0, 2, 1, 3), weights], strict=False):
        np.testing.assert_allclose(ours.numpy(), expected, atol=1e-4)


def test_without_fusion_each_function_is_served_as_it_is():
    schedules = ApplySchedules("cpu", threads=1, fuse=False)
    schedules(mlp(4, 8, fuse=False)[0])
    assert sorted(schedules.kernels) == ["add", "matmul", "matmul1", "relu"]


def test_an_exported_library_runs_tuned_kernels_on_our_threads_without_tilescout(tmp_path):
    module, x, expected = mlp(rows=96, width=256)
    schedules = ApplySchedules("cpu", threads=2)
    schedules(module)
    name = next(name for name in schedules.kernels if "relu" in name)
    assert ts.explore(schedules.workloads[name], threads=2).attempt("packed", rows=3, vectors=1).ok
    tvm.compile(schedules(module), "llvm").export_library(tmp_path / "model.so")
    assert (schedules.kernels[name].origin, schedules.kernels[name].knobs["rows"]) == ("tuned", 3)
    np.savez(tmp_path / "arrays.npz", x=x, expected=expected)
    script = """
import ctypes, sys, numpy as np, tvm
from tvm.runtime.vm import VirtualMachine
arrays = np.load("arrays.npz")
result = VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())["main"](tvm.runtime.tensor(arrays["x"]))
np.testing.assert_allclose(result.numpy(), arrays["expected"], atol=1e-4)
library = ctypes.CDLL("./model.so")
ours = ctypes.cast(library.tilescout_launch, ctypes.c_void_p).value
assert ctypes.c_void_p.in_dll(library, "__TVMBackendParallelLaunch").value == ours and "tilescout" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_what_it_cannot_do_is_said():
    with pytest.raises(ts.TargetError, match="modelled"):
        ApplySchedules("npu")
    with pytest.raises(ts.TuningError, match="no tuned schedule"):
        ApplySchedules("cpu", require="tuned")(mlp(4, 8)[0])
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((tvm.tirx.Var("n", "int64"), 4), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(x))
    schedules = ApplySchedules("cpu", threads=2)
    with pytest.warns(UserWarning, match="LegalizeOps"):
        schedules(builder.get())
    executable = tvm.compile(schedules(relax.transform.LegalizeOps()(builder.get())), "llvm")
    assert "fixed shape" in schedules.left["tir_exp"]
    np.testing.assert_allclose(run(executable, np.ones((3, 4), "float32"), tvm.cpu()), np.e, rtol=1e-6)


def test_the_linked_launcher_gives_the_driver_the_whole_plan(tmp_path):
    tiled = TensorMap("a", "float16", (64, 32), (128,), (16, 8), swizzle=128, offset=32)
    corners = {"steps": (1, 2, 2, 1), "lower_corner": (-1, -2), "upper_corner": (0, -3)}
    im2col = TensorMap("scratch", "float16", (8, 7, 6, 5), (16, 112, 672), (8, 64), l2_promotion=256, **corners)
    launch = Launch("multiply", (4, 2, 1), (128, 1, 1), (tiled, im2col, "b_prepared", "out"), 70000, (2, 1, 1), True)
    pack = Launch("pack", (1, 1, 1), (32, 1, 1), ("b", "b_prepared", "scratch", "b"))
    plan = LaunchPlan({"main": (launch,), "prepare_b": (pack,)}, {"scratch": 99}, {"b": ((8,), "float32")})
    library = launch_plan.pack(plan, b"for another GPU" + launch_plan.IMAGE_SEPARATOR + b"code")
    work = ts.workload("matmul:m=1,n=8,k=8")
    artifact = Artifact(library, work.inputs, work.output, (Operand("b", (8,), "float32"),), "cuda", "", (), 1)
    driver, code, linked = (str(tmp_path / name) for name in ("driver.so", "code.o", "linked.so"))
    (tmp_path / "code.o").write_bytes(*objects({"kernel": artifact}, driver))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, ROOT / "tests/support/recording_driver.c"], check=True)
    subprocess.run(["cc", "-shared", "-o", linked, code], check=True)
    recorder, module = ctypes.CDLL(driver), tvm_ffi.load_module(linked)
    ctypes.c_int.in_dll(recorder, "arguments").value = 4
    tensors = [fake_driver.Tensor(0) for _ in range(3)]
    a, b, out = (each.memory.ctypes.data for each in tensors)
    tensors = [tvm_ffi.from_dlpack(each) for each in tensors]

    module["kernel_prepare1"](*tensors[:2])
    module["kernel"](*tensors)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 7):
        module["kernel"](*tensors)
    maps = ["tiled 6 64 32 128 16 8 1 1 0 3 2 0", "im2col 6 8 7 6 5 16 112 672 -1 -2 0 -3 8 64 1 2 2 1 0 0 3 0"]
    started = "launch multiply 4 2 1 128 1 1 70000 kind 4 2 1 1 kind 6 1 0 0"
    assert ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(recorder, "calls"))).decode().splitlines() == [
        *("push", "fill 4096 0 99", f"launch pack 1 1 1 32 1 1 0 on 0: {a} {b} 4096 {a}", "pop"),
        *("push", "set multiply 8 70000", *maps, f"{started} on 0: {a + 32} 4096 {b} {out}", "pop"),
        *("push", "fill 8192 0 99", *maps, f"{started} on 7: {a + 32} 8192 {b} {out}", "pop"),
    ]
    with pytest.raises(ValueError, match="on one GPU"):
        module["kernel"](*tensors[:2], np.zeros(8, "float32"))
    with pytest.raises(ValueError, match="aligned"):
        module["kernel"](*tensors[:2], tvm_ffi.from_dlpack(fake_driver.Tensor(0, offset=1)))


def test_a_gpu_packs_a_weight_for_folding(monkeypatch):
    fake_driver.Driver(monkeypatch)
    weight, out = (Operand(name, (fake_driver.SIZE,), "float32", True) for name in ("b", "out"))
    doubling = Launch("add", (1, 1, 1), (32, 1, 1), ("b", "b", "b_prepared"))
    library = launch_plan.pack(LaunchPlan({"main": (), "prepare_b": (doubling,)}), b"code")
    kernel = Kernel.create(Artifact(library, (weight,), out, (weight,), "cuda", host.architecture(), (), 1), {})
    values = np.arange(fake_driver.SIZE, dtype="float32")
    np.testing.assert_array_equal(kernel._packed(values, weight), 2 * values)


@pytest.mark.skipif(toolchain.find_compiler() is None, reason="there is no CUDA compiler")
def test_a_module_for_a_gpu_is_compiled_and_exported(tmp_path):
    target = ts.target("cuda:sm_90")
    schedules = ApplySchedules(target)
    scheduled = schedules(mlp(dtype="float16")[0])
    assert len(schedules.kernels) == 2 and "threadIdx" in scheduled["take"].script()
    tvm.compile(scheduled, target.tvm_target()).export_library(tmp_path / "model.so")
    assert b"__tvm_ffi_tilescout0_kernel1" in (tmp_path / "model.so").read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "fuse"),
    [(48, 128, "float32", False), (2048, 512, "float16", True), (8, 1024, "float16", True)],
)
def test_a_module_runs_on_a_gpu(rows, width, dtype, fuse, tmp_path):
    try:
        target = ts.target("cuda")
    except ts.TargetError:
        pytest.skip("there is no CUDA GPU")
    module, x, expected = mlp(rows, width, dtype, fuse)
    schedules = ApplySchedules(target)
    executable = tvm.compile(schedules(module), target.tvm_target())
    assert list(schedules.left) == ["take"]
    executable.export_library(tmp_path / "model.so")
    for each in (executable, executable, tvm.runtime.load_module(str(tmp_path / "model.so"))):
        np.testing.assert_allclose(run(each, x, tvm.cuda()), expected, atol=1e-2 * np.abs(expected).max())
