"""4-bit and 8-bit weights on a GPU: the one layout that every family reads, and the launches that make and decode it.

A word holds one nibble of each of 8 neighbours along k, and 8-bit codes are two such planes. A thread's chunk is four
words: two neighbouring columns, in each half of a step of k. A warp's 32 chunks are a tile of 16 columns, which is the
A operand of four mmas. All the tiles of a step lie together, so the blocks of a launch read memory in order.
"""

from tvm import tirx

from tilescout.backends.cuda.target import WARP
from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import narrow
from tilescout.ir.builder import Index, both, ceil_div, round_up, smaller
from tilescout.ir.vectors import PrimExpr
from tilescout.ops import Matmul
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.ops.weight_formats import CodedWeights
from tilescout.schedules.cuda.common.epilogue import each_item
from tilescout.schedules.cuda.common.relayout import GemmOperand, relayout
from tilescout.schedules.cuda.common.vectors import aligned_run, load_element, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

TILE_COLUMNS, STEP = 16, 64
# The neighbours along k in a word, and the words in a chunk.
RUN, WORDS = 8, 4


def coded_weights(work: Matmul) -> CodedWeights:
    """Raises ScheduleError for what no CUDA family takes."""
    assert work.coded
    if work.activations != "float":
        raise ScheduleError("a GPU gains nothing from activations=int8. Leave them as floats.")
    if round_up(work.n, TILE_COLUMNS) * round_up(work.k, STEP) > MOST_ELEMENTS:
        raise ScheduleError("with padding, its indices would not fit 32 bits. Split the workload.")
    return work.coded


class PackedWeights:
    """Making one writes the launches that lay the operands out. Scales and zero points get a row for each group."""

    def __init__(self, call: Call, coded: CodedWeights) -> None:
        self._call, self.coded, self.planes = call, coded, coded.format.bits // 4
        self.tiles, self.steps = ceil_div(coded.n, TILE_COLUMNS), ceil_div(coded.k, STEP)
        self.pitch = self.tiles * TILE_COLUMNS
        self.codes = self._pack_codes()
        self.scales = self._by_group("scales")
        self.zeros = self._by_group("zeros") if coded.has_zeros else None

    def chunk(self, step: Index, tile: Index, within: Index) -> Index:
        """The number of a chunk. Within a tile come each plane's 32 in turn."""
        return (step * self.tiles + tile) * (self.planes * WARP) + within

    def decode(self, memory: str) -> None:
        """A launch that writes the weights to `memory` as n rows of k floats."""
        coded, run = self.coded, aligned_run(RUN, self.coded.k)
        with each_item(self._call, "decode", self.steps * self.tiles * WARP) as (writer, item):
            tile, step, lane = writer.unflatten(item, self.tiles, self.steps, WARP)
            words = writer.registers("words", self.planes * WORDS, "uint32")
            for plane in range(self.planes):
                address = writer.array(self.codes).address(self.chunk(step, tile, plane * WARP + lane) * WORDS)
                writer.evaluate(transfers.load("global.nc", words.run(plane * WORDS, WORDS), address))
            for word in range(WORDS):
                column, k = (writer.let("place", each) for each in _position(step, tile, lane, word))
                weights = self._weights(writer, words[word::WORDS], column, k)
                for first in range(0, RUN, run):
                    with writer.when(both(column < coded.n, k + first < coded.k)):
                        offset = column * coded.k + k + first
                        if run > 1:
                            store_run(writer, writer.array(memory), offset, weights[first : first + run])
                        else:
                            writer.array(memory).store(offset, narrow(weights[first], coded.scale_dtype))

    def _weights(self, writer: KernelWriter, planes: list[PrimExpr], column: Index, k: Index) -> list[PrimExpr]:
        coded, weights = self.coded, []
        for each in range(RUN):
            if each == 0 or coded.group % RUN:
                at = smaller(divide(k + each, coded.group)[0], coded.groups - 1) * self.pitch + column
                scale = writer.let("scale", load_element(writer.array(self.scales), at))
                zero = tirx.Cast("int32", writer.array(self.zeros).load(at)) if self.zeros else coded.format.zero_point
                zero = writer.let("zero", zero - coded.format.lowest)
            code = sum(tirx.Cast("int32", word >> _shift(each) & 15) << 4 * plane for plane, word in enumerate(planes))
            weights.append(writer.let("weight", tirx.Cast("float32", code - zero) * scale))
        return weights

    def _pack_codes(self) -> str:
        """Codes are stored from 0 up."""
        coded, size = self.coded, self.steps * self.tiles * self.planes * WARP * WORDS
        memory = self._call.prepared("b", (size,), "int32")
        with each_item(self._call, "pack_b", size, prepares="b") as (writer, item):
            step, tile, plane, lane, number = writer.unflatten(item, self.steps, self.tiles, self.planes, WARP, WORDS)
            column, k = (writer.let("place", each) for each in _position(step, tile, lane, number))
            word, per_byte = writer.variable("word", 0), coded.format.per_byte
            for each in range(RUN):
                exists = both(column < coded.n, k + each < coded.k)
                byte = writer.array("b").load(column * coded.row_bytes + divide(k + each, per_byte)[0], exists)
                code = coded.format.code(tirx.Cast("int32", byte), each % per_byte) - coded.format.lowest
                word.set(word.value | (code >> 4 * plane & 15) << _shift(each))
            writer.array(memory).store(item, word.value)
        return memory

    def _by_group(self, name: str) -> str:
        groups = self.coded.groups
        source = GemmOperand(name, lambda _, batch, group, column: (column * groups + group, True), row_major=False)
        return relayout(self._call, source, (1, groups, self.coded.n), self.pitch).memory


def _position(step: Index, tile: Index, lane: Index, word: Index) -> tuple[Index, Index]:
    """The column and the first k of a word."""
    (pair, quarter), (half, second) = divide(lane, 4), divide(word, 2)
    return tile * TILE_COLUMNS + pair * 2 + second, step * STEP + half * (STEP // 2) + quarter * RUN


def _shift(place: int) -> int:
    """Neighbours lie 16 bits apart, so that one mask makes a pair of halves of them."""
    return place // 2 * 4 + place % 2 * 16
