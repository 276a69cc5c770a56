import re
import shutil
import subprocess

import kernels
import numpy as np
import pytest
import tvm
from folders import SUPPORT
from tvm_ffi import libinfo

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cpu import toolchain
from tilescout.intrinsics.cpu.multiply_add import FMA, integer_unit, tensor_intrinsic
from tilescout.search.space import Space


def default_program(work, target, family=None):
    space = Space(work, target)
    candidate = space.nearest(family, {}) if family else space.defaults()[0]
    return write_program(space.families[candidate.family], work, target, candidate.knobs)


@pytest.mark.parametrize(
    ("name", "fields", "instruction"),
    [
        ("avx2", "", r"vfmadd\d+ps.*%ymm"),
        ("avx512", "", r"vfmadd\d+ps.*%zmm"),
        ("neon", "", r"fmla\s+v\d+\.4s"),
        ("avx2", "dtype=uint8", r"vpmaddwd.*%ymm"),
        ("avx2", "dtype=uint8,narrow_weights=1", r"vpmaddubsw.*%ymm"),
        ("avxvnni", "dtype=uint8", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx512vnni", "dtype=int8", r"vpdpbusd.*%zmm"),
        ("neondot", "dtype=uint8", r"sdot\s+v\d+\.4s"),
    ],
)
def test_each_instruction_set_gets_its_own_vector_code(name, fields, instruction):
    target = ts.target(f"cpu:{name}", 1)
    program = default_program(ts.workload(f"matmul:m=24,n=192,k=256,const_b=1,{fields}"), target)
    assembly = toolchain.build_for_cpu(program.module, target.tvm_target()).inspect_source("s")
    assert len(re.findall(instruction, assembly)) >= 8
    assert ("zmm" in assembly) == name.startswith("avx512")


def test_pairs_of_bfloat16_are_multiplied_by_their_own_instruction():
    target = ts.target("cpu:avx512vnni+bf16", 1)
    program = default_program(ts.workload("matmul:m=24,n=192,k=256,const_b=1,dtype=bfloat16"), target, "packed_bf16")
    assembly = toolchain.build_for_cpu(program.module, target.tvm_target()).inspect_source("s")
    assert len(re.findall(r"vdpbf16ps.*%zmm", assembly)) >= 8


def tensorized(target, unit, right_shape, element):
    """Four rows of eight steps through the unit, and the operands that gave them."""
    shapes = {"left": (4, 8 * unit.depth), "right": (8, *right_shape)}
    tensors = [tvm.te.placeholder(shape, getattr(unit, f"{name}_dtype"), name) for name, shape in shapes.items()]
    sums = tvm.te.compute((4, target.lanes), lambda row, lane: element(*tensors, row, lane), name="sums")
    schedule = tvm.s_tir.Schedule(tvm.te.create_prim_func([*tensors, sums]))
    _, lane, steps, *terms = schedule.get_loops("sums")
    schedule.reorder(steps, lane, *terms)
    schedule.decompose_reduction("sums", steps)
    schedule.tensorize(lane, tensor_intrinsic(unit, target.lanes))
    generator = np.random.default_rng(0)
    left = generator.integers(0, 128, shapes["left"]).astype(unit.left_dtype)
    right = generator.integers(-128, 128, shapes["right"]).astype(unit.right_dtype)
    out = np.empty((4, target.lanes), unit.accumulator_dtype)
    toolchain.build_for_cpu(schedule.mod, target.tvm_target())["main"](left, right, out)
    return left.astype(float), right, out


def test_fma_tensorizes_a_schedule():
    target, step = ts.target("cpu", 1), tvm.te.reduce_axis((0, 8), "step")
    left, right, out = tensorized(
        target, FMA, [target.lanes], lambda a, b, row, lane: tvm.te.sum(a[row, step] * b[step, lane], step)
    )
    np.testing.assert_array_equal(out, left @ right)


@pytest.mark.parametrize("name", kernels.RUNNABLE)
def test_the_dot_product_of_bytes_tensorizes_a_schedule(name):
    target = ts.target(name, 1)
    unit = integer_unit(target)
    step, term = tvm.te.reduce_axis((0, 8), "step"), tvm.te.reduce_axis((0, unit.depth), "term")

    def element(a, b, row, lane):
        product = a[row, step * unit.depth + term].astype("int32") * b[step, lane, term].astype("int32")
        return tvm.te.sum(product, [step, term])

    left, right, out = tensorized(target, unit, [target.lanes, unit.depth], element)
    np.testing.assert_array_equal(out, np.einsum("msd,sld->ml", left.reshape(4, 8, -1), right))


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("running Arm code here needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    program = tmp_path_factory.mktemp("arm") / "emulated"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = SUPPORT / "emulated.c"
    subprocess.run(["aarch64-linux-gnu-gcc", "-rdynamic", *includes, source, "-o", program], check=True)
    return ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", program]


@pytest.mark.parametrize(
    ("name", "family", "text"),
    [
        ("neon", "packed", "matmul:m=19,n=37,k=23,bias=1,act=gelu,trans_b=1"),
        ("neon", "packed", "matmul:m=19,n=37,k=23,dtype=uint8,zero_point=9,out_dtype=int8"),
        ("neondot", "direct", "conv2d:n=1,ic=7,h=6,w=9,oc=11,kernel=3,pad=1,dtype=uint8,zero_point=9"),
        ("neondot", "coded_stream", "matmul:m=5,n=11,k=70,weights=int8,group=32,weight_zeros=1,activations=int8"),
        ("neon", "coded_stream", "matmul:m=5,n=11,k=70,weights=int4,group=32,activations=int8"),
        ("neon", "coded_panels", "matmul:m=19,n=11,k=70,weights=int4,group=32,weight_zeros=1"),
        ("neondot+bf16", "packed_bf16", "matmul:m=19,n=37,k=23,dtype=bfloat16,bias=1"),
        ("neondot+bf16", "packed_bf16", "matmul:m=5,n=9,k=1030,dtype=bfloat16,trans_b=1,const_b=1"),
        ("neondot+i8mm", "packed_i8mm", "matmul:m=19,n=37,k=23,dtype=uint8,zero_point=9"),
        ("neondot+i8mm", "direct_i8mm", "conv2d:n=1,ic=7,h=6,w=9,oc=11,kernel=3,pad=1,dtype=int8,zero_point=9"),
        ("neondot+i8mm", "packed_i8mm", "matmul:m=17..30,n=37,k=23,dtype=uint8,zero_point=9,const_b=1"),
        ("neon", "winograd", "conv2d:n=1,ic=9,h=9,w=9,oc=11,kernel=3,pad=1"),
        ("neon", "planes", "conv2d:n=1,ic=3,h=9,w=21,oc=5,kernel=3,stride=2,dtype=float16"),
        ("neon", "fused", "attention:batch=1,heads=2,q_len=21,kv_len=50,dim=9,causal=1,mask=1"),
        ("neon", "decode", "attention:batch=2,heads=4,kv_heads=1,q_len=1,kv_len=50,dim=9,page=8"),
    ],
)
def test_arm_code_is_right_under_an_emulator(emulator, tmp_path, name, family, text):
    work, target = ts.workload(text), ts.target(f"cpu:{name}", 1)
    artifact = compile_program(default_program(work, target, family), work, target)
    assert set(artifact.features) - {"asimddp"} == set(name.split("+")[1:])
    (tmp_path / "kernel.so").write_bytes(artifact.library)
    sizes = {each.name: each.lowest + 2 for each in work.symbols}

    def run(function, *arrays, result=-1):
        words = []
        for number, array in enumerate(arrays):
            array.tofile(path := tmp_path / str(number))
            code = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}[array.dtype.kind]
            words += [path, str(code), str(8 * array.itemsize), ",".join(map(str, array.shape))]
        subprocess.run([*emulator, tmp_path / "kernel.so", f"__tvm_ffi_{function}", *words], check=True)
        return np.fromfile(tmp_path / str(result % len(arrays)), arrays[result].dtype).reshape(arrays[result].shape)

    class Emulated:
        workload = text

        def __call__(self, out, **inputs):
            for form in artifact.prepared:
                inputs[form.name] = run(f"prepare_{form.name}", inputs[form.name], np.zeros(form.shape, form.dtype))
            if not sizes:
                return run("main", *inputs.values(), out)
            return run("main", *inputs.values(), out, np.array([*sizes.values()]), result=-2)

    kernels.assert_matches(Emulated(), getattr(kernels, work.op.replace("conv2d", "convolution")), sizes=sizes)
