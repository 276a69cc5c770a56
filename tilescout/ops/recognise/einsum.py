"""A contraction as a batched GEMM: which axes are its m, n and k, and which factors it can read as they lie."""

import itertools
from collections.abc import Sequence

from tilescout.ir.dtypes import BYTES, FLOAT8S, FLOATS
from tilescout.ir.expression import Expression, Position
from tilescout.ir.operand import Operand
from tilescout.ops.einsum import COLUMN_RUN, Einsum
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.products import (
    Group,
    Operands,
    Sums,
    bare,
    by_stride,
    require_types,
    side,
    size,
    stored_dtype,
    without_zero_point,
)
from tilescout.ops.recognise.stages import Access, Declined, accesses, axes_of
from tilescout.ops.rows import StridedRead

# A side this long fills a tile, so the axes that do not merge with it can join the batch, and nothing is copied.
_LONG_SIDE = 32


def match(sums: Sums) -> Match:
    a, weights = _oriented(sums)
    a, zero_point = without_zero_point(a)
    in_a, in_b = axes_of(a), axes_of(weights[0])
    roles = {each: "bmn"[(each not in in_b) + 2 * (each not in in_a)] for each in sums.axes}
    # Vectors are stored along n, so an output that ends in a batch axis is transposed afterwards.
    order = sums.axes if roles[sums.axes[-1]] == "n" else sorted(sums.axes, key=roles.__getitem__)
    direct = [_direct(each) for each in (a, *weights)]
    groups = _groups(order, roles, [*filter(None, direct), *accesses(sums.value)])
    constant = all(each.buffer.constant for weight in weights for each in accesses(weight))
    _shorten(groups, roles, "m", direct[:1])
    _shorten(groups, roles, "n", [] if constant else direct[1:])

    def along(role: str) -> list[Position]:
        return [each for each in order if roles[each] == role]

    runs = [by_stride(each.offset, sums.terms) for each in direct if each]
    terms = next((run for run, each in zip(runs, filter(None, direct), strict=True) if _lies(each, run)), sums.terms)
    operands, m, n = Operands(sums), along("m"), along("n")
    first = direct[0] if _is_matrix(direct[0], m, terms) else _copy(operands, a, [*along("b"), *m, *terms])
    in_place = [each for each in direct[1:] if each and (constant or _is_matrix(each, terms, n))]
    if len({each.offset.stride(n[-1]) for each in in_place}) > 1 or len(in_place) < len(weights):
        inner = [*n, *terms] if direct[1] and direct[1].offset.stride(terms[-1]) == 1 else [*terms, *n]
        in_place = [_copy(operands, each, [*along("b"), *inner]) for each in weights]
    assert first
    require_types(first.dtype, in_place[0].dtype)
    axes, reads = [*groups, *([each] for each in terms)], []
    for name, access in zip(("a", "b", "second_b"), (first, *in_place), strict=False):
        operand = Operand(name, (access.buffer.size,), access.dtype, constant and name != "a")
        reads.append(
            StridedRead(operand, tuple(access.offset.stride(each[-1]) for each in axes), access.offset.constant)
        )
        operands.reads.append(access.buffer)
    letters = "".join(roles.get(each[0], "k") for each in axes)
    work = Einsum.of(list(map(size, axes)), letters, reads, operands.epilogue(groups), sums.output.dtype, zero_point)
    return operands.match(work, order)


def _oriented(sums: Sums) -> tuple[Expression, Sequence[Expression]]:
    """A, and each B. B has the last of the output's axes that only one factor has."""
    a, weights = sums.shared, sums.others
    in_a, in_b = axes_of(a), axes_of(weights[0])
    if any(axes_of(each) != in_b or bare(each).dtype != bare(weights[0]).dtype for each in weights):
        raise Declined("its two weights differ in shape or in type")
    if not {*sums.terms} <= in_a & in_b or not {*sums.axes} <= in_a | in_b:
        raise Declined("a factor is the same in every term of a sum, or the sum is repeated")
    own = [each for each in sums.axes if each not in in_a & in_b]
    if not own:
        raise Declined("it uses each element once")
    if any(axes_of(each) == in_a | in_b and not _direct(each) for each in (a, *weights)):
        raise Declined("it computes a factor for each term")
    if own[-1] in in_b:
        return a, weights
    if len(weights) > 1:
        raise Declined("its output runs along the factor that its sums share")
    return weights[0], [a]


def _direct(factor: Expression) -> Access | None:
    """Its read, if it is only that, of a type that families take, with strides that grow as a dense array's do."""
    access = bare(factor)
    if not (isinstance(access, Access) and access.offset.is_affine and access.dtype in (*FLOATS, *FLOAT8S, *BYTES)):
        return None
    spans = sorted((access.offset.stride(each), each.extent) for each in access.offset.axes)
    nested = all(stride * extent <= outer for (stride, extent), (outer, _) in itertools.pairwise(spans))
    return access if nested and spans[0][0] > 0 else None


def _lies(access: Access, axes: Group) -> bool:
    """Whether one stride walks all these axes."""
    return len(side(access.offset, axes)) == 1


def _is_matrix(access: Access | None, rows: Group, columns: Group) -> bool:
    if not (access and _lies(access, rows) and _lies(access, columns)):
        return False
    return any(each and access.offset.stride(each[-1]) == 1 for each in (rows, columns))


def _groups(order: Group, roles: dict[Position, str], reads: Sequence[Access]) -> list[list[Position]]:
    """The runs of the output's axes that no operand tells apart."""
    groups = [[order[0]]]
    for last, axis in itertools.pairwise(order):
        if roles[last] == roles[axis] and all(_lies(each, (last, axis)) for each in reads):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def _shorten(groups: Sequence[Group], roles: dict[Position, str], role: str, reads: Sequence[Access | None]) -> None:
    """Move the outer axes of m or n into the batch, where that spares a copy or keeps a vector's columns together."""
    own = [each for each in groups if roles[each[0]] == role]
    for count in range(len(own)):
        kept = [each for group in own[count:] for each in group]
        whole_vectors = role == "m" or count == len(own) - 1 or size(own[-1]) % COLUMN_RUN == 0
        if whole_vectors and all(_lies(each, kept) for each in reads if each):
            if size(kept) >= _LONG_SIDE or (role == "n" and size(own[-1]) % COLUMN_RUN):
                roles |= {each: "b" for group in own[:count] for each in group}
            return


def _copy(operands: Operands, factor: Expression, axes: Group) -> Access:
    dtype = stored_dtype(factor, operands.sums)
    # No family stores float8, and float16 holds it exactly.
    dtype = "float16" if dtype in FLOAT8S else dtype
    value = bare(factor) if dtype in BYTES else factor
    return operands.stored(value, [each for each in axes if each in axes_of(factor)], dtype)
