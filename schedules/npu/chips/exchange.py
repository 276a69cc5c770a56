"""Collectives as transfers, along a chain of neighbours or directly."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilescout.backends.npu.model.chips import costs
from tilescout.backends.npu.model.chips.estimate import Method
from tilescout.backends.npu.model.chips.tasks import Data, Kernel, Task, TaskList
from tilescout.backends.npu.model.chips.topology import chain, route

# For each chip, its data, if it has any.
Shards = Sequence[Data | None]
# On a line, the workers that finish a chip's own shard do not hold up those of directions 0 and 1.
_LAST = 2


def cut(span: range, parts: int, grain: int = 1) -> list[range]:
    """Parts that start at multiples of `grain`, and differ by one grain at most. The last ones may be empty."""
    each, longer = divmod(-(-len(span) // grain), parts)
    starts = [grain * (part * each + min(part, longer)) for part in range(parts + 1)]
    return [span[start:stop] for start, stop in itertools.pairwise(starts)]


@dataclass(frozen=True)
class Reduction:
    name: str
    # The bytes that are combined as one, and so are never cut.
    grain: int
    # The kernel for so many inputs, each of so many grains.
    kernel: Callable[[int, int], Kernel]


class Exchange:
    def __init__(self, tasks: TaskList, method: Method) -> None:
        self.tasks, self.method, self.box = tasks, method, tasks.box
        self.order, closed = chain(self.box)
        self.looped = method.looped(self.box)
        # With one direction on a line, the last chip reaches the first back through the others.
        self.wraps = closed or method.directions == 1

    def all_gather(self, shards: Shards, after: Sequence[Task] = ()) -> list[list[Data | None]]:
        """For each chip, its copy of each chip's shard."""
        copies: list[list[list[Data]]] = [[[] for _ in shards] for _ in shards]
        start = self._start([shards], after)
        for owner, shard in enumerate(shards):
            if shard:
                copies[owner][owner].append(shard)
                spread = self._spread_directly if self.method.algorithm == "direct" else self._spread_along_chain
                for chunk in spread(shard, start):
                    copies[chunk.chip][owner].append(chunk)
        return [[self.tasks.join(chunks) if chunks else None for chunks in held] for held in copies]

    def reduce_scatter(self, terms: Sequence[Shards], reduction: Reduction) -> list[Data | None]:
        """`terms` has, for each owner, every chip's term of its shard. Each owner gets their combination."""
        start = self._start(terms, ())
        if self.method.algorithm == "direct":
            return [self._collect_directly(owner, each, reduction, start) for owner, each in enumerate(terms)]
        arrived: list[list[tuple[range, Data | None]]] = [[] for _ in terms]
        for side in range(self.method.directions):
            # On a line the farthest shard leaves last, so each chip on its way adds to the time, as measurements show.
            for owner in self.order[::-1] if side else self.order:
                span = self._span(_size(terms[owner]), side, reduction.grain)
                arrived[owner].append(
                    (span, self._collect_along_chain(owner, terms[owner], side, span, reduction, start))
                )
        return [self._finish(terms[owner][owner], lanes, reduction) for owner, lanes in enumerate(arrived)]

    def _start(self, data: Sequence[Shards], after: Sequence[Task]) -> list[Task]:
        producers = dict.fromkeys(each.task for shards in data for each in shards if each)
        return [self.tasks.start([*producers, *after])] if self.box.chips > 1 else []

    def _span(self, size: int, side: int, grain: int = 1) -> range:
        """The bytes of a shard that go one way. Each direction of a ring takes half, and of a line all."""
        return cut(range(size), self.method.directions, grain)[side] if self.wraps else range(size)

    def _chunks(self, span: range, grain: int = 1) -> Iterator[range]:
        return filter(None, cut(span, self.method.chunks, grain))

    def _onward(self, chip: int, side: int) -> Sequence[int]:
        """The other chips that the chain reaches from this one, in that direction."""
        order = self.order[::-1] if side else self.order
        place = order.index(chip)
        return order[place + 1 :] + (order[:place] if self.wraps else ())

    def _spread_along_chain(self, shard: Data, start: Sequence[Task]) -> Iterator[Data]:
        for side in range(self.method.directions):
            path = self._onward(shard.chip, side)
            for span in self._chunks(self._span(shard.size, side)) if path else ():
                chunk = self.tasks.copy(shard.part(span), side, start)
                for chip in path:
                    chunk = self.tasks.send(chunk, chip, self.looped)
                    yield chunk

    def _spread_directly(self, shard: Data, start: Sequence[Task]) -> Iterator[Data]:
        """A multicast: routes that start alike share their transfers."""
        paths = [[shard.chip, *route(self.box, shard.chip, chip)] for chip in range(self.box.chips)]
        links = dict.fromkeys(link for path in paths for link in itertools.pairwise(path))
        for span in self._chunks(range(shard.size)) if links else ():
            held = {shard.chip: self.tasks.copy(shard.part(span), 0, start)}
            for source, destination in links:
                held[destination] = self.tasks.send(held[source], destination, self.looped)
                yield held[destination]

    def _collect_along_chain(
        self, owner: int, terms: Shards, side: int, span: range, reduction: Reduction, start: Sequence[Task]
    ) -> Data | None:
        """Each chip on the way to the owner adds its term to what it gets, and passes that on."""
        path, chunks = [*reversed(self._onward(owner, 1 - side)), owner], []
        for piece in self._chunks(span, reduction.grain):
            partial = None
            for chip, following in itertools.pairwise(path):
                term = terms[chip]
                partial = self._combine([partial, term and term.part(piece)], reduction, side, forwards=True)
                partial = partial and self.tasks.send(partial, following, self.looped, start)
            chunks += [partial] if partial else []
        return self.tasks.join(chunks) if chunks else None

    def _finish(self, own: Data | None, lanes: list[tuple[range, Data | None]], reduction: Reduction) -> Data | None:
        """The owner adds its own term last, when all has arrived."""
        if not self.wraps:
            return self._combine([*(each for _, each in lanes), own], reduction, _LAST)
        halves = (
            self._combine([arrived, own and own.part(span)], reduction, side)
            for side, (span, arrived) in enumerate(lanes)
            if span
        )
        return self.tasks.join(found) if (found := list(filter(None, halves))) else None

    def _collect_directly(self, owner: int, terms: Shards, reduction: Reduction, start: Sequence[Task]) -> Data | None:
        def sent(term: Data) -> Data:
            spans = self._chunks(range(term.size), reduction.grain)
            return self.tasks.join([self.tasks.send(term.part(span), owner, self.looped, start) for span in spans])

        return self._combine([each and (each if each.chip == owner else sent(each)) for each in terms], reduction)

    def _combine(self, terms: Shards, reduction: Reduction, side: int = 0, forwards: bool = False) -> Data | None:
        present = list(filter(None, terms))
        if len(present) < 2:
            return next(iter(present), None)
        size = present[0].size
        # A pass takes a term from each direction.
        seconds = costs.add_seconds(self.box, size * (len(present) // 2))
        kernel = reduction.kernel(len(present), size // reduction.grain)
        combined = self.tasks.run(reduction.name, kernel, present, size, seconds, side)
        combined.task.latency = forwards * costs.handshake_seconds(self.box)
        return combined


def _size(terms: Shards) -> int:
    return next((each.size for each in terms if each), 0)
