import json
import random

import pytest

import tilescout as ts
from tilescout.exploration.comparison import is_tie

WORK = "matmul:m=24,n=64,k=40"


def noisy(generator, seconds, noise):
    return [seconds * generator.lognormvariate(0, noise) for _ in range(9)]


@pytest.mark.parametrize(
    ("slower", "noise", "fewest", "most"), [(1, 0.2, 186, 200), (1.02, 0.001, 200, 200), (1.2, 0.03, 0, 0)]
)
def test_a_difference_within_the_noise_is_a_tie(slower, noise, fewest, most):
    generator = random.Random(0)
    ties = sum(is_tie(noisy(generator, 1, noise), noisy(generator, slower, noise)) for _ in range(200))
    assert fewest <= ties <= most


def test_drift_that_touches_both_hides_no_difference():
    drift = [1, 3, 2, 5, 1, 4, 2, 3, 1]
    assert not is_tie(drift, [1.1 * each for each in drift])


def test_schedules_and_a_library_side_by_side():
    space = ts.explore(WORK, threads=1)
    narrow, wide = (space.attempt("packed", rows=2, vectors=vectors, unroll=1) for vectors in (1, 4))
    found = ts.compare({"narrow": narrow, "<wide>": wide.record}, "numpy", narrow.kernel(), rounds=3)
    assert list(found.contenders) == ["narrow", "<wide>", "numpy", "packed"]
    assert found.contenders[found.fastest].ratio == 1 and found.contenders[found.fastest].tied
    assert all(len(each.samples) == 3 and each.ratio >= 1 for each in found.contenders.values())
    differing = repr(found).partition("knobs that differ")[2].partition("\n\n")[0]
    assert [line.split() for line in differing.splitlines()[2:]] == [["vectors", "1", "4", "1"]]
    changed = [line for line in found.diff("narrow", "<wide>").splitlines() if "multiply-add" in line]
    assert [(line[0], line.split()[2][0]) for line in changed] == [("-", "2"), ("+", "8")]
    assert found.diff("narrow", "packed") == ""
    assert "&lt;wide&gt;" in found._repr_html_() and "<wide>" not in found._repr_html_()
    json.dumps(found.to_json())
    with pytest.raises(ts.Error, match="numpy is a library"):
        found.diff("numpy", "narrow")


def test_modelled_times_are_exact_and_say_so():
    space = ts.explore("matmul:m=1024,n=1024,k=1024,dtype=float16", "npu")
    single, double = (space.attempt("blocked", m_block=2, n_block=2, k_block=2, depth=depth) for depth in (1, 2))
    found = ts.compare({"single": single, "double": double}, double)
    assert found.contenders["single"].seconds == pytest.approx(single.seconds)
    assert found.judge("single", "double") == f"double is {single.seconds / double.seconds:.2f}x as fast as single."
    assert found.judge("double", "blocked") == "double and blocked tie."
    assert "modelled time" in repr(found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name the workload first"),
        (("packed", "numpy"), "Name the workload first"),
        ((WORK, "nunpy"), "Did you mean numpy"),
        ((WORK, "stream"), "declines"),
        ((WORK, 3), "A contender is"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ts.Error, match=message):
        ts.compare(*arguments)


def test_kernels_of_two_workloads_are_not_compared():
    with pytest.raises(ts.Error, match="one workload at a time"):
        ts.compare(WORK, ts.build("matmul:m=2,n=2,k=2"))
