"""How long each task takes by itself, and how much of the shared DRAM and NoC it uses. All figures are cycles.

A task's sizes may be arrays, one element for each of many schedules. Only the names of causes then mean nothing.
"""

from dataclasses import dataclass, field
from typing import Any

from tilescout.backends.npu.model.arrays import always, choose, larger, smaller
from tilescout.backends.npu.model.tasks import Drain, GridPass, Task, Tilize, Transfer, UnitCalls, VectorWork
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
    if task.share == 1:
        return _whole_cost(task, runs, target)
    # A loop that never runs moves nothing, over any number of runs.
    whole, share = _whole_cost(task, runs * task.share or 1, target), task.share
    busy, spent = ({name: cycles * share for name, cycles in each.items()} for each in (whole.busy, whole.spent))
    return TaskCost(whole.engine, whole.cycles * share, whole.cause, busy, spent, whole.after * share)


def _whole_cost(task: Task, runs: float, target: Npu) -> TaskCost:
    if isinstance(task, Transfer):
        return _transfer(task, runs, target)
    if isinstance(task, UnitCalls):
        return _calls(task, target)
    if isinstance(task, Tilize):
        cycles = task.read / target.l1_bytes_per_cycle + task.written / target.accumulator_bytes_per_cycle
        cycles /= target.tilize_efficiency
        return TaskCost("compute", cycles, "layout", {"layout": cycles}, {"layout": cycles})
    if isinstance(task, Drain):
        cycles = task.bytes / target.accumulator_bytes_per_cycle
        return TaskCost("writer", cycles, "writer", {"accumulator": cycles})
    assert isinstance(task, VectorWork)
    if isinstance(task, GridPass):
        return _pass(task, target.vector_cycles(task.operations, task.functions) / task.cores, target)
    cycles = exposed = _vector(task, target)
    if task.beside:
        unit = sum(_calls(each, target).cycles for each in task.beside if isinstance(each, UnitCalls))
        vector = sum(_vector(each, target) for each in task.beside if isinstance(each, VectorWork))
        exposed *= max(0.0, 1 - unit / vector)
    return TaskCost("compute", exposed, "vector", {"vector": cycles}, {"vector": exposed})


def _vector(task: VectorWork, target: Npu) -> float:
    return target.pass_cycles + target.vector_cycles(task.operations, task.functions)


def moved_bytes(task: Task) -> dict[str, float]:
    """The traffic at each level, for all runs on all cores."""
    if isinstance(task, GridPass):
        moved = sum(task.read.values()) + sum(task.written.values())
        return {"dram": task.read["dram"] + task.written["dram"], "noc": moved - task.in_place, "l1": moved}
    if isinstance(task, UnitCalls):
        drained = task.total * task.drained_bytes
        return {"l1": task.total * task.operand_bytes + drained, "accumulator": drained}
    if isinstance(task, Drain):
        return {"accumulator": task.total_bytes}
    if not isinstance(task, Transfer):
        return {}
    fetched = task.total_bytes / choose(task.multicast, task.sharers, 1)
    level = "accumulator" if always(task.from_accumulator) else "l1"
    if task.home == "l1":
        return {"noc": fetched * (task.sharers > 1), level: task.total_bytes}
    return {"dram": fetched, "noc": fetched * (1 + _shared(task)), level: task.total_bytes}


def _calls(task: UnitCalls, target: Npu) -> TaskCost:
    multiply = task.count * task.streamed * task.unit.call_cycles / target.unit_efficiency
    fill = task.folds * task.unit.fill_cycles
    # L0A and L0B each have their own path from L1.
    paths = (size / getattr(target, f"{name}_bytes_per_cycle") for name, size in task.staged_bytes.items())
    feed = task.count * larger(task.operand_bytes / target.l1_bytes_per_cycle, *paths)
    drain = task.count * task.drained_bytes / target.accumulator_bytes_per_cycle
    # L1's traffic runs beside the arithmetic, but a share of the shorter of the two is not hidden.
    unit, traffic = multiply + fill, feed + drain
    cycles = larger(unit, traffic) + target.l1_contention * smaller(unit, traffic)
    exposed = (cycles - unit) / larger(traffic, 1e-12)
    spent = {"compute": multiply, "fill": fill, "l1": exposed * feed, "accumulator": exposed * drain}
    busiest = "l1" if always(feed >= drain) else "accumulator"
    return TaskCost("compute", cycles, "compute", {"compute": unit, busiest: traffic}, spent)


def _transfer(task: Transfer, runs: float, target: Npu) -> TaskCost:
    # At each run all cores make the same transfer, so the shared resources carry all of them.
    moved, shared = moved_bytes(task), _shared(task)
    link = task.bytes / target.noc_bytes_per_cycle
    requests = task.tiles * target.request_cycles
    # The cores at work form a square, which a multicast crosses at most from corner to corner.
    hops = target.hop_cycles * smaller(task.sharers, 2 * task.cores**0.5)
    after = (link + hops) * shared
    busy = {"noc": moved["noc"] / runs / (1 + shared * (task.home == "dram")) / _grid_rate(target)}
    if task.home == "dram":
        reads = choose(shared, target.read_efficiency, target.own_read_efficiency)
        efficiency = reads if task.writes else target.write_efficiency
        busy["dram"] = moved["dram"] / runs / (target.dram_bytes_per_cycle * efficiency)
        waiting, own = target.dram_latency_cycles, link + requests
    else:
        # A shard that only its own core reads is already in place. Without multicast its owner serves each reader.
        waiting, own = 0.0, choose(shared | (task.sharers == 1), 0.0, task.sharers * link + requests + hops)
    if task.pieces is not None:
        # The cores that share a block take turns to gather it.
        gather = link + task.pieces * target.request_cycles * target.gather_request_share
        own = own + choose(shared, gather / task.sharers + target.gather_handshake_cycles, gather)
    own = larger(own, task.from_accumulator * task.bytes / target.accumulator_bytes_per_cycle)
    cycles = waiting + larger(own, *busy.values()) + after
    cause = "dram" if always(waiting + busy.get("dram", 0.0) >= larger(own + after, busy["noc"])) else "noc"
    busy[f"{task.engine}: {cause}"] = cycles
    return TaskCost(task.engine, cycles, cause if task.writes else "writer", busy, after=after)


def _pass(task: GridPass, arithmetic: float, target: Npu) -> TaskCost:
    dram = task.read["dram"] / target.own_read_efficiency + task.written["dram"] / target.write_efficiency
    dram /= target.dram_bytes_per_cycle
    largest = larger(sum(task.read.values()), sum(task.written.values()))
    noc = larger(largest / task.cores / target.noc_bytes_per_cycle, moved_bytes(task)["noc"] / _grid_rate(target))
    longest = larger(dram, noc, arithmetic)
    cycles = longest + choose(dram > 0, 2 * target.dram_latency_cycles, target.hop_cycles)
    times = {"dram": dram, "noc": noc}
    cause = next((name for name, time in times.items() if always(time == longest)), "vector")
    cause = "layout" if always(arithmetic == 0) else cause
    return TaskCost("compute", cycles, cause, {cause: cycles}, {cause: cycles})


def _shared(task: Transfer) -> Any:
    return task.multicast & (task.sharers > 1)


def _grid_rate(target: Npu) -> float:
    """A link for each row and each column."""
    return (target.rows + target.columns) * target.noc_bytes_per_cycle
