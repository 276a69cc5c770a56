"""An NPU as data: a grid of cores, each with a matmul unit, an L1 and an accumulator, that share DRAM and a NoC."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tilescout.backends.cpu import target
from tilescout.backends.npu import changes, keys
from tilescout.backends.npu.keys import Unit, choice_key, key, optional_key, system_key
from tilescout.backends.target import Target
from tilescout.deploy import host
from tilescout.errors import ScheduleError, TargetError, suggest
from tilescout.tables import read_text

_SHIPPED = {"": "generic"} | {
    name: name for name in ("wormhole", "blackhole", "blackhole_p100", "ascend910", "gemmini")
}
# Tenstorrent's machines of several Wormholes (tenstorrent/tt-metal, its report on Ethernet). An n300's chips have two
# links, of which dispatch keeps one, and a T3000 is four such cards. A Galaxy's inner chips use all of their 16.
_BOXES: dict[str, dict[str, Any]] = {
    "n300": {"chips.count": 2},
    "t3000": {"chips.count": 8, "chips.topology": "mesh"},
    "galaxy": {"chips.count": 32, "chips.topology": "mesh", "chips.links": 4},
}
_SHIPPED |= dict.fromkeys(_BOXES, "wormhole")
# Ascend's description has gained its buffers since release 0.1, and logs know it by the digest that it had then.
_LOGGED_AS = {"224f20e9e9735e0b": "44691b4e1925a8f0"}
MOST_CHIPS = 256
# A core's memories, and what sentences call them. Each has the key NAME.bytes.
MEMORIES = {
    "l1": "L1",
    "l0a": "L0A",
    "l0b": "L0B",
    "accumulator": "the accumulator",
    "unified_buffer": "the unified buffer",
}


@dataclass(frozen=True, kw_only=True)
class Npu(Target):
    """Each field is a key of the TOML description. docs/npu.md says what they mean."""

    kind = "npu"
    modelled = True

    name: str
    # The host runs the model on one thread, and modelled times do not depend on it.
    threads: int = 1
    source: str = dataclasses.field(default="", repr=False, compare=False)
    device: str = "NPU"
    assumed: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()
    # The unit's shape and speed for each type that it takes.
    units: tuple[Unit, ...]
    # Cycles a call in the reduced-precision modes that measurements name.
    modes: tuple[tuple[str, float], ...] = ()

    clock_mhz: float = key("clock_mhz")
    launch_cycles: float = key("launch_cycles", 0.0, lowest=0)
    kernel_start_cycles: float = optional_key("kernel_start_cycles", 0.0, lowest=0)
    rows: int = key("grid.rows", highest=1024)
    columns: int = key("grid.columns", highest=1024)
    unit_efficiency: float = key("unit.efficiency", 1.0, highest=1)
    l1_bytes: int = key("l1.bytes")
    l1_bytes_per_cycle: float = key("l1.bytes_per_cycle", float("inf"))
    l1_contention: float = key("l1.contention", 0.0, lowest=0, highest=1)
    l0a_bytes: int = optional_key("l0a.bytes", 0, lowest=0)
    l0a_bytes_per_cycle: float = optional_key("l0a.bytes_per_cycle", float("inf"))
    l0b_bytes: int = optional_key("l0b.bytes", 0, lowest=0)
    l0b_bytes_per_cycle: float = optional_key("l0b.bytes_per_cycle", float("inf"))
    unified_buffer_bytes: int = optional_key("unified_buffer.bytes", 0, lowest=0)
    accumulator_bytes: int = key("accumulator.bytes")
    accumulator_bytes_per_cycle: float = key("accumulator.bytes_per_cycle", float("inf"))
    measured_sum_bytes: int = key("accumulator.measured_sum_bytes", 4, highest=4)
    vector_lanes: int = key("vector.lanes", 32)
    function_cycles: float = key("vector.function_cycles", 4.0)
    fast_exp_cycles: float = optional_key("vector.fast_exp_cycles", 0.0, lowest=0, identifies=False)
    pass_cycles: float = optional_key("vector.pass_cycles", 0.0, lowest=0)
    dram_gb_per_s: float = key("dram.gb_per_s")
    read_efficiency: float = key("dram.read_efficiency", 1.0, highest=1)
    write_efficiency: float = key("dram.write_efficiency", 1.0, highest=1)
    dram_latency_cycles: float = key("dram.latency_cycles", 0.0, lowest=0)
    noc_bytes_per_cycle: float = key("noc.bytes_per_cycle")
    hop_cycles: float = key("noc.hop_cycles", 0.0, lowest=0)
    request_cycles: float = key("noc.request_cycles", 0.0, lowest=0)
    congestion: float = optional_key("noc.congestion", 0.0, lowest=0)
    gather_request_share: float = optional_key("gather.request_share", 0.25, highest=1)
    gather_handshake_cycles: float = optional_key("gather.handshake_cycles", 0.0, lowest=0)
    tilize_efficiency: float = optional_key("gather.tilize_efficiency", 1.0, highest=1)
    # Programs sum in 32 bits. `validate` times kernels that were measured with narrower sums.
    sum_bytes: int = 4

    # Several chips and their links. docs/npu-chips.md says what they mean. The defaults are Wormhole's.
    chips: int = system_key("chips.count", 1, lowest=1, highest=MOST_CHIPS)
    topology: str = choice_key("chips.topology", "line", "ring", "mesh")
    mesh_rows: int = system_key("chips.rows", 0, highest=MOST_CHIPS)
    links: int = system_key("chips.links", 1, lowest=1, highest=1024)
    link_gb_per_s: float = system_key("chips.link_gb_per_s", 12.5, lowest=1e-6)
    hop_ns: float = system_key("chips.hop_ns", 711.0)
    mesh_routing_ns: float = system_key("chips.mesh_routing_ns", 163.0)
    payload_share: float = system_key("chips.payload_share", 0.96, lowest=1e-6, highest=1)
    ring_efficiency: float = system_key("chips.ring_efficiency", 0.8725, lowest=1e-6, highest=1)
    copy_share: float = system_key("chips.copy_share", 0.5192, lowest=1e-6)
    add_share: float = system_key("chips.add_share", 2.594, lowest=1e-6)
    handshake_cycles: float = system_key("chips.handshake_cycles", 1754.0)
    skew_cycles: float = system_key("chips.skew_cycles", 481.3)

    # The rest matter only to whole models and sweeps. docs/npu-models.md says what they mean, and cites the defaults.
    dram_bytes: int = system_key("dram.bytes", 2**49, lowest=1)
    host_gflops: float = system_key("host.gflops", 500.0, lowest=1e-6)
    host_gb_per_s: float = system_key("host.gb_per_s", 50.0, lowest=1e-6)
    host_link_gb_per_s: float = system_key("host.link_gb_per_s", 31.5, lowest=1e-6)
    host_link_latency_us: float = system_key("host.link_latency_us", 2.0)
    dispatch_mode: str = choice_key("dispatch.mode", "traced", "fast", "slow")
    command_queues: int = system_key("dispatch.queues", 1, lowest=1, highest=2)
    queue_depth: int = system_key("dispatch.queue_depth", 64, lowest=1)
    cached_programs: int = system_key("dispatch.cached_programs", 100_000)
    compile_ms: float = system_key("dispatch.compile_ms", 500.0)
    call_us: float = system_key("dispatch.call_us", 10.0)
    program_us: float = system_key("dispatch.program_us", 0.0)
    program_us_per_kib: float = system_key("dispatch.us_per_kib", 0.0)
    kernel_bytes: int = system_key("dispatch.kernel_bytes", 8192)
    gap_us: float = system_key("dispatch.gap_us", 0.0)
    mac_pj: float = system_key("energy.mac_pj", 0.59)
    narrow_mac_pj: float = system_key("energy.narrow_mac_pj", 0.1)
    vector_pj: float = system_key("energy.vector_pj", 0.85)
    accumulator_pj_per_byte: float = system_key("energy.accumulator_pj_per_byte", 1.06)
    l1_pj_per_byte: float = system_key("energy.l1_pj_per_byte", 1.75)
    noc_pj_per_byte: float = system_key("energy.noc_pj_per_byte", 1.75)
    dram_pj_per_byte: float = system_key("energy.dram_pj_per_byte", 44.0)
    static_w_per_mm2: float = system_key("energy.static_w_per_mm2", 0.0)
    mac_um2: float = system_key("area.mac_um2", 263.0)
    lane_um2: float = system_key("area.lane_um2", 3240.0)
    sram_mm2_per_mib: float = system_key("area.sram_mm2_per_mib", 2.37)
    core_mm2: float = system_key("area.core_mm2", 0.46)
    dram_mm2_per_gb_per_s: float = system_key("area.dram_mm2_per_gb_per_s", 0.04)

    @property
    def cores(self) -> int:
        return self.rows * self.columns

    @cached_property
    def chip(self) -> "Npu":
        """One of its chips, which shares the tuning records of a machine that has no other."""
        return dataclasses.replace(self, chips=1, mesh_rows=0) if self.chips > 1 else self

    @cached_property
    def chip_grid(self) -> tuple[int, int]:
        """The rows and columns of chips. A line or a ring is one row, and a mesh by default is the squarest."""
        squarest = max(rows for rows in range(1, math.isqrt(self.chips) + 1) if self.chips % rows == 0)
        rows = (self.mesh_rows or squarest) if self.topology == "mesh" else 1
        return rows, self.chips // rows

    @property
    def hop_seconds(self) -> float:
        return 1e-9 * (self.hop_ns + self.mesh_routing_ns * (min(self.chip_grid) > 1))

    @property
    def types(self) -> tuple[str, ...]:
        return tuple(unit.dtype for unit in self.units)

    @property
    def dram_bytes_per_cycle(self) -> float:
        return 1000 * self.dram_gb_per_s / self.clock_mhz

    @property
    def own_read_efficiency(self) -> float:
        """When each core reads for itself, the data crosses the whole grid, and waits for its links on the way."""
        if not self.congestion:
            return self.read_efficiency
        links = (self.rows + self.columns) * self.noc_bytes_per_cycle
        return 1 / (1 + self.congestion * self.dram_bytes_per_cycle / links)

    def vector_cycles(self, operations: Any, functions: Any = 0) -> Any:
        return (operations + functions * self.function_cycles) / self.vector_lanes

    def seconds(self, cycles: float) -> float:
        return cycles / (self.clock_mhz * 1e6)

    def unit(self, dtype: str) -> Unit:
        if dtype not in self.types:
            raise ScheduleError(f"the unit of {self.name} lacks {dtype}. Set dtype to one of: {', '.join(self.types)}.")
        return self.units[self.types.index(dtype)]

    def require_room(self, memory: str, needed: int) -> None:
        available = getattr(self, f"{memory}_bytes")
        if needed > available:
            raise ScheduleError(
                f"The schedule overflows {MEMORIES[memory]}: it needs {needed} bytes "
                f"on each core, and {available} are available. Use smaller blocks, fewer buffers or operands in DRAM."
            )

    def changed(self, edits: Mapping[str, Any]) -> "Npu":
        if not (edits := changes.checked(edits)):
            return self
        base, earlier = changes.split(self.name.partition(":")[2])
        source, label = changes.apply(self.source, edits), f"In the changes to {f'npu:{base}'.rstrip(':')}"
        fields = keys.read(source, Path(base), Npu, label)
        edits = earlier | edits
        # A figure that the user sets is neither a guess nor a fit.
        for mark in ("assumed", "fitted"):
            fields[mark] = tuple(each for each in fields[mark] if each not in edits)
        return Npu(name=changes.spell(base, edits), source=source, **fields)

    @cached_property
    def identity(self) -> dict[str, Any]:
        # Any edit to a figure makes a new machine, whose records are its own.
        figures = keys.identifying(self)
        if self.chips > 1:
            fields = keys.keyed(self)
            figures += [getattr(self, fields[name].name) for name in fields if name.startswith("chips.")]
        digest = hashlib.sha256(repr((self.units, figures)).encode()).hexdigest()[:16]
        features = [_LOGGED_AS.get(digest, digest)]
        return {"kind": self.kind, "device": self.device, "features": features, "threads": self.threads}

    @property
    def runnable(self) -> bool:
        return True

    def tvm_target(self) -> Any:
        return target.resolve("", 1).tvm_target()

    def describe(self) -> dict[str, Any]:
        first = self.units[0]
        return {
            "device": self.device,
            "grid": f"{self.rows}x{self.columns}",
            "unit": f"{first.m}x{first.n}x{first.k}",
            "dataflow": first.dataflow,
            "types": list(self.types),
            "l1_bytes": self.l1_bytes,
            "accumulator_bytes": self.accumulator_bytes,
            "dram_gb_per_s": self.dram_gb_per_s,
            "clock_mhz": self.clock_mhz,
            **({"chips": self.chips, "topology": self.topology} if self.chips > 1 else {}),
            "assumed": list(self.assumed),
            "fitted": list(self.fitted),
        }


def names() -> list[str]:
    return [f"npu:{variant}".rstrip(":") for variant in _SHIPPED]


def resolve(variant: str, threads: int | None) -> Npu:
    host.thread_count(threads)
    variant, edits = changes.split(variant)
    if variant.lower() in _SHIPPED:
        variant = variant.lower()
        path = Path(__file__).with_name("descriptions") / f"{_SHIPPED[variant]}.toml"
    elif variant.lower().endswith(".toml"):
        path = Path(variant).expanduser()
    else:
        raise TargetError(
            f"There is no target npu:{variant[:80]}. {suggest(f'npu:{variant}', [*names(), 'npu:FILE.toml'])}"
        )
    source = read_text(path, TargetError)
    if variant in _BOXES:
        source = changes.apply(source, _BOXES[variant])
    chip = Npu(name=f"npu:{variant}".rstrip(":"), source=source, **keys.read(source, path, Npu))
    return chip.changed(edits)
