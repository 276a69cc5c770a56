"""The time of a wgmma GEMM from its knobs, which picks the default and gives the cost model its features."""

import math
from dataclasses import dataclass

from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.elementwise import operation
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, MULTIPLY_ADDS, PANEL, itemsize


@dataclass(frozen=True)
class Costs:
    """Clocks, or bytes for each multiprocessor and clock. Fitted to timings from a cold L2: see docs/cuda.md."""

    # Rates: out of shared memory, into one multiprocessor, and out of L2 when all of them load.
    shared_rate: float = 136
    link_rate: float = 144
    l2_rate: float = 76.6
    # The share of device memory's bandwidth that a kernel reaches, and the dirty share of L2 that it pushes out.
    memory_share: float = 1.02
    dirty_share: float = 0.6
    # The share of that which an operand that is read once spares.
    spared: float = 0.252
    # What is left of an operand's L2 traffic with multicast: L2 already merges some of what neighbours ask for.
    multicast_share: float = 0.447
    # The extra traffic of rows that straddle 64 bytes, and of those that straddle only cache lines.
    straddling: float = 0.947
    line_straddling: float = 0.976
    # For a k tile: to refill a stage, for the producer to ask for a box, and for a consumer to pass a barrier.
    refill: float = 1460
    box: float = 32.4
    barrier: float = 47
    # The least time of a wgmma that waits for the one before.
    chained: float = 25.3
    # For a consumer to promote a slab, and to scale it as well.
    promotion: float = 76.6
    scaling: float = 134
    # The mainloop's loss when blocks that share their stages wait for each other, and when a consumer is alone.
    coupling: float = 0.0692
    alone: float = 0.0127
    # A chip at its power limit slows down: a clock for each of the tensor cores', and for each byte from L2.
    arithmetic_power: float = 0.552
    traffic_power: float = 0.00209
    # For a tile's epilogue: to start, for each byte that is staged, for each row of a box, and for a direct store.
    epilogue: float = 148
    staged: float = 0.0221
    box_row: float = 1.41
    direct: float = 0.587
    # For each element of a tile, and each instruction of its epilogue.
    instruction: float = 0.00316
    # To launch a kernel, to set a stage up, to start a later block, and to form a cluster and leave it.
    launch: float = 8350
    stage: float = 63.7
    new_block: float = 5020
    cluster: float = 245
    # For a launch that copies operands, and its time as passes over them at the memory's bandwidth.
    copy: float = 8020
    copy_passes: float = 2.13
    # To add partial results up: once and for each byte within a cluster, and likewise for each through L2.
    split: float = 1740
    split_byte: float = 0.0376
    handover: float = 2920
    contribution: float = 84.5
    contribution_byte: float = 0.0208
    # How nearly the longest of several overlapping times is the whole: in the mainloop, and for the kernel.
    mainloop_sharpness: float = 3.18
    sharpness: float = 2.76


COSTS = Costs()
# Multiprocessors come in groups of 16 or 18, which a cluster cannot straddle. The share that each size can use:
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.88, 6: 0.73, 8: 0.85}


def _overlapped(*times: float, sharpness: float) -> float:
    """A little more than the longest."""
    return sum(each**sharpness for each in times) ** (1 / sharpness)


class Estimate:
    def __init__(self, config: GemmConfig, costs: Costs = COSTS) -> None:
        self._config, self._gemm, self._costs = config, config.gemm, costs
        target, scheduler, work = config.gemm.target, config.scheduler, config.gemm.work
        self.blocks = scheduler.tiles * config.cluster
        usable = target.multiprocessors * _USABLE[config.cluster]
        # The share of the multiprocessors that load at a time.
        self._busy = min(usable, config.clusters * config.cluster) / target.multiprocessors
        self.waves: float = math.ceil(self.blocks / usable)
        if cut := config.stream:
            self.waves = cut.waves + cut.owner_length / cut.k_tiles
        # A multiprocessor's share of all the panels of k, and those of one block's tile.
        self._panels = config.depth // config.gemm.panel * scheduler.k_tiles_per_split
        self._all_panels = self._panels * self.blocks / target.multiprocessors
        self.limits, self.epilogue = self._panel_clocks(), self._epilogue_clocks()
        self.mainloop = self._panels * _overlapped(*self.limits.values(), sharpness=costs.mainloop_sharpness)
        self.mainloop *= 1 + costs.coupling * (config.multicast != "none") + costs.alone * (config.readers == 1)
        self.exposed = self.epilogue + costs.new_block * (config.schedule == "once") / config.resident
        if config.ping_pong:
            self.exposed = max(0.0, self.epilogue - self.mainloop * (1 - 1 / config.consumers))
        rate = target.bytes_per_second / target.hertz
        self.least_arithmetic = (
            work.flops / 2 / (MULTIPLY_ADDS * target.multiprocessors) * config.gemm.itemsize / HALF_BYTES
        )
        self.least_memory = work.bytes / rate
        streamed = sum(
            size for size, once in zip((config.gemm.m, config.gemm.n), config.read_once, strict=True) if once
        )
        staying = work.bytes - streamed * config.gemm.k * config.gemm.itemsize * costs.spared
        memory = (work.bytes + min(staying, costs.dirty_share * target.l2_bytes)) / (rate * costs.memory_share)
        power = self._all_panels * (
            costs.arithmetic_power * self.limits["arithmetic"] * self._filled + costs.traffic_power * self._l2_bytes
        )
        computing = self.waves * self.mainloop + math.ceil(self.waves - 1) * self.exposed
        self.clocks = _overlapped(computing, memory, power, sharpness=costs.sharpness) + self._fixed_clocks()

    @property
    def wave_fill(self) -> float:
        return self.least_arithmetic / (self.waves * self._panels * self.limits["arithmetic"])

    @property
    def _filled(self) -> float:
        """The share of the tiles that is inside the result. TMA fills the rest with zeros, which cost nothing."""
        gemm, config = self._gemm, self._config
        return gemm.batches * gemm.m * gemm.n * config.splits / (self.blocks * config.block_rows * config.columns)

    @property
    def _l2_bytes(self) -> float:
        """That one block reads for a panel of k."""
        config, gemm, costs = self._config, self._gemm, self._costs
        down, across = config.cluster_shape
        rows = gemm.m / (config.scheduler.down * down) * (costs.multicast_share if across > 1 else 1)
        columns = (
            gemm.n * gemm.products / (config.scheduler.across * across) * (costs.multicast_share if down > 1 else 1)
        )
        pitch = gemm.pitch * gemm.itemsize
        extra = costs.straddling if pitch % 64 else costs.line_straddling if pitch % 128 else 0
        return (rows + columns) * wgmma.ROW_BYTES * (1 + extra)

    def _panel_clocks(self) -> dict[str, float]:
        """For one panel of k in one block's tile, by what could limit it."""
        config, gemm, costs = self._config, self._gemm, self._costs
        slabs, panels = config.rows // wgmma.ROWS, config.depth // gemm.panel
        steps, per_wgmma = gemm.panel // gemm.step, wgmma.ROWS * config.width * wgmma.DEPTH / MULTIPLY_ADDS
        own = steps * max(slabs * per_wgmma, costs.chained) * gemm.promoted + costs.barrier / panels
        own += slabs * (costs.promotion + costs.scaling * gemm.block_scaled) * gemm.promoted
        own += steps * costs.chained * (not gemm.promoted)
        boxes = (config.block_rows // PANEL if gemm.m_major_a else 1) + (config.width // PANEL if gemm.n_major_b else 1)
        # Blocks on one multiprocessor hide each other's waits.
        together = min(config.resident, math.ceil(config.clusters * config.cluster / gemm.target.multiprocessors))
        return {
            "arithmetic": steps * slabs * config.readers * per_wgmma,
            "shared": slabs * config.readers * (wgmma.ROWS + config.width) * wgmma.ROW_BYTES / costs.shared_rate,
            "l2": self._l2_bytes * self._busy / costs.l2_rate,
            "link": config.stage_bytes / panels / costs.link_rate + boxes * costs.box,
            "latency": costs.refill / ((config.stages - 1) * panels * together),
            "consumer": own / together,
        }

    def _epilogue_clocks(self) -> float:
        config, output, costs = self._config, self._gemm.output, self._costs
        size = itemsize(output.dtype)
        if config.store == "tma":
            storing = costs.staged * size + costs.box_row / (
                PANEL if self._gemm.swapped else output.piece(config.columns)
            )
        else:
            storing = costs.direct / (1 if output.row_major else 2) / config.splits
        # Single instructions hide behind the stores.
        each = (operation(name).cost for name in self._gemm.work.epilogue.expression.operations)
        arithmetic = costs.instruction * sum(cost for cost in each if cost > 1)
        return costs.epilogue + min(config.block_rows, self._gemm.m) * config.columns * (storing + arithmetic)

    def _fixed_clocks(self) -> float:
        """What nothing overlaps: the start, the sum of partial results, and the last epilogue."""
        config, costs = self._config, self._costs
        clocks = costs.launch + costs.stage * config.stages + costs.cluster * (config.cluster > 1) + self.epilogue
        partial_bytes = 4 * min(config.block_rows, max(self._gemm.m, wgmma.WARP_ROWS)) * config.width
        if copied := self._gemm.copied_bytes:
            clocks += costs.copy + costs.copy_passes * copied * self.least_memory / self._gemm.work.bytes
        if config.splits > 1:
            clocks += costs.split + costs.split_byte * (config.splits - 1) * partial_bytes
        if cut := config.stream:
            clocks += costs.handover + cut.contributions * (
                costs.contribution + costs.contribution_byte * partial_bytes
            )
        return clocks
