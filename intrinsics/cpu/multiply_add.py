"""A CPU's multiply-add instructions: float32 FMA, and the exact integer dot products.

Each does the same thing to 32-bit lanes. Each lane of `right`, and the one word `left`, holds `depth` elements:

    accumulator[lane] += sum(left[i] * right[lane, i] for i in range(depth))
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import te, tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.vector import multiply_add
from tilescout.ir.vectors import PrimExpr, bits_as, convert, lanes_of, shuffle, splat


@dataclass(frozen=True)
class MultiplyAdd:
    name: str
    left_dtype: str
    right_dtype: str
    accumulator_dtype: str
    depth: int
    # (accumulator, the left word in every lane, right) -> accumulator, all as vectors of 32-bit lanes.
    apply: Callable[[PrimExpr, PrimExpr, PrimExpr], PrimExpr]
    # Registers that the instruction needs for a product before it is added.
    temporaries: int = 0
    # With 2 it multiplies matrices: the operands hold `depth` elements of two rows and of two columns, and the
    # accumulator their four sums, row by row.
    rows: int = 1
    # LLVM IR that defines what `apply` calls.
    source: str = ""

    def words(self, elements: PrimExpr) -> PrimExpr:
        """Loaded elements as the 32-bit lanes that `apply` takes."""
        return elements if self.depth == 1 else bits_as(elements, "int32")


def _call(name: str, accumulator: PrimExpr, *operands: PrimExpr) -> PrimExpr:
    return tirx.call_llvm_pure_intrin(str(accumulator.ty.dtype), name, *operands)


def _vnni(accumulator: PrimExpr, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes_of(accumulator)}"
    return _call(name, accumulator, accumulator, bits_as(left, "int8"), bits_as(right, "int8"))


def _sdot(accumulator: PrimExpr, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    return _call("llvm.aarch64.neon.sdot", accumulator, accumulator, bits_as(left, "int8"), bits_as(right, "int8"))


def _pmaddwd(accumulator: PrimExpr, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    # On bytes widened to 16 bits. The byte form, pmaddubsw, saturates at 255 * 127 + 255 * 127.
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(accumulator)]
    return accumulator + _call(f"llvm.x86.{name}", accumulator, bits_as(left, "int16"), bits_as(right, "int16"))


def two_products(unsigned: PrimExpr, signed: PrimExpr) -> PrimExpr:
    """x86's sums of two products of bytes, which are exact only while they fit int16."""
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes_of(signed)]
    return _call(f"llvm.x86.{name}", bits_as(signed, "int16"), bits_as(unsigned, "int8"), bits_as(signed, "int8"))


def sum_of_pairs(halves: PrimExpr) -> PrimExpr:
    """Each lane's two int16, added."""
    zeros = splat(0, lanes_of(halves), "int32")
    return _pmaddwd(zeros, halves, splat(1, 2 * lanes_of(halves), "int16"))


def _pmaddubsw(accumulator: PrimExpr, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    return _pmaddwd(accumulator, two_products(left, right), splat(1, 2 * lanes_of(accumulator), "int16"))


def _widening(accumulator: PrimExpr, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    lanes = lanes_of(accumulator)
    for half in (0, 1):
        first, second = (shuffle([bits_as(side, "int16")], range(half, 2 * lanes, 2)) for side in (left, right))
        accumulator = accumulator + convert(first, "int32") * convert(second, "int32")
    return accumulator


FMA = MultiplyAdd("fma", "float32", "float32", "float32", 1, lambda c, a, b: multiply_add(a, b, c))
VNNI = MultiplyAdd("vnni", "uint8", "int8", "int32", 4, _vnni)
SDOT = MultiplyAdd("sdot", "int8", "int8", "int32", 4, _sdot)
PMADDWD = MultiplyAdd("pmaddwd", "int16", "int16", "int32", 2, _pmaddwd, temporaries=1)
PMADDUBSW = MultiplyAdd("pmaddubsw", "uint8", "int8", "int32", 4, _pmaddubsw, temporaries=2)
WIDENING = MultiplyAdd("widening", "int16", "int16", "int32", 2, _widening, temporaries=4)


def integer_unit(target: Cpu, narrow_weights: bool = False) -> MultiplyAdd:
    """The target's fastest exact dot product of bytes."""
    instructions = target.instructions
    if narrow_weights and instructions.name in ("avx2", "avx512"):
        return PMADDUBSW
    fallback = PMADDWD if instructions.architecture == "x86_64" else WIDENING
    return {"avx512vnni": VNNI, "avxvnni": VNNI, "neondot": SDOT}.get(instructions.name, fallback)


@functools.cache
def tensor_intrinsic(unit: MultiplyAdd, lanes: int) -> str:
    """Register the instruction for `Schedule.tensorize`, on first use, and return its name.

    It matches a loop over the lanes around one over the `depth` elements. A depth of 1 has no such loop or axis.
    """
    deep = unit.depth > 1
    shapes = {"left": (unit.depth,), "right": (lanes, unit.depth)[: 1 + deep], "accumulator": (lanes,)}
    dtypes = {"left": unit.left_dtype, "right": unit.right_dtype, "accumulator": unit.accumulator_dtype}

    def function(body: Callable[..., tirx.Stmt]) -> tirx.PrimFunc:
        buffers = [
            tirx.decl_buffer(shape, dtypes[name], name, data_alignment=1, offset_factor=1, layout=None)
            for name, shape in shapes.items()
        ]
        left, right, accumulator = map(_whole, buffers)
        root = _block("root", [], [accumulator, left, right], [accumulator], body(*buffers), [])
        return tirx.PrimFunc(buffers, root).with_attr("s_tir", True)

    def meaning(left: PrimExpr, right: PrimExpr, accumulator: PrimExpr) -> tirx.Stmt:
        loops = [tirx.Var("lane", "int32"), tirx.Var("element", "int32")][: 1 + deep]
        axes = [tirx.IterVar((0, lanes), "l", tirx.IterVar.DataPar), te.reduce_axis((0, unit.depth), "e")][: 1 + deep]
        indices = lane, *_ = tuple(axis.var for axis in axes)
        element = indices[1] if deep else 0
        product = convert(left[element], unit.accumulator_dtype) * convert(right[indices], unit.accumulator_dtype)
        reads = [_point(accumulator, lane), _point(left, element), _point(right, *indices)]
        update = tirx.BufferStore(accumulator, accumulator[lane] + product, [lane])
        nest = _block("update", axes, reads, reads[:1], update, loops)
        for loop, extent in reversed(list(zip(loops, shapes["right"], strict=True))):
            nest = tirx.For(loop, 0, extent, tirx.ForKind.SERIAL, nest)
        return nest

    def instruction(left: PrimExpr, right: PrimExpr, accumulator: PrimExpr) -> tirx.Stmt:
        word = unit.words(left.vload([0], f"{unit.left_dtype}x{unit.depth}") if deep else left[0])
        vector = unit.words(right.vload([0] * (1 + deep), f"{unit.right_dtype}x{lanes * unit.depth}"))
        before = accumulator.vload([0], f"{unit.accumulator_dtype}x{lanes}")
        return accumulator.vstore([0], unit.apply(before, splat(word, lanes), vector))

    name = f"tilescout.{unit.name}.{lanes}"
    tvm.s_tir.TensorIntrin.register(name, function(meaning), function(instruction), override=True)
    return name


def _whole(buffer: PrimExpr) -> PrimExpr:
    return tirx.BufferRegion(buffer, [tvm.ir.Range(0, size) for size in buffer.ty.shape])


def _point(buffer: PrimExpr, *indices: PrimExpr) -> PrimExpr:
    return tirx.BufferRegion(buffer, [tvm.ir.Range.from_min_extent(each, 1) for each in indices])


def _block(name: str, axes: list, reads: list, writes: list, body: tirx.Stmt, values: list) -> tirx.Stmt:
    return tvm.s_tir.SBlockRealize(values, True, tvm.s_tir.SBlock(axes, reads, writes, name, body))
