"""The one layout of coded weights, which every schedule reads whatever its knobs and its number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.codes import FLOAT_PRODUCT, CodeProduct, integer_product
from tilescout.ir.builder import Index, ceil_div, smaller
from tilescout.ir.operand import Operand
from tilescout.ir.vectors import PrimExpr, bits_as, constant, constant_like, convert, splat
from tilescout.ops import Matmul
from tilescout.ops.weight_formats import CodedWeights
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array, Writer


@dataclass(frozen=True)
class CodedLayout:
    """Codes are [vector of columns, word, lane], where a word is 32 bits of neighbours along k. Scales and zero
    points are [vector of columns, group, lane].

    A group is one or more runs, each summed before it is scaled. The padding of a group meets activations of zero.
    """

    work: Matmul
    target: Cpu

    @cached_property
    def coded(self) -> CodedWeights:
        assert self.work.coded
        return self.work.coded

    @property
    def bits(self) -> int:
        return self.coded.format.bits

    @cached_property
    def product(self) -> CodeProduct:
        return integer_product(self.target, self.bits) if self.work.activations == "int8" else FLOAT_PRODUCT

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def group_runs(self) -> int:
        return ceil_div(self.coded.group, self.product.longest)

    @property
    def run_words(self) -> int:
        return ceil_div(self.coded.group, self.group_runs * self.per_word)

    @property
    def group_words(self) -> int:
        return self.group_runs * self.run_words

    @property
    def words(self) -> int:
        whole, rest = divmod(self.coded.k, self.coded.group)
        return whole * self.group_words + ceil_div(rest, self.per_word)

    @property
    def vectors(self) -> int:
        return ceil_div(self.coded.n, self.target.lanes)

    @property
    def code_offset(self) -> int:
        """What is added to each code and zero point, to make it unsigned."""
        return 0 if self.product.signed else -self.coded.format.lowest

    @property
    def common_zero_point(self) -> int:
        """Of weights that bring none."""
        return self.coded.format.zero_point + self.code_offset

    def frame(self) -> Frame:
        lanes = self.target.lanes
        forms = {"b": (Operand("b", (self.vectors, self.words, lanes), "int32", True), self._pack_codes)}
        for each in self.coded.operands[1:]:
            form = Operand(each.name, (self.vectors, self.coded.groups, lanes), each.dtype, True)
            forms[each.name] = form, self._pack_groups
        return Frame(self.work, prepared=forms)

    def stream(self, frame: Frame, name: str, vector: Index) -> Matrix:
        """One vector of columns of an operand, with a row for each word or group."""
        rows = self.words if name == "b" else self.coded.groups
        return Matrix(frame.arrays[name], vector * (rows * self.target.lanes), self.target.lanes)

    def word(self, frame: Frame, vector: Index, number: Index) -> PrimExpr:
        return frame.writer.let("word", self._load(frame, "b", vector, number))

    def scales(self, frame: Frame, vector: Index, group: Index) -> PrimExpr:
        return frame.writer.let("scales", self.stream(frame, "scales", vector).floats(group, 0, self.target.lanes))

    def zero_points(self, frame: Frame, vector: Index, group: Index) -> PrimExpr:
        if not self.coded.has_zeros:
            return splat(self.common_zero_point, self.target.lanes, "int32")
        zeros = convert(self._load(frame, "zeros", vector, group), "int32")
        return frame.writer.let("zero_points", zeros + constant_like(self.code_offset, zeros))

    def _load(self, frame: Frame, name: str, vector: Index, row: Index) -> PrimExpr:
        stream = self.stream(frame, name, vector)
        return stream.array.load(stream.offset(row, 0), self.target.lanes)

    def _pack_codes(self, writer: Writer, given: Array, array: Array) -> None:
        for offset, column, word in self._each_element(writer, self.words):
            codes = self._given_word(writer, given, column * self.coded.row_bytes, word)
            # Flipping a byte's sign adds 128.
            array.store(offset, bits_as(codes ^ constant(0x01010101 * self.code_offset, "uint32"), "int32"))

    def _given_word(self, writer: Writer, given: Array, row: Index, word: Index) -> PrimExpr:
        coded, form = self.coded, self.coded.format
        if self.words * self.per_word == coded.k:
            return bits_as(given.load(row + 4 * word, 4), "uint32")
        first = writer.let("first", word // self.group_words * coded.group + word % self.group_words * self.per_word)
        codes = constant(0, "uint32")
        for place in range(self.per_word):
            term = smaller(first + place, coded.k - 1)
            byte = convert(bits_as(given.load(row + term // form.per_byte), "uint8"), "int64")
            codes |= convert(form.code(byte, term % form.per_byte) << place * self.bits, "uint32")
        return codes

    def _pack_groups(self, writer: Writer, given: Array, array: Array) -> None:
        for offset, column, group in self._each_element(writer, self.coded.groups):
            array.store(offset, given.load(column * self.coded.groups + group))

    def _each_element(self, writer: Writer, rows: int) -> Iterator[tuple[Index, Index, Index]]:
        """The offset, the column and the row of each element of a form. Lanes past n repeat the last column."""
        lanes = self.target.lanes
        for (vector,) in each_item(writer, self.target.threads, 32 * self.coded.n * rows, vector=self.vectors):
            for row in writer.loop("row", rows):
                for lane in writer.loop("lane", lanes):
                    yield (vector * rows + row) * lanes + lane, smaller(vector * lanes + lane, self.coded.n - 1), row
