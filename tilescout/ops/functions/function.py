"""A user's own TE or TensorIR function as a workload. Its unscheduled form is its reference."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilescout import ops
from tilescout.errors import WorkloadError, suggest
from tilescout.ir.dtypes import FLOATS, TYPES, is_float, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ops.attention.workload import Attention, segments
from tilescout.ops.fields import TypeName, field, workload_class
from tilescout.ops.workload import Workload

if TYPE_CHECKING:
    from tilescout.ops.functions.runs import Evaluator
    from tilescout.ops.recognise import Buffer, Part

# Loop iterations for a look at the function on other inputs than the samples.
BRIEF_BUDGET = 1e7
_LONGEST_NAME = 100
_SLOWER_ELSEWHERE, _OPERATIONS_PER_BYTE = 8, 16
_FORMS = "a PrimFunc, an IRModule of one, or a list of TE tensors"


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
        from tilescout.ops.recognise import recognise

        return recognise(self.definition(), self.constants)

    @cached_property
    def parts_on_floats(self) -> tuple["Part", ...]:
        """For a target that cannot multiply by codes: the weights are decoded in a part of their own."""
        from tilescout.ops.recognise import recognise

        return recognise(self.definition(), self.constants, keeps_codes=False)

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
        """The first inputs that give a finite result: signed, else positive, then with narrower integer ranges."""
        signed, generator = super().sample_inputs(seed), np.random.default_rng(seed)
        positive = {name: np.abs(array) for name, array in signed.items()}
        highest = self._shortest_axis - 1
        spans = [(0, min(highest, 127)), (1, min(highest, 127)), (0, 1), (1, 1), (0, 0)] if self._integers else []
        narrow = ({each.name: _draw(generator, each, *span) for each in self._integers} for span in spans)
        for integers in itertools.chain([{}], narrow):
            for arrays in (signed | integers, positive | integers):
                if self._is_finite(arrays):
                    return arrays
        # A mask leaves the same elements infinite or NaN whatever the inputs, and the others can be checked.
        first, second = self._finite(signed), self._finite(positive)
        if first.any() and np.array_equal(first, second):
            return signed
        raise WorkloadError(
            f"{self.name} is not finite, or has an index or a divisor out of range, on floats between 1/2 and 1 and "
            "on small integers. So it cannot be checked."
        )

    def widened(self, samples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each integer operand over the widest range that the function takes: its type's, or an axis's."""
        from tilescout.ops.functions.limits import is_opaque

        generator, changes = np.random.default_rng(1), dict[str, np.ndarray]()
        axes = sorted({size for each in self._operands for size in each.shape if size > 1}, reverse=True)
        for operand in () if is_opaque(self.definition()) else self._integers:
            limits = np.iinfo(operand.dtype)
            spans = [(limits.min, limits.max), (0, limits.max), (-(2**15), 2**15 - 1), (-128, 127)]
            spans += [(0, size - 1) for size in axes] + [(1, limits.max)]
            for lowest, highest in sorted(spans, key=lambda span: span[0] - span[1]):
                if limits.min <= lowest and highest <= limits.max:
                    wider = changes | {operand.name: _draw(generator, operand, lowest, highest)}
                    if self._is_finite(samples | wider, portable=True):
                        changes = wider
                        break
        return changes

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        """A schedule may reorder sums, whose rounding errors then differ as a random walk does."""
        if not any(is_float(each.dtype) for each in self.outputs):
            return 0.0
        types = (operand.dtype for operand in self._operands)
        epsilon = max(TYPES[dtype if dtype in FLOATS else "float64"].epsilon for dtype in types)
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        return 2 * epsilon * (math.sqrt(self.steps) + 4) * (size + np.sqrt(np.mean(size**2)))

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        dtype = numpy_type(operand.dtype)
        if dtype.kind in "iu" and operand in self._segment_ids:
            return segments(operand, generator)
        if dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2):
            # Wide integers may be indices, so they stay inside every axis.
            return generator.integers(0, 2 if dtype.kind == "b" else self._shortest_axis, operand.shape).astype(dtype)
        return super()._sample(operand, generator)

    def _is_finite(self, arrays: dict[str, np.ndarray], portable: bool = False) -> bool:
        return bool(self._finite(arrays, portable).all())

    def _finite(self, arrays: dict[str, np.ndarray], portable: bool = False) -> np.ndarray:
        """For each element that is evaluated. One False if the inputs are out of range."""
        results = self.evaluator.run(arrays, BRIEF_BUDGET, portable=portable)
        return np.concatenate([np.isfinite(each.values).ravel() for each in results]) if results else np.zeros(1, bool)

    @property
    def _integers(self) -> list[Operand]:
        return [each for each in self.inputs if numpy_type(each.dtype).kind in "iu"]

    @property
    def _segment_ids(self) -> set[Operand]:
        return {
            self.memory_of(buffer)
            for part in self.parts
            if isinstance(part.workload, Attention)
            for operand, buffer in zip(part.workload.inputs, part.reads, strict=True)
            if operand in part.workload.scoring.segment_ids
        }

    @property
    def _shortest_axis(self) -> int:
        return min((size for each in self.inputs for size in each.shape if size > 1), default=2)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        return _operands(self.definition(), self.constants, self.output_count)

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
    function = _prim_func(text)
    _operands(function)
    function, output_count = _outputs_last(function if name is None else function.with_attr("global_symbol", name))
    work = function_workload(function, output_count)
    return dataclasses.replace(work, constants=_constants(constants, work)) if constants else work


def is_definition(value: Any) -> bool:
    import tvm
    from tvm import te

    listed = isinstance(value, list | tuple) and any(isinstance(each, te.Tensor) for each in value)
    return listed or isinstance(value, tvm.IRModule | tvm.tirx.PrimFunc)


def function_workload(function: Any, output_count: int = 1, kind: type[Function] = Function) -> Function:
    """A PrimFunc whose last parameters are its outputs."""
    import tvm
    import tvm_ffi

    name = re.sub(r"\W", "_", str(function.attrs.get("global_symbol", "main")), flags=re.ASCII)
    function = function.with_attr({"global_symbol": "main", "tirx.noalias": True})
    operands = _operands(function)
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


def _draw(generator: np.random.Generator, operand: Operand, lowest: int, highest: int) -> np.ndarray:
    return np.asarray(generator.integers(lowest, highest, operand.shape, numpy_type(operand.dtype), endpoint=True))


def _outputs_last(function: Any) -> tuple[Any, int]:
    """The function with the parameters that it writes at the end, and their count. If it shows none, its last."""
    from tvm import s_tir, tirx

    from tilescout.ops.functions.limits import nodes_of

    written = {*nodes_of(function.body, tirx.BufferStore, lambda store: store.buffer)}
    blocks = nodes_of(function.body, s_tir.SBlock)
    written |= {match.source.source for block in blocks for match in block.match_buffers if match.buffer in written}
    outputs = [each for each in function.params if each in written] or [function.params[-1]]
    parameters = [*(each for each in function.params if each not in {*outputs}), *outputs]
    return tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs), len(outputs)


def _require_whole_reductions(tensors: Any) -> None:
    """`te.create_prim_func` drops a reduction's `where=` and `init=` without a word. TOPI's einsum starts from 0."""
    import tvm_ffi
    from tvm import te, tirx

    waiting, seen = [each.op for each in tensors], set()
    while waiting:
        if (op := waiting.pop()) in seen:
            continue
        seen.add(op)
        waiting += [each.op for each in op.input_tensors]
        bodies = op.body if isinstance(op, te.ComputeOp) else ()
        for body in (each for each in bodies if isinstance(each, tirx.Reduce)):
            from_identity = all(map(tvm_ffi.structural_equal, body.init, body.combiner.identity_element))
            if not (from_identity and isinstance(body.condition, tirx.IntImm) and body.condition.value):
                raise WorkloadError(
                    f"TVM would ignore where= and init= in the reduction {op.name}. Put te.if_then_else in its term, "
                    "and add a first value afterwards."
                )


def _prim_func(value: Any) -> Any:
    import tvm
    from tvm import te

    if isinstance(value, tvm.IRModule) and len(value.functions) == 1:
        [value] = value.functions.values()
    if isinstance(value, list | tuple) and value and all(isinstance(each, te.Tensor) for each in value):
        _require_whole_reductions(value)
        try:
            value = te.create_prim_func(list(value))
        except Exception as error:
            raise WorkloadError(f"These tensors make no function: {str(error).strip().splitlines()[-1]}") from None
    if not isinstance(value, tvm.tirx.PrimFunc):
        raise WorkloadError(
            f"A workload is text, as in matmul:m=64,n=64,k=64, or {_FORMS}. This is of type {type(value).__name__}."
        )
    return value


def _operands(function: Any, constants: Collection[str] = (), output_count: int = 1) -> tuple[Operand, ...]:
    from tvm import tirx

    operands: dict[str, Operand] = {}
    for parameter in function.params:
        if not tirx.is_buffer_var(parameter) or not all(isinstance(size, tirx.IntImm) for size in parameter.ty.shape):
            raise WorkloadError(f"The parameter {parameter.name} must be a buffer of a fixed shape. Specialise it.")
        name = str(parameter.name)
        # TE calls every unnamed input "placeholder", and a kernel keeps `out` for its result.
        name += f"_{len(operands)}" if name in (*operands, "out") else ""
        operands[name] = Operand(
            name, tuple(map(int, parameter.ty.shape)), str(parameter.ty.dtype.dtype), name in constants
        )
    if not operands:
        raise WorkloadError("The function has no parameters. It needs one for each output.")
    *others, last = operands.values()
    return *others, dataclasses.replace(last, name="out") if output_count == 1 else last
