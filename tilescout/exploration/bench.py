"""`tilescout.bench`: the kernel that `build` gives, timed afresh beside the libraries that are installed."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.errors import Error, TargetError
from tilescout.logs.store import Folder, Store
from tilescout.measure import timing
from tilescout.measure.runner import Runner
from tilescout.ops.functions.function import as_workload
from tilescout.peers import failure, prepare_peers
from tilescout.peers.own import Baseline
from tilescout.search.build import Choice, choose

OURS = "tilescout"
_TURN_SECONDS = 0.04
_MOST_ROUNDS = 1000
# Libraries round in their own ways. Past this many times our tolerance, one is computing something else.
_PEER_ERROR_GROWTH = 16


@dataclass(frozen=True)
class Timing:
    seconds: float
    # The interquartile range of the rounds, as a share of their median.
    spread: float
    gflops: float
    # This contender's time over tilescout's, round by round: above 1, tilescout is faster.
    ratio: float


@dataclass(frozen=True)
class Benchmark:
    workload: str
    target: dict[str, Any]
    origin: str
    family: str
    knobs: dict[str, Any]
    timings: dict[str, Timing]
    # Why each other library is not in `timings`.
    absent: dict[str, str]
    # "arithmetic" or "bandwidth": whichever of the machine's measured limits is nearer, and the share of it reached.
    limit: str | None = None
    limit_share: float | None = None

    @property
    def fastest_peer(self) -> str | None:
        return min(self.timings.keys() - {OURS}, key=lambda name: self.timings[name].ratio, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over tilescout's."""
        return self.timings[self.fastest_peer].ratio if self.fastest_peer else None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"fastest_peer": self.fastest_peer, "ratio": self.ratio}


def bench(
    workload: Any,
    target: str | Target = "cpu",
    *,
    threads: int | None = None,
    logs: Folder = None,
    peers: Iterable[str] | None = None,
    rounds: int = 9,
    limits: bool = False,
) -> Benchmark:
    """Time the kernel that `build` gives beside the libraries that are installed.

    Parameters
    ----------
    workload : str, Workload, PrimFunc or list of TE tensors
        What to compute, such as "matmul:m=128,n=1536,k=384", or a function of your own.
    target : str or Target
        A machine that runs here, such as "cpu" or "cuda".
    threads : int, optional
        How many CPU threads the kernel uses. By default, every CPU that the process may use.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    peers : list of str, optional
        The libraries to time, such as "numpy" or "cublas". By default, all of the target's.
    rounds : int
        How many times each contender is timed. They take turns, and the median counts.
    limits : bool
        On a CPU, also measure its peak arithmetic and bandwidth, and the share that the kernel reaches.
    """
    work, machine = as_workload(workload), backends.resolve(target, threads)
    if machine.modelled or not machine.runnable:
        raise TargetError(f"bench times kernels on this machine, which {machine} is not. Use tune for a modelled time.")
    work.require_fixed("bench")
    require_rounds(rounds)
    choice = choose(work, machine, Store(logs))
    runner = backend_of(machine).runner_class()(work, machine)
    with ExitStack() as stack:
        return time_choice(choice, runner, *checked_peers(stack, runner, peers), rounds, limits)


def time_choice(
    choice: Choice, runner: Runner, others: dict[str, timing.Call], absent: dict[str, str], rounds: int, limits: bool
) -> Benchmark:
    work, machine = runner.work, runner.target
    calls = {OURS: runner.prepare_call(choice.kernel()), **others}
    probes = backend_of(machine).limit_probes(work, machine) if limits else {}
    samples = time_in_turns(runner, calls | {name: call for name, (call, _) in probes.items()}, rounds)

    def summary(name: str) -> Timing:
        seconds = statistics.median(samples[name])
        ratio = timing.paired_ratio(samples[name], samples[OURS])
        return Timing(seconds, timing.spread(samples[name]), work.flops / seconds / 1e9, ratio)

    shares = {name: timing.paired_ratio(samples[name], samples[OURS]) * scale for name, (_, scale) in probes.items()}
    limit = max(shares, key=shares.__getitem__, default=None)
    timings = {name: summary(name) for name in calls}
    family, knobs = choice.candidate.family, choice.candidate.knobs
    return Benchmark(
        str(work), machine.identity, choice.origin, family, knobs, timings, absent, limit, shares.get(limit or "")
    )


def require_rounds(rounds: int) -> None:
    if not isinstance(rounds, int) or not 1 <= rounds <= _MOST_ROUNDS:
        raise Error(f"rounds must be a whole number from 1 to {_MOST_ROUNDS:,}, not {rounds!r}.")


def checked_peers(
    stack: ExitStack, runner: Runner, names: Iterable[str] | None, own: Mapping[str, Baseline] | None = None
) -> tuple[dict[str, timing.Call], dict[str, str]]:
    """A call for each library that gives the right result, and the reason for each of the others."""
    calls, absent = prepare_peers(stack, runner.work, runner.target, runner.inputs, names)
    for name, each in (own or {}).items():
        try:
            calls[name] = stack.enter_context(each.prepare(runner))
        except Exception as error:
            absent[name] = failure(error)
    for name, call in calls.items():
        try:
            if problem := runner.check_call(call, _PEER_ERROR_GROWTH).problem:
                absent[name] = f"its result is off: {problem}"
        except Exception as error:
            absent[name] = failure(error)
    return {name: call for name, call in calls.items() if name not in absent}, absent


def time_in_turns(runner: Runner, calls: dict[str, timing.Call], rounds: int) -> dict[str, list[float]]:
    # Every library starts its threads on its first call.
    for call in calls.values():
        call()
    with timing.threads_apart():
        *_, samples = itertools.islice(timing.take_turns(calls, _TURN_SECONDS, runner.clock, pause=True), rounds)
    return samples
