"""The CPU's vector forms of exp, log and erf."""

import numpy as np
import pytest
import recognised
from scipy import special
from tvm import te


@pytest.mark.parametrize(("name", "exact"), [("exp", np.exp), ("log", np.log), ("erf", special.erf)])
def test_every_kind_of_float_is_within_three_units_in_the_last_place(name, exact):
    anywhere = np.random.default_rng(0).integers(0, 2**32, 2**17, np.uint32).view(np.float32)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 88.72283, 88.72284, -103.9, -104, 3.4e38]
    x = np.concatenate([anywhere, np.linspace(-105, 90, 2**15), np.linspace(-5, 5, 2**16), edges], dtype=np.float32)
    given = te.placeholder(x.shape)
    parts = recognised.parts_of([given, te.compute(x.shape, lambda i: getattr(te, name)(given[i]))])
    (result,) = recognised.run(parts, [x], recognised.on_the_cpu)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(result[finite], expected[finite], 3)
