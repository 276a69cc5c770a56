"""Measured attention: tt-metal's kernels for a prompt and for decoding, as plans of the family `flash`."""

import dataclasses
import math
from typing import Any

from tilescout import tables
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation.rows import Kind, Measured, flag, positive_number, type_in, unit_in, whole_number
from tilescout.ir.builder import ceil_div
from tilescout.ops import Attention
from tilescout.schedules.npu.flash import program
from tilescout.schedules.npu.flash.plan import FlashPlan

_SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "dim", "v_dim")
_SHARED = ("batch", "kv_heads", "v_dim", "q_dtype", "kv_dtype", "math_fidelity", "fp32_sums", "window", "time_ns")
# tt-metal gives one head of keys at most this many cores when it decodes.
_MOST_SPLITS = 16
_PAGE = 32


def _prompt(row: tables.Row, target: Npu) -> Measured:
    """Each head of queries reads its own keys. Without a causal mask, the cores that have one head pass them on."""
    cells = row.cells
    work = _workload(cells, target, causal=flag(cells, "causal"), mask="add" if flag(cells, "mask") else False)
    setup = _setup(cells, work, target, whole_number(cells, "cores", target.cores, highest=2**20))
    machine, q_chunk = dataclasses.replace(target, **setup), _chunk(cells, "q_chunk", target.unit(work.dtype).m)
    cores_of_head = min(machine.cores // (work.batch * work.heads), ceil_div(work.q_len, q_chunk))
    plan = _plan(cells, work.replace(kv_heads=work.heads), machine, q_chunk=q_chunk, in_pairs=work.causal)
    if not work.causal and cores_of_head:
        plan = dataclasses.replace(plan, sharers=1 << cores_of_head.bit_length() - 1)
    return _measured(row, work, plan, target, setup)


def _decoding(row: tables.Row, target: Npu) -> Measured:
    """Each sequence has the same number of cores. They take its heads of keys evenly, or split each head's keys."""
    cells = {"math_fidelity": "HiFi2"} | row.cells if target.modes else row.cells
    work = _workload(cells, target, q_len=1, page=_PAGE * flag(cells, "paged"))
    setup = _setup(cells, work, target, whole_number(cells, "grid_cores", target.cores, highest=2**20))
    machine, unit = dataclasses.replace(target, **setup), target.unit(work.dtype)
    plan = _plan(cells, work, machine, q_chunk=ceil_div(work.group, unit.m) * unit.m)
    each = max(1, machine.cores // work.batch)
    splits = max(1, min(each // work.kv_heads, _MOST_SPLITS, ceil_div(work.kv_len, plan.k_chunk)))
    takers = max(count for count in range(1, min(each, work.kv_heads) + 1) if work.kv_heads % count == 0)
    plan = dataclasses.replace(plan, splits=splits, most_cores=min(machine.cores, work.batch * takers * splits))
    return _measured(row, work, plan, target, setup)


ATTENTION = Kind(
    ("heads", "q_len", "kv_len", "dim", "q_chunk", "k_chunk"), (*_SHARED, "causal", "mask", "cores"), _prompt
)
DECODING = Kind(("paged", "heads", "kv_len", "dim", "k_chunk"), (*_SHARED, "grid_cores"), _decoding)
_PROBLEM = {*ATTENTION.required, *ATTENTION.optional, "paged", "grid_cores"} - {"q_chunk", "k_chunk", "time_ns"}


def _workload(cells: dict[str, str], target: Npu, **fields: Any) -> Attention:
    sizes = {name: whole_number(cells, name) for name in _SIZES if name in cells}
    window = 0 if cells.get("window", "0") == "0" else whole_number(cells, "window")
    dtype = next((each for each in ("bfloat16", "float16") if each in target.types), "float32")
    return Attention.create({"batch": 1, "window": window, "dtype": dtype} | sizes | fields)


def _setup(cells: dict[str, str], work: Attention, target: Npu, cores: int) -> dict[str, Any]:
    """Another number of cores than the chip's is the squarest grid of them. Times leave out the dispatch."""
    rows = max(side for side in range(1, math.isqrt(cores) + 1) if cores % side == 0)
    setup: dict[str, Any] = {} if cores == target.cores else {"rows": rows, "columns": cores // rows}
    if not flag(cells, "fp32_sums"):
        setup["sum_bytes"] = target.measured_sum_bytes
        setup |= {"function_cycles": target.fast_exp_cycles} if target.fast_exp_cycles else {}
    return setup | {"units": (unit_in(cells, work.dtype, target),), "launch_cycles": target.kernel_start_cycles}


def _plan(cells: dict[str, str], work: Attention, machine: Npu, **fields: Any) -> FlashPlan:
    """The kernel with 32-bit sums makes each pass over a whole chunk in turn."""
    unit = machine.unit(work.dtype)
    k_chunk = _chunk(cells, "k_chunk", math.lcm(unit.n, unit.k))
    return FlashPlan(work=work, target=machine, k_chunk=k_chunk, overlap=int(not flag(cells, "fp32_sums")), **fields)


def _chunk(cells: dict[str, str], column: str, tile: int) -> int:
    if (size := whole_number(cells, column, highest=2**16)) % tile:
        raise ValueError(f"{column}={size} must be a multiple of {tile}, the side of a tile.")
    return size


def _measured(row: tables.Row, work: Attention, plan: FlashPlan, target: Npu, setup: dict[str, Any]) -> Measured:
    """A mask and the result are stored as the queries are."""
    queries, cache = (type_in(row.cells, column, target, work.dtype) for column in ("q_dtype", "kv_dtype"))
    plan = dataclasses.replace(plan, formats={"q": queries, "mask": queries, "out": queries, "k": cache, "v": cache})
    tasks = read(program.write(plan, [])["main"], plan.work, plan.target)
    problem = tuple(sorted(item for item in row.cells.items() if item[0] in _PROBLEM))
    return Measured(row.line, work, tasks, setup, positive_number(row.cells, "time_ns"), problem=problem)
