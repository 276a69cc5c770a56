"""The frame of a matmul or convolution program: its parameters, its epilogue, and the layout of its weights."""

from collections.abc import Callable

from tilescout.deploy.artifact import Operand
from tilescout.intrinsics.multiply_add import Unit
from tilescout.intrinsics.vector import Expression, constant_like, convert, widen
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.epilogue import Epilogue
from tilescout.schedules.cpu.panels import activation_offset
from tilescout.schedules.writer import Array, Writer, module
from tilescout.space import Program

# Writes the statements that copy the caller's weights (the first array) into their layout (the second).
LayOut = Callable[[Writer, Array, Array], None]


class Frame:
    """Opens `main`. Given a `layout`, the weights take that form: ahead of time if they are constant, else first."""

    def __init__(self, work: Contraction, layout: Operand | None = None, lay_out: LayOut | None = None) -> None:
        self.work = work
        self.writer = Writer()
        self._others: dict[str, Writer] = {}
        operands = [*work.inputs, work.output]
        given = operands[1]
        if layout and lay_out and given.constant:
            prepare = self._others[f"prepare_{given.name}"] = Writer()
            lay_out(prepare, prepare.parameter(given), prepare.parameter(layout))
            operands[1] = layout
        parameters = [self.writer.parameter(operand) for operand in operands]
        self.activations, self.weights = parameters[:2]
        if layout and lay_out and not given.constant:
            self.weights = self.writer.scratch(layout.name, layout.size, layout.dtype)
            lay_out(self.writer, parameters[1], self.weights)
        self.epilogue = Epilogue(
            self.writer, work, {each.name: array for each, array in zip(operands, parameters, strict=True)}
        )

    def for_unit(self, loaded: Expression, unit: Unit) -> Expression:
        """Loaded activations in the type that the unit multiplies."""
        if not self.work.quantised:
            return widen(loaded, self.work.dtype)
        wide = convert(loaded, "int16")
        return convert(wide + constant_like(activation_offset(self.work, unit), wide), unit.left_dtype)

    def program(self) -> Program:
        return Program(module(main=self.writer, **self._others), {"scratch_bytes": self.writer.scratch_bytes})
