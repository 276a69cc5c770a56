"""Run the fixtures in the deploy install. The argument is their folder."""

import importlib.util
import sys
import unittest
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tilescout as ts
from tilescout.deploy import Model, host, load
from tilescout.deploy.archive import Archive

fixtures, machine = Path(sys.argv[1]), host.architecture()
assert importlib.util.find_spec("tvm") is None
with unittest.TestCase().assertRaisesRegex(ImportError, "tilescout.build needs the full install"):
    ts.build("matmul:m=8,n=8,k=8")

model = load(fixtures / f"model-format-1-{machine}.tsk")
assert model(ids=np.array([3, 1]))["y"].tolist() == [[6, 7, 0], [2, 3, 0]]
with unittest.TestCase().assertRaises(ts.OperandError):
    model(ids=np.array([3, 99]))

for path in fixtures.glob(f"kernel-*-{machine}.tsk"):
    load(path).export("again.tsk")
    assert load("again.tsk").operands

if machine == "x86_64":
    # Threads, scratch memory, a type that NumPy lacks, a range, and state.
    summing = load(fixtures / "model-state-format-3-x86_64.tsk")
    for rows, total in ((3, 3 * 64), (40, 43 * 64)):
        assert_allclose(summing(np.ones((rows, 64), "f"), np.ones(64, ml_dtypes.bfloat16))["y"], total)
    assert_array_equal(summing.session()(np.ones((1, 64), "f"), np.ones(64, ml_dtypes.bfloat16))["y"], 64)

    for name in ("sm_80", "sm_90"):
        assert load(fixtures / f"kernel-format-1-{name}.tsk").operands == ("a",)
    importlib.import_module("tilescout.deploy.cuda.model")
    assert Model(Archive.read(fixtures / "model-format-1-sm_80.tsk"), runnable=False).layers
print("The fixtures run in the deploy install.")
