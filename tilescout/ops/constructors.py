"""A function for each operator. Its signature and its help come from the operator's fields."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast, get_args, get_origin

from tilescout.ops import Attention, Conv2d, Conv2dTranspose, Matmul, Workload
from tilescout.ops.fields import Converted
from tilescout.ops.normalisations import LayerNorm, RmsNorm, Softmax

Fields = ParamSpec("Fields")
Operator = TypeVar("Operator", bound=Workload)


def _constructor(operator: Callable[Fields, Operator]) -> Callable[Fields, Operator]:
    cls = cast(type[Operator], operator)
    fields = cls._fields_in_order()

    def construct(*positional: Fields.args, **values: Fields.kwargs) -> Operator:
        if positional:
            raise TypeError(f"{cls.op}() takes its fields as keywords only.")
        return cls.create(values)

    arguments = "".join(f"{each.name}\n    {each.metadata['doc']}\n" for each in fields)
    construct.__doc__ = f"{inspect.getdoc(cls)}\n\nParameters\n----------\n{arguments}"
    # Under its own name, so that it pickles.
    construct.__name__ = construct.__qualname__ = cls.op
    vars(construct)["__signature__"] = inspect.Signature(list(map(_parameter, fields)), return_annotation=cls)
    return construct


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    given = get_args(field.type)[0] if get_origin(field.type) is Converted else field.type
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=given)


matmul = _constructor(Matmul)
conv2d = _constructor(Conv2d)
conv2d_transpose = _constructor(Conv2dTranspose)
attention = _constructor(Attention)
rms_norm = _constructor(RmsNorm)
layer_norm = _constructor(LayerNorm)
softmax = _constructor(Softmax)
