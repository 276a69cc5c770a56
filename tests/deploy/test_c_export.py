"""`export --format c`, through C programs and through ctypes, against ONNX Runtime and NumPy."""

import ctypes
import dataclasses
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from folders import ROOT
from onnx_models import decoder, encoder, model, normal, random, reference
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.backends.cpu import toolchain
from tilescout.c_export.folder import write_folder
from tilescout.deploy import host


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "dtype")),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 16),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
    )

    @classmethod
    def of(cls, array):
        return cls(None, array.dtype.name.encode(), array.ndim, array.shape, array.ctypes.data, array.nbytes)


class Session:
    def __init__(self, folder, name, parent=None, weights=None):
        self.library, self.name = ctypes.CDLL(str(folder / f"libts_{name}.so")), name
        path = bytes(weights or folder / f"ts_{name}.weights")
        handle = self.call("session", parent.handle) if parent else self.call("load", path)
        self.require(handle)
        self.handle = ctypes.c_void_p(handle)

    def call(self, function, *arguments, gives=ctypes.c_void_p):
        function = self.library[f"ts_{self.name}_{function}"]
        function.restype = gives
        return function(*arguments)

    def require(self, success):
        if not success:
            raise RuntimeError(self.call("error", gives=ctypes.c_char_p).decode())

    def __call__(self, *arrays, out=None):
        """For one output."""
        described = self.call("output", 0, gives=Tensor)
        room = np.empty(described.shape[: described.rank], described.dtype.decode()) if out is None else out
        inputs, output = (Tensor * len(arrays))(*map(Tensor.of, arrays)), Tensor.of(room)
        self.require(self.call("run", self.handle, inputs, ctypes.byref(output), gives=ctypes.c_int) == 0)
        return np.ndarray(output.shape[: output.rank], room.dtype, room)


def exported(compiled, folder, name="model"):
    write_folder(compiled, folder, name)
    return Session(folder, name)


def program(source, folder, *names, compiler="cc"):
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-pthread", f"-I{folder}", f"-L{folder}"]
    libraries = [f"-Wl,-rpath,{folder}", *(f"-lts_{name}" for name in names)]
    subprocess.run([compiler, source, *flags, *libraries, "-o", folder / "program"], check=True)
    return folder / "program"


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env={}, timeout=60)


def affine(scale):
    return model("(float[2,3] x) => (float[2,4] y)", "y = MatMul(x, w)", w=np.full((3, 4), scale, np.float32))


def test_the_example_agrees_with_onnx_runtime(cli, tmp_path):
    proto, renamed = encoder()[0], {"ids": "input_ids", "mask": "attention_mask"}
    for each in proto.graph.input:
        each.name = renamed[each.name]
    for node in proto.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    onnx.save(proto, tmp_path / "encoder.onnx")
    shapes = "--shape", "batch=1", "--shape", "length=1..6"
    written = cli("export", "encoder.onnx", *shapes, "--format", "c", "-o", "out", "--json").json
    assert sorted(tmp_path.glob("out/*")) == sorted(tmp_path / written[x] for x in ("library", "header", "weights"))
    needed = re.findall(r"NEEDED.*\[(.*)\]", run(shutil.which("readelf"), "-d", tmp_path / written["library"]).stdout)
    assert needed and all(re.match(r"lib(c|m|pthread)\.|ld-linux", each) for each in needed)

    embed = program(ROOT / "examples" / "embed.c", tmp_path / "out", "encoder"), tmp_path / written["weights"]
    for ids in ([7], [3, 49, 0, 11, 5]):
        expected = reference(proto, {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)})
        np.testing.assert_allclose(np.array(run(*embed, *ids).stdout.split(), float), expected["y"][0].mean(0), 0, 2e-4)
    assert "got 50 at element 1, which is out of range: it must be from -50 to 49" in run(*embed, 1, 50).stderr
    assert "length is 7 in input_ids, but this library was compiled for 1..6" in run(*embed, *range(7)).stderr


def test_a_decoder_keeps_a_cache_for_each_session(tmp_path):
    proto, shapes = decoder(), {"batch": "1..2", "length": "1..4", "past": "1..11", "total": "1..8"}
    first = exported(ts.compile(proto, shapes=shapes, state="auto", check=False), tmp_path)
    second = Session(tmp_path, "model", first)

    def inputs(batch, length, past):
        return np.arange(batch * length).reshape(batch, length) + past, np.ones((batch, past + length), bool)

    def generate(session, batch, lengths):
        caches = {f"past_{x}": np.zeros((batch, 2, 0, 16), "f") for x in "kv"}
        for length in lengths:
            ids, mask = inputs(batch, length, caches["past_k"].shape[2])
            with pytest.raises(RuntimeError, match="out of range"):
                session(ids + 50, mask)
            expected = reference(proto, {"ids": ids, "mask": mask} | caches)
            caches = {f"past_{x}": expected[f"present_{x}"] for x in "kv"}
            np.testing.assert_allclose(session(ids, mask), expected["logits"], 0, 2e-5 * abs(expected["logits"]).max())

    with ThreadPoolExecutor() as threads:
        list(threads.map(generate, (first, second), (2, 1), ((4, 1, 1), (1, 3))))
    wrong = {
        "needs total, which is .* to be from 1 to 8": inputs(2, 3, 6),
        "batch is 2 in the state, but 1 in ids": inputs(1, 1, 6),
        "Axis 1 of the input mask is 6, but must be 7": inputs(2, 1, 5),
    }
    for message, arrays in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            first(*arrays)
    first.call("free", first.handle)
    second.call("reset", second.handle)
    generate(second, 2, (2, 1))


def test_other_state_starts_as_zeros(tmp_path):
    proto = model("(float[3] x, float[3] a) => (float[3] y, float[3] b)", "b = Add(x, a) y = Mul(b, b)")
    session = exported(ts.compile(proto, state={"b": "a"}), tmp_path)
    for _ in range(2):
        assert [session(np.ones(3, "f"))[0] for _ in range(3)] == [1, 4, 9]
        session.call("reset", session.handle)


def test_a_kernel_works_in_the_callers_memory_and_checks_it(tmp_path):
    session, b = exported(ts.build("matmul:m=1..40,n=96,k=96,const_b=1", threads=2), tmp_path), normal(96, 96)
    for m, threads in ((1, 2), (37, 2), (40, 1)):
        assert session.call("threads", session.handle, threads, gives=ctypes.c_int) == 0
        expected = (a := normal(m, 96)) @ b
        np.testing.assert_allclose(session(a, b), expected, 0, 1e-4)
        np.testing.assert_allclose(session(a, b, out=a), expected, 0, 1e-4)
    assert session.call("threads", session.handle, 0, gives=ctypes.c_int) == -1
    wrong = {"is float64, but must be float32": (a.astype(float), b), "has 1 axes, but must have 2": (a[0], b)}
    for message, arrays in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            session(*arrays)
    with pytest.raises(RuntimeError, match="has 384 bytes, but needs 15360"):
        session(a, b, out=np.empty(96, "f"))


def test_a_kernels_indices_are_checked(tmp_path):
    work = ts.attention(batch=2, heads=2, q_len=1, kv_len=32, dim=16, page=16, pages=4, lengths=True)
    session, inputs = exported(ts.build(work), tmp_path), work.sample_inputs(seed=1)
    table, lengths = next(inputs[each.name] for each in work.inputs if each.bounds and each.bounds.upto), [20, 16]
    table[:], inputs["lengths"][:] = [[3, 1], [0, 2]], lengths
    expected = work.reference(inputs)
    table[1, 1] = 99
    np.testing.assert_allclose(session(*inputs.values()), expected, 0, 1e-5)
    inputs["lengths"][1] = 17
    with pytest.raises(RuntimeError, match="got 99 at element 3, which is out of range: it must be from 0 to 3"):
        session(*inputs.values())


TWO_MODELS = """
#include <stdio.h>
#include "ts_m.h"
#include "ts_2_b.h"
#define SHOW(name) { \\
  name *session = name##_load(*++paths); \\
  float x[6] = {1, 2, 3}, y[8]; \\
  tilescout_tensor input = name##_input(0), output = name##_output(0); \\
  input.data = x, output.data = y; \\
  if (!session || name##_run(session, &input, &output)) return puts(name##_error()), 1; \\
  printf("%g ", y[3]); \\
  name##_free(session); }
int main(int count, char **paths) { SHOW(ts_m) SHOW(ts_2_b) return count - 3; }
"""


@pytest.mark.parametrize("target", ["cpu", "cpu:neondot"])
def test_two_models_live_in_one_program(tmp_path, target):
    compiler, emulator = "cc", []
    if target != "cpu":
        compiler, emulator = "aarch64-linux-gnu-gcc", [shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
        if host.architecture() == "aarch64" or not (emulator[0] and shutil.which(compiler)):
            pytest.skip("needs a cross compiler and an emulator for Arm")
    for name, scale in (("m", 1), ("2 b", 10)):
        write_folder(ts.compile(affine(scale), target), tmp_path, name)
    (tmp_path / "both.c").write_text(TWO_MODELS)
    both = program(tmp_path / "both.c", tmp_path, "m", "2_b", compiler=compiler)
    weights = tmp_path / "ts_m.weights", tmp_path / "ts_2_b.weights"
    assert run(*emulator, both, *weights).stdout == "6 60 "
    assert "does not hold this library's weights" in run(*emulator, both, *reversed(weights)).stdout
    if emulator:
        assert "this CPU lacks: asimddp" in run(*emulator, "-cpu", "cortex-a53", both, *weights).stdout


def test_names_stay_text(tmp_path):
    names = ['a"); */ #error ??/\\\n%n é', "x.y", "x/y"]
    proto = model("(float[n] a, float[n] b, float[n] c) => (float[n] y)", "y = Sum(a, b, c)")
    for each, name in zip(proto.graph.input, names, strict=True):
        each.name, each.type.tensor_type.shape.dim[0].dim_param = name, "n */"
    proto.graph.node[0].input[:], proto.graph.node[0].name = names, names[0]
    session = exported(ts.compile(proto, shapes={"n */": "1..4"}), tmp_path)
    assert [session.call("input", at, gives=Tensor).name for at in range(4)] == [*map(str.encode, names), None]
    assert session(*np.ones((3, 2), "f")).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match=re.escape(f"n */ is 2 in {names[0]}, but 1 in x.y")):
        session(np.ones(2, "f"), *np.ones((2, 1), "f"))


def test_what_cannot_run_is_refused(cli, tmp_path):
    compiled = ts.compile(affine(1))
    write_folder(compiled, tmp_path, "model")
    weights = tmp_path / "ts_model.weights"
    for damaged in (weights.read_bytes()[:-1] + b"\1", b""):
        weights.write_bytes(damaged)
        with pytest.raises(RuntimeError, match="is damaged"):
            Session(tmp_path, "model")
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(RuntimeError, match=re.escape(str(path))):
            Session(tmp_path, "model", weights=path)
    compiled._archive = dataclasses.replace(compiled._archive, features=("avx9000",))
    with pytest.raises(RuntimeError, match="this CPU lacks: avx9000"):
        exported(compiled, tmp_path, "future")
    for target in ("cuda:sm_90", "npu:wormhole"):
        done = cli("export", "matmul:m=8,n=8,k=8", "--format", "c", "--target", target, status=2)
        assert "A C library is for a CPU" in done.stderr


def test_an_export_loses_nothing(cli, tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def export(status=0):
        np.save(tmp_path / "b.npy", b := random.integers(0, 9, (8, 8)).astype("f"))
        arguments = "matmul:m=8,n=8,k=8,const_b=1", "--bind", "b=b.npy", "--format", "c", "-o", "out"
        return b, cli("export", *arguments, status=status).stderr

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "ts_kernel.h").write_text("mine")
    assert "is not from an export" in export(status=2)[1]
    (tmp_path / "out" / "ts_kernel.h").rename(tmp_path / "out" / "notes")
    export()
    b, before = export()[0], files()
    monkeypatch.setattr(toolchain, "THREAD_POOL", tmp_path / "absent.c")
    assert "C compiler" in export(status=2)[1]
    assert files() == before and before["notes"] == b"mine"
    np.testing.assert_array_equal(Session(tmp_path / "out", "kernel")(np.eye(8, dtype="f")), b)
