"""Write the device code of a call.

    call = Call(work)
    writer = call.kernel("scale", blocks=ceil_div(size, 256), threads=256)
    offset = writer.let("offset", writer.block[0] * 256 + writer.thread)
    with writer.when(offset < size):
        writer.array("out").store(offset, writer.array("a").load(offset) * 2)
    return call.program()

Indices and shared addresses are int32, and global addresses are uint64. Narrow floats are held as their bits.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import tvm
from tvm import ir, tirx

from tilescout.deploy.cuda.launch_plan import Launch, LaunchPlan, TensorMap, renamed
from tilescout.family import Program
from tilescout.intrinsics import ptx
from tilescout.ir.builder import Builder, Condition, FlatArray, Index, known, round_up, select, sequence
from tilescout.ir.builder import both as both
from tilescout.ir.dtypes import TYPES
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, Undecided, highest, is_extent, maximum, minimum, with_variables
from tilescout.ir.vectors import PrimExpr, constant
from tilescout.ops import Workload

# The attribute of a module of device functions that says how to launch them.
PLAN = "tilescout.plan"
_DEVICE_KERNEL = 2


def divide(number: Index, divisor: Extent) -> tuple[Index, Index]:
    """The quotient and remainder of a number that is not negative, which spares the fix-up that `//` needs."""
    if is_extent(number) or highest(divisor) == 1:
        return (number // divisor, number % divisor) if is_extent(number) else (number, 0)
    unsigned, by = tirx.Cast("uint32", number), constant(divisor, "uint32")
    return tirx.Cast("int32", tirx.Div(unsigned, by)), tirx.Cast("int32", tirx.Mod(unsigned, by))


def moved(address: PrimExpr, size: Index) -> PrimExpr:
    """A global address, `size` bytes on. Added in 64 bits, a constant becomes part of the instruction."""
    return address + tirx.Cast("uint64", constant(size))


class Global(FlatArray):
    """An operand or a workspace."""

    def __init__(self, writer: "KernelWriter", buffer: Any, pointer: Any, dtype: str) -> None:
        super().__init__(writer, buffer, dtype)
        self._pointer = pointer

    def load(self, offset: Index, valid: Condition = True, otherwise: int = 0) -> PrimExpr:
        """Memory is read only if `valid`."""
        choose = select if isinstance(valid, bool) else tirx.if_then_else
        return choose(valid, self._read(offset), constant(otherwise, self.stored_as))

    def store(self, offset: Index, value: PrimExpr) -> None:
        self._write(offset, value)

    def address(self, offset: Index = 0) -> PrimExpr:
        """An element's address. The first is aligned to 16 bytes."""
        distance = tirx.Cast("int64", constant(offset)) * self.itemsize
        return tirx.reinterpret("uint64", self._pointer) + tirx.Cast("uint64", distance)


class KernelWriter(Builder):
    """One launch."""

    index_type = "int32"
    register_options: ClassVar[dict[str, Any]] = {"scope": "local", "data_alignment": 8}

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

    def stored_as(self, dtype: str) -> str:
        return TYPES[dtype].cuda_storage

    def array(self, name: str) -> Global:
        """An operand, "out", or a workspace. It becomes a parameter when it is first used."""
        if name in self._arguments:
            return self._arguments[name]
        operand = self._call.memories[name]
        stored = self.stored_as(operand.dtype)
        pointer = tirx.Var(name, ir.PointerType(ir.PrimType(stored), "global"))
        buffer = tirx.decl_buffer((max(1, highest(operand.size)),), stored, f"{name}_flat", layout=None)
        if self.reachable:
            self._preamble.append(tirx.DeclBuffer(buffer, data=pointer))
        return self._add_parameter(name, pointer, Global(self, buffer, pointer, operand.dtype))

    def tensor_map(self, view: TensorMap) -> PrimExpr:
        """The uint64 address of a map that is passed as a grid constant."""
        if view in self._arguments:
            return self._arguments[view]
        parameter = tirx.Var(f"{view.memory}_map", ir.PointerType(tirx.TensorMapType()))
        return self._add_parameter(view, parameter, tirx.address_of(parameter))

    def shared(self, size: int, alignment: int = 16) -> PrimExpr:
        """The address of `size` more bytes of shared memory. The alignment is at most 1024."""
        start = round_up(self.shared_bytes, alignment)
        if self.reachable:
            self.shared_bytes = start + size
        return self._shared + start

    def ptx(self, text: str, memory: bool = True, **operands: Any) -> None:
        self.evaluate(ptx.instruction(text, memory, **operands))

    def synchronise(self) -> None:
        """A barrier for the whole block."""
        self.ptx("bar.sync 0;")

    def loop(self, name: str, stop: Index, start: Index = 0, step: Index = 1, unroll: int = 1) -> Iterator[Index]:
        """A loop that stays one, with `unroll` copies of its body."""
        if known(start, stop, step) and len(range(start, stop, step)) <= 1:
            yield from range(start, stop, step)
            return
        start, stop = self.let("start", start), self.let("stop", stop)
        options = {"annotations": {"pragma_unroll": unroll}, "step": constant(step)}
        yield from self._for(name, start, stop - start, tirx.ForKind.SERIAL, **options)

    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        """A loop that nvcc unrolls, so its variable may index registers. It is quicker to write than Python's."""
        yield from range(count) if count <= 1 else self._for(name, 0, count, tirx.ForKind.UNROLLED)

    def finish(self) -> tuple[Launch, Any]:
        """The launch and its function. The host works out each size at call time, and passes it as a parameter."""
        body = sequence([*self._preamble, *self._shared_pool(), *self._scopes[0]])
        body, sizes = with_variables(body) if self._call.work.symbols else (body, {})
        launch = Launch(arguments=(*self._arguments, *sizes.values()), shared_bytes=self.shared_bytes, **self._launch)
        tags = ["blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x"]
        extents = [*map(highest, launch.grid), self.threads]
        for variable, tag, extent in zip([*self.block, self.thread], tags, extents, strict=True):
            axis = tirx.IterVar((0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", constant(extent), body)
        attributes = {"global_symbol": launch.kernel, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
        bounds = {"tirx.launch_bounds_min_blocks_per_sm": self._resident}
        return launch, tirx.PrimFunc([*self._parameters, *sizes], body).with_attr(attributes | bounds)

    def _add_parameter(self, key: str | TensorMap, parameter: Any, argument: Any) -> Any:
        if self.reachable:
            self._parameters.append(parameter)
            self._arguments[key] = argument
        return argument

    def _divide(self, number: Index, divisor: Extent) -> tuple[Index, Index]:
        return divide(self.let("flat", number), divisor)

    def _shared_pool(self) -> list[Any]:
        if not self.shared_bytes:
            return []
        pool = tirx.decl_buffer(
            (self.shared_bytes,), "uint8", "pool", scope="shared.dyn", data_alignment=1024, layout=None
        )
        start = tirx.call_pure_extern("uint64", "__cvta_generic_to_shared", tirx.address_of(tirx.BufferLoad(pool, [0])))
        return [tirx.AllocBuffer(pool), tirx.Bind(self._shared, tirx.Cast("int32", start))]


# Takes a name and a number of items. It starts a kernel, and gives its writer and the thread's item.
Items = Callable[..., Iterator[tuple[KernelWriter, Index]]]


class Call:
    """The launches of one call, in order, and the memory that they share."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.memories = {operand.name: operand for operand in (*work.inputs, *work.outputs)}
        self._workspaces: dict[str, int] = {}
        self._prepared: dict[str, tuple[tuple[int, ...], str]] = {}
        self._kernels: dict[str, tuple[str, KernelWriter]] = {}

    def workspace(self, name: str, size: Extent, dtype: str = "float32") -> str:
        """Global memory of `size` elements. It starts as zeros, so a counter must be left at zero for the next call."""
        self.memories[name] = Operand(name, (highest(size),), dtype)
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
        blocks: Extent | Sequence[int],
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
        functions = {}
        for name, (stage, writer) in self._kernels.items():
            launch, functions[name] = writer.finish()
            stages[stage] = (*stages.get(stage, ()), launch)
        module = tvm.IRModule(functions, attrs={PLAN: LaunchPlan(stages, self._workspaces, self._prepared).to_text()})
        return Program(module, {"scratch_bytes": sum(self._workspaces.values())} | details)


def merge(modules: Mapping[str, Any]) -> Any:
    """One module with a stage of each name. Kernels and workspaces get that name too, to keep them apart."""
    functions, whole = {}, LaunchPlan({})
    for name, module in modules.items():
        plan, launches = LaunchPlan.from_text(module.attrs[PLAN]), []
        workspaces = {each: f"{name}_{each}" for each in plan.workspaces}
        whole.workspaces.update({workspaces[each]: size for each, size in plan.workspaces.items()})
        for launch in plan.stages["main"]:
            kernel = f"{launch.kernel}_{name}"
            functions[kernel] = module[launch.kernel].with_attr("global_symbol", kernel)
            launches.append(renamed(launch, kernel, workspaces))
        whole.stages[name] = tuple(launches)
    return tvm.IRModule(functions, attrs={PLAN: whole.to_text()})


def join_bands(bands: Sequence[tuple[Condition, Any]]) -> Any:
    """See `Backend.join_bands`. Every band's launches are in the plan, with no blocks outside their band."""
    last = bands[-1][1]
    merged = merge({f"band{number}": module for number, (_, module) in enumerate(bands)})
    parts, plan = (LaunchPlan.from_text(each.attrs[PLAN]) for each in (merged, last))
    held = [minimum(maximum(each.size, 0), 1) if isinstance(each, Undecided) else int(each) for each, _ in bands]
    launches = tuple(
        dataclasses.replace(launch, grid=(launch.grid[0] * (own - lower), *launch.grid[1:]))
        for stage, own, lower in zip(parts.stages.values(), held, [0, *held], strict=False)
        for launch in stage
    )
    functions = {each.kernel: merged[each.kernel] for each in launches}
    functions |= {
        each.kernel: last[each.kernel] for name, stage in plan.stages.items() if name != "main" for each in stage
    }
    whole = LaunchPlan(plan.stages | {"main": launches}, parts.workspaces, plan.prepared)
    return tvm.IRModule(functions, attrs={PLAN: whole.to_text()})


def _three(sizes: Extent | Sequence[int]) -> tuple[int, ...]:
    return (*([sizes] if is_extent(sizes) else sizes), 1, 1)[:3]
