"""Many rows of floats: the GEMM's packing of a panel decodes it, once for a whole block of rows."""

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.codes import as_floats, float_origins
from tilescout.intrinsics.cpu.vector import prefetch
from tilescout.ir.builder import ceil_div, smaller
from tilescout.ops import Matmul
from tilescout.schedules.cpu.coded.layout import CodedLayout
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.loop_nest import MicroPanel, PackedOperand
from tilescout.schedules.cpu.gemm.packed import write_products
from tilescout.schedules.cpu.matrix import Matrix


@register
class CodedPanels(GemmFamily[Matmul]):
    name = "coded_panels"
    op = "matmul"
    decodes_weights = True

    def gemm(self, work: Matmul, target: Cpu) -> CpuGemm:
        layout = CodedLayout(work, target)
        return CpuGemm(target, 1, work.m, work.n, work.k, k_multiple=layout.run_words * layout.per_word)

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        layout = CodedLayout(work, target)
        if work.activations != "float":
            raise ScheduleError("it is for float activations.")
        if layout.coded.groups > 1 and layout.group_words * layout.per_word != layout.coded.group:
            raise ScheduleError("its groups would need padding.")
        return self.gemm(work, target).ranges() | {"pack_a": [0, 1] if work.dtype == "float32" else [1]}

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        return self.gemm(work, target).default(packs_b=True) | {"pack_a": 0}

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        layout, lanes = CodedLayout(work, target), target.lanes
        frame = layout.frame()
        writer, run_words = frame.writer, layout.run_words

        def decode(micro: MicroPanel, copy: Matrix) -> None:
            """A block of k starts with a run, and its buffer holds whole runs."""
            first_vector, first_word = micro.number * knobs["vectors"], micro.k_start // layout.per_word
            words = writer.let("words", ceil_div(micro.k_steps, layout.per_word))
            for run in writer.loop("run", ceil_div(words, run_words)):
                group = writer.let("group", (first_word + run * run_words) // layout.group_words)
                for own in writer.loop("vector", smaller(knobs["vectors"], layout.vectors - first_vector)):
                    vector = first_vector + own
                    origins = float_origins(writer.let, layout.zero_points(frame, vector, group), layout.bits)
                    scales, codes = layout.scales(frame, vector, group), layout.stream(frame, "b", vector)
                    for word in writer.loop("word", smaller((run + 1) * run_words, words), run * run_words):
                        # The same word of the next panel.
                        following = codes.offset(first_word + word + knobs["vectors"] * layout.words, 0)
                        writer.evaluate(prefetch(codes.array.address(following), level=2))
                        loaded = layout.word(frame, vector, first_word + word)
                        for place, value in enumerate(as_floats(writer.let, loaded, layout.bits, origins)):
                            copy.store(word * layout.per_word + place, own * lanes, value * scales)

        write_products(frame, work, self.gemm(work, target), knobs, [PackedOperand(decode)])
        return frame.program()
