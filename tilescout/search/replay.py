"""Run the real search against recorded timings."""

from collections.abc import Mapping

from tilescout.backends import Target
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure.replay import RecordedSpace, ReplayLab, Timings
from tilescout.ops import Workload
from tilescout.search import metaschedule
from tilescout.search.job import Job
from tilescout.search.session import Session


def replay(
    timings: Mapping[Workload, Timings], target: Target, store: Store, trials: int, strategy: str, seed: int = 0
) -> list[Record]:
    """Tune each recorded space in turn, into a store whose other records the model learns from."""
    records: list[Record] = []

    def open_session(work: Workload) -> Session:
        session = Session(RecordedSpace(work, target, timings[work]), store, trials, seed, strategy)
        # They may hold the very shape that a comparison leaves out.
        session.priors = []
        return session

    weights = dict.fromkeys(timings, 1.0)
    metaschedule.search(Job(weights, ReplayLab(timings), open_session, lambda _, record: records.append(record)))
    return records
