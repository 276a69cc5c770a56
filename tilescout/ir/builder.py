"""Write a TensorIR function statement by statement, for kernels that loop transforms cannot express.

    for row in writer.loop("row", rows):
        with writer.when(row < length):
            out.store(row, x.load(row))
        with writer.otherwise():
            out.store(row, zero)

A `with` writes its body once. A `for` runs its Python body once for each copy of the code that it writes.

`Builder` is what the CPU's and CUDA's writers share. It does not use TVM's IRBuilder, which writes to whichever
function is current and refuses a parameter inside a loop: a call's kernels stay open together, and each takes
an operand as a parameter where it first uses it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from tvm import tirx

from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import Extent, Size, highest, is_extent, maximum, minimum, possible
from tilescout.ir.vectors import PrimExpr, constant

# An index is a Python int, and a condition a Python bool, while it is known. That lets whole branches go unwritten.
# One that is the same all through a call is a Size.
Index = Any
Condition = Any


def known(*values: Index) -> bool:
    return all(isinstance(each, int) for each in values)


def _has_array(first: Index, second: Index) -> bool:
    """An array holds an index for each of many places, to count what a program will do."""
    return isinstance(first, np.ndarray) or isinstance(second, np.ndarray)


def smaller(first: Index, second: Index) -> Index:
    if _has_array(first, second):
        return np.minimum(first, second)
    return minimum(first, second) if is_extent(first) and is_extent(second) else tirx.min(first, second)


def larger(first: Index, second: Index) -> Index:
    if _has_array(first, second):
        return np.maximum(first, second)
    return maximum(first, second) if is_extent(first) and is_extent(second) else tirx.max(first, second)


def ceil_div(numerator: Index, denominator: Extent) -> Index:
    return (numerator + (denominator - 1)) // denominator


def round_up(value: Index, multiple: int) -> Index:
    return ceil_div(value, multiple) * multiple


def equal(first: Index, second: Index) -> Condition:
    if is_extent(first) and is_extent(second):
        return both(first <= second, first >= second)
    return tirx.EQ(*_matched(first, second))


def both(*conditions: Condition) -> Condition:
    unknown = [constant(each) for each in conditions if not isinstance(each, bool)]
    return all(each for each in conditions if isinstance(each, bool)) and (tirx.all(*unknown) if unknown else True)


def select(condition: Condition, chosen: Any, otherwise: Any) -> Any:
    """Both values are computed, so this cannot guard a load."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return tirx.Select(condition, *_matched(chosen, otherwise))


def _matched(*values: Any) -> list[PrimExpr]:
    """Python numbers take the type of the expression beside them."""
    dtype = next((str(each.ty.dtype) for each in values if not isinstance(each, int | float | Size)), None)
    return [constant(each, dtype) for each in values]


def sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)


class FlatArray:
    """Memory with one axis. `dtype` is the type of its values, which are loaded and stored as `stored_as`."""

    def __init__(self, builder: "Builder", buffer: Any, dtype: str) -> None:
        self._builder, self._buffer = builder, buffer
        self.dtype, self.stored_as, self.itemsize = dtype, builder.stored_as(dtype), numpy_type(dtype).itemsize

    def _read(self, offset: Index) -> PrimExpr:
        return tirx.BufferLoad(self._buffer, [constant(offset, self._builder.index_type)])

    def _write(self, offset: Index, value: Any) -> None:
        indices = [constant(offset, self._builder.index_type)]
        self._builder.emit(tirx.BufferStore(self._buffer, constant(value, self.stored_as), indices))


class Registers:
    """An array in a thread's registers. Its indices must be known once loops are unrolled. A slice is a list."""

    def __init__(self, builder: "Builder", buffer: Any, count: int, dtype: str) -> None:
        self._builder, self._buffer, self._count, self.dtype = builder, buffer, count, dtype

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PrimExpr]:
        return iter(self[:])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        return tirx.BufferLoad(self._buffer, [index])

    def __setitem__(self, index: Index, value: Any) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, constant(value, self.dtype), [index]))

    def run(self, start: Index, count: int) -> list[PrimExpr]:
        """A slice whose start may be an unrolled loop's variable."""
        return [self[start + each] for each in range(count)]

    def fill(self, value: Any) -> None:
        for index in self._builder.unrolled("each", self._count):
            self[index] = value

    @property
    def value(self) -> PrimExpr:
        """The only element of a variable. It is read where the expression is used, so `let` it to keep it."""
        return self[0]

    def set(self, value: Any) -> None:
        self[0] = value


class Builder:
    """The statements of one function. A target's writer adds its parameters, memories and kinds of loop."""

    index_type: ClassVar[str]
    # The arguments of `decl_buffer` that make the target's compiler keep a small buffer in registers.
    register_options: ClassVar[dict[str, Any]] = {}

    def __init__(self) -> None:
        self._parameters: list[Any] = []
        self._scopes: list[list[Any]] = [[]]
        # The condition of the `when` that has just ended, for `otherwise`.
        self._last_condition: Condition = None
        # False inside a branch that is known not to be taken. Nothing is written or allocated there.
        self.reachable = True

    def stored_as(self, dtype: str) -> str:
        """The type in which this target loads and stores values of type `dtype`."""
        raise NotImplementedError

    def emit(self, statement: Any) -> None:
        self._last_condition = None
        self._scopes[-1].append(statement)

    def evaluate(self, call: PrimExpr) -> None:
        self.emit(tirx.Evaluate(call))

    def let(self, name: str, value: Any) -> Any:
        """Compute a value here, once."""
        if isinstance(value, int | float | Size | tirx.Var):
            return value
        if isinstance(value, tirx.IntImm):
            # A Python int is taken for an index, so a constant of another type, such as a half's bits, keeps its type.
            return value.value if str(value.ty.dtype) in ("int32", "int64") else value
        value = constant(value)
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def registers(self, name: str, count: int, dtype: str = "float32", fill: Any = None) -> Registers:
        buffer = tirx.decl_buffer((count,), dtype, name, layout=None, **self.register_options)
        self.emit(tirx.AllocBuffer(buffer))
        registers = Registers(self, buffer, count, dtype)
        if fill is not None:
            registers.fill(fill)
        return registers

    def variable(self, name: str, value: Any) -> Registers:
        """One register, with `value` and `set`."""
        value = constant(value, self.index_type if is_extent(value) else None)
        return self.registers(name, 1, str(value.ty.dtype), value)

    def unflatten(self, number: Index, *extents: Extent, **named: Extent) -> list[Index]:
        """A flat index that is not negative as one index for each axis, outermost first. Axes may be given names."""
        axes = [("index", extent) for extent in extents] + list(named.items())
        (first_name, first_extent), *inner = axes
        indices = []
        for name, extent in reversed(inner):
            number, remainder = self._divide(number, extent)
            indices.append(self.let(name, remainder))
        return [self.let(first_name, number) if highest(first_extent) > 1 else 0, *reversed(indices)]

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        """An if. Python runs the body even when the condition is False, and what it writes is then dropped."""
        if condition is True:
            yield
        else:
            with self._scope(reachable=condition is not False) as body:
                yield
            if condition is not False:
                self.emit(tirx.IfThenElse(condition, sequence(body), None))
        self._last_condition = condition

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else of the `when` just before."""
        condition, self._last_condition = self._last_condition, None
        if condition is None:
            raise ValueError("`otherwise` must come straight after a `when`.")
        if condition is False:
            yield
        else:
            with self._scope(reachable=condition is not True) as body:
                yield
            if condition is not True and body:
                self.emit(tirx.IfThenElse(condition, self._scopes[-1].pop().then_case, sequence(body)))
        self._last_condition = None

    def cases(self, condition: Condition) -> Iterator[bool]:
        """One body, specialised for each value that the condition can have, as the two arms of an if."""
        if isinstance(condition, bool):
            yield condition
            return
        with self.when(condition):
            yield True
        with self.otherwise():
            yield False

    def switch(self, value: Index, options: Sequence[int]) -> Iterator[int]:
        """One body, specialised for each of the values that an index can have. They are tested in this order."""
        first, *others = options
        value = self.let("case", value) if others else value
        for found in self.cases(equal(value, first) if others else True):
            yield from [first] if found else self.switch(value, others)

    @contextmanager
    def repeat_while(self, condition: PrimExpr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, sequence(body)))

    @contextmanager
    def annotated(self, key: str, value: Any) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.AttrStmt(0, key, value, sequence(body)))

    def loop(self, name: str, stop: Index, start: Index = 0) -> Iterator[Index]:
        extent = stop if known(start) and start == 0 else stop - start
        if known(extent) and extent <= 1:
            yield from [start] * extent
        else:
            for variable in self._for(name, 0, extent, tirx.ForKind.SERIAL):
                yield self.let(name, variable + start)

    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        """A loop whose variable may index registers."""
        yield from range(count)

    def pieces(self, name: str, total: Extent, size: int) -> Iterator[tuple[Index, int]]:
        """The start and the length of each piece of `total`: a loop over the whole ones, then the remainder."""
        for piece in self.loop(name, total // size):
            yield self.let(name, piece * size), size
        for rest in self.switch(total % size, possible(total % size)):
            if rest:
                yield total - rest, rest

    def lengths(self, piece: Index, total: Extent, size: int) -> Iterator[int]:
        """The length of the piece with this number, as a constant: a branch for whole pieces and one for the last."""
        if isinstance(total, Size):
            lasts = {rest or size for rest in possible(total % size)}
            options = sorted(lasts | ({size} if highest(total) > size else set()), reverse=True)
            yield from self.switch(smaller(size, total - piece * size), options)
        elif total % size == 0 or total < size:
            yield min(size, total)
        else:
            for whole in self.cases(piece < total // size):
                yield size if whole else total % size

    def any_lengths(self, piece: Index, total: Extent, size: int) -> Iterator[Index]:
        """`lengths`, for a body that does not need a constant. A size at call time then takes one copy of it."""
        if known(total):
            return self.lengths(piece, total, size)
        return iter([total if highest(total) <= size else self.let("length", smaller(size, total - piece * size))])

    def _divide(self, number: Index, divisor: int) -> tuple[Index, Index]:
        return number // divisor, number % divisor

    def _for(self, name: str, start: Index, extent: Index, kind: Any, **options: Any) -> Iterator[Index]:
        if not self.reachable:
            return
        variable = tirx.Var(name, self.index_type)
        with self._scope() as body:
            yield variable
        start, extent = constant(start, self.index_type), constant(extent, self.index_type)
        self.emit(tirx.For(variable, start, extent, kind, sequence(body), **options))

    @contextmanager
    def _scope(self, reachable: bool = True) -> Iterator[list[Any]]:
        outside = self.reachable
        self.reachable, self._last_condition = outside and reachable, None
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()
        self.reachable = outside
