"""The registry of backends: one for each kind of target. Nothing else chooses code by a target's kind."""

import sys
from collections.abc import Mapping
from typing import Any

from tilescout.backends.backend import Backend
from tilescout.backends.cpu.backend import CpuBackend
from tilescout.backends.cuda.backend import CudaBackend
from tilescout.backends.npu.backend import NpuBackend
from tilescout.backends.target import Target
from tilescout.errors import TargetError, suggest

BACKENDS: dict[str, Backend[Any]] = {
    "cpu": CpuBackend(),
    "cuda": CudaBackend(),
    "npu": NpuBackend(),
}


def backend_of(target: str | Target) -> Backend[Any]:
    target = from_tvm(target)[0]
    kind = target.kind if isinstance(target, Target) else str(target).strip().partition(":")[0].lower()
    if kind not in BACKENDS:
        raise TargetError(f"There is no target {str(target)[:80]!r}. {suggest(target, names())}")
    return BACKENDS[kind]


def resolve(
    target: str | Target = "cpu", threads: int | None = None, *, changes: Mapping[str, Any] | None = None
) -> Target:
    """Read a target's name, and give the machine that it stands for.

    Parameters
    ----------
    target : str, Target or tvm.target.Target
        `kind` or `kind:variant`, such as "cpu", "cpu:avx2", "cuda:sm_90" or "npu:wormhole". `list_targets` names them.
    threads : int, optional
        How many CPU threads a kernel uses. By default, every CPU that the process may use.
    changes : dict, optional
        For an NPU, other values for keys of its description, as in {"l1.bytes": 2**20, "dram.gb_per_s": 400}.
        A name can hold them too: "npu:wormhole,l1.bytes=1048576,dram.gb_per_s=400".
    """
    if changes is not None:
        return resolve(target, threads).changed(changes)
    target, threads = from_tvm(target, threads)
    if not isinstance(target, Target):
        return backend_of(target).resolve(str(target).strip().partition(":")[2], threads)
    if threads not in (None, target.threads):
        raise TargetError(f"threads={threads} contradicts the target, which has {target.threads}. Leave it out.")
    return target


def from_tvm(target: Any, threads: int | None = None) -> tuple[str | Target, int | None]:
    """A `tvm.target.Target` as a name and a thread count. Any other target is left as it is."""
    # Only a process that has loaded TVM can have made one.
    if "tvm.target" not in sys.modules or type(target) is not sys.modules["tvm.target"].Target:
        return target, threads
    name = next(filter(None, (backend.name_for(target) for backend in BACKENDS.values())), None)
    if name is None:
        raise TargetError(f"tilescout has no backend for TVM's target {target.kind.name}. Use llvm or cuda.")
    cores = int(target.attrs.get("num-cores", 0))
    if cores > 0 and threads not in (None, cores):
        raise TargetError(f"threads={threads} contradicts the target, which has num-cores {cores}. Leave it out.")
    return name, cores if cores > 0 else threads


def names() -> list[str]:
    return [name for backend in BACKENDS.values() for name in backend.names()]


def host_of(target: Target) -> Target:
    """Where a model's other layers run: on the target itself, unless it is an accelerator for some kernels only."""
    host = backend_of(target).host
    return resolve(host) if host else target
