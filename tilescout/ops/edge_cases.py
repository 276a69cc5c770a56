"""Inputs that reach what random samples do not: clipping, short lengths, large scores, and the edges of masks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import BYTES, FLOAT8S, NARROW_FLOATS, TYPES, is_float
from tilescout.ir.elementwise import operation
from tilescout.ops.attention.workload import FILL, Attention
from tilescout.ops.contraction import NARROW_WEIGHTS, Contraction, Recognised
from tilescout.ops.corner import corner_of, is_small
from tilescout.ops.float8 import drift
from tilescout.ops.functions.function import Function
from tilescout.ops.matmul import Matmul
from tilescout.ops.normalisations import Normalisation
from tilescout.ops.rows import RowWorkload
from tilescout.ops.workload import Workload

if TYPE_CHECKING:
    from tilescout.ops.functions.check import Expectation

Arrays = dict[str, np.ndarray]
# What a case is called, the operands that it replaces, and the tolerance for an expected result.
_Recipe = tuple[str, Arrays, Callable[[np.ndarray], Any]]

# Powers of two give ties, and the large ones clip, even past the range of int16. A sixth gives products so near
# a tie that float32 rounds them onto it.
_SCALES = (4.0, 0.5, -0.5, 1 / 6, 4096.0, -2.0, 0.25, -1 / 6)
# With this many terms, a sum's rounding is far less than the gap between two forms of GELU.
_FEW_TERMS = 64
# With this many, it is far less than a step of float16.
_FEWEST_TERMS = 8
# Samples times this are below 0.01. float16 keeps their digits, and a large sum's factor over it stays finite.
_SMALL = 2.0**-7
# The keys on each side of a sequence's end that get a value.
_NEEDLES = 4
# Poisoning a larger cache would cost more than the rest of the check.
_MOST_POISONED_BYTES = 64 << 20


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays
    # The part of the output that `expected` covers.
    region: Any
    expected: np.ndarray
    tolerance: np.ndarray | float


@dataclass(frozen=True)
class FunctionCase:
    name: str
    inputs: Arrays
    expected: "Expectation"


def edge_cases(work: Workload, samples: Arrays) -> Iterator[Case]:
    """Variations on the sample inputs. The reference of a large workload covers only the corners of its output."""
    if isinstance(work, Recognised):
        # The cases' tolerances suit only the epilogues that fields spell. Its function's check has them.
        return
    part, regions = corner_of(work)
    for name, changes, tolerance in _recipes(work, samples, np.random.default_rng(1)):
        inputs = samples | changes
        expected = part.reference({key: array[regions.get(key, ...)] for key, array in inputs.items()})
        yield Case(name, inputs, regions.get("out", ...), expected, tolerance(expected))


def function_cases(work: Function, samples: Arrays) -> Iterator[FunctionCase]:
    """Wide integers, and the cases of each part that reads the function's inputs, if the definition is finite there."""
    from tilescout.ops.functions.check import Expectation

    if changes := work.widened(samples):
        yield FunctionCase("wide integers", samples | changes, Expectation(work, samples | changes, brief=True))
    # A case's tolerance is for its part's own output, and says nothing of what a later part would make of that.
    part = work.parts[-1] if work.parts and len(work.outputs) == 1 else None
    if not part or not part.workload or len({*part.reads}) < len(part.reads):
        return
    memories = {each.name: work.memory_of(read) for each, read in zip(part.workload.inputs, part.reads, strict=True)}
    elsewhere = {work.memory_of(read) for other in work.parts[:-1] for read in other.reads}
    if not all(each in work.inputs and each not in elsewhere for each in memories.values()):
        return
    own = {each.name: samples[memories[each.name].name].reshape(each.shape) for each in part.workload.inputs}
    for name, changes, tolerance in _recipes(part.workload, own, np.random.default_rng(1)):
        inputs = samples | {
            memories[key].name: np.reshape(array, memories[key].shape) for key, array in changes.items()
        }
        with contextlib.suppress(WorkloadError):
            if (expected := Expectation(work, inputs, brief=True, least=tolerance)).finite:
                yield FunctionCase(name, inputs, expected)


def _recipes(work: Workload, samples: Arrays, generator: np.random.Generator) -> Iterator[_Recipe]:
    if isinstance(work, Attention):
        yield _large_scores(work, samples)
        yield _low_scores(work, samples)
        yield from _needles(work, samples, generator)
        yield from _hidden_keys(work, samples)
        if work.mask and not work.scoring.unguarded:
            yield "no visible key", {"mask": _mask_of(work, np.array(False))}, work.tolerance
    elif isinstance(work, Normalisation) and work.output.size:
        for name, x, growth in work.hard_inputs(samples["x"].astype(np.float32)):
            yield name, {"x": x.astype(samples["x"].dtype)}, functools.partial(work.tolerance, growth=growth)
    elif isinstance(work, RowWorkload) and any(each.kind.startswith("max") for each in work.statement.reductions):
        # As for a softmax, whose exponentials overflow unless the row's maximum is subtracted.
        for name in (each.name for each in work.inputs[:1] if is_float(each.dtype)):
            yield "large values", {name: _times(samples[name], 256)}, functools.partial(work.tolerance, growth=16)
    elif isinstance(work, Matmul) and work.flops and work.dtype in FLOAT8S:
        yield from _float8_sums(work, samples, generator)
    elif isinstance(work, Contraction) and work.flops:
        yield from (_integer_sums if work.quantised else _float_sums)(work, samples, generator)


def _float_sums(work: Contraction, samples: Arrays, generator: np.random.Generator) -> Iterator[_Recipe]:
    """Scaling by a power of two changes no rounding, so the tolerance scales with it."""
    (name, weight_name), root = work.factors, math.sqrt(work.terms)
    weight_name = "scales" if work.has_coded_weights else weight_name
    small_range = any(TYPES[each].overflows_early for each in (work.dtype, work.weight_dtype, work.out_dtype))
    large = _power_of_two(max(1, 400 / root)) if small_range else 2.0**20
    factors = {name: large / _SMALL, weight_name: _SMALL} if is_small(work) else {name: large}
    changes = {each: _times(samples[each], factor) for each, factor in factors.items()}
    yield "large sums", changes, lambda expected: large * work.tolerance(expected / large)
    terms, factor = min(work.terms, 3 * _FEW_TERMS // 2), _power_of_two(max(1, 5 / root))
    if work.epilogue.is_curved:
        few = {name: _thinned(samples[name], factor, _FEW_TERMS / work.terms, generator)}
        yield "the activation's bend", few, functools.partial(_scaled_tolerance, work, terms, factor)
    changes = {each: np.zeros_like(samples[each]) for each in ("bias", "residual") if each in samples}
    changes[name] = _thinned(samples[name], _SMALL, _FEWEST_TERMS / work.terms, generator)
    yield "small values", changes, functools.partial(_small_tolerance, work, terms, factor)


def _float8_sums(work: Matmul, samples: Arrays, generator: np.random.Generator) -> Iterator[_Recipe]:
    """Tensor cores lose more of a long sum than one product is worth, so short sums show that none is dropped."""
    terms, large = min(work.terms, 3 * _FEW_TERMS // 2), _power_of_two(min(max(1, 400 / math.sqrt(work.terms)), 256))
    yield "large sums", {"a": _times(samples["a"], large)}, lambda expected: large * work.tolerance(expected / large)
    for name, factor in (("short sums", 1.0), ("subnormal values", _SMALL)):
        few = {"a": _thinned(samples["a"], factor, _FEW_TERMS / work.terms, generator)}
        yield name, few, functools.partial(_scaled_tolerance, work, terms, factor)
    if work.promoted and work.terms < 2**16:
        # Such sums grow until a kernel that does not promote them loses whole products.
        positive = {name: np.abs(samples[name]) for name in work.factors}
        yield "sums of one sign", positive, lambda expected: work.tolerance(expected) + drift(work.terms)


def _scaled_tolerance(work: Contraction, terms: int, factor: float, expected: np.ndarray) -> np.ndarray | float:
    return factor * work.tolerance(expected / factor, terms)


def _small_tolerance(work: Contraction, terms: int, bend: float, expected: np.ndarray) -> np.ndarray | float:
    """So few products add almost exactly in any order, which leaves a narrow result half a step to round by."""
    if not all(each == "add" or operation(each).exact for each in work.epilogue.expression.operations):
        return _scaled_tolerance(work, terms, bend, expected)
    if work.out_dtype not in NARROW_FLOATS:
        return _SMALL * work.tolerance(expected / _SMALL)
    rounding = TYPES[work.out_dtype].epsilon / 2 + 4 * TYPES["float32"].epsilon
    return _SMALL * work.tolerance(np.zeros(()), terms) + rounding * np.abs(expected)


def _thinned(array: np.ndarray, factor: float, share: float, generator: np.random.Generator) -> np.ndarray:
    """Zeros, but for a share of the values, which are scaled."""
    result, kept = np.zeros_like(array), _some(generator, array.size, share)
    result.flat[kept] = _times(array.flat[kept], factor)
    return result


def _integer_sums(work: Contraction, samples: Arrays, generator: np.random.Generator) -> Iterator[_Recipe]:
    name, weight_name = work.factors
    limits, channels = np.iinfo(work.dtype), work.output.shape[work.channel_axis]
    farthest = max(limits.min, limits.max, key=lambda value: abs(value - work.zero_point))
    lowest = NARROW_WEIGHTS.lowest if work.narrow_weights else -128
    most = abs((farthest - work.zero_point) * lowest) * work.terms
    # Each value keeps its last bit, so that the sums differ and are often odd.
    extremes = {
        name: (samples[name] & 1) ^ np.array(farthest, work.dtype),
        weight_name: (samples[weight_name] & 1) + np.int8(lowest),
    }
    if "bias" in samples and samples["bias"].dtype == np.int32:
        extremes["bias"] = generator.integers(most + 1 - 2**31, 2**31 - most, channels).astype(np.int32)
        most = 2**31
    if "scale" in samples:
        extremes["scale"] = (generator.uniform(50, 100, channels) / most).astype(np.float32)
    yield "the largest sums", extremes, work.tolerance
    if work.out_dtype in BYTES and "scale" in samples:
        few = np.full_like(samples[name], work.zero_point)
        few.flat[_some(generator, few.size, 4 / work.terms)] = work.zero_point + np.sign(farthest - work.zero_point)
        bias = {"bias": samples["bias"] % 64 - 32} if "bias" in samples else {}
        for scale in _covering(_SCALES, channels, np.float32):
            yield "clipping and ties", {name: few, "scale": scale} | bias, work.tolerance


def _large_scores(work: Attention, samples: Arrays) -> _Recipe:
    """Scores in the hundreds, whose exponentials overflow unless the row's maximum is subtracted."""
    deviation = abs(work.scale) * math.sqrt(work.dim)
    factor = _power_of_two(np.clip(200 / max(deviation, 1e-9), 1, 2**13))
    # A score's rounding grows with it, and a kernel may round q * scale to the operands' type.
    rounding = 32 * TYPES[work.dtype].epsilon + 16 * TYPES["float32"].epsilon * factor * abs(work.scale) * work.dim
    return "large scores", {"q": _times(samples["q"], factor)}, lambda expected: 0.02 + rounding


def _low_scores(work: Attention, samples: Arrays) -> _Recipe:
    """Equal scores near -20,000, where a maximum that starts at 0, or a finite score for hidden keys, takes over.

    The values are ones, but zeros at some keys that are hidden, so the scores' rounding hardly shows.
    """
    factor = _power_of_two(np.clip(2**9 / max(abs(work.scale) * work.dim, 1e-9), 2**-10, 2**13))
    keys, length = np.arange(work.kv_len), max(1, work.kv_len - work.lengths)
    shown = keys % 3 != 1 if work.mask else keys >= 0
    values = np.ones((work.pages or work.batch, work.page or work.kv_len), work.dtype)
    zeros = np.tile(~shown | (keys >= length - 1), (work.batch, 1))
    values[_stored_at(work, samples.get("table"), *np.nonzero(zeros))] = 0
    fills = {
        "q": -math.copysign(factor, work.scale),
        "k": 64,
        "v": values[work.in_layout(np.s_[:], None, np.s_[:], None)],
    }
    fills |= {"lengths": length} if work.lengths else {}
    changes = {
        name: np.broadcast_to(np.asarray(fill, samples[name].dtype), samples[name].shape)
        for name, fill in fills.items()
    }
    return "low scores", changes | ({"mask": _mask_of(work, shown)} if work.mask else {}), lambda expected: 0.2


def _mask_of(work: Attention, shown: np.ndarray) -> np.ndarray:
    mask = np.where(shown, 0, -np.inf).astype(work.dtype) if work.adds_mask else shown
    return np.broadcast_to(mask, work.mask_shape)


def _needles(work: Attention, samples: Arrays, generator: np.random.Generator) -> Iterator[_Recipe]:
    """Equal scores, and values that are zero but for a few keys. One key too many or too few then stands out."""
    changes = {name: np.zeros(samples[name].shape, samples[name].dtype) for name in "qv"}
    lengths = np.full(work.batch, work.kv_len)
    if work.lengths:
        lengths = changes["lengths"] = np.maximum(work.kv_len - 1 - np.arange(work.batch) * 37, 1).astype(np.int32)
    if work.page:
        changes["table"] = work.pages - 1 - samples["table"]
    if work.adds_mask:
        changes["mask"] = samples["mask"].copy()
        changes["mask"][..., 2::3] = -np.inf
    values = changes["v"].transpose(work.in_layout(0, 1, 2, 3))
    for sequence, length in enumerate(lengths):
        near_end = range(length - _NEEDLES, length + _NEEDLES)
        # The oldest key that the last query sees, and its neighbours.
        oldest = length - work.window
        near_edge = range(oldest - _NEEDLES // 2, oldest + _NEEDLES // 2) if work.window else ()
        keys = np.clip([0, *near_end, *near_edge, *generator.integers(0, length, _NEEDLES)], 0, work.kv_len - 1)
        blocks, slots = _stored_at(work, changes.get("table"), sequence, keys)
        values[blocks, :, slots, np.arange(len(keys)) % work.v_dim] = 256
    # Nothing cancels, so each element has a tolerance of its own.
    relative = 1e-3 + 2 * TYPES[work.dtype].epsilon + TYPES[work.out_dtype].epsilon + work.score_rounding
    yield "needles at the last keys", changes, lambda expected: relative * expected + 1e-6


def _hidden_keys(work: Attention, samples: Arrays) -> Iterator[_Recipe]:
    """Short sequences, with NaN in every key that no query sees, and in every value past a sequence's end."""
    if not (work.lengths or work.window or work.mask in (True, "fill")) or work.scoring.unguarded:
        return
    short = dict.fromkeys(min(length, work.kv_len) for length in (work.q_len + 2, 0, 1, work.page or 32))
    for number, lengths in enumerate(_covering(list(short) if work.lengths else [work.kv_len], work.batch, np.int32)):
        changes = {"lengths": lengths} if work.lengths else {}
        exists = seen = np.arange(work.kv_len) < lengths[:, None]
        if work.mask in (True, "fill"):
            shown, hidden = np.arange(work.kv_len) % 3 != 1, -np.inf if work.adds_mask else False
            if work.mask == "fill" and not TYPES[work.dtype].overflows_early:
                hidden = 10 * FILL
            changes["mask"] = np.where(shown, samples["mask"], np.array(hidden, samples["mask"].dtype))
            seen = exists & shown
        if work.window:
            seen = seen & (np.arange(work.kv_len) > lengths[:, None] - work.q_len - work.window)
        if number == 0 and samples["k"].nbytes <= _MOST_POISONED_BYTES:
            changes |= {name: _poisoned(work, samples, name, kept) for name, kept in (("k", seen), ("v", exists))}
        # The usual tolerance has a floor that suits the average of many values.
        floor = 2 * TYPES[work.dtype].epsilon + 16 * TYPES["float32"].epsilon * (4 + abs(work.scale) * work.dim)
        name = "short lengths" if work.lengths else "hidden keys"
        yield name, changes, lambda expected, floor=floor: work.tolerance(expected) + floor  # type: ignore[misc]


def _poisoned(work: Attention, samples: Arrays, name: str, kept: np.ndarray) -> np.ndarray:
    """The cache with NaN everywhere but at the tokens that `kept` marks for each sequence."""
    result = np.full_like(samples[name], np.nan)
    blocks, slots = _stored_at(work, samples.get("table"), *np.nonzero(kept))
    region = work.in_layout(blocks, slice(None), slots, slice(None))
    result[region] = samples[name][region]
    return result


def _stored_at(work: Attention, table: Any, sequences: Any, keys: np.ndarray) -> tuple[Any, np.ndarray]:
    return (table[sequences, keys // work.page], keys % work.page) if work.page else (sequences, keys)


def _covering(values: Sequence[float], size: int, dtype: type) -> Iterator[np.ndarray]:
    """As few arrays of this size as hold every value between them."""
    for start in range(0, len(values), size):
        yield np.resize(np.roll(values, -start), size).astype(dtype)


def _some(generator: np.random.Generator, size: int, share: float) -> Any:
    return generator.integers(0, size, math.ceil(size * share)) if share < 1 else slice(None)


def _times(array: np.ndarray, factor: float) -> np.ndarray:
    return array * array.dtype.type(factor)


def _power_of_two(at_most: float) -> float:
    return 2.0 ** math.floor(math.log2(at_most))
