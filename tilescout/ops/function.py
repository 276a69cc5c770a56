"""A user's own TE or TensorIR function as a workload. Its unscheduled form is its reference."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilescout import ops
from tilescout.deploy.artifact import Operand, numpy_type
from tilescout.errors import WorkloadError
from tilescout.ops.fields import field
from tilescout.ops.workload import EPSILON, Workload

_FORMS = "a PrimFunc, an IRModule of one, or a list of TE tensors with the output last"


@dataclass(frozen=True, kw_only=True, repr=False)
class Function(Workload):
    """Its last parameter is its output. A log knows it by its name and structural hash, and cannot parse it back."""

    op = "function"

    name: str = field(str)
    hash: str = field(str)
    # The PrimFunc as TVM's JSON, which is how it reaches the workers.
    source: str = field(str)
    dtype: str = field(str)
    out_dtype: str = field(str)

    @cached_property
    def fields(self) -> dict[str, Any]:
        return {"name": self.name, "hash": self.hash}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self._operands[:-1]

    @property
    def output(self) -> Operand:
        return self._operands[-1]

    @cached_property
    def flops(self) -> int:
        import tvm

        return max(1, int(tvm.s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": self.definition()}))))

    def definition(self) -> Any:
        import tvm

        return tvm.ir.load_json(self.source)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        import tvm

        unscheduled = tvm.tirx.build(self.definition(), "llvm")["main"]
        results = []
        for start in (0, 1):
            out = tvm.runtime.tensor(np.full(self.output.shape, start, numpy_type(self.out_dtype)))
            unscheduled(*(tvm.runtime.tensor(arrays[each.name]) for each in self.inputs), out)
            results.append(out.numpy().astype(np.float64))
        if not np.array_equal(results[0], results[1], equal_nan=True):
            raise WorkloadError(f"{self.name} must write all of its last parameter, whatever that held before.")
        return results[0]

    def sample_inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Positive ones, for a function such as a logarithm that is not finite on others."""
        signed = super().sample_inputs(seed)
        for arrays in (signed, {name: np.abs(array) for name, array in signed.items()}):
            if np.isfinite(self.reference(arrays)).all():
                return arrays
        raise WorkloadError(f"{self.name} is not finite on inputs between 1/2 and 1, so it cannot be checked.")

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        """A schedule may reorder sums, whose rounding errors then differ as a random walk does."""
        if numpy_type(self.out_dtype).kind in "iub":
            return 0.0
        types = (operand.dtype for operand in self._operands)
        epsilon = max(EPSILON.get(dtype, 2.0**-52) for dtype in types)
        steps = self.flops / max(1, self.output.size)
        return 2 * epsilon * (math.sqrt(steps) + 4) * (np.abs(expected) + np.sqrt(np.mean(expected**2)))

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        dtype = numpy_type(operand.dtype)
        if dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2):
            # Wide integers may be indices, so they stay inside every axis.
            shortest = min((size for each in self.inputs for size in each.shape if size > 1), default=2)
            return generator.integers(0, 2 if dtype.kind == "b" else shortest, operand.shape).astype(dtype)
        return super()._sample(operand, generator)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        return _operands(self.definition())

    def _compute(self, tensors: dict[str, Any]) -> Any:
        raise WorkloadError(f"{self.name} is TensorIR, and has no tensor expression.")

    def _validate(self) -> None:
        self._require(self.output.size, "its output is empty.")


def as_workload(value: Any) -> Workload:
    """A workload from its text, or from a user's function in any of the forms that TVM gives one."""
    if isinstance(value, str | Workload):
        return ops.parse(value)
    import tvm
    import tvm_ffi

    function = _prim_func(value)
    name = re.sub(r"\W", "_", str(function.attrs.get("global_symbol", "main")), flags=re.ASCII)
    function = function.with_attr({"global_symbol": "main", "tirx.noalias": True})
    operands = _operands(function)
    return Function(
        name=name,
        hash=f"{tvm_ffi.structural_hash(function) % 2**64:016x}",
        source=tvm.ir.save_json(function),
        dtype=operands[0].dtype,
        out_dtype=operands[-1].dtype,
    )


def _prim_func(value: Any) -> Any:
    import tvm
    from tvm import te

    if isinstance(value, tvm.IRModule) and len(value.functions) == 1:
        [value] = value.functions.values()
    if isinstance(value, list | tuple) and value and all(isinstance(each, te.Tensor) for each in value):
        try:
            value = te.create_prim_func(list(value))
        except Exception as error:
            raise WorkloadError(f"These tensors make no function: {str(error).strip().splitlines()[-1]}") from None
    if not isinstance(value, tvm.tirx.PrimFunc):
        raise WorkloadError(
            f"A workload is text, as in matmul:m=64,n=64,k=64, or {_FORMS}. This is of type {type(value).__name__}."
        )
    return value


def _operands(function: Any) -> tuple[Operand, ...]:
    from tvm import tirx

    operands: dict[str, Operand] = {}
    for parameter in function.params:
        if not tirx.is_buffer_var(parameter) or not all(isinstance(size, tirx.IntImm) for size in parameter.ty.shape):
            raise WorkloadError(f"The parameter {parameter.name} must be a buffer of a fixed shape. Specialise it.")
        name = str(parameter.name)
        # TE calls every unnamed input "placeholder", and a kernel keeps `out` for its result.
        name += f"_{len(operands)}" if name in (*operands, "out") else ""
        operands[name] = Operand(name, tuple(map(int, parameter.ty.shape)), str(parameter.ty.dtype.dtype))
    if not operands:
        raise WorkloadError("The function has no parameters. Its last one must be its output.")
    *inputs, output = operands.values()
    return *inputs, Operand("out", output.shape, output.dtype)
