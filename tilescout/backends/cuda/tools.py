"""Run kernels once under NVIDIA's profiler or its sanitizer."""

import csv
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilescout.deploy.artifact import Artifact
from tilescout.deploy.kernel import Kernel
from tilescout.errors import TargetError
from tilescout.ops import Workload

_LIMIT_SECONDS = 600
# The program that they watch. It keeps PyTorch out, whose import is slow under either tool.
_START = f"import sys; sys.modules['torch'] = None; from {__name__} import run_once; run_once(sys.argv[1])"
_COUNTERS = {
    "nanoseconds": "gpu__time_duration.sum",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "shared_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "load_coalescing_percent": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    "store_coalescing_percent": "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
    "tensor_core_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "dram_percent": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "achieved_occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
Run = tuple[Workload, Artifact]


def profile(run: Run, kernels: Sequence[str]) -> dict[str, Any]:
    """Nsight Compute's counters for the longest of these kernels. The GPU's clocks are left as they are."""
    options = ["--csv", "--page=raw", "--print-units=base", "--clock-control=none"]
    done = _watch("ncu", [*options, f"--metrics={','.join(_COUNTERS.values())}"], [run])
    if "ERR_NVGPUCTRPERM" in done.stdout:
        raise TargetError("This user may not read the GPU's counters. Run as root, or have an administrator allow it.")
    table = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    launches = [_counters(row) for row in table if row.get("Kernel Name") in kernels]
    if done.returncode or not launches:
        raise TargetError(f"Nsight Compute could not profile the kernel: {done.stdout.strip()[-400:]}")
    return max(launches, key=lambda each: each.get("nanoseconds", 0))


def sanitize(runs: Sequence[Run], tool: str) -> str | None:
    """What compute-sanitizer's "memcheck" or "racecheck" objects to, if anything."""
    done = _watch("compute-sanitizer", [f"--tool={tool}", "--error-exitcode=1", "--print-limit=8"], runs)
    return done.stdout.strip() if done.returncode or "SUMMARY: 0 " not in done.stdout else None


def _counters(row: dict[str, str]) -> dict[str, Any]:
    cells = {name: row.get(metric, "").replace(",", "") for name, metric in _COUNTERS.items()}
    counters: dict[str, Any] = {name: float(cell) for name, cell in cells.items() if cell[:1].isdigit()}
    # cp.async and TMA move whole chunks, and the profiler counts neither as a load or a store.
    return counters | {name: "no plain accesses" for name in counters if "coalescing" in name and not counters[name]}


def _watch(tool: str, options: list[str], runs: Sequence[Run]) -> subprocess.CompletedProcess[str]:
    from tilescout.backends.cuda.toolchain import find_tool

    if (path := find_tool(tool)) is None:
        raise TargetError(f"{tool} was not found. It comes with the CUDA toolkit: put it on PATH.")
    with tempfile.NamedTemporaryFile(prefix="tilescout-") as file:
        Path(file.name).write_bytes(pickle.dumps(list(runs)))
        command = [path, *options, sys.executable, "-c", _START, file.name]
        try:
            return subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=_LIMIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise TargetError(f"{tool} did not finish in {_LIMIT_SECONDS} s. Use a smaller workload.") from None


def run_once(path: str) -> None:
    for work, artifact in pickle.loads(Path(path).read_bytes()):
        Kernel.create(artifact, {})(**work.sample_inputs())
