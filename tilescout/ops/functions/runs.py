"""Evaluate a user's function as it is written, whole or on sampled outputs, in its own precision or a wider one."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import HALVES, TYPES, numpy_type
from tilescout.ir.float8_loads import with_exact_widening
from tilescout.ir.operand import Operand
from tilescout.ops.functions import regions as regions
from tilescout.ops.functions.limits import is_opaque, nodes_of, with_range_checks

# "rounded" computes halves in float32, and rounds to them where the definition stores or casts. "exact" is float64.
Precision = Literal["written", "rounded", "exact"]
_WIDER: dict[str, dict[str, str]] = {
    "written": {},
    "rounded": dict.fromkeys(HALVES, "float32"),
    "exact": dict.fromkeys((*HALVES, "float32"), "float64"),
}


@dataclass(frozen=True)
class Values:
    """An output, or rows of it with the flat position of each value. Floats are float64."""

    values: np.ndarray
    positions: np.ndarray | None = None


class Evaluator:
    def __init__(self, name: str, source: str, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        self._name, self._inputs, self._outputs = name, inputs, outputs
        self._function = function = tvm.ir.load_json(source)
        self.floats = {each for each in _WIDER["exact"] if re.search(rf'"dtype":\s*"{each}"', source)}
        calls = nodes_of(function.body, tvm.ir.Call, lambda call: getattr(call.op, "name", ""))
        reads_bits = any("reinterpret" in each for each in calls) or re.search(r'"dtype":\s*"\w+\dx\d', source)
        # Another type would change the meaning of its bits and addresses.
        self._fixed_types = bool(reads_bits or is_opaque(function) or nodes_of(function.body, tirx.DeclBuffer))
        self._stages = regions.stages_of(function)
        self._sampler = self._stages and regions.Sampler(function, self._stages, len(outputs))
        self._runs = functools.cache(lambda budget: self._sampler and self._sampler.runs(budget))
        self._compiled = functools.cache(self._compile)

    def same(self, precision: Precision) -> Precision:
        """The plainest precision that gives the same values."""
        return "written" if self._fixed_types or self.floats.isdisjoint(_WIDER[precision]) else precision

    def run(
        self,
        arrays: dict[str, np.ndarray],
        budget: float = math.inf,
        precision: Precision = "written",
        portable: bool = False,
    ) -> list[Values] | None:
        """`budget` is in iterations. None if the inputs give an index, a divisor or a loop that is out of range."""
        precision, runs = self.same(precision), self._runs(budget)
        main, wider = self._compiled(bool(runs), precision, portable), _WIDER[precision]
        given = [
            arrays[each.name].astype(numpy_type(wider.get(each.dtype, each.dtype)), copy=False) for each in self._inputs
        ]
        tensors = [tvm.runtime.tensor(np.asarray(each, order="C")) for each in given]
        try:
            if runs:
                return self._sampled(main, tensors, runs, wider)
            results = self._whole(main, tensors, wider, 0)
        except IndexError:
            return None
        for operand, tensor, array in () if self._stages else zip(self._inputs, tensors, given, strict=True):
            if tensor.numpy().tobytes() != array.tobytes():
                raise WorkloadError(
                    f"{self._name} writes {operand.name} through a pointer. Store to its outputs directly."
                )
        return results

    def require_whole_outputs(self, arrays: dict[str, np.ndarray]) -> None:
        """A plain sequence of stages fills its buffers. Any other function is run on two contents to see."""
        if self._stages:
            return
        tensors = [tvm.runtime.tensor(np.asarray(arrays[each.name], order="C")) for each in self._inputs]
        first, second = (self._whole(self._compiled(False, "written", False), tensors, {}, end) for end in (0, 1))
        for operand, one, other in zip(self._outputs, first, second, strict=True):
            if not np.array_equal(one.values, other.values, equal_nan=True):
                which = operand.name if len(self._outputs) > 1 else "its output"
                raise WorkloadError(f"{self._name} must write all of {which}, whatever the outputs held before.")

    def _whole(self, main: Any, tensors: list[Any], wider: dict[str, str], end: int) -> list[Values]:
        """The outputs start at the low or the high `end` of their types."""
        types = (numpy_type(wider.get(each.dtype, each.dtype)) for each in self._outputs)
        outputs = [
            tvm.runtime.tensor(np.full(each.shape, _ends(dtype)[end], dtype))
            for each, dtype in zip(self._outputs, types, strict=True)
        ]
        main(*tensors, *outputs)
        return [Values(_widest(each.numpy())) for each in outputs]

    def _sampled(self, main: Any, tensors: list[Any], runs: Any, wider: dict[str, str]) -> list[Values]:
        assert self._stages and self._sampler
        found: list[list[Values]] = [[] for _ in self._outputs]
        for number, box, needed in runs:
            memory = {}
            for buffer in (each for stage in self._stages for each in stage.buffers):
                size, dtype = math.prod(map(len, needed.get(buffer, ()))), str(buffer.ty.dtype.dtype)
                memory[buffer] = tvm.runtime.empty((size,), wider.get(dtype, dtype))
            main(*tensors, tvm.runtime.tensor(regions.bounds_of(self._stages, needed)), *memory.values())
            if number is not None:
                output, width = self._sampler.outputs[number], len(box[-1]) if box else 1
                positions = np.ravel_multi_index(np.ix_(*box), self._outputs[number].shape) if box else np.zeros(1, int)
                values = memory[output].numpy().reshape(*map(len, needed[output]), -1)
                inside = tuple(
                    slice(x.start - y.start, x.stop - y.start) for x, y in zip(box, needed[output], strict=True)
                )
                found[number].append(Values(_widest(values[inside]).reshape(-1, width), positions.reshape(-1, width)))
        return [
            Values(*(np.concatenate([vars(each)[name] for each in boxes]) for name in ("values", "positions")))
            for boxes in found
        ]

    def _compile(self, sampled: bool, precision: Precision, portable: bool) -> Any:
        function = self._function
        if any(numpy_type(each.dtype).kind in "iu" for each in self._inputs):
            function = with_range_checks(function, max(each.size for each in (*self._inputs, *self._outputs)), portable)
        if precision == "rounded":
            function = _with_roundings(function, len(self._inputs))
        if sampled:
            function = regions.restricted(function, len(self._inputs))
        text = re.sub(
            r'("dtype":\s*")(\w+)',
            lambda found: found[1] + _WIDER[precision].get(found[2], found[2]),
            tvm.ir.save_json(function),
        )
        # Higher levels run these plain loops no faster, and can take many seconds over short ones that they unroll.
        return tvm.tirx.build(with_exact_widening(tvm.ir.load_json(text)), {"kind": "llvm", "opt-level": 1})["main"]


evaluator = functools.lru_cache(maxsize=8)(Evaluator)


def _with_roundings(function: Any, input_count: int) -> Any:
    """Round what is cast to a half, or read from another stage as one, in a way that outlives a change of type."""
    inputs = {*list(function.params)[:input_count]}

    def rounded(value: Any, dtype: str) -> Any:
        dropped = round(math.log2(TYPES[dtype].epsilon)) + 23
        half, kept = tirx.const(1 << dropped - 1, "uint32"), tirx.const(2**32 - (1 << dropped), "uint32")
        nearest = tirx.reinterpret("float32", (tirx.reinterpret("uint32", tirx.Cast("float32", value)) + half) & kept)
        if TYPES[dtype].overflows_early:
            held = tirx.Var("held", "float32")
            nearest = tirx.Let(held, nearest, tirx.Select(tirx.abs(held) > 65504.0, held * math.inf, held))
        return tirx.Cast(dtype, nearest)

    def store(node: Any) -> Any:
        def load(each: Any) -> Any:
            stored = str(each.ty.dtype) in HALVES and each.source not in inputs | {node.buffer}
            return rounded(each, str(each.ty.dtype)) if stored else each

        cast = tirx.Cast, lambda each: rounded(each.value, dtype) if (dtype := str(each.ty.dtype)) in HALVES else each
        value = tvm_ffi.structural_map(node.value, [cast, (tvm.ir.TensorLoad, load)])
        return tirx.BufferStore(node.buffer, value, node.indices)

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.BufferStore, store)]))


def _ends(dtype: np.dtype) -> tuple[float, float]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-3e4 * (dtype.kind != "b"), 2e4)


def _widest(array: np.ndarray) -> np.ndarray:
    """float64 would lose the low bits of a 64-bit integer."""
    return array if array.dtype.kind in "iu" and array.itemsize == 8 else array.astype(np.float64, copy=False)
