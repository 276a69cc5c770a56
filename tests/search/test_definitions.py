"""Users' definitions from end to end: parts, one kernel, several outputs, and what reports say of them."""

import json
import pickle
import zipfile

import cuda_emulator
import numpy as np
import pytest
import tvm_ffi
from definitions import assert_centres, centred, embedded, product, two_layers
from folders import FIXTURES
from scipy import special
from tvm import te, topi

import tilescout as ts
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.deploy import archive, host, load
from tilescout.ir.dtypes import numpy_type
from tilescout.logs.store import Store
from tilescout.ops import recognise
from tilescout.report.page import read_entries
from tilescout.search.build import choose
from tilescout.search.space import Space

CPU = ts.target("cpu", 1)


def normal(work):
    generator = np.random.default_rng(0)
    return {each.name: generator.standard_normal(each.shape, np.float32) for each in work.inputs}


def test_one_part_has_its_families_and_the_functions_own_parameters(monkeypatch):
    x = te.placeholder((2, 3, 40), name="scores")
    work = ts.workload([x, topi.nn.softmax(x)], name="weights")
    kernel, values = ts.build(work, CPU), normal(work)["scores"]
    assert (kernel.family, kernel.operands) == ("rows", ("scores",)) and "large values" in kernel.checked
    assert kernel.knobs.keys() == Space(ts.softmax(rows=6, columns=40), CPU).ranges["rows"].keys()
    np.testing.assert_allclose(kernel(values), np.exp(values) / np.exp(values).sum(-1, keepdims=True), rtol=1e-5)
    assert ts.build(work, CPU, family="stock").family == "stock"
    monkeypatch.setattr(recognise, "recognise", None)
    assert pickle.loads(pickle.dumps(work)).parts == work.parts, "a worker is sent what was recognised"


def test_a_plain_matmul_is_the_built_in_one_and_learns_from_its_records():
    x, w = te.placeholder((48, 64), name="x"), te.placeholder((64, 96), name="w")
    work, built_in = ts.workload([x, w, product(x, w)], constants=["w"]), ts.matmul(m=48, n=96, k=64, const_b=1)
    ours, theirs = (choose(each, CPU, Store()) for each in (work, built_in))
    assert ours.candidate == theirs.candidate and [each.name for each in ours.artifact.prepared] == ["w"]
    assert tvm_ffi.structural_equal(ours.program.module["main"], theirs.program.module["main"])
    ts.explore(built_in, CPU).attempt("packed", rows=2)
    assert ts.build(work, CPU).origin == "transferred"


def test_the_parts_times_add_up_on_an_npu():
    x, w = te.placeholder((64, 64), "float16", "x"), te.placeholder((64, 64), "float16", "w")
    once = ts.explain("matmul:m=64,n=64,k=64,dtype=float16", "npu")
    twice = ts.explain([x, w, product(product(x, w), w)], "npu")
    assert (twice.family, twice.cycles) == ("blocked+blocked", 2 * once.cycles) and "all 4,096" in twice.checked
    assert "out_in" in once.knobs and "1.out_in" not in twice.knobs


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_several_parts_are_one_kernel(target, tmp_path):
    work = two_layers()
    inputs = normal(work)
    if target == "cuda:sm_80":
        space = Space(work, ts.target(target))
        default = space.defaults()[0]
        actual = cuda_emulator.run(
            space.families[default.family].schedule(work, space.target, default.knobs), work, inputs
        )
    else:
        ts.build(work, target).bind(first=inputs["first"], second=inputs["second"]).export(tmp_path / "layers.tsk")
        actual = load(tmp_path / "layers.tsk")(inputs["x"])
        assert json.loads(zipfile.ZipFile(tmp_path / "layers.tsk").read("manifest.json"))["format"] == 1
    np.testing.assert_allclose(actual, np.maximum(inputs["x"] @ inputs["first"], 0) @ inputs["second"], atol=1e-4)


def test_a_stage_that_fits_no_form_is_tuned_beside_the_others_and_reported():
    work = embedded()
    result = ts.tune(work, CPU, trials=1)
    assert [each.outcome for each in result.records] == ["ok"] and result.best.family.startswith("stock+")
    assert {name.partition(".")[0] for name in result.best.knobs} == {"1", "2"}
    kernel, inputs = ts.build(work, CPU, require="tuned"), normal(work) | {"ids": np.arange(24, dtype="int32") * 2}
    np.testing.assert_allclose(kernel(**inputs), inputs["table"][:48:2] @ inputs["w"], atol=1e-4)

    signature = "embed(table: float32[50x32], ids: int32[24], w: constant float32[32x40]) -> float32[24x40]"
    [entry], frame = read_entries(Store()), ts.records(work)
    assert signature in str(result) and entry.history.title == signature and entry.to_json()["gflops"] > 0
    assert (frame.signature == signature).all() and (frame.gflops > 0).all()

    explanation = ts.explain(work, "cuda:sm_80")
    gather, rest = explanation.parts
    assert explanation.family.startswith("dlight+") and rest["stages"] == ["product"] and rest["form"]
    assert gather["form"] is None and "depends on data" in gather["reason"] and "not recognised" in str(explanation)
    with pytest.raises(ts.ScheduleError, match=r"lacks float32(.|\n)*stage product: npu:ascend910 cannot model it"):
        ts.build(work, "npu:ascend910")


def test_an_npu_multiplies_float32_in_pieces_and_loses_no_digits():
    work = two_layers()
    inputs, kernel = normal(work), ts.build(work, "npu")
    x, first, second = (inputs[name].astype(float) for name in ("x", "first", "second"))
    expected = np.maximum(x @ first, 0) @ second
    np.testing.assert_allclose(kernel(**inputs), expected, atol=1e-6 * abs(expected).max())
    products = [each["workload"] for each in ts.explain(work, "npu").parts if each["form"] != "rows"]
    assert len(products) == 2 and all("bfloat16" in each for each in products)


def test_an_infinity_stays_one_in_a_product_of_pieces():
    x, w = te.placeholder((4, 32), name="x"), te.placeholder((32, 32), name="w")
    given = np.ones((4, 32), "float32")
    given[1, 3] = np.inf
    actual = ts.build([x, w, product(x, w)], "npu")(given, np.full((32, 32), 2, "float32"))
    np.testing.assert_array_equal(actual[:, 0], [64, np.inf, 64, 64])


@pytest.mark.parametrize(("target", "family"), [("npu", None), (CPU, "stock")])
def test_a_rounding_to_bfloat16_is_kept(target, family):
    x = te.placeholder((4, 8), name="x")
    lost = te.compute(x.shape, lambda i, j: x[i, j] - x[i, j].astype("bfloat16").astype("float32"))
    assert (ts.build([x, lost], target, family=family)(np.full((4, 8), 1 + 2**-10, "float32")) == 2**-10).all()


@pytest.mark.parametrize(("target", "family"), [("npu", None), (CPU, "stock")])
def test_roundings_and_maths_read_a_bfloat16_operand(target, family):
    x = te.placeholder((4, 32), "bfloat16", "x")

    def rounded(value):
        return value.astype("bfloat16").astype("float32")

    y = te.compute(x.shape, lambda i, j: te.exp(rounded(rounded(x[i, j].astype("float32") + 2**-9) + 2**-9)))
    actual = ts.build([x, y], target, family=family)(np.ones((4, 32), numpy_type("bfloat16")))
    np.testing.assert_allclose(actual, np.e, rtol=1e-5)


def test_an_npus_host_runs_an_argmax():
    x, w = te.placeholder((4, 32), "float16", "x"), te.placeholder((32, 32), "float16", "w")
    kernel = ts.build([x, w, topi.argmax(product(x, w), 1)], "npu")
    np.testing.assert_array_equal(kernel(np.eye(4, 32, 5, "float16"), np.eye(32, dtype="float16")), [5, 6, 7, 8])


@pytest.mark.parametrize("use", ["alike", "transposed", "as it is"])
def test_a_constant_that_several_parts_read_is_laid_out_once(use):
    x, w = te.placeholder((40, 40), name="x"), te.placeholder((40, 40), name="w")
    hidden = topi.nn.relu(product(x, w))
    out, reference = {
        "alike": (product(hidden, w), lambda h, w: h @ w),
        "transposed": (topi.nn.dense(hidden, w), lambda h, w: h @ w.T),
        "as it is": (topi.max(hidden * w, 1), lambda h, w: (h * w).max(1)),
    }[use]
    work = ts.workload([x, w, out], constants=["w"])
    choice, given = choose(work, CPU, Store()), normal(work)
    assert {step.entry for step in choice.program.routines["main"].steps} == {"main"}
    assert len(choice.program.routines["prepare_w"].steps) == 1 + (use == "transposed")
    expected = reference(np.maximum(given["x"] @ given["w"], 0), given["w"])
    np.testing.assert_allclose(choice.kernel().bind(w=given["w"])(given["x"]), expected, atol=1e-3)


@pytest.mark.parametrize("subscripts", ["ij,jk,kl->il", "ij,kl,jk,lm->mi", "ij,jk,ki->", "ij,kjl,il->ik"])
def test_an_einsum_of_several_factors_is_taken_a_pair_at_a_time(subscripts):
    extents = dict(zip("ijklm", (12, 17, 20, 15, 9), strict=True))
    names = subscripts.partition("->")[0].split(",")
    factors = [te.placeholder([extents[letter] for letter in name], name=name) for name in names]
    work = ts.workload([*factors, topi.einsum(subscripts, *factors)])
    assert all(part.workload for part in work.parts) and any(part.workload.op == "einsum" for part in work.parts)
    given = normal(work)
    np.testing.assert_allclose(ts.build(work, CPU)(**given), np.einsum(subscripts, *given.values()), atol=1e-3)


@pytest.mark.parametrize("spelling", ["triangle", "first terms", "divided"])
def test_a_term_under_a_condition_or_a_divisor_is_still_a_product(spelling):
    x, w, k = te.placeholder((20, 20), name="x"), te.placeholder((20, 24), name="w"), te.reduce_axis((0, 20))
    term, reference = {
        "triangle": (lambda i, p: te.if_then_else(k > i, 0.0, p), lambda x, w: np.tril(x) @ w),
        "first terms": (lambda i, p: te.if_then_else(k < 9, p, 0.0), lambda x, w: x[:, :9] @ w[:9]),
        "divided": (lambda i, p: p / (k + 1).astype("float32"), lambda x, w: x / np.arange(1, 21) @ w),
    }[spelling]
    work = ts.workload([x, w, te.compute((20, 24), lambda i, j: te.sum(term(i, x[i, k] * w[k, j]), k))])
    given = normal(work)
    if spelling == "first terms":
        given["x"][:, 9:] = given["w"][9:] = np.nan
    assert work.parts[-1].workload.op == "einsum"
    np.testing.assert_allclose(ts.build(work, CPU)(**given), reference(**given), atol=1e-4)


def test_padding_around_a_whole_term_is_a_convolutions():
    x, w = te.placeholder((1, 8, 30), name="x"), te.placeholder((16, 8, 3), name="w")
    c, r = te.reduce_axis((0, 8)), te.reduce_axis((0, 3))
    out = te.compute(
        (1, 16, 30), lambda n, o, t: te.sum(te.if_then_else(t + r >= 2, x[n, c, t + r - 2] * w[o, c, r], 0.0), [c, r])
    )
    work = ts.workload([x, w, out])
    given = normal(work)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(given["x"], ((0, 0), (0, 0), (2, 0))), 3, 2)
    assert [part.workload.op for part in work.parts] == ["conv"]
    np.testing.assert_allclose(ts.build(work, CPU)(**given), np.einsum("nctr,ocr->not", windows, given["w"]), atol=1e-4)


def test_an_npus_host_runs_a_stage_that_fits_no_form():
    table, ids = te.placeholder((50, 32), "float16", "table"), te.placeholder((24,), "int32", "ids")
    w, k = te.placeholder((32, 40), "float16", "w"), te.reduce_axis((0, 32))
    rows = te.compute((24, 32), lambda i, j: table[ids[i], j], name="gather")
    out = te.compute((24, 40), lambda i, j: te.sum(rows[i, k].astype("float32") * w[k, j].astype("float32"), k))
    work = ts.workload([table, ids, w, out])
    given, kernel = work.sample_inputs(), ts.build(work, "npu")
    np.testing.assert_allclose(kernel(**given), given["table"][given["ids"]].astype(float) @ given["w"], atol=1e-4)
    assert kernel.family.startswith("host+") and "Part 1 runs on the host" in str(ts.explain(work, "npu"))
    assert ts.tune(work, "npu", trials=2).best.family == kernel.family
    with pytest.raises(ts.ScheduleError, match="stage gather: npu cannot model it"):
        ts.build([table, ids, rows], "npu")


def test_several_outputs_are_a_tuple(tmp_path, monkeypatch):
    kernel = ts.build(centred(), CPU)
    assert "all 204 elements" in kernel.checked
    kernel.export(tmp_path / "two.tsk")
    assert_centres(load(tmp_path / "two.tsk"))
    monkeypatch.setattr(archive, "FORMAT_VERSION", 1)
    with pytest.raises(ts.ArchiveError, match=r"has format 2.*Upgrade"):
        load(tmp_path / "two.tsk")


@pytest.mark.skipif(host.architecture() != "x86_64", reason="the file was made for x86_64")
def test_a_file_of_format_2_opens():
    assert_centres(load(FIXTURES / "kernel-format-2-x86_64.tsk"))


def test_a_baseline_is_checked_and_timed():
    def right(x):
        return x.sum(1), x - x.mean(1, keepdims=True)

    others = {"numpy": right, "second wrong": lambda x: (x.sum(1), x), "one short": lambda x: x.sum(1)}
    found = ts.compare(centred(), {name: ts.baseline(each) for name, each in others.items()}, threads=1, rounds=1)
    assert list(found.contenders) == ["tilescout", "numpy"]
    assert (
        "elements of rest are wrong" in found.absent["second wrong"] and "gave 1 results" in found.absent["one short"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"constants": ["y"]}, "no input y"), ({"constants": "x"}, "list of names"), ({"name": 3}, "name must be text")],
)
def test_bad_names_are_refused(options, message):
    with pytest.raises(ts.WorkloadError, match=message):
        ts.workload(centred(), **options)


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 8), ("bfloat16", 8), ("float32", 2000)])
def test_the_check_allows_wide_sums_and_shows_a_dropped_term(dtype, rows):
    x, w = te.placeholder((rows, 512), dtype, "x"), te.placeholder((512, 300), dtype, "w")
    runner = CpuRunner(ts.workload([x, w, product(x, w)]), CPU)
    a, b = (each.astype(np.float32) for each in runner.inputs.values())

    def problem(result):
        return runner.expected.judge([result.astype(runner.inputs["x"].dtype)], 1, narrow_sums=False)[1]

    assert runner.expected.sampled == (rows > 8) == ("sampled" in runner.expected.checked)
    right = a @ b
    assert problem(right) is None
    assert "are wrong" in problem(a[:, 1:] @ b[1:])
    for place, value in (((-1, -1), 1e3), ((0, 0), 1e3), ((rows // 2 + 1, 150), np.nan)):
        spoilt = right.copy()
        spoilt[place] = value
        assert problem(spoilt)


def test_samples_of_a_chain_of_stages_are_the_whole_definitions_values():
    x, w = te.placeholder((16, 4, 20, 20), name="x"), te.placeholder((6, 4, 3, 3), name="w")
    image = topi.nn.conv2d_nchw(x, w, 2, 1, 1)
    work = ts.workload([x, w, image, topi.nn.softmax(topi.reshape(image, (192, 50)))])
    inputs = work.sample_inputs()
    for sampled, whole in zip(work.evaluator.run(inputs, 40_000), work.reference(inputs), strict=True):
        assert 0 < np.unique(sampled.positions).size < whole.size and {0, whole.size - 1} <= {*sampled.positions.flat}
        np.testing.assert_allclose(sampled.values, whole.reshape(-1)[sampled.positions], rtol=1e-5, atol=1e-6)


def test_topis_einsum_is_a_contraction_and_a_first_value_is_refused():
    x, w = te.placeholder((5, 3, 7), name="x"), te.placeholder((7, 3, 9), name="w")
    work = ts.workload([x, w, topi.einsum("abc,cbd->da", x, w)])
    inputs, k = normal(work), te.reduce_axis((0, 7))
    assert work.principal.op == "einsum"
    np.testing.assert_allclose(ts.build(work, CPU)(**inputs), np.einsum("abc,cbd->da", *inputs.values()), atol=1e-5)
    with pytest.raises(ts.WorkloadError, match="init="):
        ts.workload([x, te.compute((5,), lambda i: te.sum(x[i, 0, k], k, init=1.0))])


def test_a_reduction_may_start_anywhere():
    x, w, tap = te.placeholder((4, 40), name="x"), te.placeholder((7,), name="w"), te.reduce_axis((-3, 4))
    work = ts.workload([x, w, te.compute((4, 34), lambda i, j: te.sum(x[i, j + 3 + tap] * w[tap + 3], tap))])
    inputs = normal(work)
    expected = [np.correlate(row, inputs["w"]) for row in inputs["x"]]
    np.testing.assert_allclose(ts.build(work, CPU)(**inputs), expected, atol=1e-5)


def test_a_mask_may_leave_elements_that_are_never_finite():
    x = te.placeholder((6, 20), name="x")
    masked = te.compute(x.shape, lambda i, j: te.if_then_else(j < i, x[i, j], -np.inf))
    work = ts.workload([x, masked, topi.nn.softmax(masked)])
    values = normal(work)["x"]
    scores, weights = ts.build(work, CPU)(values)
    np.testing.assert_array_equal(scores, np.where(np.tri(6, 20, -1), values, -np.inf))
    assert np.isnan(weights[0]).all()
    np.testing.assert_allclose(weights[1:], np.exp(scores[1:]) / np.exp(scores[1:]).sum(1, keepdims=True), rtol=1e-5)


def test_a_stage_may_be_a_program_of_its_own():
    x = te.placeholder((6, 20), name="x")
    work = ts.workload([x, topi.cumsum(x, 1)])
    values = normal(work)["x"]
    np.testing.assert_allclose(ts.build(work, CPU)(values), values.cumsum(1), atol=1e-5)


def test_a_zero_point_may_be_added():
    x, w, k = te.placeholder((9, 20), "int8", "x"), te.placeholder((20, 24), "int8", "w"), te.reduce_axis((0, 20))
    y = te.compute((9, 24), lambda i, j: te.sum((x[i, k].astype("int32") + 5) * w[k, j].astype("int32"), k))
    work = ts.workload([x, w, y])
    a, b = work.sample_inputs(3).values()
    assert work.principal.op == "einsum"
    np.testing.assert_array_equal(ts.build(work, CPU)(a, b), (a.astype(int) + 5) @ b)


def normalised_product():
    x, w = te.placeholder((64, 96), name="x"), te.placeholder((96, 48), name="w")
    return [x, w, topi.nn.softmax(topi.matmul(x, w))]


def test_a_fault_in_recognition_leaves_the_definition_as_it_is_written(monkeypatch):
    monkeypatch.setattr("tilescout.ops.recognise.driver.read", lambda *_: {}["stage"])
    work = ts.workload(normalised_product())
    assert ts.build(work, threads=1).family == "stock"
    [part] = ts.explain(work, threads=1).parts
    assert part["reason"] == "recognition failed with KeyError: 'stage'"


def test_a_part_starts_from_its_operators_records():
    knobs = {"rows": 3, "vectors": 1, "unroll": 4}
    assert ts.explore("matmul:m=64,n=48,k=96", threads=1).attempt("packed", **knobs).ok
    kernel = ts.build(normalised_product(), threads=1)
    assert (kernel.origin, {name: kernel.knobs[f"1.{name}"] for name in knobs}) == ("transferred", knobs)


def test_uneven_adaptive_pooling_builds():
    x = te.placeholder((1, 2, 10, 7), name="x")
    tensors = [x, topi.nn.adaptive_pool(x, (3, 2), "avg")]
    given = np.random.default_rng(0).random((1, 2, 10, 7), np.float32)
    means = [given[..., i : i + 4, j : j + 4].mean(axis=(2, 3)) for i in (0, 3, 6) for j in (0, 3)]
    np.testing.assert_allclose(ts.build(tensors)(given), np.stack(means, -1).reshape(1, 2, 3, 2), rtol=1e-5)
    assert "dlight" in ts.build(tensors, "cuda:sm_80").family


@pytest.mark.parametrize("name", ["exp", "log", "erf", "tanh", "sigmoid"])
def test_a_stock_kernels_vector_maths_is_as_exact_as_the_librarys(name):
    x, scale = te.placeholder((6, 32), name="x"), te.placeholder((32,), name="scale")
    y = te.compute(x.shape, lambda i, j: getattr(te, name)(x[i, j] * scale[j]))
    kernel = ts.build([x, scale, y], threads=1, family="stock")
    given = np.r_[-np.geomspace(1e-9, 80, 93), 0, np.inf, -np.inf, np.nan, 1, 200, np.geomspace(1e-9, 80, 93)]
    given = given.astype("float32").reshape(6, 32)
    reference = {"erf": special.erf, "sigmoid": special.expit}.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        expected = reference(given.astype(float)).astype("float32")
    np.testing.assert_allclose(kernel(given, np.ones(32, "float32")), expected, rtol=1e-5)
    assert f"\0{name}f\0".encode() not in kernel._artifact.library


@pytest.mark.parametrize("guarded", [False, True])
def test_a_stock_kernels_vector_maths_may_be_nested(guarded):
    def formula(x, tanh, erf, where):
        inner = where(x > 0, tanh(tanh(x)), x) if guarded else tanh(tanh(x)) * erf(x)
        return 0.5 * inner * (1 + erf(inner / 2**0.5)) + tanh(inner * inner)

    x, y = te.placeholder((6, 64), name="x"), te.placeholder((6, 64), name="y")
    z = te.compute(x.shape, lambda i, j: formula(x[i, j], te.tanh, te.erf, te.if_then_else) + y[i, j])
    given = np.linspace(-4, 4, 384, dtype="float32").reshape(6, 64)
    result = ts.build([x, y, z], threads=1, family="stock")(given, given)
    np.testing.assert_allclose(result, formula(given.astype(float), np.tanh, special.erf, np.where) + given, atol=2e-6)


@pytest.mark.parametrize(("half", "root"), [(0.5, 2**0.5), (0.25, 2**0.5), (0.5, 1.4)])
def test_a_stock_kernel_takes_only_a_true_gelu_for_one(half, root):
    x, shift = te.placeholder((6, 32), name="x"), te.placeholder((32,), name="shift")
    y = te.compute(x.shape, lambda i, j: (1 + te.erf((x[i, j] + shift[j]) / root)) * (x[i, j] + shift[j]) * half)
    given = np.linspace(-9, 9, 192, dtype="float32").reshape(6, 32)
    result = ts.build([x, shift, y], threads=1, family="stock")(given, np.ones(32, "float32"))
    shifted = given.astype(float) + 1
    np.testing.assert_allclose(result, (1 + special.erf(shifted / root)) * shifted * half, rtol=1e-5, atol=1e-6)
