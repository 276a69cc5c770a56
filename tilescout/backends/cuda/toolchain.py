"""From TensorIR to a GPU's code: TVM writes the CUDA, and nvcc or NVRTC compiles it."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tilescout.backends.cuda.lowering import lower
from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda.launch_plan import LaunchPlan
from tilescout.errors import BuildError
from tilescout.intrinsics.ptx.legacy import before_sm_80
from tilescout.ops import Workload
from tilescout.schedules.cuda.common.writer import PLAN

_FIGURES = {
    "registers": r"Used (\d+) registers",
    "spill_bytes": r"(\d+) bytes spill stores",
    "static": r"(\d+) bytes smem",
}
# Takes the source, the architecture and whether to keep the PTX. Gives the code and ptxas's report.
Compiler = Callable[[str, str, bool], tuple[bytes, str]]
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.Lock()


def generate(module: Any, work: Workload | None, target: Cuda) -> tuple[str, LaunchPlan]:
    """A module's CUDA source, and how to launch it. Without a workload, each function's arrays are named by number."""
    tvm_target = target.tvm_target()
    if module.attrs is not None and PLAN in module.attrs:
        plan = LaunchPlan.from_text(module.attrs[PLAN])
        # A writer's functions are flat already, and TVM's simplifier would take longer than nvcc.
        kernels = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(tvm_target)(module))
    else:
        names: dict[str, tuple[str, ...]] = (
            {f"prepare_{each.name}": (each.name, f"{each.name}_prepared") for each in work.inputs} if work else {}
        )
        if work:
            present = {variable.name_hint for variable in module.functions}
            main = [each.name + "_prepared" * (f"prepare_{each.name}" in present) for each in work.inputs]
            names["main"] = (*main, *(each.name for each in work.outputs))
        kernels, plan = lower(module, tvm_target, names)
    source = _source_of(kernels, tvm_target)
    return source if target.capability >= 80 else before_sm_80(source), plan


def _source_of(kernels: Any, target: Any) -> str:
    """Generate the CUDA source only. Where there is a GPU, TVM also compiles it unless told not to."""
    with _environment_lock:
        added = _SOURCE_ONLY not in os.environ
        os.putenv(_SOURCE_ONLY, "1")
        try:
            return tvm.get_global_func("target.build.cuda")(kernels, target).inspect_source("cuda")
        finally:
            os.unsetenv(_SOURCE_ONLY) if added else os.putenv(_SOURCE_ONLY, os.environ[_SOURCE_ONLY])


@functools.cache
def find_tool(name: str) -> str | None:
    """One of the CUDA toolkit's programs."""
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(f"{home}/bin" for home in homes))


def find_compiler() -> Compiler | None:
    """nvcc, or else NVRTC."""
    if nvcc := find_tool("nvcc"):
        return functools.partial(_run_nvcc, nvcc)
    try:
        from tilescout.backends.cuda import nvrtc
    except ImportError:
        return None
    return nvrtc.compile_source if nvrtc.available() else None


def compile_source(compiler: Compiler, source: str, target: Cuda) -> tuple[bytes, dict[str, dict[str, int]]]:
    """The code, and each kernel's registers, spilled bytes and static shared memory."""
    # With the PTX beside it, code that is not tied to one architecture also runs on later ones.
    image, report = compiler(source, target.architecture, not target.architecture.endswith("a"))
    return image, _usage(report)


def _run_nvcc(nvcc: str, source: str, architecture: str, with_ptx: bool) -> tuple[bytes, str]:
    virtual = architecture.replace("sm_", "compute_")
    code = f"[{architecture},{virtual}]" if with_ptx else architecture
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        text, image = Path(folder, "kernel.cu"), Path(folder, "kernel.fatbin")
        text.write_text(source)
        command = [
            nvcc,
            "-fatbin",
            f"-gencode=arch={virtual},code={code}",
            "-w",
            "-Xptxas=-v",
            "-o",
            str(image),
            str(text),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | {"TMPDIR": folder})
        if done.returncode:
            raise BuildError(f"nvcc could not compile the kernel: {(done.stdout + done.stderr).strip()[:800]}")
        return image.read_bytes(), done.stdout + done.stderr


def _usage(report: str) -> dict[str, dict[str, int]]:
    usage = {}
    for section in report.split("Compiling entry function '")[1:]:
        found = {figure: re.search(pattern, section) for figure, pattern in _FIGURES.items()}
        name = section.partition("'")[0]
        usage[name] = {figure: int(match[1]) if match else 0 for figure, match in found.items()}
        # ptxas says so when it has had to give up overlapping wgmma, or resizing register files.
        usage[name]["serialised"] = len(re.findall(rf"Performance Loss.*'{name}'|'setmaxnreg' ignored", report))
    return usage
