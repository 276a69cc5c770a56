"""A collective's time in closed form. It ranks schedules, and prices the collectives of a model's plan."""

from functools import lru_cache
from typing import NamedTuple

from tilescout.backends.npu.model.chips import costs
from tilescout.backends.npu.model.chips.topology import chain, group_of, is_ring, loads, route
from tilescout.backends.npu.target import Npu

ALGORITHMS = ("ring", "direct")
_CHUNKS = (1, 2, 4, 8, 16, 32)
# A schedule lists every transfer, so their number is bounded.
_MOST_TRANSFERS = 4096


class Method(NamedTuple):
    """A collective's knobs."""

    algorithm: str = "ring"
    # The pieces in which a shard goes each way.
    chunks: int = 1
    directions: int = 2

    def looped(self, box: Npu) -> bool:
        return is_ring(box) or (self.algorithm == "ring" and chain(box)[1])


def chunk_counts(box: Npu) -> list[int]:
    return [each for each in _CHUNKS if each == 1 or each * box.chips**2 <= _MOST_TRANSFERS]


def methods(box: Npu) -> list[Method]:
    """Those that may be the fastest: one direction never is."""
    return [Method(algorithm, chunks) for chunks in chunk_counts(box) for algorithm in ALGORITHMS]


@lru_cache(maxsize=65536)
def collective_seconds(box: Npu, op: str, size: float, group: int | None = None, stride: int = 1) -> float:
    """The best time for a tensor of `size` bytes in all, among `group` chips whose numbers are `stride` apart."""
    machine = box if group is None else group_of(box, group, stride)
    return min(seconds(machine, op, size, method) for method in methods(machine))


def send_seconds(box: Npu, size: float, source: int = 0, destination: int = 1) -> float:
    """One chip's tensor to another, over links that nothing else uses."""
    hops = len(route(box, source, destination))
    return hops and box.seconds(box.launch_cycles) + 2 * hops * box.hop_seconds + costs.link_seconds(box, size, False)


def seconds(box: Npu, op: str, size: float, method: Method) -> float:
    if box.chips == 1:
        return 0.0
    if op == "all_reduce":
        return seconds(box, "reduce_scatter", size, method) + seconds(box, "all_gather", size, method)
    moving = _direct if method.algorithm == "direct" else _along_chain
    return costs.start_seconds(box) + moving(box, op == "all_gather", size / box.chips, method)


def _along_chain(box: Npu, gathers: bool, shard: float, method: Method) -> float:
    """The longer of the busiest link's work and one chunk's way through every chip."""
    closed, steps, chunks, hop = chain(box)[1], box.chips - 1, method.chunks, box.hop_seconds
    piece = shard / chunks / (method.directions if closed else 1)
    link = costs.link_seconds(box, piece, method.looped(box))
    if gathers:
        copy = costs.copy_seconds(box, piece)
        return max(chunks * copy + steps * (link + hop), copy + steps * chunks * link + hop)
    add = costs.add_seconds(box, piece)
    way = steps * (link + hop) + (steps - 1) * (add + costs.handshake_seconds(box))
    pace = max(link, add) if steps > 1 else link
    if closed:
        arrived = max(way + (chunks - 1) * pace, (link + (steps - 1) * pace) * chunks + hop)
    else:
        # The farthest shard's last chunk leaves after those of all the nearer shards.
        arrived = way + (chunks - 1) * link + chunks * (steps - 1) * pace
    return arrived + costs.add_seconds(box, piece * chunks)


def _direct(box: Npu, gathers: bool, shard: float, method: Method) -> float:
    sources, pairs, farthest = loads(box)
    piece, hop = shard / method.chunks, box.hop_seconds
    link = costs.link_seconds(box, piece, method.looped(box))
    way = farthest * (link + hop)
    if gathers:
        copy = costs.copy_seconds(box, piece)
        return max(method.chunks * copy + way, copy + sources * method.chunks * link + hop)
    short, long = sorted(box.chip_grid)
    # The last chunk to cross a row's middle has the rest of it and a column to go, behind the shards of other rows.
    onward = 0 if is_ring(box) else (long - 1) // 2 + short - 1
    queued = (short - 1) * (method.chunks - 1) if short > 2 else 0
    arrived = max(way, (pairs * method.chunks + queued) * link + hop + onward * (link + hop))
    return arrived + costs.add_seconds(box, shard * (box.chips // 2))
