"""Programs that run one after another on named memory, as a backend links them into one function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.ir.operand import Operand


@dataclass(frozen=True, eq=False)
class Step:
    """A call of `entry`, which is "main" or "prepare_NAME", in a program's module."""

    module: Any
    entry: str
    # The memory that is passed for each of the entry's parameters, by the parameter's name.
    reads: Mapping[str, Operand]
    writes: Mapping[str, Operand]

    @property
    def arguments(self) -> dict[str, Operand]:
        return {**self.reads, **self.writes}


@dataclass(frozen=True)
class Routine:
    """A function of a linked module."""

    parameters: tuple[Operand, ...]
    steps: tuple[Step, ...]

    @property
    def scratch(self) -> list[Operand]:
        """The memory that its steps pass between them."""
        used = {each.name: each for step in self.steps for each in step.arguments.values()}
        given = {each.name for each in self.parameters}
        return [each for name, each in used.items() if name not in given]


def routines(steps: Sequence[Step], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> dict[str, Routine]:
    """`main`, and `prepare_NAME` for each constant input that some steps do nothing but convert."""
    found, remaining, parameters = {}, list(steps), []
    for operand in inputs:
        chain = _conversions(operand, steps, outputs) if operand.constant else []
        form = next(iter(chain[-1].writes.values())) if chain else operand
        if chain:
            found[f"prepare_{operand.name}"] = Routine((operand, form), tuple(chain))
        remaining = [each for each in remaining if each not in chain]
        parameters.append(form)
    return {"main": Routine((*parameters, *outputs), tuple(remaining))} | found


def _conversions(operand: Operand, steps: Sequence[Step], outputs: Sequence[Operand]) -> list[Step]:
    """The chain of steps from an operand, each the only reader of its one input."""
    readers = [step for step in steps if any(each.name == operand.name for each in step.reads.values())]
    if len(readers) != 1 or len(readers[0].reads) != 1 or len(readers[0].writes) != 1:
        return []
    [result] = readers[0].writes.values()
    return (
        [] if any(each.name == result.name for each in outputs) else [*readers, *_conversions(result, steps, outputs)]
    )


def laid_out(module: Any, inputs: Sequence[Operand]) -> dict[str, Operand]:
    """The forms that a module's `prepare_` functions write."""
    functions = {name.name_hint: function for name, function in module.functions.items()}
    forms = {
        each.name: functions[name].params[1].ty for each in inputs if (name := f"prepare_{each.name}") in functions
    }
    return {
        name: Operand(name, tuple(map(int, form.shape)), str(form.dtype.dtype), True) for name, form in forms.items()
    }
