"""Runs of neighbouring elements, moved with the widest accesses that they allow."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import narrow, pack, unpack, widen
from tilescout.intrinsics.ptx.transfers import CHUNK
from tilescout.ir.builder import Index
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import Extent, common_factor
from tilescout.ir.vectors import PrimExpr, constant_like
from tilescout.schedules.cuda.common.writer import Global, KernelWriter


def per_chunk(dtype: str) -> int:
    return CHUNK // numpy_type(dtype).itemsize


def aligned_run(most: int, *lengths: Extent) -> int:
    """The longest run, up to the power of two `most`, that never straddles rows of these lengths."""
    return common_factor(most, *lengths)


def load_run(
    writer: KernelWriter, array: Global, offset: Index, count: int, valid: Any = True, space: str = "global"
) -> list[PrimExpr]:
    """Floats as float32 and integers as int32, or zeros unless `valid`. `offset` is a multiple of `count`."""
    size = count * array.itemsize
    if size < 4:
        stored = [writer.let("stored", array.load(offset + each, valid)) for each in range(count)]
        return [tirx.Cast("int32", each) if array.itemsize == 1 else widen(each, array.dtype) for each in stored]
    words = writer.registers("words", size // 4, "uint32", fill=None if valid is True else 0)
    with writer.when(valid):
        for first in range(0, len(words), 4):
            address = array.address(offset + first * 4 // array.itemsize)
            writer.evaluate(transfers.load(space, words[first : first + 4], address))
    return [number for word in words for number in unpack(word, array.dtype)]


def load_element(array: Global, offset: Index, valid: Any = True) -> PrimExpr:
    """One element of any type, as an expression computes with it, or zero unless `valid`."""
    stored = array.load(offset, valid)
    return tirx.NE(stored, constant_like(0, stored)) if array.dtype == "bool" else widen(stored, array.dtype)


def store_run(writer: KernelWriter, array: Global, offset: Index, numbers: Sequence[PrimExpr]) -> None:
    """float32 or int32 values, as the array's type. `offset` is a multiple of their count."""
    per_word = 4 // array.itemsize
    if len(numbers) < per_word:
        for each, number in enumerate(numbers):
            array.store(offset + each, narrow(number, array.dtype))
        return
    words = [pack(numbers[first : first + per_word], array.dtype) for first in range(0, len(numbers), per_word)]
    for first in range(0, len(words), 4):
        writer.evaluate(transfers.store("global", array.address(offset + first * per_word), words[first : first + 4]))
