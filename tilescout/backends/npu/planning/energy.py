"""Energy and area, from the description's figures for each access and each unit. Neither is validated."""

from collections.abc import Callable, Mapping

from tilescout.backends.npu.model.tasks import CoreProgram, GridPass, UnitCalls, VectorWork
from tilescout.backends.npu.target import MEMORIES, Npu
from tilescout.ir.dtypes import TYPES

_PICO = 1e-12


def kernel_joules(
    program: CoreProgram, bytes_moved: Mapping[str, float], chip: Npu, element_bytes: Callable[[str], float]
) -> dict[str, float]:
    """By where it is spent. The unit spends as much on padding as on data."""
    spent = {level: size * getattr(chip, f"{level}_pj_per_byte") for level, size in bytes_moved.items()}
    spent |= {"unit": 0.0, "vector": 0.0}
    for task, runs in program.tasks():
        if isinstance(task, UnitCalls):
            each = chip.mac_pj if element_bytes(task.unit.dtype) >= 2 else chip.narrow_mac_pj
            spent["unit"] += task.total * task.unit.m * task.unit.n * task.unit.k * each
        elif isinstance(task, VectorWork):
            copies = runs * (1 if isinstance(task, GridPass) else task.cores)
            spent["vector"] += copies * (task.operations + task.functions * chip.function_cycles) * chip.vector_pj
    return {name: each * _PICO for name, each in spent.items()}


def static_joules(chip: Npu, seconds: float) -> float:
    return chip.static_w_per_mm2 * sum(area_mm2(chip).values()) * seconds


def area_mm2(chip: Npu) -> dict[str, float]:
    """By part. The unit is as large as its most demanding type needs, and a multiplier grows as its bits squared."""
    macs = max(unit.m * unit.n * unit.k / unit.call_cycles * (TYPES[unit.dtype].bits / 16) ** 2 for unit in chip.units)
    core = {
        "unit": macs * chip.mac_um2 / 1e6,
        "vector": chip.vector_lanes * chip.lane_um2 / 1e6,
        "sram": sum(getattr(chip, f"{name}_bytes") for name in MEMORIES) / 2**20 * chip.sram_mm2_per_mib,
        "noc": chip.core_mm2,
    }
    return {name: each * chip.cores for name, each in core.items()} | {
        "dram": chip.dram_gb_per_s * chip.dram_mm2_per_gb_per_s
    }
