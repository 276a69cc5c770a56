"""Compile CUDA with NVRTC, which the extra `cuda` installs from PyPI, for machines without the toolkit."""

from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from tilescout.deploy.cuda import launch_plan
from tilescout.errors import BuildError, TargetError

_OLDEST = 13
_INSTALL = 'Install the extra: pip install "tilescout[cuda]".'
# TVM's source includes these two for a few names. Declaring those in cuda_nvrtc.h saves installing libcu++.
_HEADERS = {b"cuda/std/cstdint": Path(__file__).with_suffix(".h").read_bytes(), b"cuda/std/type_traits": b""}


def available() -> bool:
    """PyTorch installs the bindings too, so they do not show that a recent library and the headers are there."""
    try:
        _, major, _ = nvrtc.nvrtcVersion()
    except RuntimeError:
        return False
    return major >= _OLDEST and find_nvidia_header_directory("cudart") is not None


def compile_source(source: str, architecture: str, with_ptx: bool) -> tuple[bytes, str]:
    """The code, and ptxas's report."""
    # Code from the driver's cache would come without the report.
    options = [f"-arch={architecture}", "-w", "--ptxas-options=-v", "--no-cache", "--device-int128"]
    options.append(f"-I{find_nvidia_header_directory('cudart')}")
    status, program = nvrtc.nvrtcCreateProgram(
        source.encode(), b"kernel.cu", len(_HEADERS), [*_HEADERS.values()], [*_HEADERS]
    )
    _require_success(status)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])
        report = _read(program, "ProgramLog").decode(errors="replace").strip("\0\n")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise BuildError(f"NVRTC could not compile the kernel: {report[:800]}")
        _require_success(status, report)
        return launch_plan.IMAGE_SEPARATOR.join(
            _read(program, each) for each in ["CUBIN", "PTX"][: 1 + with_ptx]
        ), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, part: str) -> bytes:
    status, size = getattr(nvrtc, f"nvrtcGet{part}Size")(program)
    _require_success(status)
    _require_success(*getattr(nvrtc, f"nvrtcGet{part}")(program, buffer := bytearray(size)))
    return bytes(buffer)


def _require_success(status: Any, report: str = "") -> None:
    """Any failure but a compilation's is the machine's, such as an NVRTC that is too old for the GPU."""
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise TargetError(f"NVRTC cannot run here ({status.name}). {report[:300]} {_INSTALL}")
