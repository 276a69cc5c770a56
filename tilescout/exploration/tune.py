"""`tilescout.tune`: one workload's search, with a line of progress in a notebook and a result that draws itself."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.errors import Error, TuningError
from tilescout.exploration.models import is_model
from tilescout.logs.record import Record
from tilescout.logs.store import Folder
from tilescout.ops import Workload
from tilescout.ops.functions.function import as_workload
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Paragraph, in_notebook, printable
from tilescout.report.history import History
from tilescout.search.result import Progress, SearchResult
from tilescout.search.tune import SearchOptions, tune_many

# A modelled trial takes milliseconds, and a browser cannot redraw that often.
_REDRAW_SECONDS = 0.2


@dataclass(frozen=True, repr=False)
class Result(Displayable, SearchResult):
    # For a range of sizes or a model, the result of each workload that was tuned. The other fields are the largest's.
    samples: tuple["Result", ...] = ()
    # For a model, how its race against the untuned one ended.
    _races: tuple[Record, ...] = ()

    def history(self) -> History:
        return History(str(self.workload), self.records)

    def _blocks(self) -> Iterator[Block]:
        yield from (Paragraph(race_summary(each)) for each in self._races)
        yield from self.history()._blocks()


def race_summary(race: Record) -> str:
    name, gain, taken = race.details.get("model"), race.details.get("gain"), units.duration(race.seconds)
    if isinstance(gain, float) and gain > 1:
        return f"{name} takes {taken}, which is {gain:.2f}x its untuned speed."
    return f"{name} takes {taken}. Nothing that was found makes it faster, so it keeps its untuned schedules."


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """In a notebook, one line that is rewritten in place and cleared at the end. Elsewhere, nothing."""
    if not in_notebook():
        yield lambda text: None
        return
    from IPython.display import display

    handle = display({"text/plain": "starting the workers"}, raw=True, display_id=True)
    drawn = 0.0

    def show(text: str) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > _REDRAW_SECONDS:
            handle.update({"text/plain": printable(text)}, raw=True)
            drawn = time.monotonic()

    farewell = ""
    try:
        yield show
    except KeyboardInterrupt:
        farewell = "Interrupted. Every finished trial is in the log, and running the cell again resumes."
        raise
    finally:
        handle.update({"text/plain": farewell}, raw=True)


def tune(
    workload: Any,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    threads: int | None = None,
    logs: Folder = None,
    seed: int = 0,
    family: str | None = None,
    strategy: Any = "xgboost",
    ray: str | None = None,
    rpc: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    knobs: Mapping[str, Any] | None = None,
    space: Any = None,
    cost_model: Any = None,
    builder: Any = None,
    runner: Any = None,
    database: Any = None,
    shapes: Mapping[str, Any] | None = None,
    state: Any = None,
) -> Result:
    """Search for a fast schedule, and log every trial. A repeated call resumes.

    Parameters
    ----------
    workload : str, Workload, PrimFunc, list of TE tensors, or an ONNX model
        What to compute, such as "matmul:m=128,n=1536,k=384", a function of your own, or a model's path.
    target : str or Target
        The machine, such as "cpu", "cuda" or "npu:wormhole". `list_targets` names them.
    trials : int, optional
        How many records the log should hold for this workload and target, or for each sample of a range of sizes.
        It is 64 unless `seconds` is given.
    seconds : float, optional
        A limit on the time of the whole call. A model's final race always finishes, and may run past it.
    threads : int, optional
        How many CPU threads the kernel uses. By default, every CPU that the process may use.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    seed : int
        Seeds the search's random choices.
    family : str, optional
        Search only this schedule family.
    strategy : str or SearchStrategy
        "xgboost", which a cost model guides, "random", or one of MetaSchedule's strategies.
    ray : str, optional
        The address of a Ray cluster to spread the trials over.
    rpc : str, optional
        HOST:PORT of a board that runs TVM's RPC server, to measure on.
    progress : callable, optional
        Called after each trial with a `Progress`. Without it, a notebook shows a line of progress.
    knobs : dict, optional
        Knobs to hold at these values. Families that lack one are left out.
    space : SpaceGenerator, optional
        One of MetaSchedule's spaces, to search in place of the families.
    cost_model : CostModel, optional
        One of MetaSchedule's cost models, to guide the strategy in place of tilescout's.
    builder : Builder, optional
        One of MetaSchedule's builders, to compile the kernels that are timed. It implies TVM's LocalRunner.
    runner : Runner, optional
        One of MetaSchedule's runners, to time the kernels. Each is still checked first.
    database : Database, optional
        One of MetaSchedule's databases. The strategy reads it, and it gets each working trial, as the log does.
    shapes : dict, optional
        For a model, the sizes of its inputs, as in `compile`.
    state : dict or "auto", optional
        For a model, the outputs that it keeps, as in `compile`.
    """
    given = locals()
    options = SearchOptions(**{each.name: given[each.name] for each in fields(SearchOptions)})
    if (shapes or state) and not is_model(workload):
        raise Error("Shapes and state are for an ONNX model. A workload has its sizes in its fields.")
    work = None if is_model(workload) else as_workload(workload)
    with ExitStack() as stack:
        shown = progress or _shown_by(stack.enter_context(status_line()))
        if work:
            outcomes, races = tune_many({work: 1.0}, options, shown), list[Record]()
        else:
            outcomes, races = _tune_model(workload, options, shapes, state, shown)
    results = []
    for outcome in outcomes.values():
        if isinstance(outcome, Error):
            raise outcome
        results.append(Result(**vars(outcome)))
    if work and not work.symbols:
        return results[0]
    largest = max(reversed(results), key=lambda each: each.workload.flops)
    return replace(largest, samples=tuple(results), _races=tuple(races))


def _tune_model(
    path: Any, options: SearchOptions, shapes: Any, state: Any, progress: Callable[[Progress], None]
) -> tuple[dict[Workload, SearchResult | Error], list[Record]]:
    from tilescout.exploration.models.tune import tune_models
    from tilescout.graph.tasks import model_tasks

    model = model_tasks(path, backends.resolve(options.target, options.threads), shapes, state=state)
    if not model.workloads:
        raise TuningError("The model has no matmul, convolution, attention, norm or softmax to tune.")
    return tune_models([model], model.workloads, options, progress)


def _shown_by(show: Callable[[str], None]) -> Callable[[Progress], None]:
    return lambda progress: show(_line(progress))


def progress_bar(done: int, total: int) -> str:
    filled = 20 * done // total
    return "\u2588" * filled + "\u2591" * (20 - filled)


def _line(progress: Progress) -> str:
    trials, limit, best = progress.trials, progress.trial_limit, progress.best
    bar = f"{progress_bar(trials, limit)} " if limit else ""
    found = (
        f"best {units.duration(best.seconds)}{' modelled' * best.modelled} ({best.family})"
        if best
        else "none works yet"
    )
    return f"{bar}trial {trials}{f'/{limit}' if limit else ''}: {found}, about {progress.seconds_left:.0f} s left"
