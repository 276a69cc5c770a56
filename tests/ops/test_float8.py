"""float8 matmuls on every target but Hopper's tensor cores, which test_hopper_families.py has."""

import cuda_emulator
import hopper_emulator
import kernels
import ml_dtypes
import numpy as np
import pytest
from tvm import te

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.cuda.target import TYPICAL
from tilescout.ops.edge_cases import edge_cases
from tilescout.ops.functions.function import as_workload
from tilescout.search.space import Space

EVERY_VALUE = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)


def float8(fields):
    return ts.workload(f"matmul:dtype=float8_e4m3,{fields}")


def scaled_product(m=32, n=48, k=256):
    a, b = (te.placeholder((size, k), "float8_e4m3fn", name) for name, size in (("a", m), ("b", n)))
    of_a, of_b = (te.placeholder((size,), "float32", name) for name, size in (("of_a", m), ("of_b", n)))
    term = te.reduce_axis((0, k), "k")
    sums = te.compute((m, n), lambda i, j: te.sum(a[i, term].astype("float32") * b[j, term].astype("float32"), term))
    return [a, b, of_a, of_b, te.compute((m, n), lambda i, j: (sums[i, j] * of_a[i] * of_b[j]).astype("bfloat16"))]


@pytest.mark.parametrize(
    ("scaling", "shapes"),
    [("none", []), ("tensor", [(1,), (1,)]), ("row", [(5,), (130,)]), ("block", [(5, 3), (2, 3)])],
)
def test_the_scales_follow_the_factors(scaling, shapes):
    work = float8(f"m=5,n=130,k=300,trans_b=1,scaling={scaling}")
    assert (work.dtype, work.out_dtype) == ("float8_e4m3fn", "bfloat16") and ts.workload(str(work)) == work
    assert [each.shape for each in work.inputs[2:]] == shapes
    inputs = work.sample_inputs()
    np.testing.assert_allclose(work.reference(inputs), kernels.matmul(work, inputs), atol=1e-9)


@pytest.mark.parametrize("fields", ["m=9,const_b=1,scaling=tensor", "m=1,trans_b=1,scaling=row,bias=1,act=gelu"])
def test_a_cpu_multiplies_them(fields):
    kernels.assert_matches(ts.build(float8(f"n=35,k=50,{fields}"), "cpu"), kernels.matmul)


@pytest.mark.parametrize("family", ["packed", "stock", "simt"])
def test_every_value_is_widened_exactly(family):
    work = float8("m=256,n=1,k=1,out_dtype=float32")
    inputs = {"a": EVERY_VALUE.reshape(256, 1), "b": np.ones((1, 1), EVERY_VALUE.dtype)}
    if family == "simt":
        space = Space(work, TYPICAL["sm_80"])
        program = write_program(space.families[family], work, space.target, space.nearest(family, {}).knobs)
        result = cuda_emulator.run(program, work, inputs)
    else:
        result = ts.build(work, "cpu", family=family)(**inputs)
    np.testing.assert_array_equal(result.ravel(), EVERY_VALUE.astype(np.float32))


@pytest.mark.filterwarnings("error")
def test_a_definition_is_recognised():
    assert "short sums" in ts.build(scaled_product(), "cpu").checked
    assert ".e4m3.e4m3" in ts.explain(scaled_product(), "cuda:sm_90").to_json()["source"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n", "k", "trans_b"), [(256, 256, True), (150, 300, False)])
def test_block_scales_in_a_definition_reach_wgmma_and_are_multiplied_in_elsewhere(n, k, trans_b):
    work = float8(f"m=9,n={n},k={k},trans_b={trans_b},scaling=block,out_dtype=float32")
    a, b, of_a, of_b = tensors = [te.placeholder(each.shape, each.dtype, each.name) for each in work.inputs]
    term = te.reduce_axis((0, k), "k")

    def element(i, j):
        x, y = (j, term) if trans_b else (term, j)
        left = a[i, term].astype("float32") * of_a[i, term // 128]
        return te.sum(left * (b[x, y].astype("float32") * of_b[x // 128, y // 128]), term)

    definition, inputs = [*tensors, te.compute((9, n), element)], work.sample_inputs()
    np.testing.assert_allclose(ts.build(definition, "cpu")(**inputs), kernels.matmul(work, inputs), atol=1e-4)
    space = Space(as_workload(definition), TYPICAL["sm_90"])
    default = space.defaults()[0]
    program = write_program(space.families[default.family], space.work, space.target, default.knobs)
    assert default.family == "wgmma"
    np.testing.assert_allclose(
        hopper_emulator.run(program, space.work, inputs), kernels.matmul(work, inputs), atol=0.03
    )


def test_the_check_tells_whether_sums_were_promoted():
    work = float8("m=2,n=2,k=8192,trans_b=1")
    case = next(each for each in edge_cases(work, work.sample_inputs()) if each.name == "sums of one sign")
    products = kernels.wide(case.inputs["a"][0]) * kernels.wide(case.inputs["b"][0])

    def tensor_core_sum(terms):
        total = 0.0
        for run in terms.reshape(-1, 32):
            step = 2.0 ** (np.floor(np.log2(max(total, run.max()))) - 13)
            total = (np.floor(np.r_[total, run] / step) * step).sum()
        return total

    promoted = sum(map(tensor_core_sum, products.reshape(-1, 128)))
    errors = np.abs(np.array([promoted, tensor_core_sum(products)]) - case.expected[0, 0])
    assert errors[0] < case.tolerance[0, 0] < errors[1]


@pytest.mark.parametrize(
    ("text", "target", "reason"),
    [
        ("matmul:m=8,n=8,k=8,dtype=float8_e4m3,scaling=block", "cpu", "wgmma on cuda:sm_90"),
        ("matmul:m=8,n=8,k=8,dtype=float8_e4m3,scaling=block", "cuda:sm_89", "wgmma on cuda:sm_90"),
        ("matmul:m=8,n=8,k=8,dtype=float8_e4m3", "npu", "lacks float8"),
        ("matmul:m=8,n=8,k=8,dtype=float8_e4m3,scaling=block,fast_accum=1", "cpu", "leave fast_accum out"),
        ("matmul:m=8,n=8,k=8,dtype=float8_e4m3,out_dtype=int8", "cpu", "needs dtype=int8"),
        ("matmul:m=8,n=8,k=8,dtype=float16,scaling=row", "cpu", "need dtype=float8_e4m3"),
        ("conv2d:n=1,ic=8,h=4,w=4,oc=8,kernel=1,dtype=float8_e4m3fn", "cpu", "only for a matmul"),
    ],
)
def test_a_refusal_gives_its_reason(text, target, reason):
    with pytest.raises(ts.Error, match=reason):
        ts.build(text, target)
