"""Pieces of the TE definitions of operators that index their operands by flat offsets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from tilescout.ir.dtypes import working_type
from tilescout.ir.emitter import DefinitionEmitter
from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS

EMITTER = DefinitionEmitter()


def element(tensor: Any, offset: Any) -> Any:
    """In its working type."""
    value = tensor(*unflatten(offset, list(map(int, tensor.shape))))
    return value.astype(working_type(EMITTER.type_of(value)))


def reduced(kind: str, term: Any, axis: Any, where: Any = None) -> Any:
    reducer = REDUCERS[kind]
    identity = tirx.const(reducer.identity(dtype := EMITTER.type_of(term)), dtype)
    combine = te.comm_reducer(lambda total, each: reducer.combine(EMITTER, total, each), lambda _: identity, kind)
    return combine(term if where is None else tirx.if_then_else(where, term, identity), axis=axis)


def output(operand: Operand, shape: Sequence[int], value: Callable[..., Any]) -> Any:
    """The stage that writes an operand. `value` takes a position in `shape`, which has as many elements."""

    def stored(*index: Any) -> Any:
        offset = sum(each * math.prod(operand.shape[axis + 1 :]) for axis, each in enumerate(index))
        position = index if tuple(shape) == operand.shape else unflatten(offset, shape)
        return value(*position).astype(operand.dtype)

    return te.compute(operand.shape, stored, operand.name)


def unflatten(offset: Any, shape: Sequence[int]) -> list[Any]:
    steps = [offset // max(1, math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return [each % max(1, shape[axis]) if axis else each for axis, each in enumerate(steps)]
