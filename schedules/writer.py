"""Write a TensorIR function statement by statement, for kernels that loop transforms cannot express.

A `for` over one of the Writer's methods runs its Python body once for each piece of code that it writes:

    for row in writer.loop("row", 8):
        out.store(row * 16, x.load(row * 16, lanes=16))

Arrays are flat, indices are 64-bit, and vectors are explicit, so lowering has nothing to analyse and is quick.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.op import masked_load

from tilescout.deploy.artifact import Operand, numpy_type
from tilescout.intrinsics.vector import Expression, element_type, lanes_of, shuffle, splat, vector_type

# An index is a Python int for as long as it is known, which lets whole branches go unwritten.
Index = Any
# Marks a function that needs none of TVM's loop and buffer passes.
FLAT = "tilescout.flat"


def index(value: Index) -> Expression:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def smaller(first: Index, second: Index) -> Index:
    known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if known else tirx.min(index(first), index(second))


def larger(first: Index, second: Index) -> Index:
    known = isinstance(first, int) and isinstance(second, int)
    return max(first, second) if known else tirx.max(index(first), index(second))


def ceil_div(numerator: Index, denominator: int) -> Index:
    return (numerator + (denominator - 1)) // denominator


def round_up(value: Index, multiple: int) -> Index:
    return ceil_div(value, multiple) * multiple


def both(*conditions: Any) -> Any:
    unknown = [each for each in conditions if not isinstance(each, bool)]
    return all(each for each in conditions if isinstance(each, bool)) and (tirx.all(*unknown) if unknown else True)


def equal(first: Index, second: Index) -> Any:
    known = isinstance(first, int) and isinstance(second, int)
    return first == second if known else tirx.EQ(index(first), index(second))


class Array:
    """Flat memory. `valid` limits a vector access to its first lanes: the rest are not touched, and load as zero."""

    def __init__(self, writer: "Writer", buffer: Any, dtype: str) -> None:
        self._writer, self._buffer = writer, buffer
        # The type of the values. Halves that LLVM cannot compute with are loaded and stored as their bits.
        self.dtype = dtype

    def load(self, place: Index, lanes: int = 1, valid: int | None = None) -> Expression:
        if valid is None or valid >= lanes:
            return tirx.BufferLoad(self._buffer, [_ramp(place, lanes)])
        mask = _first_lanes(valid, lanes)
        loaded = masked_load(vector_type(_stored_as(self.dtype), lanes), self._buffer, _ramp(place, lanes), mask)
        return tirx.Select(mask, loaded, self.zeros(lanes))

    def zeros(self, lanes: int) -> Expression:
        return splat(0, lanes, _stored_as(self.dtype))

    def store(self, place: Index, value: Expression, valid: int | None = None) -> None:
        lanes = lanes_of(value)
        if valid is None or valid >= lanes:
            self._writer.emit(tirx.BufferStore(self._buffer, value, [_ramp(place, lanes)]))
            return
        # In pieces that are powers of two: a masked store takes dozens of cycles on AMD's AVX2 cores.
        value, done = self._writer.let("stored", value), 0
        while done < valid:
            count = 1 << (valid - done).bit_length() - 1
            self.store(place + done, shuffle([value], range(done, done + count)))
            done += count

    def address(self, place: Index) -> Expression:
        return tirx.address_of(self.load(place))


class Register:
    """A variable that changes. LLVM keeps it in a machine register."""

    def __init__(self, writer: "Writer", buffer: Any) -> None:
        self._writer, self._buffer = writer, buffer
        self.value = tirx.BufferLoad(buffer, [0])

    def set(self, value: Expression) -> None:
        self._writer.emit(tirx.BufferStore(self._buffer, index(value), [0]))


class Writer:
    def __init__(self) -> None:
        self._parameters: list[Any] = []
        self._scopes: list[list[Any]] = [[]]
        # Heap memory that the function takes, over all its threads.
        self.scratch_bytes = 0
        self._copies = 1

    def parameter(self, operand: Operand) -> Array:
        """The function's next parameter. It need be aligned only to its own elements, as NumPy's arrays are."""
        alignment = numpy_type(operand.dtype).itemsize
        shaped = _buffer(operand.name, operand.shape, operand.dtype, alignment)
        flat = _buffer(f"{operand.name}_flat", (operand.size,), _stored_as(operand.dtype), alignment)
        self._parameters.append(shaped)
        self.emit(tirx.DeclBuffer(flat, data=shaped.data))
        return Array(self, flat, operand.dtype)

    def scratch(self, name: str, size: int, dtype: str = "float32") -> Array:
        """Memory from the running thread's workspace pool, until the end of the enclosing loop or branch."""
        # TVM puts anything smaller than a kilobyte on the stack, where it is not aligned to a cache line.
        size = max(size, 1024)
        buffer = _buffer(name, (size,), _stored_as(dtype), 64)
        self.emit(tirx.AllocBuffer(buffer))
        self.scratch_bytes += self._copies * size * numpy_type(dtype).itemsize
        return Array(self, buffer, dtype)

    def register(self, name: str, value: Expression) -> Register:
        value = index(value)
        dtype = vector_type(element_type(value), lanes_of(value))
        # Not the scope "local", which TVM takes from the heap on a CPU: only small global buffers go on the stack.
        buffer = tirx.decl_buffer((1,), dtype, name, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        register = Register(self, buffer)
        register.set(value)
        return register

    def let(self, name: str, value: Any) -> Any:
        """Compute a value here, once."""
        if isinstance(value, int | tirx.Var):
            return value
        if isinstance(value, tirx.IntImm):
            return value.value
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def evaluate(self, call: Expression) -> None:
        self.emit(tirx.Evaluate(call))

    def loop(self, name: str, stop: Index, start: Index = 0) -> Iterator[Index]:
        extent = stop if isinstance(start, int) and start == 0 else stop - start
        if isinstance(extent, int) and extent <= 1:
            yield from [start] * extent
        else:
            for variable in self._for(name, extent, tirx.ForKind.SERIAL):
                yield self.let(name, variable + start)

    def parallel(self, name: str, threads: int) -> Iterator[Index]:
        """One iteration for each thread. They all finish before the code after the loop starts."""
        self._copies = threads
        if threads > 1:
            yield from self._for(name, threads, tirx.ForKind.PARALLEL)
        else:
            with self._scope() as body:
                yield 0
            self.emit(tirx.IfThenElse(tirx.const(True, "bool"), _sequence(body), None))
        self._copies = 1

    def pieces(self, name: str, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """The start and the length of each piece of `total`: a loop over the whole ones, then the remainder."""
        for piece in self.loop(name, total // size):
            yield self.let(name, piece * size), size
        if total % size:
            yield total - total % size, total % size

    def lengths(self, piece: Index, total: int, size: int) -> Iterator[int]:
        """The length of the piece with this number, as a constant: a branch for whole pieces and one for the last."""
        if total % size == 0 or total < size:
            yield min(size, total)
        else:
            for whole in self.cases(piece < total // size):
                yield size if whole else total % size

    def cases(self, condition: Any) -> Iterator[bool]:
        """Both arms of an if, or only the one that can happen."""
        if isinstance(condition, bool):
            yield condition
            return
        with self._scope() as then:
            yield True
        with self._scope() as otherwise:
            yield False
        self.emit(tirx.IfThenElse(condition, _sequence(then), _sequence(otherwise) if otherwise else None))

    def when(self, condition: Any) -> Iterator[None]:
        for holds in self.cases(condition):
            if holds:
                yield

    def repeat_while(self, condition: Expression) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, _sequence(body)))

    def annotated(self, key: str, value: Any) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.AttrStmt(0, key, value, _sequence(body)))

    def function(self, name: str) -> Any:
        attributes = {"global_symbol": name, "tirx.noalias": True, FLAT: True}
        return tirx.PrimFunc(self._parameters, _sequence(self._scopes[0])).with_attr(attributes)

    def _for(self, name: str, extent: Index, kind: Any) -> Iterator[Index]:
        variable = tirx.Var(name, "int64")
        with self._scope() as body:
            yield variable
        self.emit(tirx.For(variable, index(0), index(extent), kind, _sequence(body)))

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()


def module(**writers: Writer) -> Any:
    """An IRModule with a function of each name."""
    return tvm.IRModule({name: writer.function(name) for name, writer in writers.items()})


def _stored_as(dtype: str) -> str:
    return {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)


def _buffer(name: str, shape: tuple[int, ...], dtype: str, alignment: int) -> Any:
    return tirx.decl_buffer([index(size) for size in shape], dtype, name, data_alignment=alignment, layout=None)


def _ramp(place: Index, lanes: int) -> Expression:
    return index(place) if lanes == 1 else tirx.Ramp(index(place), index(1), lanes)


def _first_lanes(count: int, lanes: int) -> Expression:
    return tirx.Ramp(0, 1, lanes) < tirx.Broadcast(count, lanes)


def _sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)
