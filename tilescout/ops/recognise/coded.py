"""A contraction whose constant weights are decoded from small integers, as a matmul with `weights`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import mul

from tilescout.ir.dtypes import FLOATS, HALVES, TYPES, is_integer
from tilescout.ir.expression import Apply, Constant, Expression, Position, apply
from tilescout.ops.contraction import Recognised
from tilescout.ops.fields import workload_class
from tilescout.ops.matmul import Matmul
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.products import Group, Operands, Sums, bare, size
from tilescout.ops.recognise.simplify import bounds
from tilescout.ops.recognise.stages import Access, Declined, accesses, at, axes_of, unrounded
from tilescout.ops.weight_formats import WEIGHT_FORMATS, WeightFormat

# Scaling a shorter group would cost about as much as its products.
_LEAST_GROUP = 8


@workload_class
class CodedProduct(Recognised, Matmul):
    """With any epilogue."""


@dataclass(frozen=True)
class _Decoding:
    """a * (code - zero) * scale"""

    a: Expression
    code: Expression
    zero: Expression
    scales: list[Expression]


def decodes(sums: Sums) -> bool:
    return all(_decoding(sums.shared, each, sums.terms) for each in sums.others)


def match(sums: Sums) -> Match:
    if sums.output.dtype not in FLOATS or not (found := _decoding(sums.shared, sums.others[0], sums.terms)):
        raise Declined("it decodes no constant weights")
    m, n = ([each for each in sums.axes if (each in axes_of(found.code)) == own] for own in (False, True))
    by_group = frozenset().union(*map(axes_of, (found.zero, *found.scales)))
    groups, within = ([each for each in sums.terms if (each in by_group) == own] for own in (True, False))
    if not n or axes_of(found.a) != {*m, *sums.terms} or size(within) < _LEAST_GROUP:
        raise Declined("its weights are not one matrix with a scale for each group")
    form, offset = _format(found, within[-1].extent)
    types = {bare(each).dtype for each in (found.a, *found.scales)}
    dtype = types.pop() if len(types) == 1 and types <= {*HALVES} else "float32"
    operands, zero = Operands(sums), found.zero.astype("int32") + offset
    has_zeros = not isinstance(found.zero, Constant) or found.zero.value + offset != form.zero_point
    reads = [
        _dense(operands, found.a, [*m, *groups, *within], dtype),
        _bytes(operands, found.code.astype("int32") + offset, [*n, *groups, *within], form),
        _dense(operands, reduce(mul, found.scales or [Constant(1, "float32")]), [*n, *groups], dtype),
        *([operands.stored(zero.astype(form.storage), [*n, *groups], form.storage)] if has_zeros else []),
    ]
    operands.reads += [each.buffer for each in reads]
    sizes = {"m": size(m), "n": size(n), "k": size(sums.terms), "group": size(within) if groups else 0}
    fields = {"dtype": dtype, "out_dtype": sums.output.dtype, "weights": form.name, "weight_zeros": has_zeros}
    return operands.match(CodedProduct.create(sizes | fields | {"tail": operands.epilogue([m, n])}), [*m, *n])


def _decoding(first: Expression, second: Expression, terms: Group) -> _Decoding | None:
    factors = [*factors_of(first), *factors_of(second)]
    for place, factor in enumerate(factors):
        code, zero = _difference(factor)
        if not (is_integer(code.dtype) and is_integer(zero.dtype) and _is_constant(factor)):
            continue
        if {*terms} <= axes_of(code) and axes_of(zero) < axes_of(code) and not is_integer(factor.dtype):
            others = factors[:place] + factors[place + 1 :]
            scales = [each for each in others if _is_constant(each) and axes_of(each) < axes_of(code)]
            activations = [each for each in others if each not in scales]
            return _Decoding(reduce(mul, activations), code, zero, scales) if activations else None
    return None


def factors_of(value: Expression) -> Iterator[Expression]:
    """A weight that the definition rounds to a half counts as unrounded."""
    for half in HALVES if _is_constant(value) else ():
        value = unrounded(value, half)
    if isinstance(value, Apply) and value.op == "multiply" and value.dtype == "float32":
        for each in value.operands:
            yield from factors_of(each)
    else:
        yield value


def _difference(value: Expression) -> tuple[Expression, Expression]:
    """As one value less another, without the casts that change neither."""
    value = _uncast(value)
    if isinstance(value, Apply) and value.op == "subtract":
        code, zero = map(_uncast, value.operands)
        if isinstance(zero, Constant) and float(zero.value).is_integer() and abs(zero.value) < 2**16:
            zero = Constant(zero.value, "int32")
        # Bytes may wrap around.
        if value.dtype == "float32" or _fits(_span(value), value.dtype):
            return code, zero
    return value, Constant(0, "int32")


def _uncast(value: Expression) -> Expression:
    while isinstance(value, Apply) and value.op == "cast":
        inner = value.operands[0]
        if not (value.dtype in FLOATS or (is_integer(inner.dtype) and _fits(_span(inner), value.dtype))):
            break
        value = inner
    return value


def _is_constant(value: Expression) -> bool:
    return all(each.buffer.constant for each in accesses(value))


def _fits(span: tuple[int, int], dtype: str) -> bool:
    lowest, highest = TYPES[dtype].limits
    return lowest <= span[0] and span[1] <= highest


def _span(value: Expression) -> tuple[int, int]:
    """Bounds on an integer, as if its last operation did not wrap around."""
    if isinstance(value, Constant):
        return int(value.value), int(value.value)
    limits = int(TYPES[value.dtype].limits[0]), int(TYPES[value.dtype].limits[1])
    operands = value.operands[value.op == "where" :] if isinstance(value, Apply) else ()
    if not isinstance(value, Apply) or not all(is_integer(each.dtype) for each in operands):
        return bounds(value) or limits
    (low, high), (least, most) = _held(operands[0]), _held(operands[-1])
    spans = {
        "cast": (low, high),
        "add": (low + least, high + most),
        "subtract": (low - most, high - least),
        "where": (min(low, least), max(high, most)),
    }
    if least >= 0:
        spans |= {"bitwise_and": (0, most), "shift_right": (min(low >> least, 0), max(high >> least, 0))}
    if least > 0:
        spans |= {"mod": (0, most - 1), "floor_divide": (min(low // least, 0), max(high // least, 0))}
    if min(low, least) >= 0:
        spans |= {"bitwise_and": (0, min(high, most)), "bitwise_xor": (0, 2 ** max(high, most).bit_length() - 1)}
    return spans.get(value.op, limits)


def _held(value: Expression) -> tuple[int, int]:
    lowest, highest = TYPES[value.dtype].limits
    return span if _fits(span := _span(value), value.dtype) else (int(lowest), int(highest))


def _format(found: _Decoding, run: int) -> tuple[WeightFormat, int]:
    """The narrowest that holds the codes and the zero points, and what is added to both to fit it."""
    spans = _held(found.code), _held(found.zero)
    lowest, highest = min(each[0] for each in spans), max(each[1] for each in spans)
    for form in WEIGHT_FORMATS.values():
        if highest - lowest < 2**form.bits and run % form.per_byte == 0:
            return form, min(max(form.zero_point - spans[1][0], form.lowest - lowest), form.highest - highest)
    raise Declined("its codes may not fit a byte")


def _dense(operands: Operands, value: Expression, axes: Group, dtype: str) -> Access:
    access = bare(value)
    if isinstance(access, Access) and (access.dtype, access.buffer.size) == (dtype, size(axes)):  # noqa: SIM102
        if access.offset == Index.flat(axes, [each.extent for each in axes]):
            return access
    return operands.stored(value, axes, dtype)


def _bytes(operands: Operands, code: Expression, axes: Group, form: WeightFormat) -> Access:
    """Codes in any arrangement are stored again as the workload has them, when the weights are bound."""
    *outer, last = axes
    byte = Position("byte", last.extent // form.per_byte)
    codes = (at(code, {last: Index.of(byte) * form.per_byte + place}) for place in range(form.per_byte))
    shifted = (each * 2 ** (form.bits * place) for place, each in enumerate(codes))
    packed = reduce(lambda total, each: apply("add", total, each), shifted)
    return operands.stored(packed.astype(form.storage), [*outer, byte], form.storage)
