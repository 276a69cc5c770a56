"""What every operator has: fields with one text form, operands, a definition and a reference."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tilescout.errors import WorkloadError, suggest
from tilescout.ir.dtypes import TYPES, is_float, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, Size, Symbol, evaluate, highest, lowest, symbol, symbols_of
from tilescout.ops.fields import MOST_ELEMENTS, TypeName, spell, workload_class

if TYPE_CHECKING:
    from tilescout.backends import Target


def rounding_tolerance(expected: np.ndarray, dtype: str, growth: float = 1.0) -> np.ndarray | float:
    """For a few steps in float32, on values of about the results' size, that are then rounded to `dtype`."""
    if not is_float(dtype) or not expected.size:
        return 0.0
    size, smallest = np.abs(expected), 2.0**-24 if dtype == "float16" else 0.0
    return TYPES[dtype].epsilon * size + 1e-5 * growth * (size + size.mean()) + smallest


@workload_class
class Workload(ABC):
    """An operator with all its sizes and options. `str()` gives the text that `tilescout.workload` reads."""

    op: ClassVar[str]
    # A form that it shares with other operators. The families of that form take it too.
    form: ClassVar[str | None] = None
    # Memory bounds it and its default schedule is good, so a model builds it untuned, in one library with the like.
    light: ClassVar[bool] = False
    # Fields that steer the search, and are no part of the workload's identity in a log.
    hints: ClassVar[tuple[str, ...]] = ()
    # The operator's own fields that its text gives after those that it shares.
    trailing: ClassVar[tuple[str, ...]] = ()
    # The fields that may be a range. The first that is one decides which schedule a call takes, and its sizes up to
    # the number here share one.
    ranged: ClassVar[Mapping[str, int]] = {}
    most_elements: ClassVar[int] = MOST_ELEMENTS

    dtype: TypeName
    out_dtype: TypeName

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is not dataclasses.MISSING:
                self._set(field.name, field.default)
                continue
            try:
                self._set(field.name, field.metadata["read"](value) if field.metadata else value)
            except ValueError as problem:
                raise WorkloadError(f"{self.op}: {field.name}={str(value)[:40]} {problem}") from None
        for name, value in self._implied().items():
            if getattr(self, name) is None:
                self._set(name, value)
        self._validate()
        for operand in (*self.inputs, *self.outputs):
            if highest(operand.size) > self.most_elements:
                size, gibibytes = highest(operand.size), highest(operand.bytes) / 2**30
                raise WorkloadError(
                    f"{self.op}: {operand.name} would have {size:,} elements, {gibibytes:,.1f} GiB "
                    f"of memory, which is too large: the limit is {self.most_elements:,} elements. Split the workload."
                )

    @classmethod
    def create(cls, fields: dict[str, Any]) -> Self:
        """Like the constructor, with messages for unknown and missing fields."""
        known = cls._fields_in_order()
        names = [field.name for field in known]
        for name in fields:
            if name not in names:
                raise WorkloadError(f"{cls.op} has no field {name[:40]}. {suggest(name, names)}")
        if missing := [each.name for each in known if each.default is dataclasses.MISSING and each.name not in fields]:
            raise WorkloadError(f"{cls.op} needs a value for {', '.join(missing)}, as in {missing[0]}=64.")
        return cls(**fields)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        implied = self._implied()
        return {
            field.name: getattr(self, field.name)
            for field in self._fields_in_order()
            if getattr(self, field.name) != implied.get(field.name, field.default)
        }

    def replace(self, **changes: Any) -> Self:
        return self.create(self.fields | changes)

    def on(self, target: "Target") -> Self:
        """With any field that it leaves to the machine, as a collective does its number of chips."""
        return self

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that are given at each call, in the order in which a program takes them."""
        return symbols_of(self)

    def at(self, sizes: Mapping[str, Extent]) -> Self:
        """With these values, or narrower ranges, for its symbols."""
        return evaluate(self, sizes)

    @cached_property
    def largest(self) -> Self:
        """At the top of every range."""
        return self.at({each.name: each.highest for each in self.symbols}) if self.symbols else self

    def sample_at(self, name: str, size: int) -> Self:
        """A typical call in which one symbol has this value. The others are in the middle of their ranges."""
        return self.at({each.name: (each.lowest + each.highest) // 2 for each in self.symbols} | {name: size})

    @property
    def rows_in_a_step(self) -> int:
        """The rows of the result that each step along its range adds."""
        return 1

    def with_own_symbols(self) -> tuple[Self, dict[str, Extent]]:
        """The same with a symbol named after each ranged field, and what each of its symbols stands for."""
        given = {name: getattr(self, name) for name in self.ranged if isinstance(getattr(self, name), Size)}
        if not given:
            return self, {each.name: symbol(each.name, each.lowest, each.highest) for each in self.symbols}
        own = {name: symbol(name, max(lowest(size), 1), highest(size)) for name, size in given.items()}
        return self.replace(**own), {name: size for name, size in given.items() if isinstance(own[name], Size)}

    def require_fixed(self, purpose: str) -> None:
        if self.symbols:
            raise WorkloadError(f"{purpose} takes one size, and {self} has a range. Give a size in it: {self.largest}")

    @cached_property
    def key(self) -> str:
        """The workload's identity in a log."""
        return self._text({name: value for name, value in self.fields.items() if name not in self.hints})

    def __str__(self) -> str:
        return self._text(self.fields)

    def __repr__(self) -> str:
        return f"workload({str(self)!r})"

    @property
    def label(self) -> str:
        """What a model's list of layers calls it."""
        return self.op

    @property
    def has_coded_weights(self) -> bool:
        """Whether its weights are integer codes with scales, which only some families and peers can read."""
        return False

    @property
    def principal(self) -> "Workload":
        """The operator that most of its time goes to, which for all but a user's function is itself."""
        return self

    @property
    @abstractmethod
    def inputs(self) -> tuple[Operand, ...]: ...

    @property
    @abstractmethod
    def output(self) -> Operand: ...

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.output,)

    @property
    @abstractmethod
    def flops(self) -> int:
        """Useful arithmetic, with a multiply-add counted as two."""

    @cached_property
    def bytes(self) -> int:
        """The least memory traffic: every operand once."""
        return sum(operand.bytes for operand in (*self.inputs, *self.outputs))

    def definition(self) -> Any:
        """The unscheduled TensorIR function, whose parameters are the inputs and then the output."""
        from tvm import te

        self.require_fixed("A definition")
        tensors = {operand.name: te.placeholder(operand.shape, operand.dtype, operand.name) for operand in self.inputs}
        return te.create_prim_func([*tensors.values(), self._compute(tensors)])

    @abstractmethod
    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """The result by NumPy: exact for integers, else in float64 and not rounded to the output's type."""

    @abstractmethod
    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        """How far each element may be from the reference on `sample_inputs`."""

    def sample_inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        self.require_fixed("Sampling inputs")
        generator = np.random.default_rng(seed)
        return {operand.name: self._sample(operand, generator) for operand in self.inputs}

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        """Magnitudes from 1/2 to 1, so that a dropped product is never small enough to hide."""
        dtype = numpy_type(operand.dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype if dtype.itemsize == 1 else np.int16)
            return generator.integers(limits.min, limits.max, operand.shape, dtype, endpoint=True)
        # The sign and the mantissa are random bits, under the exponent of 1/2.
        bits = generator.integers(0, 2**32, operand.shape, np.uint32)
        bits &= 0x807FFFFF
        bits |= 0x3F000000
        return bits.view(np.float32).astype(dtype, copy=False)

    @abstractmethod
    def _compute(self, tensors: dict[str, Any]) -> Any:
        """The output as a tensor expression over the inputs."""

    def _validate(self) -> None:  # noqa: B027
        """Refuse fields that contradict each other."""

    def _implied(self) -> dict[str, Any]:
        """The defaults that depend on other fields."""
        return {"out_dtype": self.dtype}

    def _require(self, condition: object, problem: str) -> None:
        if not condition:
            raise WorkloadError(f"{self.op}: {problem}")

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @classmethod
    @cache
    def _fields_in_order(cls) -> list[dataclasses.Field[Any]]:
        """The operator's own fields, then those that it shares. Logs match on this order: add, but never reorder."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        names = (name for owner in cls.__mro__ for name in inspect.get_annotations(owner) if name in fields)
        return [fields[name] for name in sorted(dict.fromkeys(names), key=lambda name: name in cls.trailing)]

    def _text(self, fields: dict[str, Any]) -> str:
        return f"{self.op}:" + ",".join(f"{name}={spell(value)}" for name, value in fields.items())
