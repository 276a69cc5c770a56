"""What every matmul and convolution program has: parameters, an epilogue, and the packing of its weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilescout.family import Program
from tilescout.intrinsics.cpu.multiply_add import MultiplyAdd
from tilescout.intrinsics.cpu.vector import widen
from tilescout.ir.operand import Operand
from tilescout.ir.vectors import PrimExpr, constant_like, convert
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.gemm.epilogue import CpuEpilogue
from tilescout.schedules.cpu.gemm.packed_weights import activation_offset
from tilescout.schedules.cpu.writer import Array, Writer, module

# Writes the statements that pack the caller's weights (the first array) into their layout (the second).
Pack = Callable[[Writer, Array, Array], None]


class Frame:
    """Starts `main`. Weights are packed into `layout`: ahead of time if they are constant, and else on each call.

    `packs` has one for each product. `prepared` has the layouts of other constants, by name.
    """

    def __init__(
        self,
        work: Contraction,
        layout: Operand | None = None,
        *packs: Pack,
        prepared: Mapping[str, tuple[Operand, Pack]] | None = None,
    ) -> None:
        self.work = work
        self.writer = Writer()
        self._others: dict[str, Writer] = {}
        operands = [*work.inputs, work.output]
        ahead = operands[1].constant
        forms = dict(prepared or {})
        if layout and ahead:
            forms |= {operands[place].name: (layout, pack) for place, pack in enumerate(packs, 1)}
        for place, operand in enumerate(operands):
            if operand.name in forms:
                form, pack = forms[operand.name]
                prepare = self._others[f"prepare_{operand.name}"] = Writer()
                pack(prepare, prepare.parameter(operand), prepare.parameter(form))
                operands[place] = replace(form, name="second_" * operand.name.startswith("second_") + form.name)
        parameters = [self.writer.parameter(operand) for operand in operands]
        self.activations, *self.all_weights = parameters[: 1 + work.products]
        if layout and not ahead:
            for product, pack in enumerate(packs):
                self.all_weights[product] = self.writer.scratch(layout.name, layout.size, layout.dtype)
                pack(self.writer, parameters[1 + product], self.all_weights[product])
        self.weights = self.all_weights[0]
        self.arrays = {each.name: array for each, array in zip((*work.inputs, work.output), parameters, strict=True)}
        self.epilogue = CpuEpilogue(self.writer, work, self.arrays)

    def for_unit(self, loaded: PrimExpr, unit: MultiplyAdd) -> PrimExpr:
        """Loaded activations in the type that the unit multiplies."""
        if not self.work.quantised:
            return widen(loaded, self.work.dtype) if unit.depth == 1 else loaded
        wide = convert(loaded, "int16")
        return convert(wide + constant_like(activation_offset(self.work, unit), wide), unit.left_dtype)

    def program(self) -> Program:
        return Program(module(main=self.writer, **self._others), {"scratch_bytes": self.writer.scratch_bytes})
