"""Attention's score and mask, as expressions of the scaled product, of positions and of further operands."""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.ir.dtypes import is_integer, numpy_type
from tilescout.ir.expression import Apply, Constant, Expression, Load, evaluate, replace
from tilescout.ir.operand import Operand

PRODUCT = Load("product", "float32")
POSITIONS = SEQUENCE, HEAD, QUERY, KEY = tuple(Load(name, "int32") for name in ("sequence", "head", "query", "key"))
# The number of keys in the sequence.
LENGTH = Load("length", "int32")
# A sum of positions: the factor of each, and under None the constant.
Affine = dict[Load | None, int]


@dataclass(frozen=True)
class Lookup:
    """What a score or a mask loads under `name`: an element of a flat operand. An offset outside it is clamped."""

    name: str
    operand: Operand
    offset: Expression

    @property
    def load(self) -> Load:
        return Load(self.name, self.operand.dtype)


@dataclass(frozen=True)
class Scoring:
    # In float32. Minus infinity hides a key.
    score: Expression = PRODUCT
    # True to attend. It reads positions only, so the blocks that it hides or shows whole are known beforehand.
    mask: Expression | None = None
    lookups: tuple[Lookup, ...] = ()
    # Whether a query that sees no key gives 0 / 0, as a plain softmax does, and not zeros.
    unguarded: bool = False
    # Likewise true to attend, but it reads operands, so only a kernel can tell which blocks it hides.
    loaded_mask: Expression | None = None

    def __str__(self) -> str:
        parts = (self.score, self.mask, self.loaded_mask, *(each.offset for each in self.lookups))
        described = [[_describe(node, part.nodes) for node in part.nodes] if part else None for part in parts]
        operands = [(each.name, each.operand) for each in self.lookups]
        return hashlib.sha256(repr((described, operands, self.unguarded)).encode()).hexdigest()[:12]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(each.operand for each in self.lookups))

    @cached_property
    def named(self) -> dict[str, Lookup]:
        return {each.name: each for each in self.lookups}

    @cached_property
    def segment_ids(self) -> set[Operand]:
        """The integer operands that the mask compares for equality between a query and a key, as it does documents'."""
        sides = (operands_of(each, "equal") for each in (self.loaded_mask.nodes if self.loaded_mask else ()))
        loaded = [
            [self.named[side.name] for side in pair if isinstance(side, Load) and side.name in self.named]
            for pair in sides
        ]
        return {each.operand for pair in loaded if len(pair) == 2 for each in pair if is_integer(each.operand.dtype)}

    def positions(self, *expressions: Expression | None) -> set[Load]:
        """Those on which any of the expressions depends."""
        loads = {load for each in expressions if each for load in each.loads}
        offsets = [self.named[each.name].offset for each in loads if each.name in self.named]
        return loads & set(POSITIONS) | (self.positions(*offsets) if offsets else set())

    def moved(self, origin: Mapping[Load, int]) -> "Scoring":
        """For the part of a workload that starts at these positions."""

        def move(expression: Expression) -> Expression:
            return replace(expression, {position: position + start for position, start in origin.items()})

        lookups = tuple(dataclasses.replace(each, offset=move(each.offset)) for each in self.lookups)
        mask, loaded_mask = (each and move(each) for each in (self.mask, self.loaded_mask))
        return Scoring(move(self.score), mask, lookups, self.unguarded, loaded_mask)

    def evaluate(self, expression: Expression, arrays: Mapping[str, Any]) -> np.ndarray:
        """`arrays` has the operands, and the product and the positions in shapes that broadcast."""
        loaded = {
            each.name: np.take(arrays[each.operand.name], self.evaluate(each.offset, arrays), mode="clip")
            for each in self.lookups
            if each.load in expression.loads
        }
        return evaluate(expression, {**arrays, **loaded}, exact=True)


def _describe(node: Expression, nodes: tuple[Expression, ...]) -> object:
    return (node.op, node.dtype, *map(nodes.index, node.operands)) if isinstance(node, Apply) else node


def operands_of(node: Expression, *names: str) -> tuple[Expression, ...]:
    """Nothing, unless it applies one of these operations."""
    return node.operands if isinstance(node, Apply) and node.op in names else ()


def conjunction(conditions: Iterable[Expression | None]) -> Expression | None:
    present = [each for each in conditions if each is not None]
    return functools.reduce(operator.and_, present) if present else None


def split_factor(node: Expression) -> tuple[Expression, float]:
    """What is left of a float without its constant factors, and their product."""
    match node:
        case Apply("multiply", (rest, Constant(factor))) | Apply("multiply", (Constant(factor), rest)):
            pass
        case Apply("divide", (rest, Constant(divisor))) if divisor:
            factor = 1 / divisor
        case _:
            return node, 1.0
    rest, inner = split_factor(rest)
    return rest, factor * inner


@functools.lru_cache(maxsize=1024)
def affine(node: Expression) -> Affine | None:
    """A signed integer as a sum of positions, if it is one."""
    if node.dtype not in ("int32", "int64"):
        return None
    match node:
        case Constant(value):
            return {None: value}
        case Load() if node in (*POSITIONS, LENGTH):
            return {node: 1}
        case Apply("cast", (inner,)):
            return affine(inner)
        case Apply("add" | "subtract" | "multiply" as op, (left, right)):
            first, second = affine(left), affine(right)
            return _combined(op, first, second) if first and second else None
    return None


def _combined(op: str, first: Affine, second: Affine) -> Affine | None:
    if op != "multiply":
        sign = 1 if op == "add" else -1
        return {term: first.get(term, 0) + sign * second.get(term, 0) for term in first | second}
    first, second = (second, first) if set(first) == {None} else (first, second)
    return {term: factor * second[None] for term, factor in first.items()} if set(second) == {None} else None


def positions_at(*values: Any) -> dict[str, np.ndarray]:
    """For `evaluate`, from sequences, heads, queries, keys and the length."""
    return {
        each.name: np.asarray(value, numpy_type(each.dtype))
        for each, value in zip((*POSITIONS, LENGTH), values, strict=True)
    }
