"""`tilescout.sweep_targets`: one problem on every combination of changes to an NPU."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from tilescout import backends
from tilescout.backends import Target, npu
from tilescout.backends.backend import PlanOptions
from tilescout.backends.npu.keys import UnknownKeyError
from tilescout.backends.npu.planning.evaluation import Problem, evaluate
from tilescout.backends.npu.planning.network import Network
from tilescout.backends.npu.target import Npu
from tilescout.deploy.host import usable_cpus
from tilescout.errors import Error, TargetError
from tilescout.exploration.pareto import FIGURES, TargetSweep
from tilescout.exploration.problems import read_problem
from tilescout.exploration.tune import progress_bar, status_line
from tilescout.family import Family, families, is_built_in
from tilescout.faults import require_sound_machine
from tilescout.logs import files
from tilescout.logs.store import Folder, Store
from tilescout.measure import revisions
from tilescout.measure.imports import skip_torch
from tilescout.measure.worker import describe
from tilescout.report.display import in_notebook

MOST_POINTS = 10_000
# A model has many workloads, and its plan times several schedules of each already.
_TRIALS_FOR_A_WORKLOAD = 6
# Workers take a few seconds to load TVM, and half a gigabyte each.
_WORTH_WORKERS_SECONDS, _MOST_WORKERS = 10, 8
Figures = dict[str, Any]


def sweep_targets(
    workload: Any,
    target: str | Target,
    changes: Mapping[str, Iterable[Any]],
    *,
    shapes: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    trials: int | None = None,
    logs: Folder = None,
    progress: Callable[[int, int], None] | None = None,
    state: Any = None,
    objective: str | None = None,
    split: Mapping[str, int] | str | None = None,
) -> TargetSweep:
    """Model a workload, a job or a model on many versions of an NPU. A repeated call resumes.

    Parameters
    ----------
    workload : str, Workload, function, list, dict or path
        A workload; a job, as a list of them, a dict of how often each runs, or a file; or an ONNX model.
    target : str or Target
        The NPU to start from, such as "npu:wormhole".
    changes : dict
        The values to try for keys of its description, as in {"l1.bytes": [2**19, 2**20], "grid.rows": [4, 8]}.
        Every combination is a point.
    shapes : dict, optional
        The sizes of a model's inputs, as in `compile`.
    dtype : str, optional
        The unit's type that holds and multiplies a model's floats, as in `explain`.
    trials : int, optional
        How many neighbours of each workload's best schedule are timed too. By default 6, and none in a model.
    logs : path, optional
        The folder under which finished points are kept. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    progress : callable, optional
        Called with the number of finished points and of all. Without it, a notebook or a terminal shows a bar.
    state : dict or "auto", optional
        The outputs that a model keeps, as in `compile`.
    objective : str, optional
        With "throughput", a model's time is that between inferences in a stream, and it is split for that.
    split : dict, optional
        A model's split among several chips, as in `explain`. By default each machine takes its best.
    """
    base = backends.resolve(target)
    if not isinstance(base, Npu):
        raise TargetError(f"A sweep changes a description, and {base} has none. Start from an NPU, such as npu.")
    if not (trials is None or (isinstance(trials, int | np.integer) and trials >= 0)):
        raise Error(f"trials must be a whole number from 0, not {repr(trials)[:40]}.")
    axes, problem = _axes(changes), read_problem(workload, shapes, PlanOptions(dtype, state, objective, split))
    usual = 0 if isinstance(problem.content, Network) else _TRIALS_FOR_A_WORKLOAD
    problem = dataclasses.replace(problem, trials=usual if trials is None else int(trials))
    settings = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    chips = [_changed(base, setting) for setting in settings]
    distinct = {_digest(chip): chip for chip in chips if isinstance(chip, Npu)}

    offered = {each for work in problem.workloads for each in families(work, base).values()}
    path = Store(logs).folder / "sweeps" / f"{_revision(problem, offered)}.jsonl"
    done = dict(_finished(path))
    waiting = {key: chip for key, chip in distinct.items() if key not in done}
    # A user's own family is registered only in this process.
    results = _evaluated(problem, waiting, min(usable_cpus(), _MOST_WORKERS) if all(map(is_built_in, offered)) else 1)
    with _shown(progress) as show, contextlib.closing(results):
        show(len(chips) - len(waiting), len(chips))
        for count, (key, figures) in enumerate(results, len(chips) - len(waiting) + 1):
            done[key] = figures
            with files.locked(path) as file:
                files.append(file, f"{json.dumps({'chip': key} | figures)}\n".encode())
            show(count, len(chips))
    outcomes = (done[_digest(chip)] | {"target": chip.name} if isinstance(chip, Npu) else chip for chip in chips)
    return TargetSweep.of(problem.name, base.name, axes, [a | b for a, b in zip(settings, outcomes, strict=True)])


def _axes(changes: Any) -> dict[str, list[Any]]:
    example = '{"l1.bytes": [2**19, 2**20]}'
    if not isinstance(changes, Mapping) or not changes:
        raise TargetError(f"A sweep takes a dict of keys and their values, as in {example}.")
    axes = {}
    for name, values in changes.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TargetError(f"{str(name)[:80]} needs a list of values to try, as in {example}.")
        listed = itertools.islice(values, MOST_POINTS + 1)
        axes[name] = [each.item() if isinstance(each, np.generic) else each for each in listed]
        if not axes[name]:
            raise TargetError(f"{str(name)[:80]} has no values to try.")
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise TargetError(f"The sweep has too many points: the limit is {MOST_POINTS:,}. Try fewer values.")
    return axes


def _changed(base: Npu, setting: dict[str, Any]) -> Npu | Figures:
    """A bad value spoils one point, and a misspelt key would spoil all."""
    try:
        return base.changed(setting)
    except UnknownKeyError:
        raise
    except TargetError as error:
        return _failed(str(error)) | {"target": None}


def _failed(reason: str) -> Figures:
    return dict.fromkeys(FIGURES) | {"reason": reason}


def _figures(problem: Problem, chip: Npu) -> Figures:
    try:
        return evaluate(problem, chip) | {"reason": None}
    except Exception as error:  # a family may raise anything
        require_sound_machine(error)
        return _failed(str(error) if isinstance(error, Error) else describe(error))


def _evaluated(problem: Problem, chips: dict[str, Npu], workers: int) -> Generator[tuple[str, Figures], None, None]:
    """Each chip's key and figures: here while the rest look quick, and else in workers, in any order."""
    from tvm.support.popen_pool import PopenPoolExecutor

    waiting = list(chips.items())[::-1]
    for number in itertools.count():
        if not waiting:
            return
        (key, chip), start = waiting.pop(), time.process_time()
        figures = _figures(problem, chip)
        seconds = time.process_time() - start
        yield key, figures
        # The first point also loads the families.
        if workers > 1 and number and seconds * len(waiting) > _WORTH_WORKERS_SECONDS:
            break
    pool = PopenPoolExecutor(workers, initializer=skip_torch)
    running: dict[futures.Future[Figures], str] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                key, chip = waiting.pop()
                running[pool.submit(_figures, problem, chip)] = key
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    except ChildProcessError:
        raise Error("A worker of the sweep died, perhaps for lack of memory. The same call resumes.") from None
    finally:
        pool.shutdown()


def _digest(chip: Npu) -> str:
    return hashlib.sha256(repr(dataclasses.replace(chip, name="", assumed=(), fitted=())).encode()).hexdigest()[:16]


def _revision(problem: Problem, offered: Iterable[Family[Any, Any]]) -> str:
    """A finished point holds while the problem, the families and the model stay the same."""
    parts = [problem.digest(), *sorted(map(revisions.revision, offered))]
    parts += [path.read_text("utf-8") for path in sorted(Path(npu.__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _finished(path: Path) -> Iterator[tuple[str, Figures]]:
    """A line that was cut short is passed over, and its point is modelled again."""
    with files.locked(path):
        lines = path.read_bytes().splitlines()
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            yield row["chip"], {name: row[name] for name in (*FIGURES, "reason")}


@contextlib.contextmanager
def _shown(progress: Callable[[int, int], None] | None) -> Iterator[Callable[[int, int], None]]:
    if progress:
        yield progress
    elif in_notebook():
        with status_line() as show:
            yield lambda done, total: show(f"{progress_bar(done, total)} chip {done}/{total}")
    else:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Modelling chips")
            yield lambda done, total: bar.update(task, completed=done, total=total)
