"""A written CUDA program as a module that stock TVM compiles.

TVM's host code has no im2col tensor maps and no workspaces that last between calls. So `main` calls launcher.c instead,
which the module carries as assembly, with the kernels' code inside.
"""

import zlib
from typing import Any

import tvm
from tvm import tirx

from tilescout.backends.cpu.toolchain import compile_c
from tilescout.backends.cuda.objects import launcher_source
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact


def standalone(artifact: Artifact, driver: str = "libcuda.so.1") -> Any:
    """`main` takes each operand in the form that the kernels read."""
    name = f"tilescout_{zlib.crc32(artifact.library):08x}"
    assembly = compile_c(launcher_source({name: artifact}, driver), host.architecture(), "-S").decode()
    escaped = assembly.replace("\\", r"\5C").replace('"', r"\22")
    # LLVM's JIT refuses a module whose assembly exports a symbol.
    llvm = "\n".join(f'module asm "{line}"' for line in escaped.splitlines() if not line.lstrip().startswith(".glob"))
    parameters = [tirx.decl_buffer(each.shape, each.dtype, each.name, layout=None) for each in artifact.main_parameters]
    call = tirx.Evaluate(tirx.call_cpacked(f"__tvm_ffi_{name}", *parameters))
    body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(llvm), call)
    return tvm.IRModule({"main": tirx.PrimFunc(parameters, body).with_attr("global_symbol", "main")})
