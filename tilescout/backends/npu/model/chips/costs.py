"""What one step between chips costs, in seconds."""

from tilescout.backends.npu.target import Npu


def start_seconds(box: Npu) -> float:
    """A collective's launch on each chip in turn, and then a barrier, whose signal passes along each axis."""
    launch = box.launch_cycles + (box.chips - 1) * box.skew_cycles
    return box.seconds(launch) + (sum(box.chip_grid) - 2) * box.hop_seconds


def link_seconds(box: Npu, size: float, looped: bool) -> float:
    """How long a chunk holds the links to a neighbour. Traffic in a loop leaves gaps, so that it cannot deadlock."""
    share = box.payload_share * (box.ring_efficiency if looped else 1)
    return box.seconds(box.request_cycles) + size / _rate(box, share)


def copy_seconds(box: Npu, size: float) -> float:
    """To read a chunk of a chip's own shard, and write it both to the result and to the links."""
    return size / _rate(box, box.copy_share)


def add_seconds(box: Npu, size: float) -> float:
    """To add a chunk that has arrived to the chip's own."""
    return size / _rate(box, box.add_share)


def handshake_seconds(box: Npu) -> float:
    """What a chunk waits in a chip that adds to it and passes it on."""
    return box.seconds(box.handshake_cycles)


def pass_seconds(box: Npu, read: float, written: float) -> float:
    """A kernel of its own that streams through DRAM."""
    traffic = read / box.read_efficiency + written / box.write_efficiency
    return box.seconds(box.launch_cycles + traffic / box.dram_bytes_per_cycle)


def _rate(box: Npu, share: float) -> float:
    """Each link has cores to serve it, so their rates are shares of its own, until DRAM cannot feed both directions."""
    return 1e9 * min(share * box.links * box.link_gb_per_s, box.dram_gb_per_s * box.read_efficiency / 2)
