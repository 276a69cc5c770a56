"""The time of a wgmma GEMM from its knobs, which picks the default and gives the cost model its features."""

import math
from dataclasses import dataclass

from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import ceil_div
from tilescout.ir.elementwise import operation
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, MULTIPLY_ADDS, PANEL, itemsize


@dataclass(frozen=True)
class Costs:
    """Clocks, or bytes for each multiprocessor and clock. Fitted to timings from a cold L2: see docs/cuda.md."""

    # Rates: out of shared memory, into one multiprocessor, and out of L2 when all of them load.
    shared_rate: float = 110
    link_rate: float = 92.7
    l2_rate: float = 114
    l2_limit: float = 75.3
    # The share of device memory's bandwidth that a kernel reaches, and the dirty share of L2 that it pushes out.
    memory_share: float = 1.12
    dirty_share: float = 0.923
    # The share of that which an operand that is read once spares.
    spared: float = 0.563
    # The bandwidth that idle multiprocessors lose, where tiles cut the larger operand's rows into short runs.
    idle: float = 0.0641
    # What is left of an operand's L2 traffic with multicast.
    multicast_share: float = 0.327
    # The share of neighbouring blocks' common loads that L2 serves as one, without clusters and with them.
    merged: float = 0.312
    merged_in_clusters: float = 0.0373
    # The extra traffic of rows that straddle sectors, of those that straddle 64 bytes, and only cache lines.
    sector_straddling: float = 3.28
    straddling: float = 1.2
    line_straddling: float = 0.915
    # For each unit of that: TMA's time for a row, and the extra bytes from device memory for a box along m or n.
    straddled_row: float = 0.382
    straddled_memory: float = 0.102
    # For a k tile: to refill a stage, for the producer to ask for a box, and for a consumer to pass a barrier.
    refill: float = 1430
    box: float = 11.9
    barrier: float = 62.6
    # The least time of a wgmma that waits for the one before.
    chained: float = 25.2
    # For a consumer to promote a slab, and to scale it as well.
    promotion: float = 110
    scaling: float = 181
    # The mainloop's loss when blocks that share their stages wait for each other, and when a consumer is alone.
    coupling: float = 0.0341
    alone: float = 0.0079
    # And when a lone consumer's one chain of wgmmas is of the greatest width, and when one stage is being filled.
    alone_wide: float = 0.0919
    shallow: float = 0.141
    # A chip at its power limit slows down: a clock for each of the tensor cores', and for each byte from L2.
    arithmetic_power: float = 0.841
    traffic_power: float = 0.00406
    # For a tile's epilogue: to start, for each byte that is staged, for each row of a box, and for a direct store.
    epilogue: float = 50.7
    staged: float = 0.0147
    box_row: float = 1.2
    direct: float = 0.409
    # For each of a warp's columns, staged or direct.
    serial: float = 1.01
    serial_direct: float = 1.07
    # For each element of a tile, and each instruction of its epilogue.
    instruction: float = 0.0032
    # To launch a kernel, to set a stage up, to start a later block, and to form a cluster and leave it.
    launch: float = 9130
    stage: float = 133
    new_block: float = 5960
    cluster: float = 248
    # For a launch that copies operands, and its time as passes over them at the memory's bandwidth.
    copy: float = 1830
    copy_passes: float = 2.52
    # To add partial results up: once and for each byte within a cluster, and likewise for each through L2.
    split: float = 3270
    split_byte: float = 0.0565
    split_load: float = 3.15
    handover: float = 3660
    contribution: float = 64.7
    contribution_byte: float = 0.0289
    # How nearly the longest of several overlapping times is the whole: in the mainloop, and for the kernel.
    mainloop_sharpness: float = 3.8
    sharpness: float = 4.2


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
        self._extra = [self._straddling(each) for each in config.gemm.pitches]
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
        one_chain = config.consumers * config.rows == wgmma.ROWS
        self.mainloop *= 1 + costs.alone_wide * one_chain * (config.width / wgmma.MOST_COLUMNS) ** 2
        self.mainloop *= 1 + costs.shallow / ((config.stages - 1) * config.depth / config.gemm.panel) ** 2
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
        moved = work.bytes + self._straddled_bytes + min(staying, costs.dirty_share * target.l2_bytes)
        across_k = config.gemm.m_major_a if config.gemm.m > config.gemm.n else config.gemm.n_major_b
        memory = moved / (rate * costs.memory_share) * (1 + costs.idle * across_k * (1 - self._busy))
        power = self._all_panels * (
            costs.arithmetic_power * self.limits["arithmetic"] * self._filled + costs.traffic_power * self._l2_bytes
        )
        traffic = self._all_panels * self._l2_bytes / costs.l2_limit
        computing = self.waves * self.mainloop + math.ceil(self.waves - 1) * self.exposed
        self.clocks = (
            _overlapped(_overlapped(computing, memory, power, sharpness=costs.sharpness), traffic, sharpness=12)
            + self._fixed_clocks()
        )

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
        scheduler, (down, across) = config.scheduler, config.cluster_shape
        # Neighbouring blocks share B within a band, or A if a band is one row.
        bands = ceil_div(scheduler.down, config.band)
        merged = costs.merged if config.cluster == 1 else costs.merged_in_clusters
        of_a = 1 - merged * (1 - 1 / scheduler.across) * (bands == scheduler.down)
        of_b = 1 - merged * (1 - bands / scheduler.down)
        rows = gemm.m / (scheduler.down * down) * (costs.multicast_share if across > 1 else 1) * of_a
        columns = (
            gemm.n * gemm.products / (scheduler.across * across) * (costs.multicast_share if down > 1 else 1) * of_b
        )
        return (rows * (1 + self._extra[0]) + columns * (1 + self._extra[1])) * wgmma.ROW_BYTES

    def _straddling(self, pitch: int) -> float:
        costs, size = self._costs, pitch * self._gemm.itemsize
        extras = {32: costs.sector_straddling, 64: costs.straddling, 128: costs.line_straddling}
        return next((extra for unit, extra in extras.items() if size % unit), 0)

    @property
    def _straddled_bytes(self) -> float:
        """Neighbouring tiles of an m-major A or an n-major B both fetch the lines that they share."""
        config, gemm = self._config, self._gemm
        of_a = gemm.m_major_a * gemm.m * self._extra[0] / (config.block_rows * config.cluster_shape[0])
        of_b = gemm.n_major_b * gemm.n * self._extra[1] / (config.columns * config.cluster_shape[1])
        return (of_a + of_b) * gemm.k * wgmma.ROW_BYTES * self._costs.straddled_memory

    def _panel_clocks(self) -> dict[str, float]:
        """For one panel of k in one block's tile, by what could limit it."""
        config, gemm, costs = self._config, self._gemm, self._costs
        slabs, panels = config.rows // wgmma.ROWS, config.depth // gemm.panel
        steps, per_wgmma = gemm.panel // gemm.step, wgmma.ROWS * config.width * wgmma.DEPTH / MULTIPLY_ADDS
        own = steps * max(slabs * per_wgmma, costs.chained) * gemm.promoted + costs.barrier / panels
        own += slabs * (costs.promotion + costs.scaling * gemm.block_scaled) * gemm.promoted
        own += steps * costs.chained * (not gemm.promoted)
        boxes = (config.block_rows // PANEL if gemm.m_major_a else 1) + (config.width // PANEL if gemm.n_major_b else 1)
        down, across = config.cluster_shape
        straddled = config.loaded_rows / across * self._extra[0] + config.width / down * self._extra[1]
        # Blocks on one multiprocessor hide each other's waits.
        together = min(config.resident, math.ceil(config.clusters * config.cluster / gemm.target.multiprocessors))
        return {
            "arithmetic": steps * slabs * config.readers * per_wgmma,
            "shared": slabs * config.readers * (wgmma.ROWS + config.width) * wgmma.ROW_BYTES / costs.shared_rate,
            "l2": self._l2_bytes * self._busy / costs.l2_rate,
            "link": config.stage_bytes / panels / costs.link_rate + boxes * costs.box + straddled * costs.straddled_row,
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
        serial = (
            (costs.serial if config.store == "tma" else costs.serial_direct) * config.rows * config.columns / wgmma.ROWS
        )
        return costs.epilogue + serial + min(config.block_rows, self._gemm.m) * config.columns * (storing + arithmetic)

    def _fixed_clocks(self) -> float:
        """What nothing overlaps: the start, the sum of partial results, and the last epilogue."""
        config, costs = self._config, self._costs
        clocks = costs.launch + costs.stage * config.stages + costs.cluster * (config.cluster > 1) + self.epilogue
        partial_bytes = 4 * min(config.block_rows, max(self._gemm.m, wgmma.WARP_ROWS)) * config.width
        if copied := self._gemm.copied_bytes:
            clocks += costs.copy + costs.copy_passes * copied * self.least_memory / self._gemm.work.bytes
        if config.splits > 1:
            clocks += costs.split + (config.splits - 1) * (
                costs.split_load * config.rows * config.width / wgmma.ROWS
                + costs.split_byte * partial_bytes / min(config.splits, 4 * config.consumers)
            )
        if cut := config.stream:
            clocks += costs.handover + cut.contributions * (
                costs.contribution + costs.contribution_byte * partial_bytes
            )
        return clocks
