"""Collect the few values of a row that matter, and sort them. No branch depends on how two of them compare."""

import functools
import operator
from collections.abc import Callable

from tvm import tirx

from tilescout.intrinsics.cpu.vector import reduce_lanes, trailing_zeros
from tilescout.ir.builder import Condition, Index, ceil_div, select
from tilescout.ir.dtypes import TYPES
from tilescout.ir.emitter import Value
from tilescout.ir.sizes import Extent, highest
from tilescout.ir.vectors import constant, constant_like, convert, shuffle, splat
from tilescout.schedules.cpu.matrix import fill_with
from tilescout.schedules.cpu.writer import Writer, index

# Values that are tested together, with a bit for each in one word.
BLOCK = 32
# Up to this many, comparing every pair in vectors takes fewer cycles than the passes of a radix sort.
_MOST_RANKED = 96
_DIGIT_BITS = 8
# Takes the first column and the number of lanes.
Keys = Callable[[Index, int], Value]


class Candidates:
    """A thread's list of keys, each with the column that it came from. Sorting moves them between two halves."""

    def __init__(self, writer: Writer, capacity: Extent, dtype: str, lanes: int) -> None:
        self._writer, self._lanes, self._half = writer, lanes, highest(capacity) + lanes
        self.keys = writer.scratch("keys", 2 * self._half, dtype)
        self.columns = writer.scratch("columns", 2 * self._half, "int32")
        self._starts = writer.scratch("starts", 2**_DIGIT_BITS, "int32")

    def collect(self, keys: Keys, length: Extent, least: Value, wanted: Callable[[Value, Index], Condition]) -> Index:
        """List each key that is `wanted` after so many others, and give their number. None is below `least`."""
        writer, lanes, count = self._writer, self._lanes, self._writer.variable("count", 0)

        def offer(column: Index) -> None:
            key = keys(column, 1)
            self.keys.store(count.value, key)
            self.columns.store(count.value, convert(index(column), "int32"))
            count.set(count.value + select(wanted(key, count.value), index(1), index(0)))

        def passing(start: Index, first: int) -> Value:
            bits = shuffle([constant(1 << first + lane, "uint32") for lane in range(lanes)], range(lanes))
            return tirx.Select(keys(start + first, lanes) >= splat(least, lanes), bits, constant_like(0, bits))

        for block in writer.loop("block", length // BLOCK):
            parts = functools.reduce(operator.or_, [passing(block * BLOCK, first) for first in range(0, BLOCK, lanes)])
            left = writer.variable("left", reduce_lanes(writer.let, parts, operator.or_))
            with writer.repeat_while(left.value > constant(0, "uint32")):
                offer(writer.let("column", block * BLOCK + convert(trailing_zeros(left.value), "int64")))
                left.set(left.value & (left.value - constant(1, "uint32")))
        for column in writer.loop("column", length, length // BLOCK * BLOCK):
            offer(column)
        return writer.let("count", count.value)

    def sort(self, count: Index) -> Index:
        """The first `count`, stably and with the highest key first. Gives where they then start."""
        few = True if self._half - self._lanes <= _MOST_RANKED else index(count) <= _MOST_RANKED
        for ranked in self._writer.cases(few):
            (self._by_rank if ranked else self._by_radix)(count)
        return self._writer.let("sorted", select(few, index(self._half), index(0)))

    def _by_rank(self, count: Index) -> None:
        """A key's place is the number that come before it."""
        writer, lanes = self._writer, self._lanes
        one, zero = splat(1, lanes, "int32"), splat(0, lanes, "int32")
        for vector in writer.loop("vector", ceil_div(count, lanes)):
            own, ranks = writer.let("own", self.keys.load(vector * lanes, lanes)), writer.variable("ranks", zero)
            places = writer.let("places", tirx.Ramp(convert(index(vector * lanes), "int32"), 1, lanes))
            for other in writer.loop("other", count):
                key = writer.let("key", splat(self.keys.load(other), lanes))
                earlier = tirx.Select(splat(convert(index(other), "int32"), lanes) < places, one, zero)
                ranks.set(ranks.value + tirx.Select(tirx.EQ(key, own), earlier, tirx.Select(key > own, one, zero)))
            self._starts.store(vector * lanes, ranks.value)
        for each in writer.loop("each", count):
            self._move(each, self._half + convert(self._starts.load(each), "int64"))

    def _by_radix(self, count: Index) -> None:
        writer, starts, entry = self._writer, self._starts, TYPES[self.keys.dtype]
        for digit in writer.loop("digit", entry.bits // _DIGIT_BITS):
            source, shift = writer.let("source", digit % 2 * self._half), convert(digit * _DIGIT_BITS, entry.name)

            def bucket(each: Index, source: Index = source, shift: Value = shift) -> Index:
                # As unsigned numbers, these ascend as the keys descend.
                flipped = self.keys.load(source + each) ^ constant(entry.limits[1], entry.name)
                return writer.let("bucket", convert(flipped >> shift, "int64") & index(2**_DIGIT_BITS - 1))

            fill_with(writer, starts, 0, 2**_DIGIT_BITS, starts.zeros(1), self._lanes)
            for each in writer.loop("each", count):
                own = bucket(each)
                starts.store(own, starts.load(own) + 1)
            total = writer.variable("total", starts.zeros(1))
            for own in writer.loop("bucket", 2**_DIGIT_BITS):
                size = writer.let("size", starts.load(own))
                starts.store(own, total.value)
                total.set(total.value + size)
            for each in writer.loop("each", count):
                own = bucket(each)
                place = writer.let("place", starts.load(own))
                starts.store(own, place + 1)
                self._move(source + each, self._half - source + convert(place, "int64"))

    def _move(self, source: Index, to: Index) -> None:
        to = self._writer.let("to", to)
        for array in (self.keys, self.columns):
            array.store(to, array.load(source))
