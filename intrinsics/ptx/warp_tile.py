"""A warp's tile of mma instructions as tensor intrinsics, each with its meaning as loops.

    mma_fill_RxC                       sums = 0
    mma_multiply_RxC_DTYPE_LAYOUT      sums += a @ b over 16 of k, from shared memory; b is laid out `kn` or `nk`
    mma_store_RxC                      a tile in shared memory = sums

R and C are multiples of 16. The sums are a tile in the scope "local" that only these three may touch: each thread keeps
its own accumulators in the first elements of each 16 by 16 square, and the compiler drops the rest.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import mma

SHARED, SUMS = "shared.dyn", "local"
SQUARE = 16
_READ = 1
_NAME = re.compile(r"mma_(?:(fill|store)|multiply)_(\d{2,3})x(\d{2,3})(?(1)|_(float16|bfloat16)_(kn|nk))")
# An operand's name, shape, type and scope.
Tile = tuple[str, tuple[int, int], str, str]


def define(name: str) -> tuple[Any, Any]:
    """The meaning and the implementation of the intrinsic of this name."""
    found = _NAME.fullmatch(name)
    if not found or not all(int(size) and int(size) % SQUARE == 0 for size in found.group(2, 3)):
        raise ValueError(name)
    kind, shape, dtype, layout = found[1], (int(found[2]), int(found[3])), found[4], found[5]
    sums: Tile = ("sums", shape, "float32", SUMS)
    if kind == "fill":
        return _meaning([sums], shape, lambda *_: tirx.const(0, "float32")), _implementation([sums], _fill)
    if kind == "store":
        tiles = [sums, ("out", shape, "float32", SHARED)]
        return _meaning(tiles, shape, lambda sums, _, i, j: sums[i, j]), _implementation(tiles, _store)
    transposed = layout == "nk"
    b_shape = (shape[1], SQUARE) if transposed else (SQUARE, shape[1])
    tiles = [("a", (shape[0], SQUARE), dtype, SHARED), ("b", b_shape, dtype, SHARED), sums]

    def product(a: Any, b: Any, sums: Any, i: Any, j: Any, k: Any) -> Any:
        return sums[i, j] + a[i, k].astype("float32") * (b[j, k] if transposed else b[k, j]).astype("float32")

    meaning = _meaning(tiles, (*shape, SQUARE), product)
    return meaning, _implementation(tiles, functools.partial(_multiply, transposed=transposed))


def _squares(sums: Any) -> Iterator[tuple[int, int]]:
    rows, columns = map(int, sums.ty.shape)
    return ((row, column) for row in range(0, rows, SQUARE) for column in range(0, columns, SQUARE))


def _fill(sums: Any, lane: Any) -> Iterator[Any]:
    for row, column in _squares(sums):
        for register in range(8):
            yield tirx.BufferStore(sums, tirx.const(0, "float32"), [row, column + register])


def _store(sums: Any, out: Any, lane: Any) -> Iterator[Any]:
    for row, column in _squares(sums):
        for register in range(8):
            down, across = lane // 4 + register // 2 % 2 * 8, lane % 4 * 2 + register % 2 + register // 4 * 8
            yield tirx.BufferStore(out, sums[row, column + register], [row + down, column + across])


def _multiply(a: Any, b: Any, sums: Any, lane: Any, transposed: bool) -> Iterator[Any]:
    (rows, columns), dtype = map(int, sums.ty.shape), str(a.ty.dtype.dtype)
    words = tirx.decl_buffer(((rows + columns) // 4,), "uint32", "words", scope="local")

    def square(start: int) -> list[Any]:
        """The four registers of a's square at this row, or of b's at `rows` plus its column."""
        return [words[start // 4 + word] for word in range(4)]

    calls = [mma.load_matrices(square(row), _address(a, row + lane % 16, lane // 16 * 8)) for row in range(0, rows, 16)]
    for column in range(0, columns, SQUARE):
        # Each pair of matrices is all of k for eight columns.
        n, k = column + lane // 16 * 8, lane // 8 % 2 * 8
        address = _address(b, n + lane % 8, k) if transposed else _address(b, k + lane % 8, n)
        calls.append(mma.load_matrices(square(rows + column), address, not transposed))
    for row, column in _squares(sums):
        for half in (0, 1):
            accumulators = [sums[row, column + 4 * half + register] for register in range(4)]
            right = square(rows + column)[2 * half : 2 * half + 2]
            calls.append(mma.multiply(accumulators, square(row), right, dtype, dtype))
    yield tirx.AllocBuffer(words)
    yield from map(tirx.Evaluate, calls)


def _address(tile: Any, row: Any, column: Any) -> Any:
    """Of eight halves in shared memory. TVM places barriers round an access pointer, and not round `address_of`."""
    offset = tile.elem_offset + row * tile.strides[0] + column
    pointer = tirx.tvm_access_ptr(tirx.type_annotation(str(tile.ty.dtype.dtype)), tile.data, offset, 8, _READ)
    return tirx.call_pure_extern("uint64", "__cvta_generic_to_shared", pointer).astype("int32")


def _meaning(tiles: Sequence[Tile], extents: Sequence[int], value: Callable[..., Any]) -> Any:
    """The last tile's element (i, j) is `value(*buffers, i, j)`, or with a third extent `value(*buffers, i, j, k)`."""
    buffers = [_buffer(each) for each in tiles]
    loops, indices = ([tirx.Var(prefix + name, "int32") for name in "ijk"[: len(extents)]] for prefix in ("", "v"))
    kinds = tirx.IterVar.DataPar, tirx.IterVar.DataPar, tirx.IterVar.CommReduce
    axes = [tirx.IterVar(tvm.ir.Range(0, size), *each) for size, *each in zip(extents, indices, kinds, strict=False)]
    store = tirx.BufferStore(buffers[-1], value(*buffers, *indices), indices[:2])
    block = s_tir.SBlock(axes, [], [], "element", store)
    reads, writes, _ = s_tir.analysis.get_sblock_access_region(block, {each: each for each in buffers})
    nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, writes, "element", store))
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        nest = tirx.For(loop, 0, extent, tirx.ForKind.SERIAL, nest)
    return _function(buffers, nest)


def _implementation(tiles: Sequence[Tile], statements: Callable[..., Iterator[Any]]) -> Any:
    buffers, lane = [_buffer(each, strided=True) for each in tiles], tirx.Var("lane", "int32")
    thread = tirx.IterVar(None, tirx.Var("thread", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    body = tirx.SeqStmt(list(statements(*buffers, lane)))
    return _function(buffers, tirx.For(lane, 0, WARP, tirx.ForKind.THREAD_BINDING, body, thread))


def _buffer(tile: Tile, strided: bool = False) -> Any:
    name, shape, dtype, scope = tile
    strides = [tirx.Var(f"{name}_stride", "int32"), 1] if strided else None
    return tirx.decl_buffer(shape, dtype, name, strides=strides, scope=scope, offset_factor=1)


def _function(buffers: list[Any], body: Any) -> Any:
    """The last buffer is written, and read too if it accumulates two others."""
    *given, written = (tirx.BufferRegion(each, [tvm.ir.Range(0, size) for size in each.ty.shape]) for each in buffers)
    root = s_tir.SBlock([], [written] * (len(given) == 2) + given, [written], "root", body)
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)
