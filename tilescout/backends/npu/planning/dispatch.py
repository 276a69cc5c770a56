"""When each command runs: the host issues it, a queue holds it, a dispatcher delivers it, and the cores launch it."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tilescout.backends.npu.target import Npu

_MICRO = 1e-6


@dataclass(frozen=True, eq=False)
class Command:
    # "program" runs on the cores, "crossing" on the link, and "host" on the host.
    kind: str
    name: str
    seconds: float
    # The same for programs that share an entry of the program cache.
    program: Hashable = None


class Span(NamedTuple):
    """One command's share of an inference. The three parts follow each other, and the next span follows them."""

    start: float
    # While nothing runs, since the command has not arrived.
    gap: float
    launch: float
    seconds: float
    # When the host begins to issue a program, and for how long.
    issued: tuple[float, float] = (0.0, 0.0)

    @property
    def total(self) -> float:
        return self.gap + self.launch + self.seconds

    @property
    def end(self) -> float:
        return self.start + self.total


def crossing_seconds(size: float, chip: Npu) -> float:
    return chip.host_link_latency_us * _MICRO + size / (1e9 * min(chip.host_link_gb_per_s, chip.dram_gb_per_s))


def host_seconds(flops: float, size: float, chip: Npu) -> float:
    """The host's roofline."""
    return max(flops / chip.host_gflops, size / chip.host_gb_per_s) / 1e9


def delivery_seconds(chip: Npu) -> float:
    """What the dispatcher takes for each program. It works on the next one while the cores run."""
    return (chip.program_us + chip.program_us_per_kib * chip.kernel_bytes / 1024) * _MICRO


def launch_seconds(chip: Npu) -> float:
    """A lone kernel's `launch_cycles` include its delivery. The rest of them keeps the cores busy."""
    return max(chip.seconds(chip.kernel_start_cycles), chip.seconds(chip.launch_cycles) - chip.program_us * _MICRO)


def steady_seconds(seconds: float, chip: Npu) -> float:
    """The time for each of a long run of programs that take `seconds`."""
    busy = seconds + launch_seconds(chip)
    if chip.dispatch_mode == "slow":
        return busy + _issue_seconds(chip, "slow") + 2 * chip.host_link_latency_us * _MICRO
    return max(busy + chip.gap_us * _MICRO, delivery_seconds(chip), _issue_seconds(chip, chip.dispatch_mode))


def _issue_seconds(chip: Npu, mode: str) -> float:
    """Without a dispatcher, the host writes the kernels to each core itself."""
    written = crossing_seconds(chip.cores * chip.kernel_bytes, chip)
    return {"traced": 0.0, "fast": chip.call_us * _MICRO, "slow": chip.call_us * _MICRO + written}[mode]


class Dispatcher:
    """Its program cache lasts from one inference to the next, so the first is cold and the others are warm."""

    def __init__(self, chip: Npu) -> None:
        self._chip = chip
        self._cache: OrderedDict[Hashable, None] = OrderedDict()
        self._has_trace = False
        # In the latest inference.
        self.misses = 0

    def run(self, commands: Iterable[Command]) -> list[Span]:
        chip, self.misses = self._chip, 0
        # A trace is recorded from an inference that is issued one program at a time.
        mode = "fast" if chip.dispatch_mode == "traced" and not self._has_trace else chip.dispatch_mode
        self._has_trace = True
        latency, issue = chip.host_link_latency_us * _MICRO, _issue_seconds(chip, mode)
        host = now = 0.0
        # When the cores began each program since the host last waited for them.
        begun: list[float] = []
        spans = []
        for command in commands:
            if command.kind != "program":
                spans.append(Span(now, 0.0, 0.0, command.seconds))
                host, now, begun = spans[-1].end, spans[-1].end, []
                continue
            if mode == "slow":
                host = max(host, now + latency)
            elif mode == "fast" and len(begun) >= chip.queue_depth:
                host = max(host, begun[-chip.queue_depth])
            issued = host, issue + self._compile_seconds(command.program)
            host += issued[1]
            arrives = host + latency
            if mode != "slow":
                arrives = max(max([arrives, *begun[-1:]]) + delivery_seconds(chip), now + chip.gap_us * _MICRO)
            begun.append(arrives)
            spans.append(Span(now, arrives - now, launch_seconds(chip), command.seconds, issued))
            now = spans[-1].end
        return spans

    def _compile_seconds(self, program: Hashable) -> float:
        """Nothing for a hit. The cache drops the program that was used longest ago."""
        if program in self._cache:
            self._cache.move_to_end(program)
            return 0.0
        self.misses += 1
        self._cache[program] = None
        if len(self._cache) > self._chip.cached_programs:
            self._cache.popitem(last=False)
        return self._chip.compile_ms / 1e3 + crossing_seconds(self._chip.kernel_bytes, self._chip)
