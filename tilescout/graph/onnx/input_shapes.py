"""The shapes of a model's inputs, from what the file declares and what the user gives."""

import ast
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilescout.errors import ModelError, suggest
from tilescout.graph.onnx.reader import OnnxFile, Shapes
from tilescout.graph.tensor import Shape, is_ranged
from tilescout.ir.sizes import Extent, Size, highest, lowest, symbol
from tilescout.ops.fields import MOST_ELEMENTS

# The lowest size and the highest, which are equal for a fixed one.
_Range = tuple[int, int]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_LONGEST_FORMULA = 200


def input_shapes(file: OnnxFile, given: Shapes | None, trusts_formulas: bool = True) -> dict[str, Shape]:
    """One input's shape also sets the named dimensions that it shares with the others.

    A dimension whose name is a formula of others needs no size. Without `trusts_formulas` it is a range of its own.
    """
    declared = file.declared_shapes()
    names = dict.fromkeys(size for shape in declared.values() for size in shape or () if isinstance(size, str))
    sizes: dict[str, Extent] = {}
    shapes: dict[str, Shape] = {}
    for name, value in (given or {}).items():
        ranges = _ranges(name, value)
        if name in declared:
            shapes[name] = _bind(name, declared[name], ranges, sizes)
        elif name in names:
            if len(ranges) != 1:
                raise ModelError(f'The dimension {name} takes one size, or a range as text, such as "1..512".')
            _bind(name, [name], ranges, sizes)
        else:
            raise ModelError(
                f"{file.name} has no input or dimension named {name}. {suggest(name, [*declared, *names])}"
            )
    for name, size in [(name, _formula(name, sizes)) for name in names if name not in sizes]:
        if isinstance(size, Size) and not trusts_formulas:
            sizes[name] = symbol(name, 0, min(sum(map(highest, sizes.values())), MOST_ELEMENTS))
        elif size is not None and lowest(size) >= 0:
            sizes[name] = size
    problems, ranged = [], is_ranged(sizes.values())
    for name, dimensions in declared.items():
        if name not in shapes:
            found: list[Any] = [sizes.get(size, size) for size in dimensions or ()]
            if dimensions is None or not all(isinstance(size, int | Size) for size in found):
                problems.append(_missing(name, None if dimensions is None else found, ranged))
            shapes[name] = tuple(found)
    if problems:
        lines = "".join(f"\n  {each}" for each in problems)
        raise ModelError(f"{file.name} needs fixed shapes, or a range such as 1..512 for a size that varies.{lines}")
    return {name: shapes[name] for name in declared}


def _ranges(name: str, value: Any) -> list[_Range]:
    parts = re.split("[xX,\N{MULTIPLICATION SIGN}]", value.strip("()[], ")) if isinstance(value, str) else value
    ranges = []
    for part in parts if isinstance(parts, Iterable) else [parts]:
        match = re.fullmatch(r"([0-9]{1,10})(?:\s*\.\.\s*([0-9]{1,10}))?", str(part).strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MOST_ELEMENTS:
            raise ModelError(
                f"The shape of {name} must be whole numbers, as in 1x128, or rising ranges, as in 1..512, "
                f"not {str(value)[:80]!r}."
            )
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def _bind(name: str, dimensions: list[Any] | None, ranges: list[_Range], sizes: dict[str, Extent]) -> Shape:
    declared = [None] * len(ranges) if dimensions is None else dimensions
    shape = []
    for axis, (dimension, ends) in enumerate(zip(declared, ranges, strict=False)):
        shape.append(size := symbol(dimension if isinstance(dimension, str) else f"{name}[{axis}]", *ends))
        if isinstance(dimension, str) and (first := sizes.setdefault(dimension, size)) != size:
            both = _spell_range((lowest(first), highest(first))), _spell_range(ends)
            raise ModelError(f"The dimension {dimension} is given as both {' and '.join(both)}.")
    fixed = (isinstance(each, int) and each != size for each, size in zip(declared, shape, strict=False))
    if len(declared) != len(ranges) or any(fixed):
        wanted = _spell(list(map(_spell_range, ranges)))
        raise ModelError(f"{name} has the shape {_spell(declared)} in the model, which {wanted} does not fit.")
    return tuple(shape)


def _formula(text: str, sizes: Mapping[str, Extent]) -> Extent | None:
    """The size that a name such as "past + length" stands for, if it is such a name."""

    def value(node: ast.AST) -> Extent:
        match node:
            case ast.Name(id=name):
                return sizes[name]
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](value(left), value(right))
        raise KeyError

    try:
        return value(ast.parse(text.strip(), mode="eval").body) if len(text) <= _LONGEST_FORMULA else None
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None


def _missing(name: str, dimensions: list[Any] | None, ranged: bool) -> str:
    """Where other dimensions have ranges, this one most likely needs one too."""
    if dimensions is None:
        return f'{name} has no shape: give --shape {name}=1x3, or shapes={{"{name}": (1, 3)}}, with your sizes.'
    example = tuple(size if isinstance(size, int) else 1 for size in dimensions)
    whole = f'--shape {name}={"x".join(map(str, example))}, or shapes={{"{name}": {example}}}'
    unknown = [size or "?" for size in dimensions if not isinstance(size, int | Size)]
    if ranged and "?" not in unknown:
        options = " ".join(f"--shape {size}=1..512" for size in unknown)
        return f"{name} is {_spell(dimensions)}, with no size for {', '.join(unknown)}: give {options}, say."
    by_name = "" if "?" in unknown else " ".join(f"--shape {size}=1" for size in unknown) + ", or "
    return f"{name} is {_spell(dimensions)}, with no size for {', '.join(unknown)}: give {by_name}{whole}."


def _spell(dimensions: Sequence[Any]) -> str:
    return "(" + ", ".join("?" if size is None else str(size) for size in dimensions) + ")"


def _spell_range(ends: _Range) -> str:
    return "..".join(map(str, dict.fromkeys(ends)))
