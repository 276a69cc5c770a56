"""How long each task takes by itself, and how much of the shared DRAM and NoC it uses. All figures are cycles."""

from dataclasses import dataclass, field

from tilescout.backends.npu.model.tasks import GridPass, Task, Transfer, UnitCalls, VectorWork
from tilescout.backends.npu.target import Npu


@dataclass(frozen=True)
class TaskCost:
    engine: str
    cycles: float
    # What the unit is waiting for, if it waits for this task.
    cause: str
    # The time for which it keeps each resource busy. "dram" and "noc" are shared by every engine of every core.
    busy: dict[str, float] = field(default_factory=dict)
    # For a task on the compute engine, where its cycles go: "compute", or the cause of a stall.
    spent: dict[str, float] = field(default_factory=dict)
    # The part of a load that comes after the data has left its home.
    after: float = 0.0


def cost(task: Task, runs: int, target: Npu) -> TaskCost:
    if isinstance(task, Transfer):
        return _transfer(task, runs, target)
    if isinstance(task, UnitCalls):
        return _calls(task, target)
    assert isinstance(task, VectorWork)
    arithmetic = (task.operations + task.functions * target.function_cycles) / target.vector_lanes
    if isinstance(task, GridPass):
        return _pass(task, arithmetic / task.cores, target)
    return TaskCost("compute", arithmetic, "vector", {"vector": arithmetic}, {"vector": arithmetic})


def moved_bytes(task: Task) -> dict[str, float]:
    """The traffic at each level, for all runs on all cores."""
    if isinstance(task, GridPass):
        moved = sum(task.read.values()) + sum(task.written.values())
        return {"dram": task.read["dram"] + task.written["dram"], "noc": moved, "l1": moved}
    if isinstance(task, UnitCalls):
        drained = task.total * task.drained_bytes
        return {"l1": task.total * task.operand_bytes + drained, "accumulator": drained}
    if not isinstance(task, Transfer):
        return {}
    fetched = task.total_bytes / (task.sharers if task.multicast else 1)
    level = "accumulator" if _drains(task) else "l1"
    if task.home == "l1":
        return {"noc": fetched * (task.sharers > 1), level: task.total_bytes}
    return {"dram": fetched, "noc": fetched * (1 + (task.multicast and task.sharers > 1)), level: task.total_bytes}


def _calls(task: UnitCalls, target: Npu) -> TaskCost:
    multiply = task.count * task.streamed * task.unit.call_cycles / target.unit_efficiency
    fill = task.folds * task.unit.fill_cycles
    feed = task.count * task.operand_bytes / target.l1_bytes_per_cycle
    drain = task.count * task.drained_bytes / target.accumulator_bytes_per_cycle
    # L1's traffic runs beside the arithmetic, but a share of the shorter of the two is not hidden.
    unit, traffic = multiply + fill, feed + drain
    cycles = max(unit, traffic) + target.l1_contention * min(unit, traffic)
    exposed = (cycles - unit) / traffic if traffic else 0.0
    spent = {"compute": multiply, "fill": fill, "l1": exposed * feed, "accumulator": exposed * drain}
    return TaskCost(
        "compute", cycles, "compute", {"compute": unit, "l1" if feed >= drain else "accumulator": traffic}, spent
    )


def _transfer(task: Transfer, runs: int, target: Npu) -> TaskCost:
    # At each run all cores make the same transfer, so the shared resources carry all of them.
    moved = {level: size / runs for level, size in moved_bytes(task).items()}
    link = task.bytes / target.noc_bytes_per_cycle
    requests = task.tiles * target.request_cycles
    hops = target.hop_cycles * min(task.sharers, target.rows + target.columns)
    shared = task.multicast and task.sharers > 1
    after = link + hops if shared else 0.0
    busy = {"noc": moved["noc"] / (1 + (shared and task.home == "dram")) / _grid_rate(target)}
    if task.home == "dram":
        efficiency = target.read_efficiency if task.writes else target.write_efficiency
        busy["dram"] = moved["dram"] / (target.dram_bytes_per_cycle * efficiency)
        waiting, own = target.dram_latency_cycles, link + requests
    else:
        # A shard that only its own core reads is already in place. Without multicast its owner serves each reader.
        waiting, own = 0.0, task.sharers * link + requests + hops if task.sharers > 1 and not shared else 0.0
    if _drains(task):
        own = max(own, task.bytes / target.accumulator_bytes_per_cycle)
    cycles = waiting + max(own, *busy.values()) + after
    cause = "dram" if waiting + busy.get("dram", 0.0) >= max(own + after, busy["noc"]) else "noc"
    busy[f"{task.engine}: {cause}"] = cycles
    return TaskCost(task.engine, cycles, cause if task.writes else "writer", busy, after=after)


def _pass(task: GridPass, arithmetic: float, target: Npu) -> TaskCost:
    dram = task.read["dram"] / target.read_efficiency + task.written["dram"] / target.write_efficiency
    dram /= target.dram_bytes_per_cycle
    largest = max(sum(task.read.values()), sum(task.written.values()))
    noc = max(largest / task.cores / target.noc_bytes_per_cycle, moved_bytes(task)["noc"] / _grid_rate(target))
    times = {"dram": dram, "noc": noc, "vector": arithmetic}
    cycles = max(times.values()) + (2 * target.dram_latency_cycles if dram else target.hop_cycles)
    cause = max(times, key=times.__getitem__) if arithmetic else "layout"
    return TaskCost("compute", cycles, cause, {cause: cycles}, {cause: cycles})


def _drains(task: Transfer) -> bool:
    return any(buffer.memory == "accumulator" for buffer in task.reads)


def _grid_rate(target: Npu) -> float:
    """A link for each row and each column."""
    return (target.rows + target.columns) * target.noc_bytes_per_cycle
