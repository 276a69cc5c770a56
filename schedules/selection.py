"""What TopK and non-maximum suppression share on any target: keys to sort by, and the overlap of boxes."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tilescout.ir.builder import Builder, Index
from tilescout.ir.dtypes import TYPES, is_float
from tilescout.ir.emitter import Value
from tilescout.ir.vectors import Let, bits_as, constant, constant_like, convert, element_type, lanes_of, splat
from tilescout.ops.selection import NonMaxSuppression

# The key of a box whose score is too low. No float has it.
PRUNED = -(2**31)
# A box's least corner, its greatest, and its area.
BOX_FIELDS = 5


def key_type(dtype: str) -> str:
    return f"int{TYPES[dtype].bits}"


def sort_key(let: Let, value: Value, descending: bool = True) -> Value:
    """A signed integer that is higher for the value that comes first. Both zeros have one key, and so has every NaN."""
    dtype = element_type(value)
    key = let("bits", bits_as(value, key_type(dtype)))
    least, most = (constant_like(each, key) for each in TYPES[key_type(dtype)].limits)
    if is_float(dtype):
        magnitude, zero, mantissa = let("magnitude", key & most), constant_like(0, key), TYPES[dtype].mantissa
        infinity = constant_like(2 ** (TYPES[dtype].bits - 1) - 2**mantissa, key)
        key = tirx.Select(magnitude > infinity, most, tirx.Select(key < zero, zero - magnitude, magnitude))
    elif dtype.startswith("u"):
        key = key ^ least
    return let("key", key if descending else key ^ constant_like(-1, key))


def score_key(let: Let, work: NonMaxSuppression, score: Value, thresholds: Any) -> Value:
    score = let("score", score)
    key = sort_key(let, score)
    if not work.pruned:
        return key
    return let("key", tirx.Select(score > splat(thresholds.load(1), lanes_of(score)), key, constant_like(PRUNED, key)))


def most_kept(writer: Builder, work: NonMaxSuppression, limit: Any) -> Index:
    given = tirx.max(tirx.min(writer.let("limit", limit.load(0)), constant(work.most, "int64")), constant(0, "int64"))
    return writer.let("most", convert(given, writer.index_type))


def load_box(let: Let, boxes: Any, number: Index) -> list[Value]:
    """A NaN makes its area NaN, so that it overlaps nothing."""
    top, left, bottom, right = (let("side", boxes.load(4 * number + each)) for each in range(4))
    corners = tirx.min(top, bottom), tirx.min(left, right), tirx.max(top, bottom), tirx.max(left, right)
    return [let("box", each) for each in (*corners, tirx.abs((bottom - top) * (right - left)))]


def overlaps(let: Let, first: Sequence[Value], second: Sequence[Value], threshold: Value) -> Value:
    """1 where the intersection over union is above the threshold, and else 0."""
    zero, lanes = constant_like(0.0, threshold), lanes_of(threshold)
    height, width = (
        tirx.max(tirx.min(first[axis + 2], second[axis + 2]) - tirx.max(first[axis], second[axis]), zero)
        for axis in (0, 1)
    )
    shared = let("shared", height * width)
    above = tirx.Div(shared, first[4] + second[4] - shared) > threshold
    return tirx.Select(above, splat(1, lanes, "int32"), splat(0, lanes, "int32"))
