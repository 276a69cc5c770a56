"""The stock family, users' own functions, and MetaSchedule's database."""

import numpy as np
import pytest
import tvm
from families import SMALL
from tvm import te
from tvm.s_tir import meta_schedule

import tilescout as ts
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.logs.store import Store
from tilescout.ops.functions.function import as_workload
from tilescout.search.database import export_database
from tilescout.search.space import Space


def distances(terms=24):
    x, y = te.placeholder((20, 24), name="x"), te.placeholder((12, 24), name="y")
    k = te.reduce_axis((0, terms))
    sums = te.compute((20, 12), lambda i, j: te.sum((x[i, k] - y[j, k]) * (x[i, k] - y[j, k]), k), name="sums")
    return [x, y, te.compute((20, 12), lambda i, j: te.sqrt(sums[i, j]), name="distance")]


def test_a_function_is_tuned_built_and_exported_for_stock_metaschedule(tmp_path):
    result = ts.tune(distances(), trials=5, threads=1, family="stock")
    assert [(record.family, record.outcome) for record in result.records] == [("stock", "ok")] * 5
    function = te.create_prim_func(distances())
    kernel = ts.build(function, threads=1, require="tuned")
    x, y = (np.random.default_rng(rows).random((rows, 24), np.float32) for rows in (20, 12))
    expected = np.linalg.norm(x[:, None] - y, axis=-1)
    np.testing.assert_allclose(kernel(x, y=y), expected, rtol=1e-5)

    ts.tune(SMALL, trials=1, threads=1)
    ts.tune(SMALL, trials=2, threads=1, family="stock")
    target = ts.target("cpu", 1)
    report = export_database(Store(), tmp_path / "database", target)
    assert report["exported"] == 8 and not report["left_out"]
    with pytest.raises(ts.LogError, match="already holds"):
        export_database(Store(), tmp_path / "database", target)

    database = meta_schedule.database.JSONDatabase(work_dir=str(tmp_path / "database"))
    assert len(database) == 8
    assert database.query_schedule(tvm.IRModule({"main": ts.workload(SMALL).definition()}), target.tvm_target(), "main")
    schedule = meta_schedule.tir_integration.compile_tir(database, function, target.tvm_target())
    out = tvm.runtime.empty((20, 12), "float32")
    tvm.tirx.build(schedule.mod, "llvm")["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(y), out)
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-5)


def test_the_check_of_a_function_catches_one_dropped_term():
    runner = CpuRunner(as_workload(distances()), ts.target("cpu", 1))
    assert runner.compare(as_workload(distances(23)).reference(runner.inputs), runner.expected).problem
    assert not runner.compare(runner.work.reference(runner.inputs).astype(np.float32), runner.expected).problem


def test_a_function_that_needs_positive_inputs_is_checked_on_them():
    x = te.placeholder((40,))
    kernel = ts.build([x, te.compute((40,), lambda i: te.log(x[i]))], threads=1)
    np.testing.assert_allclose(kernel(np.full(40, np.e, np.float32)), 1, rtol=1e-6)


def test_what_is_no_function_is_refused():
    x = te.placeholder((te.var("n"),), name="x")
    for value, message in (([x, te.compute(x.shape, lambda i: x[i])], "fixed shape"), (42, "type int")):
        with pytest.raises(ts.WorkloadError, match=message):
            ts.tune(value)


@pytest.mark.parametrize(
    "work",
    [
        "matmul:m=7,n=13,k=1,bias=1,act=relu",
        "conv2d:n=1,ic=3,h=9,w=8,oc=4,kernel=3,stride=2,pad=1",
        "attention:batch=1,heads=2,q_len=5,kv_len=6,dim=8,causal=1",
    ],
)
def test_stock_serves_each_operator_when_it_is_named(work):
    assert "stock" not in Space(ts.workload(work), ts.target("cpu", 1)).families
    assert "elements against" in ts.build(work, threads=1, family="stock").checked
