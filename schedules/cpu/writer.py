"""Write a function for a CPU.

    for row in writer.loop("row", 8):
        out.store(row * 16, x.load(row * 16, lanes=16))

Arrays are flat, indices are 64-bit, and vectors are explicit, so lowering has nothing to analyse and is quick.
"""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.op import masked_load

from tilescout.ir.builder import Builder, FlatArray, Index, larger, sequence
from tilescout.ir.dtypes import TYPES, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, Size, highest, is_extent, symbols_of
from tilescout.ir.vectors import PrimExpr, constant, lanes_of, shuffle, splat, vector_type

# Marks a function that needs none of TVM's loop and buffer passes.
FLAT = "tilescout.flat"


def index(value: Index) -> PrimExpr:
    return constant(value, Writer.index_type)


class Array(FlatArray):
    """Flat memory. `valid` limits a vector access to its first lanes: the rest are not touched, and load as zero."""

    def load(self, offset: Index, lanes: int = 1, valid: int | None = None) -> PrimExpr:
        if valid is None or valid >= lanes:
            return self._read(_ramp(offset, lanes))
        mask = _first_lanes(valid, lanes)
        loaded = masked_load(vector_type(self.stored_as, lanes), self._buffer, _ramp(offset, lanes), mask)
        return tirx.Select(mask, loaded, self.zeros(lanes))

    def zeros(self, lanes: int) -> PrimExpr:
        return splat(0, lanes, self.stored_as)

    def store(self, offset: Index, value: PrimExpr, valid: int | None = None) -> None:
        lanes = lanes_of(value)
        if valid is None or valid >= lanes:
            self._write(_ramp(offset, lanes), value)
            return
        # In pieces that are powers of two: a masked store takes dozens of cycles on AMD's AVX2 cores.
        value, done = self._builder.let("stored", value), 0
        while done < valid:
            count = 1 << (valid - done).bit_length() - 1
            self.store(offset + done, shuffle([value], range(done, done + count)))
            done += count

    @property
    def pointer(self) -> PrimExpr:
        return self._buffer.data

    def address(self, offset: Index) -> PrimExpr:
        return tirx.address_of(self.load(offset))


class Writer(Builder):
    """Its registers are small global buffers, which TVM puts on the stack. The scope "local" would be on the heap."""

    index_type = "int64"

    def __init__(self) -> None:
        super().__init__()
        # Heap memory that the function takes, over all its threads.
        self.scratch_bytes = 0
        self._copies = 1

    def stored_as(self, dtype: str) -> str:
        return TYPES[dtype].cpu_storage

    def parameter(self, operand: Operand) -> Array:
        """The function's next parameter."""
        shaped, alignment = parameter_buffer(operand), numpy_type(operand.dtype).itemsize
        flat = _buffer(f"{operand.name}_flat", (highest(operand.size),), self.stored_as(operand.dtype), alignment)
        self._parameters.append(shaped)
        self.emit(tirx.DeclBuffer(flat, data=shaped.data))
        return Array(self, flat, operand.dtype)

    def scratch(self, name: str, size: Extent, dtype: str = "float32") -> Array:
        """Memory from the running thread's workspace pool, until the end of the enclosing loop or branch."""
        # TVM puts anything smaller than a kilobyte on the stack, where it is not aligned to a cache line.
        size = max(highest(size), 1024)
        buffer = _buffer(name, (size,), self.stored_as(dtype), 64)
        self.emit(tirx.AllocBuffer(buffer))
        if self.reachable:
            self.scratch_bytes += self._copies * size * numpy_type(dtype).itemsize
        return Array(self, buffer, dtype)

    def define(self, source: str) -> None:
        """Link LLVM IR, whose functions are inlined where they are called."""
        if source:
            self.emit(tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(source), sequence([])))

    def unflatten(self, number: Index, *extents: Extent, **named: Extent) -> list[Index]:
        indices = super().unflatten(number, *extents, **named)
        return list(map(self.opaque, indices)) if symbols_of((extents, named)) else indices

    def opaque(self, value: Index) -> Index:
        """An index that is not negative, passed through a register. TVM's analyser does not look behind one, and would
        otherwise take seconds over each division by a size at call time.
        """
        return value if is_extent(value) else self.let("index", larger(self.variable("index", value).value, 0))

    def parallel(self, name: str, threads: int) -> Iterator[Index]:
        """One iteration for each thread. They all finish before the code after the loop starts."""
        self._copies = threads
        if threads > 1:
            yield from self._for(name, 0, threads, tirx.ForKind.PARALLEL)
        else:
            with self._scope() as body:
                yield 0
            self.emit(tirx.IfThenElse(tirx.const(True, "bool"), sequence(body), None))
        self._copies = 1

    def function(self, name: str) -> Any:
        attributes = {"global_symbol": name, "tirx.noalias": True, FLAT: True}
        return tirx.PrimFunc(self._parameters, sequence(self._scopes[0])).with_attr(attributes)


def module(**writers: Writer) -> Any:
    """An IRModule with a function of each name."""
    return tvm.IRModule({name: writer.function(name) for name, writer in writers.items()})


def parameter_buffer(operand: Operand) -> Any:
    """It need be aligned only to its own elements, as NumPy's arrays are. A ranged axis may have any length."""
    shape = tuple(tirx.Var("length", "int64") if isinstance(each, Size) else each for each in operand.shape)
    return _buffer(operand.name, shape, operand.dtype, numpy_type(operand.dtype).itemsize)


def _buffer(name: str, shape: tuple[int, ...], dtype: str, alignment: int) -> Any:
    return tirx.decl_buffer([index(size) for size in shape], dtype, name, data_alignment=alignment, layout=None)


def _ramp(offset: Index, lanes: int) -> PrimExpr:
    return index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)


def _first_lanes(count: int, lanes: int) -> PrimExpr:
    return tirx.Ramp(0, 1, lanes) < tirx.Broadcast(count, lanes)
