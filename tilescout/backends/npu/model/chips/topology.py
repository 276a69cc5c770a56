"""Which chips are neighbours, and the way from one to another. A mesh's chips are numbered row by row."""

import dataclasses
from functools import lru_cache
from typing import NamedTuple

from tilescout.backends.npu.target import Npu


def is_ring(box: Npu) -> bool:
    """A ring of two is a line."""
    return box.topology == "ring" and box.chips > 2


def route(box: Npu, source: int, destination: int) -> list[int]:
    """The chips after `source`: the shorter way round a ring, or along a mesh's row and then its column."""
    if is_ring(box):
        ahead = (destination - source) % box.chips
        step, hops = (1, ahead) if 2 * ahead <= box.chips else (-1, box.chips - ahead)
        return [(source + step * hop) % box.chips for hop in range(1, hops + 1)]
    columns = box.chip_grid[1]
    corner = source - source % columns + destination % columns
    return [*_towards(source, corner, 1), *_towards(corner, destination, columns)]


def _towards(start: int, stop: int, stride: int) -> range:
    step = stride if stop > start else -stride
    return range(start + step, stop + step, step)


@lru_cache(maxsize=256)
def chain(box: Npu) -> tuple[tuple[int, ...], bool]:
    """Every chip, each a neighbour of the one before, and whether the last is a neighbour of the first."""
    rows, columns = box.chip_grid
    grid = [[row * columns + column for column in range(columns)] for row in range(rows)]
    if min(rows, columns) == 1 or box.chips % 2:
        return _snake(grid), is_ring(box)
    if rows % 2:
        grid = [list(column) for column in zip(*grid, strict=True)]
    # To and fro over all but the first column, which is the way back.
    return (*_snake([row[1:] for row in grid]), *(row[0] for row in reversed(grid))), True


def _snake(grid: list[list[int]]) -> tuple[int, ...]:
    return tuple(chip for number, row in enumerate(grid) for chip in (row[::-1] if number % 2 else row))


@lru_cache(maxsize=1024)
def group_of(box: Npu, size: int, stride: int = 1) -> Npu:
    """`size` chips whose numbers are `stride` apart, as a machine of their own.

    The groups that lie between its chips work at the same time, and take their shares of the links.
    """
    if not 1 <= size <= (size - 1) * stride + 1 <= box.chips:
        raise ValueError(f"{box} has no group of {size} chips that are {stride} apart.")
    columns, rows, spacing = box.chip_grid[1], 1, stride
    if stride % columns == 0:
        spacing = stride // columns
    elif columns % stride == 0 and size * stride % columns == 0:
        rows = size * stride // columns
    return dataclasses.replace(
        box,
        chips=size,
        topology="mesh" if rows > 1 else "ring" if is_ring(box) and size * stride == box.chips else "line",
        mesh_rows=rows,
        link_gb_per_s=box.link_gb_per_s / spacing,
        hop_ns=1e9 * box.hop_seconds * spacing,
        mesh_routing_ns=0.0,
    )


class Loads(NamedTuple):
    """When each chip sends to every other: the most sources on a link, the most routes on one, and the most hops."""

    sources: int
    routes: int
    longest: int


def loads(box: Npu) -> Loads:
    if is_ring(box):
        half = box.chips // 2
        return Loads(half, half * (half + 1) // 2, half)
    rows, columns = box.chip_grid
    # Most sources meet at the end of a column, and most routes in the middle of the longer axis.
    routes = max(columns**2 // 4 * rows, rows**2 // 4 * columns)
    return Loads(max(columns - 1, (rows - 1) * columns), routes, rows + columns - 2)
