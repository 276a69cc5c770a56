"""CUDA GPUs: a compute capability, a number of multiprocessors, and their shared memory."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from tilescout.backends.target import Target
from tilescout.deploy import host
from tilescout.deploy.cuda import driver
from tilescout.errors import TargetError, suggest
from tilescout.ir.dtypes import TYPES

WARP = 32
REGISTERS_PER_MULTIPROCESSOR = 65536
MOST_REGISTERS = 255
# The driver keeps this much shared memory for each resident block.
_RESERVED_SHARED = 1024


@dataclass(frozen=True)
class Cuda(Target):
    kind = "cuda"

    name: str
    # The card's name. A target that is not this machine's GPU has the figures of a typical card.
    device: str
    # 90 for sm_90.
    capability: int
    multiprocessors: int
    # The most that one block can ask for.
    shared_bytes: int
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    l2_bytes: int
    # The highest clock, and the memory's bandwidth.
    hertz: float
    bytes_per_second: float
    present: bool = False
    threads: int = 1

    @property
    def architecture(self) -> str:
        """As nvcc spells it. Hopper's own instructions, wgmma among them, need the suffix."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def identity(self) -> dict[str, Any]:
        # The chip and not the card: an H100 and an H200 differ only in their memory, and share their schedules.
        chip = f"sm_{self.capability} with {self.multiprocessors} multiprocessors"
        return {"kind": self.kind, "device": chip, "features": [f"sm_{self.capability}"], "threads": self.threads}

    @property
    def runnable(self) -> bool:
        return self.present

    @property
    def portable_shared_bytes(self) -> int:
        """What a default may take. An architecture that is asked for by name stands for the later GPUs too."""
        if self.name == "cuda" or self.architecture.endswith("a"):
            return self.shared_bytes
        later = (each.shared_bytes for each in TYPICAL.values() if each.capability > self.capability)
        return min([self.shared_bytes, *later])

    def peak_flops(self, dtype: str) -> float:
        """float32 on the ordinary cores, and the other types on tensor cores, at the highest clock."""
        if dtype == "float32":
            per_cycle = 128 if self.capability <= 80 else 256
        else:
            per_cycle = {80: 2048, 90: 4096, 100: 8192}.get(self.capability, 1024) * (
                2 if TYPES[dtype].bits == 8 else 1
            )
        return per_cycle * self.multiprocessors * self.hertz

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks fit on one multiprocessor, given each thread's registers: 0 if the block cannot launch."""
        if threads > 1024 or registers > MOST_REGISTERS or shared_bytes > self.shared_bytes:
            return 0
        warps = -(-threads // WARP)
        # Registers are handed out 8 to a thread, from the four quarters of the multiprocessor.
        warps_by_registers = REGISTERS_PER_MULTIPROCESSOR // 4 // (WARP * -(-max(registers, 1) // 8) * 8) * 4
        return min(
            32,
            min(self.threads_per_multiprocessor // WARP, warps_by_registers) // warps,
            self.shared_per_multiprocessor // max(1, shared_bytes + _RESERVED_SHARED * (self.capability >= 80)),
        )

    def tvm_target(self) -> Any:
        from tvm.target import Target as TvmTarget

        limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10, "thread_warp_size": WARP}
        return TvmTarget({"kind": "cuda", "arch": self.architecture, **limits}, host="llvm")

    def describe(self) -> dict[str, Any]:
        sizes = ("multiprocessors", "shared_bytes", "threads_per_multiprocessor", "l2_bytes")
        return {"device": self.device, "architecture": self.architecture} | {
            each: getattr(self, each) for each in sizes
        }


TYPICAL = {
    each.name.removeprefix("cuda:"): each
    for each in (
        Cuda("cuda:sm_75", "like a T4", 75, 40, 64 << 10, 64 << 10, 1024, 4 << 20, 1.59e9, 320e9),
        Cuda("cuda:sm_80", "like an A100", 80, 108, 163 << 10, 164 << 10, 2048, 40 << 20, 1.41e9, 2039e9),
        Cuda("cuda:sm_86", "like an A10", 86, 72, 99 << 10, 100 << 10, 1536, 6 << 20, 1.7e9, 600e9),
        Cuda("cuda:sm_89", "like an L40S", 89, 142, 99 << 10, 100 << 10, 1536, 96 << 20, 2.52e9, 864e9),
        Cuda("cuda:sm_90", "like an H100", 90, 132, 227 << 10, 228 << 10, 2048, 50 << 20, 1.98e9, 3350e9),
        Cuda("cuda:sm_100", "like a B200", 100, 148, 227 << 10, 228 << 10, 2048, 126 << 20, 1.97e9, 8000e9),
        Cuda("cuda:sm_120", "like an RTX 5090", 120, 170, 99 << 10, 100 << 10, 1536, 96 << 20, 2.41e9, 1792e9),
    )
}


def names() -> list[str]:
    return ["cuda", *(each.name for each in TYPICAL.values())]


def resolve(variant: str, threads: int | None) -> Cuda:
    """`threads` counts CPU threads, so it is checked and has no effect."""
    host.thread_count(threads)
    typical = TYPICAL.get(variant.lower().replace("sm_90a", "sm_90"))
    if variant and typical is None:
        raise TargetError(f"There is no target cuda:{variant[:40]}. {suggest(f'cuda:{variant}', names())}")
    try:
        local = _this_machine()
    except (TargetError, driver.DriverError) as reason:
        if typical is None:
            raise TargetError(f"{reason} To generate and compile kernels without one, use cuda:sm_90.") from None
        return typical
    if typical is None:
        return local
    return dataclasses.replace(local, name=typical.name) if local.capability == typical.capability else typical


def name_for(tvm_target: Any) -> str:
    """This machine's GPU if it has the architecture, which need not be one of the typical ones."""
    architecture = str(tvm_target.attrs.get("arch", "")).removesuffix("a")
    with contextlib.suppress(TargetError, driver.DriverError):
        if architecture == f"sm_{_this_machine().capability}":
            return "cuda"
    return f"cuda:{architecture}" if architecture else "cuda"


def _this_machine() -> Cuda:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""
    device = driver.device(0)
    facts = device.facts
    sizes = {each.name: facts[each.name] for each in dataclasses.fields(Cuda) if each.name in facts}
    # The memory moves data on both edges of its clock.
    speeds = {
        "hertz": 1e3 * facts["kilohertz"],
        "bytes_per_second": 250 * facts["memory_kilohertz"] * facts["memory_bits"],
    }
    return Cuda("cuda", device.name, device.capability, present=True, **sizes, **speeds)
