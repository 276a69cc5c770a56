"""Sizes that are known only at call time: polynomials of symbols, each of which has a range.

Arithmetic gives a plain int wherever the symbols cancel, so code that is written for ints mostly takes a `Size` as it
is. Beside a TensorIR expression a `Size` becomes one, over variables that the backend defines.
"""

import dataclasses
import functools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

# An int or a Size.
Extent = Any
Tree = TypeVar("Tree")
_MOST_ENUMERATED = 1 << 20


class SizeError(ValueError):
    """Something that must be known ahead depends on a size at call time."""


@dataclass(frozen=True)
class Symbol:
    name: str
    lowest: int
    highest: int

    @property
    def size(self) -> "Size":
        return Size({(self,): 1})

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Step:
    """A factor that is no polynomial. `kind` is a key of `_STEPS`."""

    kind: str
    first: Extent
    second: Extent
    lowest: int
    highest: int

    def __str__(self) -> str:
        return f"{self.kind}({self.first}, {self.second})"


_Factors = tuple[Symbol | _Step, ...]


class Size:
    """A sum of products of symbols.

    `==` says whether two are always equal, so a Size is true, as one that may not be 0. `<` gives a bool if the ranges
    decide it.
    """

    # NumPy's scalars then leave arithmetic with a Size to it.
    __array_ufunc__ = None

    def __init__(self, terms: Mapping[_Factors, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), list(map(str, term[0])))))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [_product_bounds(factors, multiple) for factors, multiple in self.terms.items()]
        return sum(each[0] for each in ends), sum(each[1] for each in ends)

    @cached_property
    def symbol(self) -> Symbol | None:
        """The symbol that it is, if it is nothing more."""
        (factors, multiple), *others = self.terms.items()
        alone = not others and multiple == 1 and len(factors) == 1
        return factors[0] if alone and isinstance(factors[0], Symbol) else None

    def __add__(self, other: Any) -> Any:
        if not is_extent(other):
            return _beside(self, other) + other
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Any) -> Any:
        if not is_extent(other):
            return _beside(self, other) * other
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _terms(other).items())
        return _sum((tuple(sorted(ours[0] + theirs[0], key=str)), ours[1] * theirs[1]) for ours, theirs in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if is_extent(other) else _beside(self, other) - other

    def __rsub__(self, other: Any) -> Any:
        return -self + other if is_extent(other) else other - _beside(self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if is_extent(other) else _beside(self, other) // other

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if is_extent(other) else other // _beside(self, other)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other) if is_extent(other) else _beside(self, other) % other

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self) if is_extent(other) else other % _beside(self, other)

    def __lt__(self, other: Any) -> Any:
        return _is_positive(other - self) if is_extent(other) else _beside(self, other) < other

    def __gt__(self, other: Any) -> Any:
        return _is_positive(self - other) if is_extent(other) else _beside(self, other) > other

    def __le__(self, other: Any) -> Any:
        return self < other + 1

    def __ge__(self, other: Any) -> Any:
        return self > other - 1

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __str__(self) -> str:
        products = (
            [str(multiple)] * (multiple != 1) + list(map(str, factors)) for factors, multiple in self.terms.items()
        )
        return "+".join("*".join(each) or "1" for each in products).replace("+-", "-")

    def __repr__(self) -> str:
        return f"<{self}: {lowest(self)}..{highest(self)}>"

    def __tvm_ffi_value__(self) -> Any:
        return expression(self)


@dataclass(frozen=True)
class Undecided:
    """That a size is positive, where its range does not say. It is a condition for TensorIR, and not for Python."""

    size: Size

    def __bool__(self) -> bool:
        raise SizeError(f"whether {self.size} is above 0 depends on the sizes at call time")

    def __tvm_ffi_value__(self) -> Any:
        return expression(self.size) > 0


def symbol(name: str, lowest: int, highest: int) -> Extent:
    return lowest if lowest == highest else Symbol(name, lowest, highest).size


def is_extent(value: object) -> bool:
    return isinstance(value, Size | numbers.Integral)


def lowest(size: Extent) -> int:
    """A bound, which a size that uses a symbol twice may not reach."""
    return size.bounds[0] if isinstance(size, Size) else size


def highest(size: Extent) -> int:
    return size.bounds[1] if isinstance(size, Size) else size


def common_factor(*sizes: Extent) -> int:
    """The greatest number that divides them all, whatever the symbols are."""
    return math.gcd(*(multiple for size in sizes for multiple in _terms(size).values()))


def minimum(first: Extent, second: Extent) -> Extent:
    if highest(first - second) <= 0 or lowest(first - second) >= 0:
        return first if highest(first - second) <= 0 else second
    return _step("min", first, second, min(lowest(first), lowest(second)), min(highest(first), highest(second)))


def maximum(first: Extent, second: Extent) -> Extent:
    if highest(first - second) <= 0 or lowest(first - second) >= 0:
        return second if highest(first - second) <= 0 else first
    return _step("max", first, second, max(lowest(first), lowest(second)), max(highest(first), highest(second)))


def evaluate(tree: Tree, values: Mapping[str, Extent]) -> Tree:
    """With the named symbols replaced, in a Size or in any tuples, lists, dicts and dataclasses that hold some."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, Size) and node.symbol:
            return values.get(node.symbol.name, node)
        if isinstance(node, Size):
            return _fold(node, lambda each: values.get(each.name, each.size), _STEPS)
        if id(node) not in done:
            changed = {key: new for key, old in _parts(node).items() if (new := visit(old)) is not old}
            done[id(node)] = _rebuilt(node, changed) if changed else node
        return done[id(node)]

    return visit(tree)


def value_at(size: Extent, values: Mapping[str, int]) -> int:
    """`evaluate` for one size, given all its symbols. It is quick enough for every call of a model."""
    if type(size) is not Size:
        return size
    total = 0
    for factors, product in size.terms.items():
        for each in factors:
            product *= values[each.name] if isinstance(each, Symbol) else evaluate(Size({(each,): 1}), values)
        total += product
    return total


def shape_at(shape: Iterable[Extent], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([value_at(size, values) for size in shape])


def possible(size: Extent) -> list[int]:
    """Every value that it may have, in order. Over very wide ranges that is all those within its bounds."""
    symbols = symbols_of(size)
    if math.prod(each.highest - each.lowest + 1 for each in symbols) > _MOST_ENUMERATED:
        return list(range(lowest(size), highest(size) + 1))
    grids = dict(zip(symbols, np.ix_(*(range(each.lowest, each.highest + 1) for each in symbols)), strict=True))
    return np.unique(_fold(size, grids.__getitem__, _STEPS | {"min": np.minimum, "max": np.maximum})).tolist()


def symbols_of(tree: Any) -> tuple[Symbol, ...]:
    """Those that `evaluate` would meet, sorted by name."""
    found, seen, waiting = set(), set(), [tree]
    while waiting:
        if isinstance(each := waiting.pop(), Symbol):
            found.add(each)
        elif id(each) not in seen:
            seen.add(id(each))
            waiting += each.terms if isinstance(each, Size) else _parts(each).values()
    return tuple(sorted(found, key=str))


def expression(size: Extent, dtype: str = "int32") -> Any:
    """As TensorIR, with a variable for each symbol and each quotient. `with_variables` says what they stand for."""
    from tvm import tirx

    def factor(each: Symbol | _Step) -> Any:
        return each.lowest if each.lowest == each.highest else _variable(each).astype(dtype)

    total = sum(math.prod(map(factor, factors), start=multiple) for factors, multiple in _terms(size).items())
    return tirx.const(total, dtype) if isinstance(total, int) else total


def with_variables(statement: Any) -> tuple[Any, dict[Any, Size]]:
    """A statement with variables of its own for the sizes in it, and each one's size. Its function must define them."""
    import tvm_ffi
    from tvm import ir, tirx

    own: dict[Any, Any] = {}

    def renamed(variable: Any) -> Any:
        if variable in _MEANINGS and variable not in own:
            own[variable] = tirx.Var(variable.name, "int32")
        return own.get(variable, variable)

    return tvm_ffi.structural_map(statement, [(ir.Var, renamed)]), {new: _MEANINGS[old] for old, new in own.items()}


def computed(size: Extent, value_of: Callable[[Symbol], Any]) -> Any:
    """As TensorIR, from an expression for each symbol."""
    from tvm import tirx

    def factor(each: Symbol | _Step) -> Any:
        if isinstance(each, Symbol):
            return value_of(each)
        first, second = computed(each.first, value_of), computed(each.second, value_of)
        if each.kind in ("min", "max"):
            return getattr(tirx, each.kind)(first, second)
        # TVM's time to lower floor divisions is exponential in how deep they are nested.
        divide = getattr(tirx, f"{'trunc' if lowest(each.first) >= 0 else 'floor'}{each.kind}")
        # It may be computed where it is not used, as before a loop over nothing.
        return divide(first, tirx.max(second, 1))

    return sum(math.prod(map(factor, factors), start=multiple) for factors, multiple in _terms(size).items())


def to_json(size: object) -> dict[str, Any]:
    """The `default` for `json.dumps`."""
    if isinstance(size, Symbol):
        return {"symbol": [size.name, size.lowest, size.highest]}
    if isinstance(size, _Step):
        return {"size_step": [size.kind, size.first, size.second]}
    if isinstance(size, Size):
        return {"size_terms": [[multiple, *factors] for factors, multiple in size.terms.items()]}
    raise TypeError(f"{type(size).__name__} has no JSON form")


def from_json(data: dict[str, Any]) -> Any:
    """The `object_hook` for `json.loads`."""
    match data if len(data) == 1 else None:
        case {"symbol": [name, least, most]}:
            return symbol(name, least, most)
        case {"size_step": [kind, first, second]}:
            return _STEPS[kind](first, second)
        case {"size_terms": terms}:
            return sum(map(math.prod, terms))
    return data


_STEPS: dict[str, Callable[..., Any]] = {"min": minimum, "max": maximum, "div": operator.floordiv, "mod": operator.mod}


_MEANINGS: dict[Any, Size] = {}


@functools.cache
def _variable(factor: Symbol | _Step) -> Any:
    """An operand's elements are counted in 32 bits, and so is this."""
    from tvm import tirx

    variable = tirx.Var(f"size_{factor.name if isinstance(factor, Symbol) else factor.kind}", "int32")
    _MEANINGS[variable] = Size({(factor,): 1})
    return variable


def _fold(size: Extent, value_of: Callable[[Symbol], Any], steps: Mapping[str, Callable[..., Any]]) -> Any:
    def factor(each: Symbol | _Step) -> Any:
        if isinstance(each, Symbol):
            return value_of(each)
        return steps[each.kind](_fold(each.first, value_of, steps), _fold(each.second, value_of, steps))

    return sum(math.prod(map(factor, factors), start=multiple) for factors, multiple in _terms(size).items())


def _parts(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree)}
    return tree if isinstance(tree, dict) else {}


def _rebuilt(tree: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))((_parts(tree) | changed).values())
    return tree | changed if isinstance(tree, dict) else dataclasses.replace(tree, **changed)


def _beside(size: Size, other: Any) -> Any:
    if not hasattr(other, "ty"):
        raise SizeError(f"{size} is known only at call time, and cannot be combined with {other!r}")
    return expression(size, str(other.ty.dtype))


def _terms(size: Extent) -> dict[_Factors, int]:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _sum(terms: Iterable[tuple[_Factors, int]]) -> Extent:
    total = Counter[_Factors]()
    for factors, multiple in terms:
        total[factors] += multiple
    kept = {factors: multiple for factors, multiple in total.items() if multiple}
    least, most = (size := Size(kept)).bounds
    return size if least < most else least


def _product_bounds(factors: _Factors, multiple: int) -> tuple[int, int]:
    ends = [multiple]
    for each in factors:
        ends = [end * bound for end in (min(ends), max(ends)) for bound in (each.lowest, each.highest)]
    return min(ends), max(ends)


def _step(kind: str, first: Extent, second: Extent, least: int, most: int) -> Extent:
    return least if least == most else Size({(_Step(kind, first, second, least, most),): 1})


def _is_positive(size: Extent) -> bool | Undecided:
    return lowest(size) > 0 if lowest(size) > 0 or highest(size) <= 0 else Undecided(size)


def _whole_multiples(number: Extent, divisor: Extent) -> Iterator[Extent]:
    """Terms of the quotient, by long division, for as long as the divisor's first term divides one of what is left."""
    factors, multiple = next(iter(_terms(divisor).items()))
    for _ in range(len(_terms(number))):
        divisible = (
            (tuple((Counter(own) - Counter(factors)).elements()), count // multiple)
            for own, count in _terms(number).items()
            if count % multiple == 0 and Counter(own) >= Counter(factors)
        )
        if (term := next(divisible, None)) is None:
            return
        yield (part := _sum([term]))
        number -= part * divisor


def _quotient(number: Extent, divisor: Extent) -> Extent:
    whole = sum(_whole_multiples(number, divisor))
    if number == whole * divisor:
        return whole
    if highest(divisor) < 0:
        return _quotient(-number, -divisor)
    # Dividing by 0 is the caller's fault, so the least divisor is 1.
    ends = [
        end // by for end in (lowest(number), highest(number)) for by in (max(lowest(divisor), 1), highest(divisor))
    ]
    return _step("div", number, divisor, min(ends), max(ends))


def _remainder(number: Extent, divisor: Extent) -> Extent:
    rest = number - sum(_whole_multiples(number, divisor)) * divisor
    if not isinstance(rest, Size) and (rest == 0 or not isinstance(divisor, Size)):
        return rest and rest % divisor
    if not isinstance(quotient := _quotient(number, divisor), Size):
        return number - quotient * divisor
    return _step("mod", number, divisor, min(lowest(divisor) + 1, 0), max(highest(divisor) - 1, 0))
