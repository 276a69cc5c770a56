"""Programs that run one after another on named memory, as a backend links them into one function."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.ir.operand import Operand

# Each form in a bundle starts on a cache line.
_LINE_BYTES, _LINE_WORDS = 64, 16
_MOST_WORDS = 2**31 - 1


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
class Bundle:
    """Several forms of one constant, end to end, since a kernel takes one array for each input."""

    name: str
    forms: tuple[Operand, ...]

    @property
    def starts(self) -> list[int]:
        """In words, and then the end."""
        sizes = (-(-each.bytes // _LINE_BYTES) * _LINE_WORDS for each in self.forms)
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def memory(self) -> Operand:
        return Operand(self.name, (self.starts[-1],), "int32", True)


@dataclass(frozen=True)
class Routine:
    """A function of a linked module."""

    parameters: tuple[Operand, ...]
    steps: tuple[Step, ...]
    # Of some of the parameters. A form that is a parameter too is copied into its bundle.
    bundles: tuple[Bundle, ...] = ()

    @property
    def scratch(self) -> list[Operand]:
        """The memory that its steps pass between them."""
        used = {each.name: each for step in self.steps for each in step.arguments.values()}
        given = {each.name for each in (*self.parameters, *(form for one in self.bundles for form in one.forms))}
        return [each for name, each in used.items() if name not in given]


def routines(
    steps: Sequence[Step], inputs: Sequence[Operand], outputs: Sequence[Operand], may_bundle: bool
) -> dict[str, Routine]:
    """`main`, and `prepare_NAME` for each constant input that some steps do nothing but convert."""
    found, remaining, parameters, bundles = {}, list(steps), [], list[Bundle]()
    for operand in inputs:
        ahead, forms = _conversions(operand, steps, outputs, may_bundle) if operand.constant else ([], [operand])
        bundle = Bundle(f"{operand.name} in its forms", tuple(forms))
        if len(forms) > 1 and bundle.memory.size > _MOST_WORDS:
            ahead, forms = _conversions(operand, steps, outputs, False)
        own = (bundle,) if len(forms) > 1 else ()
        parameters.append(bundle.memory if own else forms[0])
        if ahead:
            found[f"prepare_{operand.name}"] = Routine((operand, parameters[-1]), tuple(ahead), own)
        remaining, bundles = [each for each in remaining if each not in ahead], [*bundles, *own]
    return {"main": Routine((*parameters, *outputs), tuple(remaining), tuple(bundles))} | found


def _conversions(
    operand: Operand, steps: Sequence[Step], outputs: Sequence[Operand], may_branch: bool
) -> tuple[list[Step], list[Operand]]:
    """The steps that follow from this operand alone, and the forms of it that the other steps read."""
    readers = [step for step in steps if any(each.name == operand.name for each in step.reads.values())]
    ahead, forms = list[Step](), list[Operand]()
    for step in readers if may_branch or len(readers) == 1 else ():
        result, *others = step.writes.values()
        if len(step.reads) == 1 and not others and all(each.name != result.name for each in outputs):
            later, kept = _conversions(result, steps, outputs, may_branch)
            ahead, forms = [*ahead, step, *later], [*forms, *kept]
    return ahead, forms if readers and all(each in ahead for each in readers) else [operand, *forms]


def laid_out(module: Any, inputs: Sequence[Operand]) -> dict[str, Operand]:
    """The forms that a module's `prepare_` functions write."""
    functions = {name.name_hint: function for name, function in module.functions.items()}
    forms = {
        each.name: functions[name].params[1].ty for each in inputs if (name := f"prepare_{each.name}") in functions
    }
    return {
        name: Operand(name, tuple(map(int, form.shape)), str(form.dtype.dtype), True) for name, form in forms.items()
    }
