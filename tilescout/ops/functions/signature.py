"""What a user gives as a definition, as a PrimFunc with named inputs and outputs."""

import dataclasses
from collections.abc import Collection
from typing import Any

from tilescout.errors import WorkloadError
from tilescout.ir.operand import Operand

_FORMS = "a PrimFunc, an IRModule of one, or a list of TE tensors"


def is_definition(value: Any) -> bool:
    import tvm
    from tvm import te

    listed = isinstance(value, list | tuple) and any(isinstance(each, te.Tensor) for each in value)
    return listed or isinstance(value, tvm.IRModule | tvm.tirx.PrimFunc)


def outputs_last(function: Any) -> tuple[Any, int]:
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


def as_prim_func(value: Any) -> Any:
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


def operands_of(function: Any, constants: Collection[str] = (), output_count: int = 1) -> tuple[Operand, ...]:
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
