"""`tilescout.compare`: schedules and libraries, timed in turns."""

import itertools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from tilescout.backends import Target, backend_of, resolve
from tilescout.backends.backend import PlanOptions
from tilescout.deploy.kernel import Kernel
from tilescout.errors import Error, ModelError, ScheduleError, TargetError, suggest
from tilescout.exploration.attempt import Attempt
from tilescout.exploration.bench import OURS, checked_peers, require_rounds, time_in_turns
from tilescout.exploration.comparison import Comparison, Contender, is_tie
from tilescout.exploration.explain import loops_of
from tilescout.exploration.explorer import Explorer, explore
from tilescout.logs.record import Record
from tilescout.logs.store import Folder, Store
from tilescout.measure import timing
from tilescout.ops import Workload
from tilescout.ops.functions.signature import is_definition
from tilescout.peers.own import Baseline
from tilescout.search.build import Choice, choose
from tilescout.search.result import SearchResult


def compare(
    *contenders: Any,
    target: str | Target = "cpu",
    threads: int | None = None,
    logs: Folder = None,
    rounds: int = 9,
    shapes: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    state: Any = None,
    objective: str | None = None,
    split: Mapping[str, int] | str | None = None,
) -> Comparison:
    """Time schedules and libraries side by side.

    Parameters
    ----------
    *contenders
        Attempts, results, records, kernels, functions over a Schedule, baselines, and families or libraries by name.
        A dict gives them names of your own. The first argument is the workload, unless an attempt or a result is
        among them. A workload alone compares every family with every library, and baselines alone are compared with
        the kernel that `build` gives. Contenders may all be NPUs instead, after a workload, a job or an ONNX model.
    target : str or Target
        The machine, such as "cpu", "cuda" or "npu:wormhole". `list_targets` names them.
    threads : int, optional
        How many CPU threads the kernel uses. By default, every CPU that the process may use.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    rounds : int
        How many times each contender is timed. They take turns, and the median counts.
    shapes : dict, optional
        The sizes of a model's inputs, as in `compile`.
    dtype : str, optional
        The type of a model's floats on the NPUs, as in `explain`.
    state : dict or "auto", optional
        The outputs that a model keeps, as in `compile`.
    objective : str, optional
        With "throughput", a model's time is that between inferences in a stream, and it is split for that.
    split : dict, optional
        A model's split among several chips, as in `explain`. By default each machine takes its best.
    """
    require_rounds(rounds)
    options = PlanOptions(dtype, state, objective, split)
    if any(_is_chip(each) for _, each in _labelled(contenders[1:])):
        return _between_chips(contenders[0], list(_labelled(contenders[1:])), Store(logs), shapes, options)
    if shapes or dtype:
        raise Error("Shapes and dtype are for a model that is compared on NPUs.")
    if options != PlanOptions():
        raise Error("State, an objective and a split are for a model that is compared on NPUs.")
    explorer, given = _setting(list(contenders), target, threads, logs)
    work, machine = explorer.workload, explorer.target
    if not machine.runnable:
        raise TargetError(f"This machine can compile for {machine} but cannot run it, so it cannot compare on it.")
    known = backend_of(machine).peers
    contending = list(_labelled(given or [*explorer.families, *known]))
    order: dict[str, Choice | Baseline | str] = {}
    if all(isinstance(each, Baseline) for _, each in contending):
        order[OURS] = choose(work, machine, explorer._store)
    for label, contender in contending:
        outside = isinstance(contender, Baseline) or (isinstance(contender, str) and contender in known)
        entry = contender if outside else _choice(explorer, contender)
        name = _unused(label or _name_of(entry), order)
        order[name] = entry
    choices = {name: each for name, each in order.items() if isinstance(each, Choice)}
    libraries = {name: each for name, each in order.items() if isinstance(each, str)}
    own = {name: each for name, each in order.items() if isinstance(each, Baseline)}
    if own and machine.modelled:
        raise TargetError(f"A baseline is timed on this machine, and the times of {machine} are modelled.")

    runner = backend_of(machine).runner_class()(work, machine)
    with ExitStack() as stack:
        peers, absent = checked_peers(stack, runner, dict.fromkeys(libraries.values()))
        baselines, refused = checked_peers(stack, runner, (), own)
        absent |= refused
        if machine.modelled:
            samples = {name: list(runner.measure(each.artifact).samples) for name, each in choices.items()}
        else:
            calls = {name: runner.prepare_call(each.kernel()) for name, each in choices.items()}
            calls |= {name: peers[library] for name, library in libraries.items() if library in peers}
            samples = time_in_turns(runner, calls | baselines, rounds)
    _require_any(samples, absent)
    found = _contenders({name: samples[name] for name in order if name in samples}, choices, machine.modelled)
    return Comparison(work, machine.modelled, found, absent, {name: loops_of(each) for name, each in choices.items()})


def _is_chip(contender: Any) -> bool:
    return isinstance(contender, Target) or (isinstance(contender, str) and contender.partition(":")[0] == "npu")


def _between_chips(
    subject: Any, given: list[tuple[str | None, Any]], store: Store, shapes: Any, options: PlanOptions
) -> Comparison:
    from tilescout.backends.npu.planning.evaluation import evaluate
    from tilescout.backends.npu.target import Npu
    from tilescout.exploration.problems import read_problem

    chips: dict[str, Npu] = {}
    for label, each in given:
        if not (_is_chip(each) and isinstance(chip := resolve(each), Npu)):
            raise TargetError(f"An NPU's time is modelled, so it is compared only with NPUs, not with {each!s:.60}.")
        chips[_unused(label or chip.name, chips)] = chip
    problem = read_problem(subject, shapes, options)
    work = next(iter(problem.content)) if isinstance(problem.content, dict) else None
    alone = work if problem.content == {work: 1} else None
    choices, samples, absent = {}, {}, {}
    for name, chip in chips.items():
        try:
            if alone:
                choices[name] = choose(alone, chip, store)
            samples[name] = [(choices[name].artifact.details if alone else evaluate(problem, chip, store))["seconds"]]
        except (ScheduleError, TargetError, ModelError) as error:
            absent[name] = str(error)
    _require_any(samples, absent)
    loops = {name: loops_of(each) for name, each in choices.items()}
    return Comparison(alone or problem, True, _contenders(samples, choices, True), absent, loops)


def _require_any(samples: dict[str, list[float]], absent: dict[str, str]) -> None:
    if not samples:
        raise Error("There is nothing to compare: " + "; ".join(f"{name}: {why}" for name, why in absent.items()))


def _name_of(entry: Choice | Baseline | str) -> str:
    return entry.candidate.family if isinstance(entry, Choice) else entry if isinstance(entry, str) else "baseline"


def _unused(base: str, taken: Collection[str]) -> str:
    names = itertools.chain([base], (f"{base} ({number})" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


def _contenders(samples: dict[str, list[float]], choices: dict[str, Choice], exact: bool) -> dict[str, Contender]:
    least = min(samples.values(), key=statistics.median)
    # Round by round, another may be ahead of the one with the least median.
    least = min(samples.values(), key=lambda each: timing.paired_ratio(each, least))
    found = {}
    for name, each in samples.items():
        ratio = max(1.0, timing.paired_ratio(each, least))
        schedule: tuple[Any, ...] = ()
        if choice := choices.get(name):
            schedule = choice.candidate.family, choice.candidate.knobs, choice.artifact.details.get("scratch_bytes")
        tied = is_tie(each, least, exact)
        found[name] = Contender(statistics.median(each), timing.spread(each), ratio, tied, each, *schedule)
    return found


def _setting(given: list[Any], target: str | Target, threads: int | None, logs: Folder) -> tuple[Explorer, list[Any]]:
    """The workload and target, and the arguments that are contenders."""
    first = given[0] if given else None
    if isinstance(first, Explorer):
        return first, given[1:]
    if isinstance(first, Workload) or (isinstance(first, str) and ":" in first) or is_definition(first):
        return explore(first, target, threads=threads, logs=logs), given[1:]
    for _, each in _labelled(given):
        if isinstance(each, Attempt):
            return Explorer(each.workload, each.target, each._store), given
        if isinstance(each, SearchResult):
            return explore(each.workload, each.target, logs=each.log.parent), given
    if isinstance(first, Record | Kernel):
        return explore(first.workload, target, threads=threads, logs=logs), given
    raise Error('Name the workload first, as in compare("matmul:m=64,n=64,k=64", "packed", "numpy").')


def _labelled(given: Sequence[Any]) -> Iterator[tuple[str | None, Any]]:
    for each in given:
        if isinstance(each, dict):
            yield from ((str(label), contender) for label, contender in each.items())
        else:
            yield from ((None, one) for one in (each if isinstance(each, list | tuple) else [each]))


def _choice(explorer: Explorer, contender: Any) -> Choice:
    work, target, store = explorer.workload, explorer.target, explorer._store
    if isinstance(contender, str):
        if contender not in (names := [*explorer.families, *explorer.declined, *backend_of(target).peers]):
            raise Error(f"There is no family or library {contender[:80]} for {target}. {suggest(contender, names)}")
        return choose(work, target, store, None, contender)
    if callable(contender) and not isinstance(contender, Kernel):
        contender = explorer.attempt(contender)
    source = getattr(contender, "record", getattr(contender, "best", contender))
    if not isinstance(source, Record | Kernel):
        kinds = "an attempt, a result, a record, a kernel, a function, a baseline or a name"
        raise Error(f"A contender is {kinds}, not {contender!r:.60}.")
    if source.workload not in (work.key, str(work)):
        raise Error(f"One contender is for {source.workload} and another for {work}. Compare one workload at a time.")
    if isinstance(source, Record):
        if source.target != target.identity:
            raise Error(f"One contender is for the target {source.target}, and another for {target.identity}.")
        return (contender if isinstance(contender, Attempt) else Attempt(source, work, target, store))._choice()
    return choose(work, target, store, None, source.family, source.knobs)
