"""The search's decisions, on timings that were recorded once, so that no clock has a say."""

import collections
import statistics
import time

import pytest
from folders import FIXTURES
from scipy.stats import spearmanr

import tilescout as ts
from tilescout import tables
from tilescout.backends.cpu.target import INSTRUCTION_SETS, Cpu
from tilescout.logs import store as stores
from tilescout.logs.store import Store
from tilescout.measure.trial import OutOfTime
from tilescout.search.job import Job
from tilescout.search.model import CostModel
from tilescout.search.replay import ReplayMeasurer, replay
from tilescout.search.session import Session
from tilescout.search.space import Space
from tilescout.search.transfer import neighbours

TARGET = Cpu("cpu", "recorded", INSTRUCTION_SETS["avx512vnni"], 48 << 10, 1280 << 10, 48 << 20, 1)


@pytest.fixture(autouse=True)
def _no_shipped_records(monkeypatch, tmp_path):
    monkeypatch.setattr(stores, "SHIPPED", tmp_path / "shipped")


@pytest.fixture(scope="module")
def recorded():
    timings, spaces = collections.defaultdict(dict), {}
    for row in tables.read_table(FIXTURES / "recorded_spaces.csv", ["workload"]):
        work, seconds = ts.workload(row.cells.pop("workload")), float(row.cells.pop("microseconds")) / 1e6
        space = spaces[work] = spaces.get(work) or Space(work, TARGET)
        knobs = {name: int(value) if value.isdigit() else value for name, value in row.cells.items()}
        timings[work][space.nearest("packed", knobs)] = seconds
    return dict(timings)


def best_after(records, timings):
    return min(record.seconds for record in records) / min(timings.values())


@pytest.mark.parametrize("strategy", ["xgboost", "random"])
def test_a_strategy_keeps_to_its_budget_and_its_seed(recorded, tmp_path, strategy):
    runs = [
        replay(recorded, TARGET, Store(tmp_path / name), 10, strategy, seed)
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    first, same, other = ([(record.workload, record.candidate) for record in run] for run in runs)
    assert first == same != other
    assert len(set(first)) == len(first) == 10 * len(recorded)
    assert any(record.predicted for record in runs[0]) == (strategy == "xgboost")


def test_a_shape_that_was_left_out_is_ranked_and_tuned_from_the_others(recorded, tmp_path):
    everything = replay(recorded, TARGET, Store(), 1000, "random")
    assert len(everything) == sum(map(len, recorded.values()))
    correlations, guided, blind = [], [], []
    for number, (work, timings) in enumerate(recorded.items()):
        others = Store(tmp_path / f"without {number}")
        for record in everything:
            if record.workload != work.key:
                others.append(record)
        space = Space(work, TARGET)
        predicted = CostModel(space, neighbours(space, others)).predict(list(timings))
        correlations.append(-spearmanr(predicted, list(timings.values())).statistic)
        guided.append(best_after(replay({work: timings}, TARGET, others, 8, "xgboost"), timings))
        blind.append(best_after([record for record in everything if record.workload == work.key][:8], timings))
    assert statistics.mean(correlations) > 0.4
    assert max(guided) < 1.05 and statistics.mean(guided) < statistics.mean(blind)


def landscape(seconds):
    """A family of 16 x 16 x 16 points, too many to rank whole, with these times."""

    @ts.register
    class Grid(ts.Family):
        name, op, target = "grid", "matmul", "cpu"
        schedule = None

        def knobs(self, work, target):
            return dict.fromkeys("xyz", range(16))

    def space(work):
        return Space(work, TARGET, "grid")

    timings = {point: seconds(**point.knobs) for point in space(ts.workload("matmul:m=1,n=1,k=1")).points("grid")}
    return space, collections.defaultdict(lambda: timings)


def run_job(weights, seconds, trials, stop_after=None):
    space, timings = landscape(seconds)
    records, measurer = [], ReplayMeasurer(timings)
    measurer.deadline = time.monotonic() + 1e6 if stop_after else measurer.deadline

    def keep(entry, record):
        records.append(record)
        if len(records) == stop_after:
            raise OutOfTime

    Job(weights, measurer, lambda work: Session(space(work), Store(), trials), keep).run()
    return records


def test_the_search_descends_to_the_optimum_around_failures_and_then_stops():
    def bowl(x, y, z):
        return None if x == y else 1 + 0.05 * (abs(x - 11) + abs(y - 3) + abs(z - 7))

    records = run_job({ts.workload("matmul:m=8,n=8,k=8"): 1}, bowl, 4096)
    assert min((record for record in records if record.ok), key=lambda record: record.seconds).seconds == 1
    assert len(records) < 400 and not records[0].ok


def test_time_goes_where_most_can_be_saved():
    light, heavy = ts.workload("matmul:m=8,n=8,k=8"), ts.workload("matmul:m=8,n=8,k=9")
    records = run_job({light: 1, heavy: 1000}, lambda x, y, z: 50 - x - y - z, 4096, stop_after=56)
    assert [record.workload for record in records[:8]] == [heavy.key] * 4 + [light.key] * 4
    assert sum(record.workload == heavy.key for record in records) >= 48


@pytest.mark.parametrize(
    "wrong", [{"trials": 0}, {"trials": 1.5}, {"seconds": -1}, {"seed": "a"}, {"strategy": "best"}, {"family": "packd"}]
)
def test_bad_settings_are_refused(wrong):
    with pytest.raises(ts.Error, match=next(iter(wrong))):
        ts.tune("matmul:m=8,n=8,k=8", threads=1, **wrong)
