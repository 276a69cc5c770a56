"""A range of sizes is cut into bands. Each has one schedule, which the records of one size in it decide."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tilescout.backends import Target, backend_of
from tilescout.ir.sizes import Size, Symbol, Undecided
from tilescout.ops import Workload

# The last band ends at least this many times above its start, since a sliver is not worth a schedule.
_LEAST_GROWTH = 1.15
_FLOPS_FOR_A_BYTE = 16


@dataclass(frozen=True)
class Band:
    whole: Workload
    # The symbol that decides the schedule, with this band's part of its range.
    part: Symbol

    @property
    def work(self) -> Workload:
        return self.whole.at({self.part.name: self.part.size})

    @property
    def sample(self) -> Workload:
        """The fixed workload whose records decide its schedule: time at the top of a band bounds that within it."""
        return self.whole.sample_at(self.part.name, self.part.highest) if self.whole.ranged else self.work.largest

    @property
    def condition(self) -> bool | Undecided:
        """That a call which no lower band takes is in this one."""
        return next(each for each in self.whole.symbols if each.name == self.part.name).size <= self.part.highest

    def down_to(self, lower: "Band") -> "Band":
        return Band(self.whole, Symbol(self.part.name, lower.part.lowest, self.part.highest))

    def ragged_sizes(self) -> dict[str, int]:
        """Primes, which no tile divides: a small one of the band, and for other symbols one from the middle."""
        others = {
            each.name: _prime_near(each, (each.lowest + min(each.highest, 600)) // 2) for each in self.whole.symbols
        }
        return others | {self.part.name: _prime_near(self.part, self.part.lowest * 5 // 4 + 1)}


def bands(work: Workload, target: Target) -> list[Band]:
    """From the lowest sizes up."""
    fields = ((getattr(work, name), first) for name, first in work.ranged.items())
    named = ((size.symbol, first) for size, first in fields if isinstance(size, Size) and size.symbol)
    leading, first = next(named, (work.symbols[0], math.inf))
    if not (tops := backend_of(target).band_tops):
        work.require_fixed(str(target))
    steps = sorted({1, *(top // max(1, work.rows_in_a_step) for top in tops)})
    cuts = [top for top in steps if max(first, leading.lowest) <= top <= leading.highest / _LEAST_GROWTH]
    edges = itertools.pairwise([leading.lowest - 1, *cuts, leading.highest])
    return [Band(work, Symbol(leading.name, below + 1, top)) for below, top in edges]


def samples(work: Workload, target: Target) -> list[Workload]:
    """The fixed workloads to tune for this one."""
    return [band.sample for band in bands(work, target)] if work.symbols else [work]


def with_samples(weights: Mapping[Workload, float], target: Target) -> dict[Workload, float]:
    """A job with each range's samples in its place. A small one counts for as much time as the largest."""
    found = defaultdict[Workload, float](float)
    for work, runs in weights.items():
        own = samples(work, target)
        for each in own:
            found[each] += runs * _cost(own[-1]) / _cost(each) / len(own)
    return found


def _cost(work: Workload) -> int:
    return 1 + work.flops + _FLOPS_FOR_A_BYTE * work.bytes


def _prime_near(symbol: Symbol, wanted: int) -> int:
    """The first from `wanted` on that is in the symbol's range, or else the top of the range."""
    numbers = range(max(wanted, symbol.lowest, 2), symbol.highest)
    return next((n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1))), symbol.highest)
