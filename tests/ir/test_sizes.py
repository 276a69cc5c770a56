"""Arithmetic on sizes at call time, against the same arithmetic on ints."""

import json
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilescout.ir import sizes
from tilescout.ir.sizes import evaluate, highest, lowest, maximum, minimum, possible, symbol

RANGES = {"batch": (1, 8), "length": (1, 40), "past": (0, 9)}
BATCH, LENGTH, PAST = (symbol(name, *ends) for name, ends in RANGES.items())
OPERATIONS = [(each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
OPERATIONS += [(minimum, min), (maximum, max)]


@st.composite
def formulas(draw, values, depth=3):
    """A size, and its value."""
    if not depth or not draw(st.integers(0, 3)):
        leaf = draw(st.sampled_from(list(RANGES)) | st.integers(-6, 12))
        return (leaf, leaf) if isinstance(leaf, int) else (symbol(leaf, *RANGES[leaf]), values[leaf])
    (first, left), (second, right) = (draw(formulas(values, depth - 1)) for _ in range(2))
    symbolic, plain = draw(st.sampled_from(OPERATIONS))
    if plain in (operator.floordiv, operator.mod) and lowest(second) < 1:
        second, right = maximum(second, 1), max(right, 1)
    return symbolic(first, second), plain(left, right)


@settings(max_examples=300)
@given(st.data())
def test_a_size_has_the_value_and_the_bounds_of_its_formula(data):
    values = {name: data.draw(st.integers(*ends)) for name, ends in RANGES.items()}
    size, expected = data.draw(formulas(values))
    assert evaluate(size, values) == expected
    assert lowest(size) <= expected <= highest(size)
    assert expected in possible(size)
    stored = json.loads(json.dumps(size, default=sizes.to_json), object_hook=sizes.from_json)
    assert evaluate(stored, values) == expected


def test_symbols_cancel():
    assert BATCH * (PAST + LENGTH) * 384 // (BATCH * 64) == 6 * LENGTH + 6 * PAST
    assert BATCH * (PAST + LENGTH) * 4 // (LENGTH + PAST) - BATCH * 4 == 0
    assert (LENGTH * 6 + 2) % 6 == 2


def test_only_a_comparison_that_the_ranges_decide_is_a_truth():
    assert (LENGTH + PAST >= LENGTH) is True
    assert (BATCH > 8) is False
    with pytest.raises(sizes.SizeError, match="batch"):
        bool(BATCH > 4)
