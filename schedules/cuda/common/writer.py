"""Write the device code of a call, statement by statement, as schedules/writer.py does for a CPU.

    call = Call(work)
    writer = call.kernel("scale", blocks=ceil_div(size, 256), threads=256)
    place = writer.let("place", writer.block[0] * 256 + writer.thread)
    for _ in writer.when(place < size):
        writer.array("out").store(place, writer.array("a").load(place) * 2)
    return call.program()

Indices and shared addresses are int32, and global addresses are uint64. float16 and bfloat16 are held as their bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import ir, tirx

from tilescout.deploy.artifact import Operand, numpy_type
from tilescout.deploy.cuda.launch_plan import Launch, Plan, TensorMap
from tilescout.family import Program
from tilescout.intrinsics import ptx
from tilescout.intrinsics.ptx import Expression, constant
from tilescout.ops import Workload
from tilescout.schedules.writer import Index, Writer, _sequence, round_up
from tilescout.schedules.writer import both as both

# The attribute of a module of device functions that says how to launch them.
PLAN = "tilescout.plan"
_DEVICE_KERNEL = 2
_STORED_AS = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}


def smaller(first: Index, second: Index) -> Index:
    return min(first, second) if isinstance(first, int) and isinstance(second, int) else tirx.min(first, second)


def larger(first: Index, second: Index) -> Index:
    return max(first, second) if isinstance(first, int) and isinstance(second, int) else tirx.max(first, second)


def divide(number: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient and remainder of a number that is not negative, which spares the fix-up that `//` needs."""
    if isinstance(number, int) or divisor == 1:
        return divmod(number, divisor) if isinstance(number, int) else (number, 0)
    unsigned, by = tirx.Cast("uint32", number), tirx.const(divisor, "uint32")
    return tirx.Cast("int32", tirx.Div(unsigned, by)), tirx.Cast("int32", tirx.Mod(unsigned, by))


def coordinates(writer: "KernelWriter", number: Index, *sizes: int) -> list[Index]:
    """A flat index as one index for each axis, outermost first."""
    places = []
    for size in reversed(sizes[1:]):
        number, place = divide(writer.let("flat", number), size)
        places.append(writer.let("place", place))
    return [writer.let("place", number) if sizes[0] > 1 else 0, *reversed(places)]


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Both values are computed: guard a load with `Global.load(place, valid)` instead."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return tirx.Select(condition, constant(chosen), constant(otherwise))


class Global:
    """An operand or a workspace, flat."""

    def __init__(self, writer: "KernelWriter", buffer: Any, pointer: Any, dtype: str) -> None:
        self._writer, self._buffer, self._pointer = writer, buffer, pointer
        self.dtype, self.itemsize = dtype, numpy_type(dtype).itemsize
        self.stored_as = _STORED_AS.get(dtype, dtype)

    def load(self, place: Index, valid: Any = True, otherwise: int = 0) -> Expression:
        loaded, fallback = tirx.BufferLoad(self._buffer, [constant(place)]), tirx.const(otherwise, self.stored_as)
        return (
            select(valid, loaded, fallback) if isinstance(valid, bool) else tirx.if_then_else(valid, loaded, fallback)
        )

    def store(self, place: Index, value: Expression) -> None:
        self._writer.emit(tirx.BufferStore(self._buffer, constant(value, self.stored_as), [constant(place)]))

    def address(self, place: Index = 0) -> Expression:
        """An element's address. The first is aligned to 16 bytes."""
        offset = tirx.Cast("int64", constant(place)) * self.itemsize
        return tirx.reinterpret("uint64", self._pointer) + tirx.Cast("uint64", offset)


class Registers:
    """An array in a thread's registers. Its indices must be known once loops are unrolled. A slice is a list."""

    def __init__(self, writer: "KernelWriter", buffer: Any, count: int, dtype: str) -> None:
        self._writer, self._buffer, self._count, self.dtype = writer, buffer, count, dtype

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Expression]:
        return iter(self[:])

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(self._count)[place]]
        return tirx.BufferLoad(self._buffer, [constant(place)])

    def __setitem__(self, place: Index, value: Any) -> None:
        self._writer.emit(tirx.BufferStore(self._buffer, constant(value, self.dtype), [constant(place)]))

    def run(self, start: Index, count: int) -> list[Expression]:
        """A slice whose start may be an unrolled loop's variable."""
        return [self[start + each] for each in range(count)]

    def fill(self, value: Any) -> None:
        for place in self._writer.unrolled("each", self._count):
            self[place] = value

    @property
    def value(self) -> Expression:
        """The only element of a variable. It is read where the expression is used: `let` keeps it as it is now."""
        return self[0]

    def set(self, value: Any) -> None:
        self[0] = value


class KernelWriter(Writer):
    """One launch. `let`, `when`, `cases`, `repeat_while` and `evaluate` are the CPU writer's."""

    def __init__(self, call: "Call", launch: dict[str, Any], resident: int) -> None:
        super().__init__()
        self._call, self._launch, self._resident = call, launch, resident
        self._arguments: dict[str | TensorMap, Any] = {}
        self._preamble: list[Any] = []
        self.threads: int = launch["block"][0]
        self.shared_bytes = 0
        self.thread = tirx.Var("thread", "int32")
        self.block = [tirx.Var(f"block_{axis}", "int32") for axis in "xyz"]
        self._shared = tirx.Var("shared", "int32")

    def array(self, name: str) -> Global:
        """An operand, "out", or a workspace of the call."""
        if name not in self._arguments:
            operand = self._call.memories[name]
            stored = _STORED_AS.get(operand.dtype, operand.dtype)
            pointer = tirx.Var(name, ir.PointerType(ir.PrimType(stored), "global"))
            buffer = tirx.decl_buffer((max(1, operand.size),), stored, f"{name}_flat", layout=None)
            self._parameters.append(pointer)
            self._preamble.append(tirx.DeclBuffer(buffer, data=pointer))
            self._arguments[name] = Global(self, buffer, pointer, operand.dtype)
        return self._arguments[name]

    def tensor_map(self, view: TensorMap) -> Expression:
        """The uint64 address of a map that is passed as a grid constant."""
        if view not in self._arguments:
            parameter = tirx.Var(f"{view.memory}_map", ir.PointerType(tirx.TensorMapType()))
            self._parameters.append(parameter)
            self._arguments[view] = tirx.address_of(parameter)
        return self._arguments[view]

    def shared(self, size: int, alignment: int = 16) -> Expression:
        """The address of `size` more bytes of shared memory. The alignment is at most 1024."""
        start = round_up(self.shared_bytes, alignment)
        self.shared_bytes = start + size
        return self._shared + start

    def registers(self, name: str, count: int, dtype: str = "float32", fill: Any = None) -> Registers:
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", data_alignment=8, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        registers = Registers(self, buffer, count, dtype)
        if fill is not None:
            registers.fill(fill)
        return registers

    def variable(self, name: str, value: Any) -> Registers:
        """One register, with `value` and `set`."""
        return self.registers(name, 1, ptx.type_of(constant(value)), value)

    def let(self, name: str, value: Any) -> Any:
        return value if isinstance(value, float) else super().let(name, value)

    def ptx(self, text: str, memory: bool = True, **operands: Any) -> None:
        self.evaluate(ptx.instruction(text, memory, **operands))

    def synchronise(self) -> None:
        """A barrier for the whole block."""
        self.ptx("bar.sync 0;")

    def loop(self, name: str, stop: Index, start: Index = 0, step: Index = 1, unroll: int = 1) -> Iterator[Index]:
        """A loop that stays one, with `unroll` copies of its body."""
        if all(isinstance(each, int) for each in (start, stop, step)) and len(range(start, stop, step)) <= 1:
            yield from range(start, stop, step)
            return
        start, stop = self.let("start", start), self.let("stop", stop)
        variable = tirx.Var(name, "int32")
        with self._scope() as body:
            yield variable
        serial, hints = tirx.ForKind.SERIAL, {"pragma_unroll": unroll}
        extent = constant(stop - start)
        self.emit(tirx.For(variable, constant(start), extent, serial, _sequence(body), None, hints, constant(step)))

    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        """A loop that nvcc unrolls, so its variable may index registers. It is quicker to write than Python's."""
        if count <= 1:
            yield from range(count)
            return
        variable = tirx.Var(name, "int32")
        with self._scope() as body:
            yield variable
        self.emit(tirx.For(variable, constant(0), constant(count), tirx.ForKind.UNROLLED, _sequence(body)))

    def launch(self) -> Launch:
        return Launch(arguments=tuple(self._arguments), shared_bytes=self.shared_bytes, **self._launch)

    def function(self, name: str) -> Any:
        body = _sequence([*self._preamble, *self._shared_pool(), *self._scopes[0]])
        tags = ["blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x"]
        extents = [*self._launch["grid"], self.threads]
        for variable, tag, extent in zip([*self.block, self.thread], tags, extents, strict=True):
            axis = tirx.IterVar((0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", constant(extent), body)
        attributes = {"global_symbol": name, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
        bounds = {"tirx.launch_bounds_min_blocks_per_sm": self._resident}
        return tirx.PrimFunc(self._parameters, body).with_attr(attributes | bounds)

    def _shared_pool(self) -> list[Any]:
        if not self.shared_bytes:
            return []
        pool = tirx.decl_buffer(
            (self.shared_bytes,), "uint8", "pool", scope="shared.dyn", data_alignment=1024, layout=None
        )
        start = tirx.call_pure_extern("uint64", "__cvta_generic_to_shared", tirx.address_of(tirx.BufferLoad(pool, [0])))
        return [tirx.AllocBuffer(pool), tirx.Bind(self._shared, tirx.Cast("int32", start))]


class Call:
    """The launches of one call, in order, and the memory that they share."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.memories = {operand.name: operand for operand in (*work.inputs, work.output)}
        self._workspaces: dict[str, int] = {}
        self._prepared: dict[str, tuple[tuple[int, ...], str]] = {}
        self._kernels: dict[str, tuple[str, KernelWriter]] = {}

    def workspace(self, name: str, size: int, dtype: str = "float32") -> str:
        """Global memory of `size` elements. It starts as zeros, so a counter must be left at zero for the next call."""
        self.memories[name] = Operand(name, (size,), dtype)
        self._workspaces[name] = self.memories[name].bytes
        return name

    def prepared(self, operand: str, shape: tuple[int, ...], dtype: str | None = None) -> str:
        """Name the memory that "main" reads in place of a constant operand. Kernels with `prepares=operand` fill it."""
        name = f"{operand}_prepared"
        self.memories[name] = Operand(name, shape, dtype or self.memories[operand].dtype)
        self._prepared[operand] = (shape, self.memories[name].dtype)
        return name

    def kernel(
        self,
        name: str,
        blocks: int | Sequence[int],
        threads: int,
        resident: int = 1,
        cluster: int | Sequence[int] = 1,
        overlaps: bool = False,
        prepares: str | None = None,
    ) -> KernelWriter:
        """The next launch. nvcc limits its registers so that `resident` blocks fit on a multiprocessor."""
        name = f"tilescout_{name}"
        launch = {"kernel": name, "grid": _three(blocks), "block": _three(threads), "cluster": _three(cluster)}
        writer = KernelWriter(self, launch | {"overlaps": overlaps}, resident)
        self._kernels[name] = (f"prepare_{prepares}" if prepares else "main", writer)
        return writer

    def program(self, **details: Any) -> Program:
        stages: dict[str, tuple[Launch, ...]] = {"main": ()}
        for stage, writer in self._kernels.values():
            stages[stage] = (*stages.get(stage, ()), writer.launch())
        functions = {name: writer.function(name) for name, (_, writer) in self._kernels.items()}
        module = tvm.IRModule(functions, attrs={PLAN: Plan(stages, self._workspaces, self._prepared).to_text()})
        return Program(module, {"scratch_bytes": sum(self._workspaces.values())} | details)


def _three(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return (*([sizes] if isinstance(sizes, int) else sizes), 1, 1)[:3]
