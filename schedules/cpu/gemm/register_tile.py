"""The register tile: the block of accumulators that every CPU family keeps in vector registers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges
from tilescout.intrinsics.cpu.multiply_add import FMA, MultiplyAdd
from tilescout.ir.builder import Registers, ceil_div, round_up
from tilescout.ir.vectors import PrimExpr, shuffle, splat
from tilescout.schedules.cpu.writer import Writer

# Two multiply-adds start in a cycle and take four to finish, so fewer accumulators than this leave a unit idle.
MIN_ACCUMULATORS = 8
# Each row that is read in place needs an address register, and x86 has sixteen.
_MOST_ROWS = 14


class RegisterTile:
    """`rows` by `columns` accumulators, which start at zero. Those of several `products` lie side by side."""

    def __init__(
        self, writer: Writer, lanes: int, rows: int, columns: int, unit: MultiplyAdd = FMA, products: int = 1
    ) -> None:
        self._writer, self.lanes, self.unit = writer, lanes, unit
        self.rows = rows
        # The number of columns in each vector: all its lanes, except perhaps in the last.
        self.widths = [min(lanes, columns - start) for start in range(0, columns, lanes)] * products
        # Of one product.
        self.vectors = len(self.widths) // products
        zero = splat(0, lanes, unit.accumulator_dtype)
        height = round_up(rows, unit.rows)
        self._accumulators = [[writer.variable("accumulator", zero) for _ in self.widths] for _ in range(height)]
        writer.define(unit.source)

    def __getitem__(self, index: tuple[int, int]) -> PrimExpr:
        return self._accumulators[index[0]][index[1]].value

    def __setitem__(self, index: tuple[int, int], value: PrimExpr) -> None:
        self._accumulators[index[0]][index[1]].set(value)

    def indices(self) -> list[tuple[int, int]]:
        return [(row, vector) for row in range(self.rows) for vector in range(len(self.widths))]

    def accumulate(self, a: Callable[[int], PrimExpr], b: Callable[[int], PrimExpr]) -> None:
        """A rank-1 update: `a(row)` is a scalar, and `b(vector)` a vector."""
        let, apply = self._writer.let, self.unit.apply
        rows, vectors = range(self.rows), range(len(self.widths))
        # The shorter operand stays in registers while the longer one streams through a single register.
        if len(vectors) <= len(rows):
            resident = [let("b", b(vector)) for vector in vectors]
            for row in rows:
                streamed = let("a", splat(a(row), self.lanes))
                for vector in vectors:
                    self[row, vector] = apply(self[row, vector], streamed, resident[vector])
        else:
            resident = [let("a", splat(a(row), self.lanes)) for row in rows]
            for vector in vectors:
                streamed = let("b", b(vector))
                for row in rows:
                    self[row, vector] = apply(self[row, vector], resident[row], streamed)


class _SquareTile(RegisterTile):
    """For a unit of two rows. A pair of rows has two registers for each vector: its left and its right two columns."""

    def __getitem__(self, index: tuple[int, int]) -> PrimExpr:
        own = 2 * (index[0] % 2)
        return shuffle([each.value for each in self._squares(*index)], [own, own + 1, own + 4, own + 5])

    def __setitem__(self, index: tuple[int, int], value: PrimExpr) -> None:
        value = self._writer.let("row", value)
        for half, square in enumerate(self._squares(*index)):
            new = [4 + 2 * half, 5 + 2 * half]
            square.set(shuffle([square.value, value], [0, 1, *new] if index[0] % 2 else [*new, 2, 3]))

    def accumulate(self, a: Callable[[int], PrimExpr], b: Callable[[int], PrimExpr]) -> None:
        let = self._writer.let
        tops = range(0, self.rows, 2)
        pairs = [let("a", shuffle([a(top), a(min(top + 1, self.rows - 1))], range(4))) for top in tops]
        for vector, half in itertools.product(range(len(self.widths)), (0, 1)):
            columns = let("b", shuffle([b(vector)], range(4 * half, 4 * half + 4)))
            for top, pair in zip(tops, pairs, strict=True):
                square = self._squares(top, vector)[half]
                square.set(self.unit.apply(square.value, pair, columns))

    def _squares(self, row: int, vector: int) -> list[Registers]:
        return [self._accumulators[row - row % 2 + half][vector] for half in (0, 1)]


def tile_for(writer: Writer, lanes: int, rows: int, columns: int, unit: MultiplyAdd, products: int = 1) -> RegisterTile:
    return (RegisterTile if unit.rows == 1 else _SquareTile)(writer, lanes, rows, columns, unit, products)


@dataclass(frozen=True)
class TileSpace:
    """The register tiles that suit a target and a GEMM of `m` rows by `n` columns."""

    target: Cpu
    m: int
    n: int
    unit: MultiplyAdd = FMA
    # A tile has `vectors` vectors of each.
    products: int = 1

    def registers(self, rows: int, vectors: int) -> int:
        vectors *= self.products
        return round_up(rows, self.unit.rows) * vectors + min(rows, vectors) + 1 + self.unit.temporaries

    def cycles(self, rows: int, vectors: int) -> float:
        """For one k step of the whole GEMM, on a core that starts two multiply-adds and two loads in a cycle."""

        def pieces(total: int, size: int) -> list[tuple[int, int]]:
            return [(total // size, size), (int(total % size > 0), total % size)]

        return sum(
            # Loads cost a little even when hidden: of two tiles that fill the units, the one with fewer is faster.
            down * across * (max(height * width, height + width, MIN_ACCUMULATORS + 1) + (height + width) / 6) / 2
            for down, own in pieces(max(self.m, 1), rows)
            for height in [round_up(own, self.unit.rows)]
            for across, width in pieces(self._vectors * self.products, vectors * self.products)
        )

    def shapes(self) -> list[tuple[int, int]]:
        """Rows and vectors of the tiles that fit the registers, fastest first."""
        fitting = [
            (rows, vectors)
            for rows in range(1, min(max(self.m, 1), _MOST_ROWS) + 1)
            for vectors in range(1, min(self._vectors, MIN_ACCUMULATORS) + 1)
            if self.registers(rows, vectors) <= self.target.registers
        ]
        return sorted(fitting, key=lambda shape: self.cycles(*shape) * (1.1 if self.may_spill(*shape) else 1))

    def may_spill(self, rows: int, vectors: int) -> bool:
        """LLVM needs a few spare registers for an unrolled loop. With sixteen there are none to spare, and it manages
        as long as the vectors are what stays loaded."""
        tight = self.registers(rows, vectors) > self.target.registers - 2
        return tight and (self.target.registers > 16 or vectors * self.products > rows)

    def ranges(self) -> Ranges:
        shapes = self.shapes()
        return {"rows": sorted({rows for rows, _ in shapes}), "vectors": sorted({vectors for _, vectors in shapes})}

    def default(self) -> Knobs:
        return dict(zip(("rows", "vectors"), self.shapes()[0], strict=True))

    def check(self, knobs: Knobs) -> None:
        if (needed := self.registers(knobs["rows"], knobs["vectors"])) > self.target.registers:
            raise ScheduleError(
                f"rows={knobs['rows']} by vectors={knobs['vectors']} needs {needed} vector registers, "
                f"and {self.target.instructions.name} has {self.target.registers}."
            )

    def features(self, knobs: Knobs) -> dict[str, float]:
        rows, vectors = knobs["rows"], knobs["vectors"]
        width = vectors * self.products
        return {
            "register_share": self.registers(rows, vectors) / self.target.registers,
            "may_spill": float(self.may_spill(rows, vectors)),
            "loads_per_multiply": (rows + width) / (rows * width),
            "tile_efficiency": self.products * self.m * self.n / self.target.lanes / 2 / self.cycles(rows, vectors),
        }

    @property
    def _vectors(self) -> int:
        return ceil_div(max(self.n, 1), self.target.lanes)
