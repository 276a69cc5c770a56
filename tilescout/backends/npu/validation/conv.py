"""Measured convolutions: tt-metal's, on an image that is already sharded in L1 with its halo."""

import dataclasses
from typing import Any

from tilescout import tables
from tilescout.backends.npu.keys import Unit
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation.rows import (
    Kind,
    Measured,
    choice,
    flag,
    positive_number,
    type_in,
    unit_in,
    whole_number,
)
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import BLOCK_FLOATS
from tilescout.ops import Conv2d
from tilescout.schedules.npu.blocking import NpuBlocking, tiles_of
from tilescout.schedules.npu.halo import NpuHaloConv
from tilescout.schedules.npu.stages import GemmShape

_REQUIRED = ("n", "ic", "h", "w", "oc", "kh", "kw")
_PADS = ("pad_top", "pad_left", "pad_bottom", "pad_right")
_OPTIONAL = (
    *("time_ns", "stride_h", "stride_w", *_PADS, "dilation_h", "dilation_w", "groups", "out_h", "out_w", "bias"),
    *("in_dtype", "weight_dtype", "out_dtype", "math_fidelity", "fp32_sums", "in_memory", "weight_memory"),
    *("cores_nhw", "cores_c", "per_core_m", "per_core_n", "act_block_h", "act_block_w"),
    *("out_subblock_h", "out_subblock_w", "act_double_buffer", "weight_double_buffer"),
    # The columns above already say which cores work, and partial sums go to L1 either way.
    *("available_cores", "cores", "packer_l1_acc"),
)
# A slice of the channels is a whole number of these, so that each pixel's part is aligned in L1.
_CHANNEL_ALIGNMENT = 8


def _read(row: tables.Row, target: Npu) -> Measured:
    cells = row.cells
    stored = type_in(cells, "in_dtype", target)
    weights, out = (type_in(cells, column, target, stored) for column in ("weight_dtype", "out_dtype"))
    # Pixels are rows of plain floats, and become block floats only as tiles.
    unit = unit_in(cells, "bfloat16" if stored in BLOCK_FLOATS else stored, target)
    setup: dict[str, Any] = {"units": (unit,), "launch_cycles": target.kernel_start_cycles}
    setup["sum_bytes"] = 4 if flag(cells, "fp32_sums") else target.measured_sum_bytes
    machine, work = dataclasses.replace(target, **setup), _workload(cells, unit)
    family, plan = _blocking(cells, work, machine, unit)
    in_l1 = choice(cells, "weight_memory", ["dram_interleaved", "dram", "l1"], "dram") == "l1"
    schedule = family.write_plan(work, plan, ["x", "out", *["weight"] * in_l1])
    for block, dtype in (("conv2d_b_global.l1", weights), ("conv2d_a_global.l1_global.l1", out)):
        if dtype in BLOCK_FLOATS:
            schedule.annotate(schedule.get_sblock(block), npu.FORMAT, dtype)
    # The exchange of halos is another kernel, which these times leave out.
    program = read(schedule.mod["main"], work, machine)
    program = dataclasses.replace(program, phases=program.phases[1:])
    return Measured(row.line, work, program, setup, positive_number(cells, "time_ns"))


CONV = Kind(_REQUIRED, _OPTIONAL, _read)


def _workload(cells: dict[str, str], unit: Unit) -> Conv2d:
    fields: dict[str, Any] = {name: whole_number(cells, name) for name in ("n", "ic", "h", "w", "oc")}
    for name, prefix in (("kernel", "k"), ("stride", "stride_"), ("dilation", "dilation_")):
        fields[name] = tuple(whole_number(cells, prefix + side, None if name == "kernel" else 1) for side in "hw")
    fields["pad"] = tuple(0 if cells.get(each, "0") == "0" else whole_number(cells, each) for each in _PADS)
    fields |= {"groups": whole_number(cells, "groups", 1), "bias": flag(cells, "bias")}
    work = Conv2d.create(fields | {"layout": "nhwc", "dtype": unit.dtype})
    for column in ("out_h", "out_w"):
        if whole_number(cells, column, size := getattr(work, column)) != size:
            raise ValueError(f"{column}={cells[column]} disagrees with the other columns, which give {size}.")
    # tt-metal multiplies groups as one dense convolution, with zeros between them.
    return work.replace(groups=1)


def _blocking(cells: dict[str, str], work: Conv2d, machine: Npu, unit: Unit) -> tuple[NpuHaloConv, NpuBlocking]:
    """A block of k is one row of the kernel, over the channels that one column of cores holds."""
    grids = {"height": (machine.cores, 1), "block": (machine.rows, machine.columns), "width": (1, machine.cores)}
    memory = choice(cells, "in_memory", [f"l1_{each}_sharded" for each in grids], "l1_height_sharded").split("_")[1]
    tiles = tiles_of(GemmShape(1, work.n * work.out_pixels, work.oc, 1), unit)
    rows, columns = grids[memory]
    m_share = whole_number(cells, "per_core_m", ceil_div(tiles.m, whole_number(cells, "cores_nhw", rows)))
    n_share = whole_number(cells, "per_core_n", ceil_div(tiles.n, whole_number(cells, "cores_c", columns)))
    m_block, row_tiles = whole_number(cells, "act_block_h", m_share), ceil_div(work.kernel[1] * work.ic, unit.k)
    k_block = whole_number(cells, "act_block_w", row_tiles)
    sub_block = whole_number(cells, "out_subblock_h", 1), whole_number(cells, "out_subblock_w", 1)
    if m_block % sub_block[0] or n_share % sub_block[1]:
        raise ValueError("out_subblock_h must divide act_block_h, and out_subblock_w per_core_n.")
    if (needed := ceil_div(tiles.m, m_share) * ceil_div(tiles.n, n_share)) > machine.cores:
        raise ValueError(f"per_core_m and per_core_n need {needed} cores, and {machine} has {machine.cores}.")
    channels = k_block * unit.k // work.kernel[1]
    channels -= channels % _CHANNEL_ALIGNMENT * (channels < work.ic)
    if not channels:
        raise ValueError(f"act_block_w={k_block} is too short for a row of the kernel.")
    family = NpuHaloConv(ceil_div(work.ic, channels), k_block * unit.k)
    waves = min(ceil_div(m_share, m_block), ceil_div(tiles.m, m_block))
    return family, NpuBlocking(
        target=machine,
        unit=unit,
        shape=family.view(work, machine).shape,
        m_block=m_block,
        n_block=n_share,
        k_block=k_block,
        # With height sharding, a core that takes several blocks of pixels keeps the weights.
        order="weight" if waves > 1 and memory == "height" else "output",
        depth=1 + flag(cells, "act_double_buffer"),
        given_weight_depth=1 + flag(cells, "weight_double_buffer"),
        sums="l1",
        given_sub_block=sub_block,
        given_waves=(waves, 1),
        gather=family.piece(work, machine),
    )
