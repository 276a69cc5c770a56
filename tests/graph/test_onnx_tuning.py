"""Tuning a model: cold weights in the search, and the race in the model, on clocks that the tests set."""

import dataclasses
import math

import pytest
from onnx_models import agrees, model, normal, operators
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.deploy.kernel import Kernel
from tilescout.exploration.models import race
from tilescout.graph.tasks import model_tasks
from tilescout.logs import upkeep
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure import timing
from tilescout.ops import parse
from tilescout.search.space import Space

TARGET = ts.target("cpu", 1)
INPUTS = {"x": normal(16, 16)}
PROTO = model("(float[16, 16] x) => (float[16, 16] y)", "p = MatMul(x, w) s = Add(p, x) y = Relu(s)", w=normal(16, 16))


@pytest.fixture
def contest(logs, monkeypatch):
    """A log whose one record is of another schedule than the default, and a function that races it."""
    tasks = model_tasks(PROTO, TARGET, None)
    (work,) = tasks.workloads
    default = (space := Space(work, TARGET)).defaults()[0]
    nearby = (space.nearest(default.family, default.knobs | {knob: 1}) for knob in default.knobs)
    found = next(each for each in nearby if each and each != default)

    def run(layer_seconds, model_seconds, deadline=math.inf):
        def kind(compiled):
            schedules = [each["schedule"] for each in compiled.layers]
            return "apart" if len(schedules) > 1 else "found" if schedules == [str(found)] else "default"

        def layer_timer(compiled, inputs):
            return lambda: [layer_seconds[kind(compiled)] / len(compiled.layers)] * len(compiled.layers)

        monkeypatch.setattr(race, "layer_timer", layer_timer)
        monkeypatch.setattr(timing, "wall_clock", lambda call, seconds: model_seconds[kind(call.args[0])])
        trial = {"family": found.family, "knobs": found.knobs, "outcome": "ok", "seconds": 1e-6, "time": 4e9}
        Store(logs).append(Record(workload=work.key, target=TARGET.identity, **trial))
        record = race.Race(tasks.graph, "small", TARGET, Store(logs)).run(deadline)
        compiled = agrees(PROTO, INPUTS, threads=1, require="tuned")
        return kind(compiled), record, compiled

    return run


def test_a_schedule_stays_only_if_its_layer_and_the_whole_model_gain(contest, logs):
    faster, slower = {"default": 2.0, "found": 1.0, "apart": 3.0}, {"default": 2.0, "found": 2.5, "apart": 3.0}
    assert contest(slower, faster)[0] == "default"
    kept, record, _ = contest(faster, faster)
    assert (kept, record.details["gain"], record.seconds) == ("found", 2, 1)
    kept, record, _ = contest(faster, slower)
    assert (kept, record.details["gain"], record.seconds) == ("default", 1, 2)
    # The latest race outlives pruning and merging, although an earlier one was faster.
    upkeep.prune(Store(logs), keep=1)
    upkeep.merge([logs], Store(logs / "merged"))
    assert list(Store(logs / "merged").records(record.workload)) == [record]


def test_an_epilogue_that_is_faster_apart_stays_apart(contest):
    seconds = {"default": 3.0, "found": 2.0, "apart": 1.0}
    assert contest(seconds, seconds, deadline=0)[0] == "found"
    kept, _, compiled = contest(seconds, seconds)
    assert (kept, operators(compiled)[0], len(compiled.layers)) == ("apart", "matmul", 2)
    # A later race with no time for that heat keeps its gain, unless it finds better.
    assert contest(seconds, seconds, deadline=0)[0] == "apart"
    assert contest(seconds, seconds | {"found": 0.5}, deadline=0)[0] == "found"


@pytest.mark.parametrize("damage", [{"schedules": 3}, {"schedules": {"x": [1]}}, "family"])
def test_a_race_that_cannot_be_followed_is_passed_over(contest, logs, damage):
    seconds = {"default": 2.0, "found": 1.0, "apart": 3.0}
    _, record, compiled = contest(seconds, seconds, deadline=0)
    if damage == "family":
        damage = {"schedules": dict.fromkeys(record.details["schedules"], ("gone", {}))}
    Store(logs).append(dataclasses.replace(record, details=record.details | damage, time=record.time + 1))
    assert agrees(PROTO, INPUTS, threads=1).layers[0]["schedule"] == compiled.layers[0]["schedule"]


def test_tuning_ends_with_one_race_that_the_commands_can_read(logs, cli):
    for _ in range(2):
        assert "its untuned" in str(ts.tune(PROTO, trials=1, threads=1))
    with pytest.raises(ts.TuningError, match="require='tunde' is unknown"):
        ts.compile(PROTO, threads=1, require="tunde")
    (record,) = Store(logs).records(op="model")
    assert record.details["gain"] >= 1
    assert record.workload in cli("logs", "list").stdout
    cli("report", "-o", "page.html")


@pytest.mark.parametrize(("layers", "copies"), [(0, 1), (1, 1), (5, 5), (1 << 30, 512)])
def test_a_layer_is_timed_on_as_many_weights_as_its_model_has(layers, copies, monkeypatch):
    work = parse("matmul:m=4,n=16,k=16,const_b=1")
    kernel, runner, read, right = ts.build(work, threads=1), CpuRunner(work, TARGET), set(), Kernel._run
    monkeypatch.setattr(
        Kernel, "_run", lambda own, *rest: read.add(own._constants["b"].ctypes.data) or right(own, *rest)
    )
    runner.footprint = layers * kernel.bind(b=runner.inputs["b"])._constants["b"].nbytes
    call = runner.prepare_call(kernel)
    for _ in range(2 * copies):
        assert call() == pytest.approx(runner.inputs["a"] @ runner.inputs["b"], abs=1e-4)
    assert len(read) == copies


def test_a_model_with_ranges_must_not_lose_at_its_small_sizes(logs, monkeypatch):
    proto = model("(float[n, 8] x) => (float[n, 8] y)", "y = MatMul(x, w)", w=normal(8, 8))
    contest = race.Race(model_tasks(proto, TARGET, {"n": "1..9"}).graph, "ranged", TARGET, Store(logs))
    untuned, tuned = (race._Entrant(race.Lineup(), name, []) for name in ("untuned", "tuned"))
    for small, gain in ((1, 2), (3, 1)):

        def clock(call, seconds, small=small):
            name, inputs = call.args
            return 2 if name == "untuned" else small if len(inputs["x"]) < 9 else 1

        monkeypatch.setattr(timing, "wall_clock", clock)
        assert contest._final(untuned, tuned).details["gain"] == gain
