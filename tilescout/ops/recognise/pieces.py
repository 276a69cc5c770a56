"""Float32 products for a matrix unit that has only bfloat16.

A float32 is exactly the sum of three bfloat16 pieces. Three of their nine products are below float32's rounding,
and the other six lie end to end along k (Henry, Tang and Heinecke, 2019).
"""

import dataclasses
import math

from tilescout.ir.expression import Expression, Position, apply
from tilescout.ops.recognise.products import Sums, stored_dtype

PIECE_DTYPE = "bfloat16"
# Each factor's piece in each product, where 0 is the largest. The small products are added first.
_FIRST, _SECOND = (2, 0, 1, 1, 0, 0), (0, 2, 1, 0, 1, 0)


def has_float32(sums: Sums) -> bool:
    return any(stored_dtype(each, sums) == "float32" for each in (sums.shared, *sums.others))


def in_pieces(sums: Sums) -> Sums:
    product = Position("product", len(_FIRST))
    return dataclasses.replace(
        sums,
        terms=(product, *sums.terms),
        shared=_piece(sums.shared, product, _FIRST),
        others=tuple(_piece(each, product, _SECOND) for each in sums.others),
        computed_dtype=PIECE_DTYPE,
    )


def _piece(factor: Expression, product: Position, places: tuple[int, ...]) -> Expression:
    # An infinity joins only the last product, since it would make NaN of a piece that is zero.
    rest, pieces = apply("where", apply("less", apply("abs", _rounded(factor)), math.inf), factor, 0.0), []
    for _ in range(max(places) + 1):
        pieces.append(_rounded(rest))
        rest = rest - pieces[-1]
    value = _rounded(factor)
    for number, place in enumerate(places[:-1]):
        value = apply("where", apply("equal", product, number), pieces[place], value)
    return value


def _rounded(value: Expression) -> Expression:
    return value.astype(PIECE_DTYPE).astype("float32")
