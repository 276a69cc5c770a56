import kernels
import numpy as np
import pytest
import tvm

import tilescout as ts


@pytest.mark.parametrize(
    "fields",
    [
        "weights=int4",
        "weights=int4,group=8,weight_zeros=1,activations=int8,bias=1,act=relu",
        "weights=int8,group=5,weight_zeros=1",
    ],
)
def test_the_definition_and_the_reference_decode_weights_alike(fields):
    work = ts.workload(f"matmul:m=3,n=5,k=21,{fields}")
    inputs, out = work.sample_inputs(), np.empty((3, 5), "f")
    expected, arrays = kernels.matmul(work, inputs), [tvm.runtime.tensor(each) for each in (*inputs.values(), out)]
    tvm.tirx.build(work.definition(), "llvm")(*arrays)
    np.testing.assert_allclose(arrays[-1].numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(work.reference(inputs), expected, atol=1e-5)


def test_a_byte_holds_the_earlier_code_in_its_lower_half():
    inputs = {"a": np.eye(2, dtype="f"), "b": np.array([[0xF1]], "u1"), "scales": np.array([[0.5]], "f")}
    assert ts.matmul(m=2, n=1, k=2, weights="int4").reference(inputs).tolist() == [[-3.5], [3.5]]


def test_coded_weights_are_constant_whether_or_not_that_is_said():
    work = ts.matmul(m=1, n=8, k=64, weights="int4", group=32, const_b=1)
    assert str(work) == "matmul:m=1,n=8,k=64,weights=int4,group=32"
    assert [each.name for each in work.inputs if each.constant] == ["b", "scales"]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("group=32", "need weights"),
        ("activations=int8", "need weights"),
        ("weights=int4,dtype=int8", "needs float activations"),
        ("weights=int8,batch=2", "takes no batch"),
        ("weights=int3", "int4"),
    ],
)
def test_fields_that_contradict_the_format_are_refused(fields, problem):
    with pytest.raises(ts.WorkloadError, match=problem):
        ts.workload(f"matmul:m=1,n=8,k=64,{fields}")
