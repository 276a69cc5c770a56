"""TVM's parts in tilescout's search, tilescout's in TVM's, and records that go between the two."""

import json
import sys
import types

import kernels
import numpy as np
import pytest
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import tilescout as ts
from tilescout.backends.cuda import toolchain
from tilescout.logs.store import Store
from tilescout.metaschedule import Builder, CostModel, Database, Runner, Space, Strategy, expand
from tilescout.schedules.stock import rules_target, tune_context
from tilescout.search.database import export_database, merge_database
from tilescout.search.metaschedule import traces

WORK, NPU_WORK = "matmul:m=24,n=40,k=16", "matmul:m=128,n=128,k=128,dtype=bfloat16"
TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})
X = np.random.default_rng(0).random((16, 24), np.float32)


@pytest.fixture(autouse=True)
def _quick_tvm(monkeypatch):
    """TVM's TuneContext imports them all, which takes half a minute, and no test needs one."""
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
    # Its logging fails on pytest's handlers, which have no names.
    monkeypatch.setattr(ms.tir_integration, "get_loggers_from_work_dir", lambda folder, names: [None] * len(names))


def gram():
    x, y, k = te.placeholder(X.shape, name="x"), te.placeholder(X.shape, name="y"), te.reduce_axis((0, 24))
    return te.create_prim_func([x, y, te.compute((16, 16), lambda i, j: te.sum(x[i, k] * y[j, k], k), name="gram")])


def assert_is_gram(module):
    x, out = tvm.runtime.tensor(X), tvm.runtime.empty((16, 16), "float32")
    tvm.tirx.build(module, ts.target(TARGET).tvm_target())["main"](x, x, out)
    np.testing.assert_allclose(out.numpy(), X @ X.T, rtol=1e-5)


def evolution():
    return ms.search_strategy.EvolutionarySearch(population_size=24, init_min_unmeasured=8, genetic_num_iters=1)


def tiling():
    rules = [ms.schedule_rule.MultiLevelTiling("SSRSRS"), ms.schedule_rule.ParallelizeVectorizeUnroll(-1, 16)]
    return ms.space_generator.PostOrderApply(sch_rules=rules)


def tune_tir(folder, trials=3, **parts):
    parts = {"cost_model": "random", "num_tuning_cores": 1, "seed": 1} | parts
    return ms.tune_tir(gram(), TARGET, str(folder), trials, num_trials_per_iter=trials, **parts)


@derived_object
class Spy(ms.cost_model.PyCostModel):
    def __init__(self, error=None):
        self.error, self.ranked, self.taught = error, [], []

    def predict(self, context, candidates):
        if self.error:
            raise self.error
        self.module = context.mod
        self.ranked += [each.sch for each in candidates]
        return np.arange(len(candidates), dtype=float)

    def update(self, context, candidates, results):
        self.taught += [traces.candidate_of(each.sch) for each in candidates]


@derived_object
class Instant(ms.runner.PyRunner):
    """Loads each library as TVM's runner does, and reports a time that no kernel has."""

    def run(self, inputs):
        assert all(tvm.runtime.load_module(each.artifact_path).implements_function("main") for each in inputs)
        return [ms.runner.RunnerFuture(lambda: True, lambda: ms.runner.RunnerResult([1e-12], None)) for _ in inputs]


@derived_object
class InProcess(ms.builder.PyBuilder):
    """The steps of TVM's LocalBuilder, whose workers take half a minute to start."""

    def __init__(self, error=None):
        self.error, self.count = error, 0

    def build(self, inputs):
        self.count += len(inputs)
        steps = ms.builder.local_builder
        paths = (None if self.error else steps.default_export(tvm.tirx.build(x.mod, x.target)) for x in inputs)
        return [ms.builder.BuilderResult(each, self.error) for each in paths]


def test_a_cost_model_sees_the_definition_sampled_knobs_and_every_result():
    earlier = ts.tune(NPU_WORK, "npu", trials=2).records
    records = ts.tune(NPU_WORK, "npu", trials=8, cost_model=(spy := Spy())).records
    assert records[:2] == earlier and spy.taught == [each.candidate for each in records]
    tvm.ir.assert_structural_equal(spy.module["main"], ts.workload(NPU_WORK).definition())
    schedule = spy.ranked[-1]
    assert len(schedule.trace.decisions) == len(traces.candidate_of(schedule).knobs) > 1


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"strategy": evolution()},
        lambda: {"strategy": evolution(), "cost_model": ms.cost_model.RandomModel(seed=0)},
        lambda: {"strategy": ms.search_strategy.ReplayTrace()},
        lambda: {"strategy": ms.search_strategy.ReplayFunc()},
        lambda: {"strategy": Strategy(), "cost_model": CostModel(), "space": Space()},
    ],
)
def test_a_strategy_resumes_repeats_nothing_and_keeps_to_its_seed(parts, tmp_path):
    def run(name):
        ts.tune(NPU_WORK, "npu", trials=3, logs=tmp_path / name, **parts())
        return [each.candidate for each in ts.tune(NPU_WORK, "npu", trials=6, logs=tmp_path / name, **parts()).records]

    first = run("a")
    assert first == run("b") and len(set(first)) == 6


def test_tvms_xgboost_learns_from_the_knobs():
    model = ms.cost_model.XGBModel(num_warmup_samples=4, num_tuning_cores=1)
    ts.tune(NPU_WORK, "npu", trials=8, strategy=evolution(), cost_model=model)
    [group] = model.data.values()
    assert len({each.tobytes() for each in group.features}) == 8


@pytest.mark.parametrize("strategy", ["xgboost", "random"])
def test_tvms_space_gives_records_that_build_rebuilds(strategy):
    ts.tune(WORK, TARGET, trials=2, space=tiling(), strategy=strategy)
    result = ts.tune(WORK, TARGET, trials=3, space=tiling(), strategy=strategy)
    assert [(each.family, each.outcome) for each in result.records] == [("metaschedule", "ok")] * 3
    kernel = ts.build(WORK, threads=1, require="tuned")
    assert kernel.knobs == result.best.knobs
    a, b = ts.workload(WORK).sample_inputs().values()
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


def test_an_exception_of_a_users_part_reaches_the_caller():
    with pytest.raises(KeyboardInterrupt):
        ts.tune(NPU_WORK, "npu", trials=4, cost_model=Spy(KeyboardInterrupt()))
    with pytest.raises(ts.TuningError, match=r"A part of the search failed: .*mine"):
        ts.tune(NPU_WORK, "npu", trials=4, cost_model=Spy(ZeroDivisionError("mine")))


def test_knobs_are_pinned(cli):
    free = ts.tune(NPU_WORK, "npu", trials=6).records
    name = next(name for name in free[0].knobs if len({each.knobs.get(name) for each in free}) > 1)
    value = free[0].knobs[name]
    pinned = ts.tune(NPU_WORK, "npu", trials=8, knobs={name: value}).records
    assert [each.knobs[name] for each in pinned] == [value] * 8
    done = cli("tune", NPU_WORK, "--target", "npu", "--trials", 8, "--knob", f"{name}={value}", "--json")
    assert done.json["trials"] == 8 and done.json["best"]["knobs"][name] == value


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: {"knobs": {"ordre": "rows"}}, "Did you mean order"),
        (lambda: {"knobs": {"order": "diagonal"}}, "outside the knob's range"),
        (lambda: {"cost_model": ms.cost_model.RandomModel}, "instance of MetaSchedule's CostModel"),
        (lambda: {"space": tiling(), "family": "packed"}, "space of TVM's has none"),
        (lambda: {"space": tiling(), "strategy": Strategy()}, "needs space=Space"),
        (lambda: {"runner": Instant(), "target": "npu"}, "need a CPU or a GPU"),
        (lambda: {"builder": InProcess(), "runner": Runner()}, "only its own builder's"),
        (lambda: {"database": Database("one"), "logs": "other"}, "different folders"),
    ],
)
def test_parts_that_do_not_fit_are_refused(wrong, message):
    with pytest.raises(ts.Error, match=message):
        ts.tune(WORK, threads=1, **wrong())


def test_tvms_targets_are_accepted():
    for name in ("cpu:avx512vnni", "cpu:avxvnni", "cpu:avx2", "cpu:sse2", "cpu:neondot", "cpu:neon", "cuda:sm_90"):
        assert ts.target(ts.target(name, 3).tvm_target()).identity == ts.target(name, 3).identity
    assert ts.target(TARGET) == ts.target("cpu", 1)
    assert ts.target(tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"})).lanes == 8
    with pytest.raises(ts.TargetError, match="contradicts"):
        ts.target(TARGET, 2)
    with pytest.raises(ts.TargetError, match="no backend for TVM's target c"):
        ts.target(tvm.target.Target("c"))


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"space": Space(), "strategy": evolution(), "cost_model": "xgb"},
        lambda: {"space": Space(), "strategy": Strategy(), "cost_model": CostModel()},
        lambda: {"space": tiling(), "strategy": evolution(), "cost_model": CostModel()},
    ],
)
def test_tune_tir_fills_the_log(parts, logs, tmp_path):
    database = tune_tir(tmp_path, builder=Builder(), runner=Runner(), database=Database(logs), **parts())
    records = list(Store().records())
    assert len(database) == len(database.get_all_tuning_records()) == len(records) == 3
    assert all("elements against" in each.checked for each in records)
    assert_is_gram(ms.tir_integration.compile_tir(database, gram(), TARGET).mod)
    assert ts.build(gram(), TARGET).origin == "tuned"


def test_tvms_database_holds_knobs_that_expand(tmp_path):
    database = tune_tir(tmp_path, space=Space(), strategy=Strategy(), builder=Builder(), runner=Runner())
    best = ms.tir_integration.compile_tir(database, gram(), TARGET)
    program = expand(best, TARGET)
    assert len(database) == 3 and not traces.has_knobs(program)
    assert_is_gram(program)


def test_a_gpus_rules_need_no_import_of_tvms_intrinsics():
    generator = ms.space_generator.PostOrderApply(sch_rules=[ms.schedule_rule.AutoBind()])
    context = tune_context(tvm.IRModule({"main": gram()}), rules_target(ts.target("cuda:sm_80")), generator)
    assert "threadIdx.x" in context.generate_design_space()[0].mod.script()


def test_tvms_simplifier_leaves_a_written_programs_exponential_right(logs):
    work = ts.workload("attention:batch=1,heads=1,q_len=20,kv_len=40,dim=8,softcap=2")
    ts.explore(work, TARGET).attempt("fused")
    program = ms.tir_integration.compile_tir(Database(logs), work.definition(), TARGET).mod
    inputs, out = work.sample_inputs(), tvm.runtime.empty(work.output.shape, "float32")
    tvm.compile(program, TARGET)(*map(tvm.runtime.tensor, inputs.values()), out)
    np.testing.assert_allclose(out.numpy(), kernels.attention(work, inputs), atol=1e-5)


@pytest.mark.skipif(toolchain.find_compiler() is None, reason="there is no CUDA compiler")
def test_tvm_compiles_a_gpus_written_program(tmp_path):
    target = ts.target("cuda:sm_80").tvm_target()
    context = ms.TuneContext(gram(), target=target, space_generator=Space(), search_strategy=Strategy())
    context.pre_tuning(1)
    [candidate] = context.generate_measure_candidates()
    tvm.compile(module := expand(candidate.sch, target), target).export_library(tmp_path / "gram.so")
    assert b"cuLaunchKernelEx" in (tmp_path / "gram.so").read_bytes()
    # Built for the host's memory, it gets as far as the launcher.
    with pytest.raises(ValueError, match="on one GPU"):
        tvm.tirx.build(module, "llvm")["main"](*map(tvm.runtime.tensor, (X, X, np.ones((16, 16), "f"))))
    with pytest.raises(ts.TuningError, match="no family packed"):
        ms.TuneContext(gram(), target=target, space_generator=Space("packed"))


@pytest.mark.gpu
def test_tvms_parts_build_and_run_a_gpus_written_program(tmp_path):
    if not ts.target("cuda:sm_90").runnable:
        pytest.skip("needs a Hopper GPU")
    work, target = ts.workload("matmul:m=256,n=256,k=4096,dtype=float16"), ts.target("cuda")
    for trials, parts in ((2, {"builder": InProcess()}), (4, {"runner": ms.runner.LocalRunner(timeout_sec=60)})):
        assert ts.tune(work, target, trials=trials, **parts).records[-1].details["runner"] == "LocalRunner"
    schedule = ms.tir_integration.compile_tir(Database(), work.definition(), target.tvm_target())
    inputs = work.sample_inputs()
    arrays = [tvm.runtime.tensor(each, tvm.cuda()) for each in (*inputs.values(), np.zeros((256, 256), "float16"))]
    tvm.compile(schedule.mod, target.tvm_target())(*arrays)
    expected = inputs["a"].astype(float) @ inputs["b"]
    np.testing.assert_allclose(arrays[-1].numpy(), expected, atol=2e-3 * np.abs(expected).max())


def test_tvms_builder_runner_and_database_serve_tune(tmp_path):
    work, database = f"{WORK},const_b=1", ms.database.JSONDatabase(work_dir=str(tmp_path))
    parts = {"builder": (builder := InProcess()), "database": database, "strategy": evolution()}
    records = ts.tune(work, TARGET, trials=3, **parts).records
    assert builder.count == len(database) == 3
    assert all("guard bytes" in each.checked and each.details["runner"] == "LocalRunner" for each in records)
    best = ms.tir_integration.compile_tir(database, ts.workload(work).definition(), TARGET)
    assert traces.candidate_of(best).knobs == ts.build(work, TARGET, require="tuned").knobs


def test_another_runners_times_are_ranked_beside_the_logs_best(logs):
    earlier = ts.tune(WORK, TARGET, trials=1, builder=Builder(), runner=Runner(), database=Database(logs)).best
    later = ts.tune(WORK, TARGET, trials=2, runner=Instant()).records[1]
    assert "runner" not in earlier.details and later.seconds == pytest.approx(1e-12)
    assert later.score == pytest.approx(earlier.score)


def test_another_runner_is_given_no_wrong_kernel_and_its_failure_is_no_record():
    @ts.register
    class Zeros(ts.Family):
        name, op, target = "zeros", "function", "cpu"

        def knobs(self, work, target):
            return {}

        def schedule(self, work, target, knobs):
            inputs = [te.placeholder(X.shape, name=name) for name in "xy"]
            return te.create_prim_func([*inputs, te.compute((16, 16), lambda i, j: 0.0)])

    with pytest.raises(ts.TuningError, match="1 x zeros, wrong"):
        ts.tune(gram(), TARGET, trials=1, family="zeros", runner=Instant())
    with pytest.raises(ts.TuningError, match=r"The builder failed on .*out of ink"):
        ts.tune(WORK, TARGET, trials=1, builder=InProcess("out of ink"), runner=Instant())
    assert [each.family for each in Store().records()] == ["zeros"]


def test_the_log_does_not_trust_another_runner(logs, tmp_path):
    tune_tir(
        tmp_path, 2, space=tiling(), strategy="replay-trace", builder=Builder(), runner=Instant(), database=Database()
    )
    assert [each.seconds > 1e-9 and "elements against" in each.checked for each in Store().records()] == [True] * 2


def test_the_runner_times_no_wrong_kernel(tmp_path):
    @ts.register
    class Zeros(ts.Family):
        name, op, target = "zeros", "function", "cpu"

        def knobs(self, work, target):
            return {"fill": [0.0, 0.5]}

        def schedule(self, work, target, knobs):
            inputs = [te.placeholder(X.shape, name=name) for name in "xy"]
            return te.create_prim_func([*inputs, te.compute((16, 16), lambda i, j: knobs["fill"])])

    parts = {"space": Space("zeros"), "strategy": Strategy(), "builder": Builder(), "runner": Runner()}
    database = tune_tir(tmp_path, database=Database(), **parts)
    assert [each.outcome for each in Store().records()] == ["wrong"] * 2
    assert ms.tir_integration.compile_tir(database, gram(), TARGET) is None


def test_the_builder_and_the_runner_work_outside_a_search():
    [built] = (builder := Builder()).build([ms.builder.BuilderInput(tvm.IRModule({"main": gram()}), TARGET)])
    [future] = Runner().run([ms.runner.RunnerInput(built.artifact_path, "llvm", [])])
    assert builder and float(future.result().run_secs[0]) > 0
    with pytest.raises(ts.TuningError, match="Give builder="):
        Runner().run([ms.runner.RunnerInput("another.tar", "llvm", [])])


def test_the_space_refuses_tvms_builder(tmp_path, monkeypatch):
    monkeypatch.setattr(ms.builder.LocalBuilder._cls, "_sanity_check", lambda self: None)
    with pytest.raises(ts.TuningError, match="Give builder="):
        tune_tir(tmp_path, space=Space(), runner=Runner())


def test_a_written_family_is_exported_and_merged_back(tmp_path, cli):
    best, target = ts.tune(WORK, threads=1, trials=2).best, ts.target("cpu", 1)
    assert export_database(Store(), tmp_path / "stock", target)["exported"] == 2
    definition = ts.workload(WORK).definition()
    found = ms.tir_integration.compile_tir(
        ms.database.JSONDatabase(work_dir=str(tmp_path / "stock")), definition, TARGET
    )
    assert traces.candidate_of(found) == best.candidate
    tvm.ir.assert_structural_equal(
        expand(found, TARGET), Database().query_ir_module(tvm.IRModule({"main": definition}), TARGET, "main")
    )
    assert merge_database(tmp_path / "stock", Store(tmp_path / "other")) == {
        "added": 2,
        "duplicates": 0,
        "left_out": [],
    }
    assert ts.build(WORK, threads=1, logs=tmp_path / "other").origin == "tuned"
    assert cli("logs", "merge", "stock", "--logs", "other", "--json").json == {
        "added": 0,
        "duplicates": 2,
        "left_out": [],
    }


def test_a_definition_keeps_its_name_and_constants_through_a_database(tmp_path):
    work = ts.workload(ts.workload("matmul:m=8,n=32,k=16").definition(), name="projection", constants=["b"])
    ts.tune(work, threads=1, trials=2)
    export_database(Store(), tmp_path / "stock", ts.target("cpu", 1))
    assert merge_database(tmp_path / "stock", Store(tmp_path / "other"))["added"] == 2
    assert ts.build(work, threads=1, logs=tmp_path / "other").origin == "tuned"
    assert merge_database(tmp_path / "stock", Store()) == {"added": 0, "duplicates": 2, "left_out": []}


def test_merging_takes_only_what_is_safe_and_right(tmp_path):
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))

    def commit(function, edit, seconds=1e-12):
        edit(
            schedule := Schedule(function),
            *schedule.get_loops(schedule.get_child_blocks(schedule.get_sblock("root"))[0]),
        )
        workload = database.commit_workload(tvm.IRModule({"main": function}))
        database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [seconds], TARGET, []))

    x = te.placeholder((4,))
    foreign = te.create_prim_func([x, te.compute((4,), lambda i: tvm.tirx.call_pure_extern("float32", "fabsf", x[i]))])
    commit(gram(), lambda schedule, i, j, k: schedule.reorder(k, j))
    commit(gram(), lambda schedule, i, j, k: schedule.unroll(j), 1e10)
    commit(gram(), lambda schedule, i, j, k: schedule.annotate(i, "pragma_import_c", "int x;"))
    commit(
        gram(),
        lambda schedule, i, j, k: schedule.unsafe_set_dtype(
            schedule.cache_write("gram", 0, "local") and schedule.get_sblock("gram"), 0, "float16"
        ),
    )
    commit(foreign, lambda schedule, i: schedule.unroll(i))
    with (tmp_path / "database_tuning_record.json").open("a") as file:
        file.write(json.dumps([7, "damaged"]) + "\n")
    report = merge_database(tmp_path, Store())
    reasons = " ".join(each["reason"] for each in report["left_out"])
    assert report["added"] == 1 and len(report["left_out"]) == 5, reasons
    assert all(each in reasons for each in ("failed", "Annotate could carry", "wrong", "more than loops", "be read"))
    assert ts.build(gram(), TARGET, require="tuned").family == "metaschedule"
    assert all(each.seconds > 1e-9 for each in Store().records() if each.ok)
