"""The records that ship for CPUs steer a search, and never stand in for a machine's own defaults."""

import statistics

import pytest
from scipy.stats import spearmanr

import tilescout as ts
from tilescout.backends.cpu.target import INSTRUCTION_SETS, Cpu
from tilescout.logs.record import fastest
from tilescout.logs.store import SHIPPED, Store
from tilescout.search.build import choose
from tilescout.search.model import CostModel
from tilescout.search.session import Session
from tilescout.search.space import Space
from tilescout.search.transfer import neighbours
from tilescout.search.validity import RecordValidator

PRIORS = Store.priors()
# The machine that they were measured on.
DEVICE = next(PRIORS.records()).target["device"]
XEON = Cpu("cpu", DEVICE, INSTRUCTION_SETS["avx512vnni"], 48 << 10, 1280 << 10, 48 << 20, 2)
OPERATORS = ["matmul", "conv2d", "attention"]


@pytest.mark.parametrize("op", OPERATORS)
def test_they_rank_the_schedules_of_a_shape_that_is_left_out(op):
    correlations = []
    for key in PRIORS.workloads(op):
        space, records = Space(ts.workload(key), XEON), [each for each in PRIORS.records(key) if each.ok]
        assert all(map(RecordValidator(space).is_valid, records))
        others = [each for each in neighbours(space, Store(), PRIORS) if each.work != space.work]
        shares = CostModel(space, others).predict([RecordValidator(space).candidate(each) for each in records])
        correlations.append(-spearmanr(shares, [each.score for each in records]).statistic)
    # The records are a search's, most of them close in speed. Chance gives 0, with a deviation under 0.1.
    assert statistics.mean(correlations) > 0.15


@pytest.mark.parametrize("op", OPERATORS)
def test_a_search_from_an_empty_log_starts_with_their_best(op):
    key = next(iter(PRIORS.workloads(op)))
    space, best = Space(ts.workload(key), XEON), fastest(PRIORS.records(key))

    def first_trials(priors):
        session = Session(space, Store(), trials=64)
        session.priors = priors or session.priors
        return [trial.candidate for trial in session.propose(len(space.families) + 3)]

    assert RecordValidator(space).candidate(best) in set(first_trials(None)) - set(first_trials([Store()]))


def test_build_takes_them_only_if_they_are_named_as_its_log():
    work = ts.workload("matmul:m=256,n=256,k=256")
    assert choose(work, XEON, Store()).origin == "default"
    assert choose(work, XEON, Store(SHIPPED / "priors")).origin == "tuned"
