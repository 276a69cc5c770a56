"""From TensorIR to a shared library: TVM's lowering, then the system's C compiler as the linker."""

import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline
from tvm_ffi import libinfo

from tilescout.backends.cpu import llvm_faults
from tilescout.backends.cpu.bfloat16_casts import with_kept_roundings, with_roundings_on_bits
from tilescout.backends.cpu.vector_maths import with_vector_maths
from tilescout.deploy import host
from tilescout.deploy.cpu import glibc
from tilescout.errors import TargetError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.float8_loads import with_exact_widening
from tilescout.schedules.cpu.writer import FLAT

THREAD_POOL = Path(__file__).with_name("thread_pool.c")
_CONVENTION = ["tirx.MakePackedAPI", "tirx.BF16StorageLegalize", "tirx.FP8StorageLegalize"]


def _flat_pipeline() -> tuple[Any, Any, Any]:
    """Only the calling convention: a Writer's function is already flat and vectorised."""
    passes = [tirx.transform.MakePackedAPI(), tirx.transform.BF16StorageLegalize()]
    finish = compilation_pipeline.finalize_host_passes, compilation_pipeline.finalize_device_passes
    return tvm.transform.Sequential(passes), *finish


tirx.register_tir_pipeline(FLAT, _flat_pipeline)


def build_for_cpu(module: Any, target: Any) -> Any:
    """Compile an IRModule with LLVM."""
    if all(FLAT in function.attrs for function in module.functions.values()):
        return llvm_faults.build(module, target, FLAT)
    relaxed = tvm.IRModule({name: _adapted(each) for name, each in module.functions.items()})
    return llvm_faults.build(relaxed, target)


def object_code(built: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        built.write_to_file(str(code := Path(folder, "kernel.o")))
        return code.read_bytes()


def link(built: Any, architecture: str, extra: Sequence[Path] = ()) -> bytes:
    """A compiled module or its object code, with any extra sources or objects, as the bytes of a shared library."""
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        code.write_bytes(built if isinstance(built, bytes) else object_code(built))
        if b"__TVMBackendParallelLaunch" in code.read_bytes():
            extra = [*extra, pool := Path(folder, "thread_pool.o")]
            pool.write_bytes(_thread_pool(architecture))
        # The runtime's symbols are found when the library is loaded.
        undefined = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        run_compiler(architecture, "-shared", *undefined, "-o", library, code, *extra, "-lm")
        return glibc.portable(library.read_bytes())


def compile_object(source: str, architecture: str) -> bytes:
    return compile_c(source, architecture, "-c")


def compile_c(source: str, architecture: str, mode: str) -> bytes:
    """C source, which may include the headers of TVM's FFI. `mode` is the compiler's: "-c", "-S" or "-shared"."""
    headers = (f"-I{each}" for each in (libinfo.find_include_path(), libinfo.find_dlpack_include_path()))
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        text, code = Path(folder, "source.c"), Path(folder, "result")
        text.write_text(source)
        run_compiler(architecture, *headers, mode, "-o", code, text)
        return code.read_bytes()


@functools.cache
def _thread_pool(architecture: str) -> bytes:
    return compile_object(THREAD_POOL.read_text(), architecture)


def run_compiler(architecture: str, *arguments: str | Path) -> None:
    command = [*c_compiler(architecture), "-fPIC", "-O2", "-pthread", *arguments]
    # No schedule can cause a failure here, since a kernel's own symbols are resolved only when it is loaded.
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise TargetError(f"The C compiler {command[0]} cannot be run: {error.strerror}. Mend it, or set CC.") from None
    if done.returncode:
        ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
        cause = done.stderr.strip()[-500:] or ending
        raise TargetError(f"The C compiler {command[0]} cannot link a shared library: {cause}\nMend it, or set CC.")


def c_compiler(architecture: str) -> list[str]:
    if architecture != host.architecture():
        name = f"{architecture}-linux-gnu-gcc"
        if shutil.which(name) is None:
            raise TargetError(f"Linking for {architecture} needs the cross compiler {name}. Install it.")
        return [name]
    for command in filter(None, (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"])):
        if shutil.which(command[0]):
            return command
    raise TargetError("No C compiler was found to link kernels with. Install gcc or clang, or set CC.")


def flattened(function: Any, target: Any) -> Any:
    """A function as flat loops with explicit vectors, like those that a Writer gives."""
    if FLAT in function.attrs:
        return function
    module = tvm.IRModule({"main": _adapted(function).with_attr("global_symbol", "main")})
    with tvm.transform.PassContext(config=tvm.transform.PassContext.current().config, disabled_pass=_CONVENTION):
        module = tirx.get_tir_pipeline("default")[0](tirx.transform.BindTarget(target.with_host(target))(module))
    return with_roundings_on_bits(module["main"])


def _adapted(function: Any) -> Any:
    return _any_alignment(with_vector_maths(with_kept_roundings(with_exact_widening(function))))


def _any_alignment(function: Any) -> Any:
    """Drop TVM's assumption that parameters are aligned to 64 bytes, which many NumPy arrays are not."""
    relaxed = {}
    for parameter in filter(tirx.is_buffer_var, function.params):
        form = parameter.ty
        dtype = str(form.dtype.dtype)
        alignment = numpy_type(dtype).itemsize
        relaxed[parameter] = tirx.decl_buffer(
            form.shape, dtype, parameter.name, data_alignment=alignment, layout=form.layout
        )
    return tvm_ffi.structural_map(function, [(tvm.ir.Var, lambda variable: relaxed.get(variable, variable))])
