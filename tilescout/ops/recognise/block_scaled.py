"""A product of two float8 matrices with a scale for each block, as a matmul with `scaling=block`."""

import itertools
import math

from tilescout.ir.dtypes import FLOAT8S, FLOATS
from tilescout.ops.float8 import BLOCK
from tilescout.ops.recognise.coded import CodedProduct, factors_of
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.products import Operands, Sums, bare, size
from tilescout.ops.recognise.stages import Access, Declined


def match(sums: Sums) -> Match:
    factors = [bare(each) for side in (sums.shared, *sums.others) for each in factors_of(side)]
    reads = [each for each in factors if isinstance(each, Access)]
    if sums.output.dtype not in FLOATS or not len(factors) == len(reads) == 4:
        raise Declined("its terms are not two factors and their scales")
    for order in itertools.permutations(reads):
        a, b = order[:2]
        if a.dtype not in FLOAT8S or [each.dtype for each in order[1:]] != [a.dtype, "float32", "float32"]:
            continue
        sides = [[each for each in sums.axes if (each in b.offset.axes) == own] for own in (False, True)]
        (m, n, k), terms = map(size, (*sides, sums.terms)), sums.terms
        row, column, term = (Index.flat(axes, [each.extent for each in axes]) for axes in (*sides, terms))
        deep, wide = math.ceil(k / BLOCK), math.ceil(n / BLOCK)
        for trans_b in (True, False):
            in_b = column * k + term if trans_b else term * n + column
            in_scales = column // BLOCK * deep + term // BLOCK if trans_b else term // BLOCK * wide + column // BLOCK
            wanted = [(row * k + term, m * k), (in_b, n * k), (row * deep + term // BLOCK, m * deep)]
            if [(each.offset, each.buffer.size) for each in order] == [*wanted, (in_scales, deep * wide)]:
                operands, constant = Operands(sums), b.buffer.constant and order[3].buffer.constant
                operands.reads += [each.buffer for each in order]
                fields: dict[str, object] = {
                    "m": m,
                    "n": n,
                    "k": k,
                    "trans_b": trans_b,
                    "const_b": constant,
                    "scaling": "block",
                }
                fields |= {"dtype": a.dtype, "out_dtype": sums.output.dtype, "tail": operands.epilogue(sides)}
                return operands.match(CodedProduct.create(fields), [*sides[0], *sides[1]])
    raise Declined(f"its scales are not for dense blocks of {BLOCK}")
