"""The cycles of a plan without its program, from the model's own costs. A plan's knobs may be arrays of many plans."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.backends.npu.model.arrays import choose, larger, smaller
from tilescout.backends.npu.model.costs import TaskCost, cost
from tilescout.backends.npu.model.tasks import CircularBuffer, Transfer, UnitCalls, feed
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.ir.expression import Apply
from tilescout.ops import Attention
from tilescout.schedules.npu.flash.plan import FlashPlan, key_chunks

# The key chunks of this many blocks stand for all, and over this many turns the teams' loads are as good as even.
_SAMPLED_BLOCKS, _EVEN_TURNS = 256, 64
_SLOT = CircularBuffer("slot", "l1")


@dataclass(frozen=True)
class Load:
    """The steps (chunks of keys) and the turns of the busiest team, and the steps of all teams."""

    steps: Any
    turns: Any
    total: Any


def least_load(plan: FlashPlan) -> Load:
    """A lower bound, which is quick for many plans."""
    sizes, places = np.unique(plan.block_rows, return_inverse=True)
    chunks, columns = np.unique(plan.k_chunk, return_inverse=True)
    table = np.stack([_chunk_counts(plan.work, int(size), tuple(chunks)) for size in sizes], axis=1)
    fewest, mean, most = table[:, places, columns]
    total, turns = mean * plan.blocks * plan.planes, ceil_div(plan.items, plan.teams)
    steps = larger(total / plan.teams, ceil_div(most, plan.splits), turns * (fewest // plan.splits), 1)
    return Load(steps, choose(fewest == most, turns, plan.items // plan.teams), total)


def exact_load(plan: FlashPlan) -> Load:
    """For one plan."""
    if plan.items > _EVEN_TURNS * plan.teams:
        return least_load(plan)
    team, turn = np.arange(plan.teams)[:, None], np.arange(ceil_div(plan.items, plan.teams))
    taken = turn < plan.turns(team) + 0 * team
    _, block, split = plan.item(team, turn)
    steps = (plan.key_chunks(block, split, plan.work.kv_len)[1] * taken).sum(axis=1)
    return Load(max(1, int(steps.max())), int(taken[steps.argmax()].sum()), int(steps.sum()))


def cycles(plan: FlashPlan, load: Load, resident: list[str]) -> Any:
    """The longest of the paths through the pipeline: along the compute engine, the DRAM, a reader or the writer."""
    work, target, split = plan.work, plan.target, plan.splits > 1
    width, rows, cores = TYPES[work.dtype].bytes, smaller(plan.q_chunk, plan.rows), plan.teams * plan.sharers
    scoring, softmax, mixing = _strip(plan)
    step = plan.q_chunk // plan.strip * (scoring + softmax + mixing)
    finish = target.pass_cycles + target.vector_cycles(rows * choose(split, work.v_dim + 2, 2 * work.v_dim))

    def each_step(name: str, size: Any, sharers: Any = 1) -> tuple[TaskCost, Any]:
        total = load.total * plan.sharers
        return _transfer(plan, name in resident, size, width, total / load.steps, cores, sharers), load.steps

    def each_turn(name: str, size: Any, width: Any, loads: bool = True) -> tuple[TaskCost, Any]:
        copies = plan.items * plan.sharers / load.turns
        return _transfer(plan, name in resident, size, width, copies, cores, loads=loads), load.turns

    loads = [each_turn("lengths", 4, 4)] * work.lengths + [each_turn("q", rows * work.dim * width, width)]
    loads += [each_step(name, plan.k_chunk * size * width, plan.sharers) for name, size in _caches(work)]
    loads += [each_step("", size * rows / plan.q_chunk) for size in plan.side_bytes]
    out_width = choose(split, 4, TYPES[work.out_dtype].bytes)
    size = rows * (work.v_dim + 2 * split) * out_width
    store, kept = (each_turn(name, size, out_width, loads=False)[0] for name in ("", "out"))
    stored = choose(split, store.cycles, kept.cycles)

    # The first of each load: the two readers take them in turn, and DRAM serves them in order.
    ends, queued = [0.0, 0.0], 0.0
    for number, (each, _) in enumerate(loads):
        queued = larger(queued, ends[number]) + _shared_cycles(each)
        ends.append(larger(ends[number] + each.cycles, queued + each.after))
    keys, values = (work.lengths + 1 + each for each in (0, 1))
    start = larger(
        *ends[: keys + 3], ends[values + 2] - scoring - softmax, *(each - scoring for each in ends[values + 3 :])
    )
    # What is left of a step when its last load arrives, and of an item after its last step.
    rest, last = step - scoring - softmax * (not plan.side_bytes), finish + stored

    writing = choose(split, _shared_cycles(store), _shared_cycles(kept)) * (load.turns - 1)
    paths = [
        start + load.steps * step + load.turns * finish + stored,
        sum(_shared_cycles(each) * runs for each, runs in loads) + writing + loads[-1][0].after + rest + last,
        *(sum(each.cycles * runs for each, runs in loads[reader::2]) + rest + last for reader in (0, 1)),
        start + load.steps / load.turns * step + finish + load.turns * stored,
    ]
    # A slot is not free from when its load starts until its last use.
    for (each, _), held in ((loads[keys], step - softmax - mixing), *((each, rest) for each in loads[values:])):
        paths.append(start + (load.steps - 1) * (each.cycles + held) / plan.depth + step + last)
    return target.launch_cycles + larger(*paths) + split * _merge(plan, "out" in resident)


def _caches(work: Attention) -> list[tuple[str, int]]:
    return [("k", work.dim), ("v", work.v_dim)]


@functools.lru_cache(maxsize=4096)
def _chunk_counts(work: Attention, block_rows: int, k_chunks: tuple[int, ...]) -> np.ndarray:
    """For each size of chunk: the fewest that a block reads, the mean and the most."""
    blocks = ceil_div(work.group * work.q_len, block_rows)
    sampled = np.linspace(0, blocks - 1, min(blocks, _SAMPLED_BLOCKS)).round().astype(int)
    counts = key_chunks(work, block_rows, sampled, np.array(k_chunks)[:, None], work.kv_len)[1] + 0 * sampled
    return np.stack([counts.min(axis=1), counts.mean(axis=1), counts.max(axis=1)])


def _strip(plan: FlashPlan) -> tuple[Any, Any, Any]:
    """The product with the keys, the vector work that the unit does not hide, and the product with the values."""
    work, target, (dim, v_dim) = plan.work, plan.target, plan.padded_dims
    scoring, mixing = _product(plan, dim, plan.k_chunk), _product(plan, plan.k_chunk, v_dim)
    rows, (operations, functions) = smaller(plan.strip, plan.rows), _score_operations(work)
    scores = rows * plan.k_chunk
    beside = 4 * target.pass_cycles + target.vector_cycles(scores * (operations + 3), scores * (functions + 1))
    between = 4 * target.pass_cycles + target.vector_cycles(rows * (4 + work.v_dim), rows)
    return scoring, between + larger(0, beside - plan.overlap * (scoring + mixing)), mixing


def _score_operations(work: Attention) -> tuple[int, int]:
    """The plain operations and the functions that scale and mask one score."""
    hidden = work.causal or work.lengths or work.shown is not None or work.mask is True
    applied = [node.op for node in work.score.nodes if isinstance(node, Apply) and node.op != "cast"]
    functions = sum(name in ("tanh", "exp", "log", "erf", "sqrt") for name in applied)
    return 1 + hidden + work.adds_mask + len(applied) - functions, functions


def _product(plan: FlashPlan, terms: Any, columns: Any) -> Any:
    target, unit, width = plan.target, plan.unit, TYPES[plan.work.dtype].bytes
    tiles = {"m": plan.strip // unit.m, "n": columns // unit.n, "k": terms // unit.k}
    height, across = plan.sub_block(columns)
    count = tiles["m"] * tiles["n"] * tiles["k"]
    calls = UnitCalls(
        name="product",
        unit=unit,
        count=count,
        total=0,
        streamed=1.0,
        folds=count / {"ws": height, "is": across}.get(unit.dataflow, tiles["k"]),
        drained_bytes=unit.m * unit.n * target.sum_bytes / tiles["k"],
        held_bytes=0,
        waves=1,
        k_blocks=1,
        **feed(target, unit.m * unit.k * width, unit.k * unit.n * width, height, across),
    )
    return cost(calls, 1, target).cycles


def _transfer(
    plan: FlashPlan, in_l1: bool, size: Any, width: Any, copies: Any, cores: Any, sharers: Any = 1, loads: bool = True
) -> TaskCost:
    """One of `size` bytes on the busiest core, while all cores together make `copies` of it."""
    transfer = Transfer(
        name="transfer",
        writes=_SLOT if loads else None,
        cores=cores,
        home="l1" if in_l1 else "dram",
        engine="",
        bytes=size,
        tiles=np.ceil(size / width / (plan.unit.m * plan.unit.k)),
        total_bytes=size * copies,
        sharers=sharers,
        multicast=True,
    )
    return cost(transfer, 1, plan.target)


def _shared_cycles(transfer: TaskCost) -> Any:
    return larger(transfer.busy["noc"], transfer.busy.get("dram", 0.0))


def _merge(plan: FlashPlan, out_in_l1: bool) -> Any:
    work, target, rows = plan.work, plan.target, plan.merged_rows
    cores, turns = plan.merging
    states, width = rows * plan.splits, TYPES[work.out_dtype].bytes
    load = _transfer(plan, False, 4 * states * (work.v_dim + 2), 4, cores, cores)
    store = _transfer(plan, out_in_l1, rows * work.v_dim * width, width, cores, cores, loads=False)
    vector = 4 * target.pass_cycles + target.vector_cycles(2 * (states * (work.v_dim + 2) + rows * work.v_dim), states)
    return turns * (load.cycles + vector) + store.cycles
