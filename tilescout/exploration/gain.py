"""What a search achieved: against the default schedule, against NumPy, and against the CPU's limits."""

from contextlib import ExitStack
from dataclasses import dataclass

from tilescout.backends import backend_of
from tilescout.exploration.bench import Benchmark, checked_peers, time_choice
from tilescout.family import Candidate, is_built_in
from tilescout.ir.spellings import spelt_with
from tilescout.logs.record import fastest
from tilescout.logs.store import Store
from tilescout.ops import Matmul
from tilescout.search.build import choose
from tilescout.search.result import SearchResult
from tilescout.search.space import Space

_ROUNDS = 5
_DEFAULT = "default"


@dataclass(frozen=True)
class Gain:
    # The schedule that `build` takes without records, and its time over the winner's where both were timed.
    default: Candidate | None
    ratio: float | None
    fresh: Benchmark | None = None
    # The activation that NumPy's time leaves out, if any.
    numpy_leaves_out: str | None = None


def logged_gain(result: SearchResult) -> Gain:
    """From the search's own records."""
    default = next(iter(Space(result.workload, result.target, pinned=result.best.placement or None).defaults()), None)
    record = fastest(each for each in result.records if each.candidate == default)
    return Gain(default, record.score / result.best.score if record else None)


def fresh_gain(result: SearchResult) -> Gain:
    """Timed again and in turns, because the fastest of many noisy trials flatters itself."""
    work, target, best, store = result.workload, result.target, result.best, Store(result.log.parent)
    space, logged = Space(work, target), logged_gain(result)
    choice = choose(work, target, store, None, best.family if best.family in space.families else None)
    if choice.candidate != best.candidate:
        return logged
    runner = backend_of(target).runner_class()(work, target)
    # NumPy has no vectorised GELU, and SciPy's erf takes many times longer than the GEMM.
    act = work.act if isinstance(work, Matmul) else "none"
    left_out = act if act != "none" and "erf" in spelt_with(act, ()).operations else None
    with ExitStack() as stack:
        peers_runner = backend_of(target).runner_class()(work.replace(act="none"), target) if left_out else runner
        calls, absent = checked_peers(stack, peers_runner, ["numpy"])
        if (default := logged.default) and default != best.candidate and _safe_to_run(space, default, result):
            calls[_DEFAULT] = runner.prepare_call(
                choose(work, target, store, None, default.family, default.knobs).kernel()
            )
        fresh = time_choice(choice, runner, calls, absent, _ROUNDS, limits=True)
    ratio = timing.ratio if (timing := fresh.timings.pop(_DEFAULT, None)) else logged.ratio
    return Gain(logged.default, ratio, fresh, left_out if fresh.ratio else None)


def _safe_to_run(space: Space, candidate: Candidate, result: SearchResult) -> bool:
    """A kernel that crashes here ends this process, and not a worker."""
    outcomes = [each.ok for each in result.records if each.candidate == candidate]
    return all(outcomes) if outcomes else is_built_in(space.families[candidate.family])
