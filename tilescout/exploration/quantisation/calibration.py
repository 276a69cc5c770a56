"""What values a tensor takes on the samples, and the range that its bytes should cover."""

import io
import math
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnxruntime.quantization.calibrate import HistogramCollector
from onnxruntime.quantization.quant_utils import compute_scale_zp

from tilescout.errors import ModelError
from tilescout.graph.check.reference import Arrays

# About so many of each tensor's values are kept.
_KEPT_VALUES = 2**18
_BINS, _PERCENTILE = 2048, 99.999
# The shares of a tensor's extremes at which it may be clipped.
_CLIPS = np.geomspace(1, 0.2, 16)
# A tensor that is zero on every sample gets this range.
_LEAST_RANGE = 1e-12
Range = tuple[float, float]
# A tensor, and the axis of its channels.
Channels = tuple[str, int]


class IntegerTypes(NamedTuple):
    """What a target's kernels take."""

    activations: str
    largest_weight: int


class Quantiser(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def covering(cls, limits: Range, dtype: str) -> "Quantiser":
        codes = np.iinfo(dtype)
        ends = np.array(codes.min, dtype), np.array(codes.max, dtype)
        low, high = (np.array(each, np.float32) for each in limits)
        zero_point, scale = compute_scale_zp(low, high, *ends, min_real_range=_LEAST_RANGE)
        return cls(np.asarray(scale), np.asarray(zero_point))

    @property
    def limits(self) -> Range:
        codes, scale, zero = np.iinfo(self.zero_point.dtype), float(self.scale), int(self.zero_point)
        return (codes.min - zero) * scale, (codes.max - zero) * scale

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(x / self.scale) * self.scale, *self.limits)


@dataclass
class Statistics:
    """Each has an entry for every channel. `rows` are some of the pixels or tokens, drawn at random."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    rows: np.ndarray
    # Of the pixels or tokens that were seen.
    count: int

    @property
    def extremes(self) -> Range:
        return min(float(self.lowest.min()), 0.0), max(float(self.highest.max()), 0.0)

    def scaled(self, gain: np.ndarray) -> "Statistics":
        return Statistics(self.lowest * gain, self.highest * gain, self.mean * gain, self.rows * gain, self.count)


def observe(runs: Iterable[Arrays], count: int, wanted: Iterable[Channels]) -> dict[Channels, Statistics]:
    """In one pass over `count` runs of the model, none of which is kept whole."""
    generator = np.random.default_rng(0)
    seen: dict[Channels, list[tuple[np.ndarray, ...]]] = {each: [] for each in wanted}
    for values in runs:
        for (name, axis), parts in seen.items():
            if (x := np.moveaxis(values[name], axis, 0)).size:
                x = x.reshape(len(x), -1)
                kept = generator.permutation(x.shape[1])[: math.ceil(_KEPT_VALUES / count / len(x))]
                parts.append((x.min(1), x.max(1), x.mean(1), x[:, kept].T, np.array(x.shape[1])))
    found = {}
    for key, parts in seen.items():
        if not parts or not all(np.isfinite(each[:3]).all() for each in parts):
            raise ModelError(f"The tensor {key[0]} is empty, NaN or infinite on the samples, so it has no range.")
        lowest, highest, means, rows, sizes = zip(*parts, strict=True)
        mean = np.average(means, 0, sizes).astype(np.float32)
        found[key] = Statistics(np.min(lowest, 0), np.max(highest, 0), mean, np.concatenate(rows), int(sum(sizes)))
    return found


def _histogram(seen: Statistics) -> HistogramCollector:
    collector = HistogramCollector("percentile", False, _BINS, None, _PERCENTILE, "same")
    collector.collect_value({"": np.concatenate([seen.rows.ravel(), seen.lowest, seen.highest])})
    return collector


def _percentile(seen: Statistics, dtype: str) -> Range:
    with redirect_stdout(io.StringIO()):
        return _histogram(seen).compute_percentile()[""][:2]


def _least_squares(seen: Statistics, dtype: str) -> Range:
    counts, edges, *_ = _histogram(seen).get_histogram_dict()[""]
    values, (low, high) = (edges[1:] + edges[:-1]) / 2, seen.extremes

    def error(limits: Range) -> float:
        quantiser = Quantiser.covering(limits, dtype)
        clipped = values - np.clip(values, *quantiser.limits)
        # Zeros, of which a ReLU gives many, are exact.
        rounding = np.count_nonzero(seen.rows) * float(quantiser.scale) ** 2 / 12
        return counts @ np.square(clipped, dtype=float) + rounding

    high = min(((low, high * share) for share in _CLIPS), key=error)[1]
    return min(((low * share, high) for share in _CLIPS), key=error)


CALIBRATORS: dict[str, Callable[[Statistics, str], Range]] = {
    "min-max": lambda seen, dtype: seen.extremes,
    "percentile": _percentile,
    "least squares": _least_squares,
}
