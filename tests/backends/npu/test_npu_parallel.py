"""Models on several chips: the cuts, the search over splits, pipelines, memory and the explanation."""

import itertools
import json
import math
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import onnx
import onnx_models
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import weightless

import tilescout as ts
from tilescout.backends.npu.planning.network import read_network
from tilescout.backends.npu.planning.parallel.axes import axes_of, part_of
from tilescout.backends.npu.planning.parallel.pipeline import latency, passages


def box(count, **changes):
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return ts.target("npu", changes={"grid.rows": 1, "grid.columns": 1, "chips.count": count} | changes)


def perceptrons(count, rows=64, width=256, hidden=1024):
    body = " ".join(f"u{i} = MatMul(x{i}, a{i}) r{i} = Relu(u{i}) x{i + 1} = MatMul(r{i}, b{i})" for i in range(count))
    shapes = {f"{name}{i}": (width, hidden)[::order] for i in range(count) for name, order in (("a", 1), ("b", -1))}
    return weightless(f"(float[{rows}, {width}] x0) => (float[{rows}, {width}] x{count})", body, **shapes)


def decoder_step():
    """Eight heads of queries share two of keys."""
    cache = "float[4, 2, {0}, 32] {0}_key, float[4, 2, {0}, 32] {0}_value"
    return weightless(
        f"(float[4, 1, 256] x, {cache.format('past')}) => (float[4, 1, 256] y, {cache.format('present')})",
        """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        c, present_key, present_value = Attention<q_num_heads=8, kv_num_heads=2>(q, k, v, , past_key, past_value)
        gate = MatMul(c, wg) s = Sigmoid(gate) silu = Mul(gate, s) up = MatMul(c, wu) y = Mul(silu, up)""",
        23,
        **{"wq": (256, 256), "wk": (256, 64), "wv": (256, 64), "wg": (256, 256), "wu": (256, 256)},
    )


def collectives(why):
    return [each["detail"] for each in why.moves if each["kind"] == "collective"]


def offsets_differ(work, axis):
    """Whether each chip has a whole operand and reads its own stretch of it, so that their programs differ."""
    reads = work.reads if isinstance(axis.fields, int) else ()
    return any(read.strides[axis.fields] and not period for read, period in zip(reads, axis.periods, strict=False))


def recurrent():
    body = 'all, last = LSTM<hidden_size=6, direction="bidirectional">(x, w, r) top, y = TopK(all, k)'
    weights = {"w": onnx_models.normal(2, 24, 8), "r": onnx_models.normal(2, 24, 6), "k": [2]}
    return onnx_models.model("(float[3, 4, 8] x) => (y, last)", body, **weights), {}


@pytest.mark.parametrize(
    ("make", "shapes"),
    [(onnx_models.encoder, {"batch": 2, "length": 6}), (onnx_models.classifier, {"N": 2}), (recurrent, None)],
)
def test_the_parts_of_every_cut_give_the_whole_layer(make, shapes):
    """A plan only times its parts, so this runs their references on the halves that the periods give each chip."""
    works = {layer.work: None for layer in read_network(make()[0], shapes).layers if layer.work}
    cuts = [(work, axis) for work in works for axis in axes_of(work) if axis.extent % 2 == axis.kv_heads % 2 == 0]
    assert {work for work, _ in cuts} == works.keys()
    cuts = [cut for cut in cuts if not offsets_differ(*cut)]
    for whole, axis in cuts:
        work = whole.replace(act="none") if axis.summed else whole
        arrays, part, results = work.sample_inputs(), part_of(whole, axis, Fraction(1, 2)), []
        for chip in range(2):
            own = {}
            for operand, period in zip(part.inputs, axis.periods, strict=False):
                array = arrays[operand.name]
                # Only one of the partial sums takes a bias or a residual.
                array = array.reshape(-1, 2, period // 2)[:, chip] if period else array * (not (axis.summed and chip))
                own[operand.name] = array.reshape(operand.shape)
            results.append(part.reference(own))
        joined = sum(results) if axis.summed else np.hstack([x.reshape(-1, axis.periods[-1] // 2) for x in results])
        np.testing.assert_allclose(joined.ravel(), work.reference(arrays).ravel(), 1e-5, 1e-5, err_msg=f"{work} {axis}")


def test_a_perceptron_is_cut_by_columns_and_then_along_k():
    why = ts.explain(perceptrons(1, width=64, hidden=4096), box(4), split={"tensor": 4})
    assert [each["cut"] for each in why.layers] == ["columns", "k"]
    assert collectives(why)[-1] == "all_reduce" and "reduce_scatter" not in collectives(why)
    assert [each["weights"] for each in why.chips] == [2 * 64 * 4096 * 2 // 4] * 4
    assert why.seconds == pytest.approx(sum(why.breakdown.values()))
    assert why.communication["exposed_seconds"] == pytest.approx(why.breakdown["communication"])


def test_a_collective_hides_behind_its_matmul_but_not_wholly():
    why = ts.explain(perceptrons(1, rows=2048), box(2), split="tensor=2")
    talk = why.communication
    assert 0 < talk["exposed_seconds"] < talk["collective_seconds"]
    assert talk["exposed_seconds"] + talk["hidden_seconds"] == pytest.approx(talk["collective_seconds"])


def test_a_batch_is_shared_without_communication_and_the_largest_part_sets_the_time():
    why = ts.explain(perceptrons(1, rows=190), box(3, host__gb_per_s=1000), split={"data": 3})
    assert not collectives(why)
    assert why.seconds == pytest.approx(ts.explain(perceptrons(1), box(1)).seconds, rel=0.005)


@pytest.mark.parametrize("split", ["data=4", "tensor=4", "pipeline=4", "data=1"])
def test_more_chips_do_not_speed_up_the_host(split):
    no_floats = {"unit__types": ["int8"]}
    alone = ts.explain(perceptrons(2), box(1, **no_floats))
    why = ts.explain(perceptrons(2), box(4, **no_floats), split=split, objective="throughput")
    assert alone.breakdown["host"] == alone.seconds <= 1.001 * why.interval_seconds


@pytest.mark.parametrize(
    ("middle", "width"),
    [("b = DepthToSpace<blocksize=2>(a)", 64), ("c = Squeeze(a) b = LSTM<hidden_size=8>(c, w, r)", 8)],
)
def test_a_rare_layer_does_not_keep_a_batch_from_being_shared(middle, width):
    shapes = {"first": (32, 32), "second": (width, 32), "w": (1, 32, 32), "r": (1, 32, 8)}
    body = f"a = MatMul(x, first) {middle} y = MatMul(b, second)"
    why = ts.explain(weightless("(float[6, 4, 1, 32] x) => (y)", body, **shapes), box(2), split="data=2")
    assert why.layers[0]["workload"].startswith("matmul:m=12,")


@given(st.lists(st.tuples(st.floats(0, 9), st.floats(0, 9)), min_size=1, max_size=5), st.integers(1, 9))
def test_a_pipelines_latency_is_when_its_last_microbatch_leaves(steps, microbatches):
    stages, sends = zip(*steps, strict=True)
    last = passages(stages, sends, microbatches)[-1][-1]
    assert last.sent + sends[-1] == pytest.approx(latency(stages, sends, microbatches))


def test_a_pipeline_has_the_textbooks_bubbles_and_a_track_for_each_chip():
    why = ts.explain(perceptrons(4, rows=256), box(5), split={"pipeline": 4, "microbatches": 4})
    assert [each["layers"] for each in why.stages] == [2] * 4
    assert why.bubbles["share"] == pytest.approx((4 - 1) / (4 + 4 - 1), abs=0.07)
    assert [each["stage"] for each in why.chips] == [0, 1, 2, 3, None]
    events = why.timeline["traceEvents"]
    tracks = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    spans = [
        sorted((x["ts"], x["ts"] + x["dur"]) for x in events if x["ph"] == "X" and x["tid"] == tracks[f"chip {chip}"])
        for chip in range(5)
    ]
    assert not spans.pop() and spans[-1][-1][1] == pytest.approx(1e6 * why.seconds, rel=1e-3)
    assert all(one[1] <= other[0] + 1e-2 for own in spans for one, other in itertools.pairwise(own))
    assert json.loads(json.dumps(why.to_json())) == why.to_json() and "pipeline=4" in str(why)
    assert len(why.to_pandas("chips")) == 5 and why.plot().figure.axes


def test_the_objective_and_the_links_decide_the_split():
    one = perceptrons(2, rows=1, hidden=8192)
    soonest, most = (ts.explain(one, box(4), objective=each) for each in ("latency", "throughput"))
    assert soonest.split["tensor"] == 4 and most.split["tensor"] == 1
    assert soonest.seconds < most.seconds and most.interval_seconds < soonest.interval_seconds
    slow = ts.explain(one, box(4, chips__hop_ns=1e6))
    assert slow.split["tensor"] == 1 and slow.seconds == pytest.approx(ts.explain(one, box(1)).seconds)


@pytest.mark.parametrize("dram_bytes", [1_700_000, 2_300_000])
def test_a_model_that_does_not_fit_names_the_fewest_chips_that_do(dram_bytes):
    large = perceptrons(4)
    with pytest.raises(ts.Error, match=r"4 MiB of it for weights.* It needs \d chips") as error:
        ts.explain(large, box(1, dram__bytes=dram_bytes))
    count = int(re.search(r"set chips.count=(\d)", str(error.value))[1])
    assert count == math.ceil(2**22 / dram_bytes)
    assert all(each["peak"] <= dram_bytes for each in ts.explain(large, box(count, dram__bytes=dram_bytes)).chips)
    with pytest.raises(ts.Error, match=f"It needs {count} chips"):
        ts.explain(large, box(count - 1, dram__bytes=dram_bytes))
    with pytest.raises(ts.Error, match="does not fit, and another does"):
        ts.explain(large, box(count, dram__bytes=dram_bytes), split={"data": count})


@pytest.mark.parametrize(("split", "parts"), [({}, 1), ({"tensor": 2}, 2), ({"data": 2, "tensor": 2}, 4)])
def test_a_cache_stays_on_the_chips_and_is_shared_among_them(split, parts):
    why = ts.explain(decoder_step(), box(parts), shapes={"past": "0..1023"}, state="auto", split=split)
    assert why.memory["state"] == 2 * 4 * 2 * 1024 * 32 * 2 // parts
    assert why.memory["weights"] == pytest.approx(2 * 256 * (3 * 256 + 2 * 64) / split.get("tensor", 1), abs=16)
    assert [each["op"] for each in why.layers].count("matmul") == len(why.layers) - 4 == 5
    assert max(each["bytes"] for each in why.moves if each["kind"] != "layout change") <= 4 * 256 * 2


def test_planning_for_many_chips_needs_no_weights():
    huge = perceptrons(40, width=8192, hidden=32768)
    tracemalloc.start()
    why = ts.explain(huge, box(32, dram__bytes=2**31), split={"tensor": 8, "pipeline": 4})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(each["weights"] for each in why.chips) == 40 * 2**30 and peak < 2**27


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "latancy"}, "latency"),
        ({"split": "tensr=2"}, "tensor"),
        ({"split": {"tensor": 0}}, "whole number from 1"),
        ({"split": 2}, "split is a dict"),
        ({"split": "tensor=2,pipeline=4"}, "takes 8 chips"),
        ({"split": "data=4"}, "its layers allow 2"),
        ({"split": "pipeline=3"}, "too few for 3 stages"),
    ],
)
def test_a_bad_split_names_its_cause(options, message):
    with pytest.raises(ts.Error, match=message):
        ts.explain(perceptrons(1, rows=2), box(4), **options)


def test_the_command_and_a_sweep_take_a_split(cli, tmp_path):
    onnx.save(perceptrons(1), tmp_path / "model.onnx")
    facts = cli("explain", "model.onnx", "--target", box(2).name, "--split", "tensor=2", "--json").json
    sweep = ts.sweep_targets(perceptrons(1), box(2), {"chips.link_gb_per_s": [1, 12.5]}, split={"tensor": 2})
    assert sweep.points[0]["seconds"] > sweep.points[1]["seconds"] == pytest.approx(facts["seconds"])


@pytest.mark.parametrize("text", ["all_reduce:bytes=40004", "matmul:m=200,n=256,k=256,dtype=float16"])
def test_a_workload_is_swept_over_the_number_of_chips(text):
    sweep = ts.sweep_targets(text, box(1), {"chips.count": [1, 3]}, trials=0)
    expected = [ts.explain(text, box(count)).seconds for count in (1, 3)]
    assert [each["seconds"] for each in sweep.points] == pytest.approx(expected, rel=0.01)


def test_slow_links_do_not_beat_one_chip_that_keeps_its_weights_in_l1():
    model, changes = perceptrons(1, rows=1, width=2048, hidden=2048), {"chips.count": 5, "chips.link_gb_per_s": 0.2}
    several = ts.explain(model, ts.target("npu:wormhole", changes=changes))
    assert several.seconds <= ts.explain(model, "npu:wormhole").seconds * (1 + 1e-9)
