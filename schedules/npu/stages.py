"""A workload's definition as a list of stages, with each contraction put in the one form that the unit takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilescout.ops import Workload


@dataclass(frozen=True)
class GemmShape:
    """`batches` GEMMs of an m by k matrix and a k by n one."""

    batches: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class GemmView:
    """A stage of the definition, seen as a batched GEMM."""

    shape: GemmShape
    # From (batch, row, column, k) to the values of the stage's own axes.
    indices: Callable[[Any, Any, Any, Any], Sequence[Any]]
    # Whether a batch's index along k is real, where some only pad a block of channels.
    real_k: Callable[[Any, Any], Any] | None = None


@dataclass
class Stage:
    """`buffer[indices] = value` over `axes`."""

    axes: list[Any]
    buffer: Any
    indices: list[Any]
    value: Any
    initial: Any = None

    def at(self, values: Sequence[Any], expression: Any) -> Any:
        """An expression of this stage with its axes set to `values`."""
        known = {axis.var: _index(value) for axis, value in zip(self.axes, values, strict=True)}
        return tvm_ffi.structural_map(expression, [(tvm.ir.Var, lambda variable: known.get(variable, variable))])


class Stages(dict[str, Stage]):
    """The blocks of `work.definition()` by name, in order."""

    def __init__(self, work: Workload) -> None:
        self._definition = work.definition()
        body = self._definition.body.block.body
        for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
            while isinstance(nest, tirx.For):
                nest = nest.body
            block, store = nest.block, nest.block.body
            initial = None if block.init is None else block.init.value
            self[block.name_hint] = Stage(list(block.iter_vars), store.buffer, [*store.indices], store.value, initial)

    def as_gemm(self, name: str, view: GemmView, padded: GemmShape, types: Sequence[str], zero_point: int = 0) -> None:
        """Replace a stage by four: NAME_a and NAME_b gather padded operands, NAME multiplies, and NAME_out crops."""
        old, real = self[name], view.shape
        activation, weight = old.value.b.a, old.value.b.b

        def operand(factor: Any, dtype: str, indices: Sequence[Any], *inside: Any) -> Any:
            factor = factor.value if isinstance(factor, tirx.Cast) else factor
            value = old.at(view.indices(*indices), factor).astype(dtype)
            inside = tuple(each for each in inside if each is not None)
            return tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, dtype)) if inside else value

        def within(side: str, index: Any) -> Any:
            return index < getattr(real, side) if getattr(real, side) < getattr(padded, side) else None

        def k_within(batch: Any, k: Any) -> tuple[Any, Any]:
            return within("k", k), view.real_k(batch, k) if view.real_k else None

        activation = activation.a if zero_point else activation
        a = compute(
            f"{name}_a",
            (real.batches, padded.m, padded.k),
            lambda z, i, r: operand(activation, types[0], (z, i, 0, r), within("m", i), *k_within(z, r)),
        )
        b = compute(
            f"{name}_b",
            (real.batches, padded.k, padded.n),
            lambda z, r, j: operand(weight, types[1], (z, 0, j, r), within("n", j), *k_within(z, r)),
        )
        axes = [*spatial_axes((real.batches, padded.m, padded.n)), reduction_axis(padded.k)]
        z, i, j, r = (axis.var for axis in axes)
        accumulator = tirx.decl_buffer((real.batches, padded.m, padded.n), types[2], f"{name}_sums")
        product = (a.buffer[z, i, r].astype(types[2]) - zero_point) * b.buffer[z, r, j].astype(types[2])
        multiply = Stage(axes, accumulator, [z, i, j], accumulator[z, i, j] + product, old.initial)

        axes = spatial_axes((real.batches, real.m, real.n))
        z, i, j = (axis.var for axis in axes)
        indices = [old.at(view.indices(z, i, j, 0), each) for each in old.indices]
        out = Stage(axes, old.buffer, indices, accumulator[z, i, j])
        self.replace(name, {f"{name}_a": a, f"{name}_b": b, name: multiply, f"{name}_out": out})

    def as_split_gemm(
        self, name: str, view: GemmView, part: GemmShape, padded: GemmShape, types: Sequence[str], zero_point: int = 0
    ) -> None:
        """As `as_gemm`, with k cut into parts that are batches of their own. NAME_total then adds up NAME_parts."""
        old, whole, count = self[name], view.shape, part.batches // view.shape.batches

        def indices(batch: Any, row: Any, column: Any, k: Any) -> Sequence[Any]:
            return view.indices(batch // count, row, column, batch % count * part.k + k)

        def real_k(batch: Any, k: Any) -> Any:
            k += batch % count * part.k
            inside = [k < whole.k] * (whole.k < count * part.k) + ([view.real_k(batch, k)] if view.real_k else [])
            return tirx.all(*inside) if inside else None

        self.as_gemm(name, GemmView(part, indices, real_k), padded, types, zero_point)
        store = self[f"{name}_out"]
        store.buffer = tirx.decl_buffer((part.batches, part.m, part.n), types[2], f"{name}_parts")
        store.indices = [axis.var for axis in store.axes]
        axes = [*spatial_axes((whole.batches, whole.m, whole.n)), reduction_axis(count)]
        z, i, j, r = (axis.var for axis in axes)
        at = [old.at(view.indices(z, i, j, 0), each) for each in old.indices]
        total = Stage(axes, old.buffer, at, old.buffer[at] + store.buffer[z * count + r, i, j], old.initial)
        self.replace(f"{name}_out", {f"{name}_out": store, f"{name}_total": total})

    def fuse_consumer(self, producer: str, consumer: str, layout: Callable[..., Any] = lambda *same: same) -> None:
        """Fuse an elementwise consumer into its producer, which keeps its own axes and takes the consumer's position.

        `layout` gives the consumer's indices from the producer's.
        """
        first, second = self.pop(producer), self[consumer]
        indices = list(layout(*first.indices))
        value = replace_loads(second.at(indices, second.value), first.buffer, lambda _: first.value)
        self.replace(consumer, {producer: Stage(first.axes, second.buffer, indices, value)})

    def inline(self, producer: str, consumer: str) -> None:
        first, second = self[producer], self[consumer]
        second.value = replace_loads(second.value, first.buffer, lambda indices: first.at(indices, first.value))
        del self[producer]

    def replace(self, name: str, stages: dict[str, Stage]) -> None:
        before = list(self.items())
        self.clear()
        for key, stage in before:
            self.update(stages if key == name else {key: stage})

    def schedule(self, **attributes: Any) -> Any:
        parameters = list(self._definition.params)
        owned = [each.buffer for each in self.values() if not any(map(each.buffer.same_as, parameters))]
        nests = [_nest(name, stage) for name, stage in self.items()]
        root = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(nests) if nests[1:] else nests[0], alloc_buffers=owned)
        function = self._definition.with_body(s_tir.SBlockRealize([], True, root)).with_attr(attributes)
        return s_tir.Schedule(function, enable_check=False)


def compute(name: str, extents: Sequence[int], value: Callable[..., Any]) -> Stage:
    axes = spatial_axes(extents)
    indices = [axis.var for axis in axes]
    result = value(*indices)
    return Stage(axes, tirx.decl_buffer(tuple(extents), result.ty.dtype, name), indices, result)


def spatial_axes(extents: Sequence[int]) -> list[Any]:
    return [_axis(extent, f"v{number}", tirx.IterVar.DataPar) for number, extent in enumerate(extents)]


def reduction_axis(extent: int) -> Any:
    return _axis(extent, "r", tirx.IterVar.CommReduce)


def replace_loads(expression: Any, buffer: Any, value: Callable[[list[Any]], Any]) -> Any:
    """Each element read from `buffer` becomes `value(its indices)`."""

    def swap(load: Any) -> Any:
        return value(list(load.indices)) if load.source.same_as(buffer) else load

    return tvm_ffi.structural_map(expression, [(tvm.ir.TensorLoad, swap)])


def _axis(extent: int, name: str, kind: int) -> Any:
    return tirx.IterVar(tvm.ir.Range(0, extent), tirx.Var(name, "int32"), kind)


def _index(value: Any) -> Any:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def _nest(name: str, stage: Stage) -> Any:
    def point(buffer: Any, indices: Sequence[Any]) -> Any:
        return tirx.BufferRegion(buffer, [tvm.ir.Range.from_min_extent(index, 1) for index in indices])

    loads: dict[Any, Any] = {}
    tvm_ffi.structural_walk(stage.value, (tvm.ir.TensorLoad, lambda load: loads.update({load.source: load})))
    reads = [point(buffer, load.indices) for buffer, load in loads.items() if not buffer.same_as(stage.buffer)]
    initial = None if stage.initial is None else tirx.BufferStore(stage.buffer, stage.initial, stage.indices)
    store = tirx.BufferStore(stage.buffer, stage.value, stage.indices)
    block = s_tir.SBlock(stage.axes, reads, [point(stage.buffer, stage.indices)], name, store, initial)
    loops = [tirx.Var(axis.var.name.removeprefix("v_"), "int32") for axis in stage.axes]
    nest = s_tir.SBlockRealize(loops, True, block)
    for loop, axis in reversed(list(zip(loops, stage.axes, strict=True))):
        nest = tirx.For(loop, 0, axis.dom.extent, tirx.ForKind.SERIAL, nest)
    return nest
