import csv
import dataclasses
import itertools
import math
import statistics

import pytest

import tilescout as ts
from tilescout.backends.npu.validation import calibration
from tilescout.backends.npu.validation.collectives import COLLECTIVE
from tilescout.backends.npu.validation.measurements import read_measurements
from tilescout.exploration.validate import validate

HEADER = "m,k,n,dtype,math_fidelity,in0_storage,out_storage,in0_block_w,out_subblock_w,out_block_h,time_ns"


def table(tmp_path, *lines, header=HEADER):
    (tmp_path / "rows.csv").write_text("\n".join([header, *lines]))
    return tmp_path / "rows.csv"


def test_wormhole_predicts_shapes_that_it_was_not_fitted_to(shared):
    target = ts.target("npu:wormhole")
    rows = read_measurements(shared / "npu" / "wormhole_gemm.csv", target)
    # Each fit starts from round figures, since the shipped constants have seen every row.
    start = calibration.calibrated(target, dict(zip(target.fitted, (1000, 1, 80, 0.1, 64, 1, 1, 10), strict=True)))
    shapes = sorted({(row.work.flops, row.work.m) for row in rows})
    errors = calibration.cross_validate(
        rows, start, target.fitted, lambda row: shapes.index((row.work.flops, row.work.m)) % 4
    )
    assert len(errors) == 44
    assert statistics.fmean(map(abs, errors)) < 0.05 and max(map(abs, errors)) < 0.15


def test_wormholes_shipped_constants_are_a_fit_to_its_measurements(shared):
    result = validate(shared / "npu" / "wormhole_gemm.csv", "npu:wormhole")
    assert len(result["rows"]) == 44
    assert result["mean_error"] < 0.03
    assert result["worst_error"] < 0.1
    assert not any(row["overflow"] for row in result["rows"])


def test_blackhole_predicts_convolutions_that_it_was_not_fitted_to(shared):
    path, target = shared / "npu" / "blackhole_conv.csv", ts.target("npu:blackhole_p100")
    start = {"gather.request_share": 0.5, "gather.tilize_efficiency": 0.9, "gather.handshake_cycles": 100}
    rows = read_measurements(path, target)
    channels = sorted({row.work.ic for row in rows})
    errors = calibration.cross_validate(
        rows, calibration.calibrated(target, start), list(start), lambda row: channels.index(row.work.ic) % 3
    )
    assert len(errors) == 31 and statistics.fmean(map(abs, errors)) < 0.2
    assert validate(path, target.name)["mean_error"] < 0.15


def test_a_files_columns_tell_its_kind(tmp_path):
    header = "n,ic,h,w,oc,kh,kw,out_h,in_memory"
    lines = [f"1,64,30,30,64,3,3,28,L1_{each}_SHARDED" for each in ("HEIGHT", "BLOCK", "WIDTH")]
    rows = validate(table(tmp_path, *lines, header=header), "npu:blackhole")["rows"]
    assert all(row["workload"].startswith("conv2d:") for row in rows)
    assert len({row["predicted_ns"] for row in rows}) == 3
    with pytest.raises(ts.Error, match="line 2: out_h=30 disagrees"):
        validate(table(tmp_path, "1,64,30,30,64,3,3,30", header=header), "npu:blackhole")
    with pytest.raises(ts.Error, match=r"m, n, k for matmul; .*kh, kw for convolution"):
        validate(table(tmp_path, "1,2", header="n,ic"), "npu:blackhole")


def test_systolic_cycles_are_scalesims(shared):
    path = shared / "npu" / "scalesim_cycles.csv"
    expected = [int(row["compute_cycles"]) for row in csv.DictReader(path.read_text().splitlines())]
    assert [row["predicted_cycles"] for row in validate(path, "npu:gemmini")["rows"]] == expected
    assert len(expected) == 144


def test_systolic_arrays_that_are_not_square(tmp_path):
    rows, columns, m, n, k = 8, 20, 37, 45, 19
    lines = [f"{rows},{columns},{dataflow},{m},{n},{k}" for dataflow in ("ws", "os", "is")]
    result = validate(table(tmp_path, *lines, header="array_rows,array_cols,dataflow,M,N,K"), "npu")
    assert [row["predicted_cycles"] + 1 for row in result["rows"]] == [
        math.ceil(k / rows) * math.ceil(n / columns) * (2 * rows + columns + m - 2),
        math.ceil(m / rows) * math.ceil(n / columns) * (rows + columns + k - 2),
        math.ceil(k / rows) * math.ceil(m / columns) * (2 * rows + columns + n - 2),
    ]


def test_an_empty_time_is_only_predicted(tmp_path):
    row = "1024,1024,1024,BFLOAT16,HiFi2,L1,L1,4,4,4,"
    [asked] = (result := validate(table(tmp_path, row), "npu:wormhole"))["rows"]
    assert (asked["error"], result["mean_error"]) == (None, None)
    result = validate(table(tmp_path, row, f"{row}{asked['predicted_ns'] * 2}", "100,200,300"), "npu:wormhole")
    assert [each["predicted_ns"] for each in result["rows"][:2]] == [asked["predicted_ns"]] * 2
    assert result["mean_error"] == 0.5


def test_a_misspelt_column_is_not_ignored_silently(tmp_path):
    with pytest.warns(UserWarning, match="time_us are ignored. Did you mean time_ns"):
        validate(table(tmp_path, "64,64,64,13", header="m,n,k,time_us"), "npu")


def test_every_bad_row_is_named(tmp_path):
    path = table(
        tmp_path,
        "512,512,512,FLOAT64",
        "512,512,512,BFLOAT16,HiFi9",
        "512,512,512,BFLOAT16,LoFi,L2",
        "512,512,512,BFLOAT16,LoFi,L1,L1,2,2,2,13000",
        "512,512,512,BFLOAT16,LoFi,L1,L1,2,3,2",
        "512,-1,512",
        "512,512,512,,,,,,,,soon",
    )
    with pytest.raises(ts.Error) as refusal:
        validate(path, "npu:wormhole")
    problems = [line.split(", line ")[1] for line in str(refusal.value).splitlines()]
    starts = ["2: dtype=", "3: math_fidelity=", "4: in0_storage=", "6: out_subblock_w=", "7: k=", "8: time_ns="]
    assert all(problem.startswith(start) for problem, start in zip(problems, starts, strict=True))
    with pytest.raises(ts.Error, match="cpu is not one"):
        validate(path, "cpu")


def test_fit_recovers_a_slower_machine(tmp_path, cli):
    lines = [
        f"{size},{size},{size},{mode},{place},{place},4,2,2,"
        for size, mode, place in itertools.product(
            (512, 1024, 2048), ("BFLOAT16,HiFi4", "BFLOAT4_B,LoFi"), ("L1", "DRAM")
        )
    ]
    target = ts.target("npu:wormhole")
    slower = dataclasses.replace(target, launch_cycles=20_000, read_efficiency=0.3)
    times = [row.predict(slower)["cycles"] for row in read_measurements(table(tmp_path, *lines), target)]
    path = table(tmp_path, *(f"{line}{time}" for line, time in zip(lines, times, strict=True)))

    fit = cli("validate", path, "--target", "npu:wormhole", "--fit", "--output", "mine.toml", "--json").json["fit"]
    assert fit["before"]["mean_error"] > 0.2
    assert fit["cross_validated"]["mean_error"] < 0.03
    mine = ts.target(f"npu:{tmp_path}/mine.toml")
    assert (mine.launch_cycles, mine.read_efficiency) == pytest.approx((20_000, 0.3), rel=0.05)
    assert validate(path, mine.name)["mean_error"] < 0.01
    assert "# Tenstorrent Wormhole" in mine.source


def test_blackhole_predicts_attention_and_decoding_that_it_was_not_fitted_to(shared):
    target = ts.target("npu:blackhole_p100")
    files = [read_measurements(shared / "npu" / f"blackhole_{kind}.csv", target) for kind in ("attention", "decode")]
    start = {"vector.function_cycles": 8, "vector.pass_cycles": 100, "noc.congestion": 1}
    machine = calibration.calibrated(target, start)
    machine = calibration.calibrated(target, calibration.fit([*files[0][::2], *files[1][::2]], machine, list(start)))
    for rows, limit in zip(files, (0.1, 0.08), strict=True):
        assert (
            statistics.fmean(abs(row.predict(machine)["seconds"] * 1e9 / row.value - 1) for row in rows[1::2]) < limit
        )


def test_chunk_sizes_are_ranked_within_each_problem(tmp_path):
    header = "heads,q_len,kv_len,dim,causal,q_chunk,k_chunk,time_ns"
    rows = [f"32,{length},{length},128,1,{chunk},128" for length in (2048, 4096) for chunk in (32, 64, 128)]
    # Each halving of a chunk of queries doubles the reads. The times of the longer rows say the opposite.
    lines = [f"{row},{time}" for row, time in zip(rows, (3, 2, 1, 4, 5, 6), strict=True)]
    found = [validate(table(tmp_path, *each, header=header), "npu:blackhole") for each in (lines[:3], lines, lines[:2])]
    assert [each["rank_correlation"] for each in found] == [1, 0, None]
    with pytest.raises(ts.Error, match="q_chunk=48 must be a multiple of 32"):
        validate(table(tmp_path, "32,64,64,128,1,48,128,1", header=header), "npu:blackhole")


def test_collectives_match_wormholes_and_a_line_that_the_fit_did_not_see(shared):
    path, target = shared / "npu" / "wormhole_collectives.csv", ts.target("npu:wormhole")
    result = validate(path, "npu:wormhole")
    assert len(result["rows"]) == 191 and result["mean_error"] < 0.05
    rows, keys = read_measurements(path, target), COLLECTIVE.constants
    start = calibration.calibrated(target, dict(zip(keys, (1, 1, 1, 1000, 100), strict=True)))
    fitted = calibration.calibrated(target, calibration.fit([row for row in rows if row.work.chips != 4], start, keys))
    errors = [row.predict(fitted)["cycles"] / row.value - 1 for row in rows if row.work.chips == 4]
    assert len(keys) <= 5 and statistics.fmean(map(abs, errors)) < 0.08


def test_a_collectives_row_says_its_own_machine(tmp_path):
    header = "op,chips,topology,links_per_direction,link_gb_per_s,memory,dtype,bytes,time_ns"
    rows = [
        "all_gather,8,line,1,25,DRAM,bfloat16,1073741824,",
        "all_gather,8,Linear,2,25,L1,BFLOAT8_B,1073741824,",
        "all_reduce,6,mesh,4,50,DRAM,float32,1001,",
        "reduce_scatter,2,ring,,,,,64,",
    ]
    one, two, *others = validate(table(tmp_path, *rows, header=header), "npu:blackhole")["rows"]
    assert one["predicted_ns"] == pytest.approx(2**30 * 7 / 8 / 24, rel=0.02)
    assert two["predicted_ns"] == pytest.approx(one["predicted_ns"] / 2, rel=0.01)
    assert all(each["predicted_ns"] > 0 for each in others)
    with pytest.raises(ts.Error, match="needs at least 2"):
        validate(table(tmp_path, "all_gather,1,line,1,25,DRAM,bfloat16,64,", header=header), "npu:blackhole")
