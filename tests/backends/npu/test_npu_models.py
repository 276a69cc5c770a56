"""Whole models on an NPU: the plan, the host, dispatch, and the explanation."""

import csv
import itertools
import json
import re
import tracemalloc

import numpy as np
import onnx
import onnx_models
import pytest
from onnx_models import model, weightless

import tilescout as ts
from tilescout.backends.npu.planning import dispatch, pricing
from tilescout.backends.npu.planning.dispatch import Command, Dispatcher
from tilescout.backends.npu.planning.energy import area_mm2
from tilescout.backends.npu.planning.network import read_network

SMALL = "npu:grid.rows=2,grid.columns=2"


def blocks(count, rows=256, width=256):
    """Each has a norm, two matmuls, and a residual that stays live across them."""
    body = " ".join(
        f"""n{i} = LayerNormalization(x{i}, g{i}) u{i} = Gemm<transB=1>(n{i}, a{i}) r{i} = Relu(u{i})
        d{i} = MatMul(r{i}, b{i}) x{i + 1} = Add(d{i}, x{i})"""
        for i in range(count)
    )
    shapes = {f"{name}{i}": (width, width)[: 1 + (name != "g")] for i in range(count) for name in "abg"}
    return weightless(f"(float[{rows}, {width}] x0) => (float[{rows}, {width}] x{count})", body, **shapes)


def slices(why):
    events = why.timeline["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = [(names[each["tid"]], each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X"]
    return {name: [span[1:] for span in spans if span[0] == name] for name in names.values()}


@pytest.fixture(scope="module")
def planned():
    return ts.explain(blocks(2), SMALL)


def test_a_whole_model_is_modelled_and_its_parts_add_up():
    why = ts.explain(onnx_models.classifier()[0], SMALL, shapes={"N": 1})
    assert [each["device"] for each in why.regions] == ["npu"]
    crossings = [(each["detail"], each["bytes"]) for each in why.moves if each["kind"] == "crossing"]
    assert crossings == [("CPU to NPU", 2 * 3 * 18 * 22), ("NPU to CPU", 2 * 7)]
    extra = sum(each["seconds"] for each in why.moves if not each["within_layers"])
    assert why.seconds == pytest.approx(extra + sum(each["seconds"] for each in why.layers))
    assert why.seconds == pytest.approx(sum(why.breakdown.values()))
    assert json.loads(json.dumps(why.to_json())) == why.to_json()
    assert "modelled" in str(why) and "unvalidated" in str(why)


def test_the_plan_beats_layer_by_layer(planned):
    assert planned.gain == pytest.approx(planned.layer_by_layer_seconds / planned.seconds) and planned.gain > 1.02
    assert {each["memory"] for each in planned.tensors if not each["weight"]} == {"l1", "dram"}


@pytest.mark.parametrize("l1_bytes", [2**14, 2**17, 2**18])
def test_live_tensors_and_buffers_stay_within_l1(l1_bytes, planned):
    why = ts.explain(blocks(2), ts.target(SMALL, changes={"l1.bytes": l1_bytes}))
    held = [each for each in why.tensors if each["memory"] == "l1"]
    for number, layer in enumerate(why.layers):
        live = sum(each["bytes"] / 4 for each in held if each["first"] <= number <= each["last"])
        assert live <= layer["l1_bytes"] <= l1_bytes
    assert bool(held) == (l1_bytes > 2**14)
    assert planned.seconds <= 1.02 * why.seconds and why.seconds <= why.layer_by_layer_seconds


def test_weights_that_do_not_fit_are_read_from_dram():
    chip = ts.target(SMALL, changes={"dram.gb_per_s": 20})
    why = ts.explain(blocks(6, rows=1, width=1024), chip)
    in_l1 = sum(each["bytes"] for each in why.tensors if each["weight"] and each["memory"] == "l1")
    assert why.memory["weights"] >= 24 * 2**20 and 0 < in_l1 <= 4 * 2**20
    assert why.seconds > (why.memory["weights"] - in_l1) / 20e9


def test_resharding_is_a_program_with_a_price():
    why = ts.explain(blocks(2, rows=32, width=1024), ts.target(SMALL, changes={"dram.gb_per_s": 1}))
    moves = [each for each in why.moves if each["kind"] == "resharding"]
    assert moves and all(each["seconds"] > 1e-6 and not each["within_layers"] for each in moves)
    assert why.dispatch["programs"] == len(why.layers) + len(moves)


def test_the_host_is_modelled_from_its_description():
    turn = 'Einsum<equation="ab->ba">'
    body = f"a = MatMul(x, x) b = {turn}(a) c = Erf(b) d = {turn}(c) y = MatMul(d, d)"
    proto = model("(float[64, 64] x) => (float[64, 64] y)", body)
    changes = {"host.gb_per_s": 0.5, "host.link_gb_per_s": 2, "host.link_latency_us": 7}
    why = ts.explain(proto, ts.target(SMALL, changes=changes))
    assert [each["device"] for each in why.regions] == ["npu", "cpu", "npu"]
    assert why.regions[1]["seconds"] == pytest.approx(why.regions[1]["layers"] * 2 * 4 * 64 * 64 / 0.5e9)
    assert why.breakdown["link"] == pytest.approx(4 * (7e-6 + 2 * 64 * 64 / 2e9))
    assert why.verdict["limit"] == "host"


@pytest.mark.parametrize(("dtype", "width"), [(None, 2), ("bfp8", 17 / 16), ("int8", 1)])
def test_floats_take_the_chosen_type(dtype, width):
    proto = weightless("(float[1, 64, 8, 8] x) => (float[1, 512, 6, 6] y)", "y = Conv(x, w)", w=(512, 64, 3, 3))
    chip = "npu:wormhole,grid.rows=1,grid.columns=2,l1.bytes=100000,dram.gb_per_s=0.1"
    why = ts.explain(proto, chip, dtype=dtype)
    assert why.dtype == (dtype or "float16") and why.memory["weights"] == 512 * 64 * 9 * width
    assert 1 <= max(each["dram_bytes"] for each in why.layers) / why.memory["weights"] < 1.7
    assert "bfp4" in why.verdict["advice"] and not re.search(rf"\b{why.dtype}", why.verdict["advice"])


def test_a_unit_with_only_int8_takes_uint8_activations():
    weights = {"w": np.ones((64, 32), np.int8), "zero": np.uint8(7)}
    proto = model("(uint8[32, 64] x) => (int32[32, 32] y)", "y = MatMulInteger(x, w, zero)", **weights)
    [layer] = ts.explain(proto, SMALL).layers
    work = ts.workload(layer["workload"])
    assert (layer["device"], work.dtype, work.zero_point) == ("npu", "int8", 7 - 128)


def test_planning_needs_no_weights_and_prices_a_workload_once(monkeypatch):
    read_network(blocks(1), None)
    tracemalloc.start()
    network = read_network(blocks(8, rows=8, width=16384), None)
    assert tracemalloc.get_traced_memory()[1] < 2**25
    tracemalloc.stop()
    assert len(network.layers) == 24

    written, write = [], pricing.write_program
    monkeypatch.setattr(pricing, "write_program", lambda *given: written.append(given) or write(*given))
    ts.explain(blocks(2), SMALL)
    two = len(written)
    ts.explain(blocks(9), SMALL)
    assert len(written) == 2 * two


def test_a_tuned_schedule_is_a_candidate(monkeypatch):
    work, chip = "matmul:m=64,n=64,k=64,dtype=float16", SMALL
    best = ts.tune(work, chip, trials=1, knobs={"depth": 1}).best
    monkeypatch.setattr(pricing.Space, "defaults", lambda space, **_: [space.nearest("blocked", slow)])
    slow = {"m_block": 1, "n_block": 1, "k_block": 1, "depth": 1, "edges": "pad", "epilogue": "separate"}
    (layer,) = ts.explain(
        model("(float[64, 64] x, float[64, 64] w) => (float[64, 64] y)", "y = MatMul(x, w)"), chip
    ).layers
    assert layer["origin"] == "tuned" and layer["kernel_seconds"] < best.seconds


@pytest.mark.parametrize(
    ("given", "target", "options", "message"),
    [
        (blocks(1), SMALL, {"dtype": "bfp8"}, "lacks dtype=bfp8"),
        (onnx_models.classifier()[0], SMALL, {"shapes": {"N": "1..4"}}, "needs fixed shapes"),
        (blocks(1), "cpu", {"dtype": "bfloat16"}, "on an NPU"),
        ("matmul:m=1,n=1,k=1", SMALL, {"dtype": "int8"}, "for an ONNX model"),
        (blocks(1), f"{SMALL},dram.bytes=1024", {}, "of it for weights"),
        (blocks(1), f"{SMALL},dispatch.mode=quick", {}, "traced, fast, slow"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_mistakes_name_their_cause(given, target, options, message):
    with pytest.raises(ts.Error, match=re.escape(message)):
        ts.explain(given, target, **options)


def test_an_untraced_model_is_dispatch_bound_and_its_timeline_has_the_gaps():
    chip = "npu:wormhole,grid.rows=2,grid.columns=2,dispatch.mode="
    traced, fast, slow = (ts.explain(blocks(1, 64, 64), chip + mode) for mode in ("traced", "fast", "slow"))
    assert traced.seconds < 360e-6 < 3 * 360e-6 < fast.seconds < slow.seconds
    assert fast.verdict["limit"] == "dispatch" and "traced" in fast.verdict["advice"]
    assert "traced" not in traced.verdict["advice"]
    tracks = slices(fast)
    assert len(tracks["launch"]) == len(tracks["compute"]) == len(tracks["waiting for dispatch"]) == 3
    assert sum(end - start for start, end in tracks["compute"]) == pytest.approx(fast.breakdown["kernels"] * 1e6, 1e-2)
    device = sorted(span for name, spans in tracks.items() if name != "host" for span in spans)
    assert all(first[1] == pytest.approx(second[0], abs=2e-3) for first, second in itertools.pairwise(device))
    assert device[-1][1] == pytest.approx(fast.seconds * 1e6, abs=2e-3)


def run(changes, programs, times=2):
    dispatcher = Dispatcher(ts.target("npu:launch_cycles=0,host.link_latency_us=0", changes=changes))
    commands = [Command("program", "", seconds, name) for name, seconds in programs]
    return [dispatcher.run(commands)[-1].end for _ in range(times)]


def test_the_program_cache_compiles_each_program_once_if_it_has_room():
    programs = [(name, 1e-3) for name in "abab"]
    changes = {"dispatch.compile_ms": 1000, "dispatch.mode": "fast"}
    assert run(changes, programs) == pytest.approx([2, 4e-3], rel=0.01)
    assert run(changes | {"dispatch.cached_programs": 1}, programs) == pytest.approx([4, 4], rel=0.01)


def test_a_queue_lets_the_host_run_ahead_of_a_long_kernel():
    programs, changes = [("long", 1.0)] + [("short", 0.0)] * 9, {"dispatch.call_us": 1e5, "dispatch.mode": "fast"}
    assert run(changes, programs)[1] == pytest.approx(1.1)
    assert run(changes | {"dispatch.queue_depth": 1}, programs)[1] == pytest.approx(1.9)
    assert run(changes | {"dispatch.mode": "slow"}, programs)[1] == pytest.approx(2, rel=1e-3)


def test_a_second_queue_overlaps_inputs_and_outputs_and_a_cold_start_compiles(planned):
    two = ts.explain(blocks(2), f"{SMALL},dispatch.queues=2")
    assert planned.interval_seconds == planned.seconds == two.seconds
    assert two.interval_seconds == pytest.approx(two.seconds - two.breakdown["link"])
    assert planned.cold_seconds == pytest.approx(0.5 * planned.dispatch["distinct_programs"], rel=0.01)


def test_delivery_follows_tenstorrents_traced_programs(shared):
    for row in csv.DictReader((shared / "npu" / "dispatch_traced.csv").read_text().splitlines()):
        if row["kernels"] == "brisc+trisc":
            chip = ts.target("npu:wormhole", changes={"dispatch.kernel_bytes": int(row["kernel_bytes"])})
            assert dispatch.delivery_seconds(chip) * 1e6 == pytest.approx(float(row["us_per_program"]), rel=0.03)


def test_energy_and_area_follow_the_descriptions_figures(planned):
    assert planned.energy["parts"]["unit"] == pytest.approx(4 * 256**3 * 0.59e-12)
    assert planned.area["parts"]["sram"] == pytest.approx(4 * 17 / 16 * 2.37)
    buffered = area_mm2(ts.target(f"{SMALL},l0a.bytes=262144,l0b.bytes=262144,unified_buffer.bytes=524288"))
    assert buffered["sram"] == pytest.approx(planned.area["parts"]["sram"] + 4 * 2.37)
    other = ts.explain(blocks(2), f"{SMALL},energy.dram_pj_per_byte=88,energy.static_w_per_mm2=0.1")
    assert other.energy["parts"]["dram"] == pytest.approx(2 * planned.energy["parts"]["dram"])
    assert other.energy["parts"]["static"] == pytest.approx(0.1 * other.area["mm2"] * other.seconds)


def test_tables_and_pictures(planned):
    frame = planned.to_pandas()
    np.testing.assert_allclose(frame["share"].sum(), 1)
    assert {"name", "seconds", "workload", "input_in", "sharding"} <= {*frame} and len(frame) == 6
    assert len(planned.to_pandas("tensors")) == len(planned.tensors)
    assert len({repr(planned.plot(which)) for which in (None, "timeline", "layers", "memory")}) == 3
    for wrong in (planned.plot, planned.to_pandas):
        with pytest.raises(ts.Error, match="layers"):
            wrong("layer")


def test_a_model_without_layers_takes_no_time():
    why = ts.explain(model("(float[4] x) => (float[4] y)", "y = Identity(x)"), SMALL)
    assert why.seconds == 0 and "modelled" in why._repr_html_()


def test_the_command_takes_changes_a_type_and_a_timeline(cli, tmp_path):
    onnx.save(blocks(1), tmp_path / "model.onnx")
    options = ("--target", SMALL, "--dtype", "bfloat16", "--timeline", "trace.json", "--json")
    facts = cli("explain", "model.onnx", *options).json
    assert (facts["dtype"], facts["target"]) == ("bfloat16", SMALL)
    assert json.loads((tmp_path / "trace.json").read_text()) == facts["timeline"]
