"""What a form finds in a definition, and what recognition gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from tilescout.ops.recognise.stages import Buffer, Definition, Stage
from tilescout.ops.workload import Workload


class Factors(Enum):
    """What a product may be given, from the best for a target that takes it to the last resort."""

    AS_WRITTEN = auto()
    # Codes are decoded in a part of their own.
    DECODED = auto()
    # Float32 is also cut into bfloat16 pieces.
    PIECES = auto()


@dataclass(frozen=True)
class Part:
    """One kernel's share of a definition."""

    # None if the stages fit no form.
    workload: Workload | None
    # The same dense memory as each of the workload's inputs, and as each of its outputs. An input may come twice.
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    # The names of the definition's stages that it covers. An elementwise stage may be in several parts.
    stages: tuple[str, ...] = ()
    # Without a workload: why, and those stages alone as a PrimFunc over `buffers`.
    reason: str = ""
    function: Any = field(default=None, compare=False, repr=False)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.reads, *self.writes)


@dataclass(frozen=True)
class Match:
    """A workload that computes a stage, together with the reductions before it that it does not read from memory."""

    workload: Workload
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    # New stages, which are recognised in their turn: `Stage.storing` for an operand that is no buffer as it stands,
    # and, if the workload writes a new buffer in another layout, a stage that fills the asked one from it.
    stages: tuple[Stage, ...] = ()


# Takes an inlined stage, and gives a match that computes its output, or raises `Declined`. Stages are offered from the
# last to the first, so the longest epilogue wins. A match is dropped if anything else needs a reduction inside it.
Form = Callable[[Stage, Definition], Match]
