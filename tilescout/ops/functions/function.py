"""A user's own TE or TensorIR function as a workload. Its unscheduled form is its reference."""

import dataclasses
import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilescout import ops
from tilescout.errors import WorkloadError, suggest
from tilescout.faults import require_sound_machine
from tilescout.ir.dtypes import FLOATS, TYPES, is_float
from tilescout.ir.operand import Operand
from tilescout.ops.fields import TypeName, field, workload_class
from tilescout.ops.functions.samples import Sampler
from tilescout.ops.functions.signature import as_prim_func, operands_of, outputs_last
from tilescout.ops.workload import Workload

if TYPE_CHECKING:
    from tilescout.ops.functions.runs import Evaluator
    from tilescout.ops.recognise import Buffer, Factors, Part

_LONGEST_NAME = 100
_SLOWER_ELSEWHERE, _OPERATIONS_PER_BYTE = 8, 16


@workload_class
class Function(Workload):
    """Its outputs are its last parameters. A log knows it by its name and structural hash, and cannot parse it back."""

    op = "function"

    name: str = field(str, "The function's global symbol.")
    hash: str = field(str, "Its structural hash.")
    source: str = field(str, "The PrimFunc as TVM's JSON, which is how it reaches the workers.")
    dtype: TypeName = field(str, "The type of its first parameter.")
    out_dtype: TypeName = field(str, "The type of its last parameter.")
    constants: tuple[str, ...] = field(tuple, "The inputs that a schedule may lay out ahead.", default=())
    output_count: int = field(int, "How many of its last parameters are outputs.", default=1)

    @cached_property
    def fields(self) -> dict[str, Any]:
        return {"name": self.name, "hash": self.hash} | (
            {"constants": "+".join(self.constants)} if self.constants else {}
        )

    @property
    def label(self) -> str:
        return self.name

    @property
    def signature(self) -> str:
        """As in `scale(x: float32[8x4]) -> float32[8x4]`."""
        shaped = {each: f"{each.dtype}[{'x'.join(map(str, each.shape))}]" for each in self._operands}
        inputs = ", ".join(f"{each.name}: {'constant ' * each.constant}{shaped[each]}" for each in self.inputs)
        return f"{self.name}({inputs}) -> {', '.join(shaped[each] for each in self.outputs)}"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self._operands[: -self.output_count]

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self._operands[-self.output_count :]

    @cached_property
    def parts(self) -> tuple["Part", ...]:
        """What was recognised in it. They are pickled with it, so workers do not look for them again."""
        from tilescout.ops.recognise import recognise, unrecognised

        try:
            return recognise(self.definition(), self.constants)
        except Exception as error:  # the definition can still be scheduled as it is written
            require_sound_machine(error)
            cause = f"{type(error).__name__}: {str(error).strip()[-200:]}"
            return unrecognised(self.definition(), self.constants, f"recognition failed with {cause}")

    def parts_given(self, factors: "Factors") -> tuple["Part", ...]:
        """For a target that cannot multiply the factors as they are written."""
        from tilescout.ops.recognise import recognise

        if factors not in self._other_parts:
            self._other_parts[factors] = recognise(self.definition(), self.constants, factors)
        return self._other_parts[factors]

    @cached_property
    def _other_parts(self) -> dict["Factors", tuple["Part", ...]]:
        return {}

    @property
    def principal(self) -> Workload:
        called = [part for part in self.parts if not all(each.constant for each in part.writes)] or self.parts
        return (called and max(called, key=cost_of).workload) or self

    def memory_of(self, buffer: "Buffer") -> Operand:
        """The operand that a part's buffer is, or an intermediate whose name no operand has."""
        if buffer.parameter is None:
            return Operand(f"intermediate {buffer.name}", buffer.shape, buffer.dtype)
        return self._operands[buffer.parameter]

    @cached_property
    def flops(self) -> int:
        if self.parts and all(part.workload for part in self.parts):
            return max(1, sum(part.workload.flops for part in self.parts if part.workload))
        return _operations(self.definition())

    def definition(self) -> Any:
        import tvm

        return tvm.ir.load_json(self.source)

    @property
    def evaluator(self) -> "Evaluator":
        from tilescout.ops.functions.runs import evaluator

        return evaluator(self.name, self.source, self.inputs, self.outputs)

    @cached_property
    def steps(self) -> float:
        """Operations for each element of the smallest output."""
        return _operations(self.definition()) / min(each.size for each in self.outputs)

    def reference(self, arrays: dict[str, np.ndarray]) -> Any:
        """The whole function, as it is written. Several outputs give a tuple."""
        if (results := self.evaluator.run(arrays)) is None:
            raise WorkloadError(f"These inputs give {self.name} an index, a divisor or a loop that is out of range.")
        self.evaluator.require_whole_outputs(arrays)
        return tuple(each.values for each in results) if len(results) > 1 else results[0].values

    def sample_inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        return Sampler(self).finite_inputs(super().sample_inputs(seed), seed)

    def widened(self, samples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return Sampler(self).widened(samples)

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        """A schedule may reorder sums, whose rounding errors then differ as a random walk does."""
        if not any(is_float(each.dtype) for each in self.outputs):
            return 0.0
        types = (operand.dtype for operand in self._operands)
        epsilon = max(TYPES[dtype if dtype in FLOATS else "float64"].epsilon for dtype in types)
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        return 2 * epsilon * (math.sqrt(self.steps) + 4) * (size + np.sqrt(np.mean(size**2)))

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        drawn = Sampler(self).indices(operand, generator)
        return super()._sample(operand, generator) if drawn is None else drawn

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        return operands_of(self.definition(), self.constants, self.output_count)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        raise WorkloadError(f"{self.name} is TensorIR, and has no tensor expression.")

    def _validate(self) -> None:
        self._require(all(each.size for each in self.outputs), "its output is empty.")


@workload_class
class Remainder(Function):
    """Stages that no family takes. Nothing is looked for in them."""

    @cached_property
    def parts(self) -> tuple["Part", ...]:
        return ()


def as_workload(text: Any, *, name: str | None = None, constants: Iterable[str] = ()) -> Workload:
    """A workload from its text, or from a definition of your own.

    Parameters
    ----------
    text : str, Workload, list of TE tensors, PrimFunc or IRModule
        `op:field=value,...`, as in "matmul:m=64,n=64,k=64", or a definition with fixed shapes. A workload is returned
        as it is.
    name : str, optional
        What logs and reports call a definition. By default its global symbol.
    constants : list of str
        The names of a definition's inputs that do not change between calls. `bind` lays them out once.
    """
    if isinstance(text, str | Workload):
        if name is not None or constants:
            raise WorkloadError("name and constants are for a definition. An operator has fields, such as const_b=1.")
        return ops.parse(text)
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME):
        raise WorkloadError(f"name must be text of 1 to {_LONGEST_NAME} characters, not {name!r:.60}.")
    function = as_prim_func(text)
    operands_of(function)
    function, output_count = outputs_last(function if name is None else function.with_attr("global_symbol", name))
    work = function_workload(function, output_count)
    return dataclasses.replace(work, constants=_constants(constants, work)) if constants else work


def as_logged(key: str, definition: Any) -> Workload:
    """The definition, with the name and the constants that a log's key gives it."""
    fields = dict(each.partition("=")[::2] for each in key.partition(":")[2].split(","))
    constants = fields["constants"].split("+") if "constants" in fields else ()
    named = as_prim_func(definition).with_attr("global_symbol", fields.get("name", "main"))
    return as_workload(named, constants=constants)


def function_workload(function: Any, output_count: int = 1, kind: type[Function] = Function) -> Function:
    """A PrimFunc whose last parameters are its outputs."""
    import tvm
    import tvm_ffi

    name = re.sub(r"\W", "_", str(function.attrs.get("global_symbol", "main")), flags=re.ASCII)
    function = function.with_attr({"global_symbol": "main", "tirx.noalias": True})
    operands = operands_of(function)
    return kind(
        name=name,
        hash=f"{tvm_ffi.structural_hash(function) % 2**64:016x}",
        source=tvm.ir.save_json(function),
        dtype=operands[0].dtype,
        out_dtype=operands[-1].dtype,
        output_count=output_count,
    )


def remainder(function: Any, output_count: int) -> Function:
    return function_workload(function, output_count, Remainder)


def cost_of(part: "Part") -> float:
    """A rough time, in operations of a matmul: enough to tell the parts that matter from those that do not."""
    operations = part.workload.flops if part.workload else _operations(part.function)
    dense = part.workload is not None and not part.workload.light
    return operations * (1 if dense else _SLOWER_ELSEWHERE) + _OPERATIONS_PER_BYTE * sum(x.bytes for x in part.buffers)


def _operations(function: Any) -> int:
    import tvm

    return max(1, int(tvm.s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function}))))


def _constants(given: Any, work: Function) -> tuple[str, ...]:
    """In the order of the inputs, so that a log knows the workload however they are listed."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise WorkloadError(f'constants must be a list of names, as in ["weight"], not {given!r:.60}.')
    wanted, names = list(given), [each.name for each in work.inputs]
    for name in wanted:
        if not isinstance(name, str) or name not in names:
            raise WorkloadError(f"{work.name} has no input {name!s:.60} to make constant. {suggest(str(name), names)}")
        if not re.fullmatch(r"[\w.]+", name, re.ASCII):
            raise WorkloadError(f"A constant's name must be letters, digits, _ and dots. Rename {name!r:.60}.")
    return tuple(name for name in names if name in wanted)
