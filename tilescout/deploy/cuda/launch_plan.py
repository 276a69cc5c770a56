"""The launch plan: the launches of one call of a CUDA kernel, stored as JSON beside the machine code."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.ir import sizes
from tilescout.ir.sizes import Extent

# nvcc gives one fat binary. NVRTC gives a cubin and then PTX, which are tried in turn.
IMAGE_SEPARATOR = b"\0tilescout: next image\0"


@dataclass(frozen=True)
class TensorMap:
    """A view of global memory for TMA (a CUtensorMap). Axes are listed innermost first, as CUDA does."""

    # An operand or a workspace.
    memory: str
    dtype: str
    shape: tuple[int, ...]
    # In bytes, for every axis but the innermost. Each is a multiple of 16.
    strides: tuple[int, ...]
    # The elements of one copy along each axis. For im2col, the channels and then the pixels.
    box: tuple[int, ...]
    # The width in bytes of the shared layout's swizzle: 0, 32, 64 or 128.
    swizzle: int = 0
    # The step along each axis in elements, if not 1.
    steps: tuple[int, ...] = ()
    l2_promotion: int = 128
    # Bytes from the start of `memory`.
    offset: int = 0
    # Giving the corners of the pixels' bounding box makes it an im2col map.
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()


@dataclass(frozen=True)
class Launch:
    kernel: str
    # With sizes at call time, a launch of no blocks is left out. That is how a call takes one schedule of several.
    grid: tuple[Extent, ...]
    block: tuple[int, ...]
    # The name of an operand or a workspace stands for its address. A size is passed as an int32.
    arguments: tuple[str | TensorMap | Extent, ...]
    shared_bytes: int = 0
    cluster: tuple[int, ...] = (1, 1, 1)
    # Programmatic dependent launch: it may start early, and waits for the previous launch with griddepcontrol.wait.
    overlaps: bool = False


@dataclass(frozen=True)
class LaunchPlan:
    """`stages` has the launches of "main", and of "prepare_NAME", which fills the memory "NAME_prepared" from NAME."""

    stages: dict[str, tuple[Launch, ...]]
    # Sizes in bytes. A workspace starts as zeros, and keeps its contents from one call on a stream to the next.
    workspaces: dict[str, int] = field(default_factory=dict)
    # The shape and the type of each operand that is laid out ahead.
    prepared: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)

    def launches(self, stage: str, values: Mapping[str, int]) -> list[Launch]:
        """Those of a call at these sizes."""
        return [sizes.evaluate(each, values) for each in self.stages[stage] if sizes.evaluate(each.grid[0], values)]

    def to_text(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"), default=sizes.to_json)

    @classmethod
    def from_text(cls, text: str | bytes) -> Self:
        data = json.loads(text, object_hook=sizes.from_json)
        stages = {name: tuple(map(_launch, launches)) for name, launches in data["stages"].items()}
        prepared = {name: (tuple(shape), dtype) for name, (shape, dtype) in data["prepared"].items()}
        return cls(stages, data["workspaces"], prepared)


def memory_of(argument: Any) -> str | None:
    """The operand or the workspace that a launch's argument points into."""
    return argument.memory if isinstance(argument, TensorMap) else argument if isinstance(argument, str) else None


def renamed(launch: Launch, kernel: str, names: Mapping[str, str]) -> Launch:
    """With another kernel, and with other names for some of its memories."""

    def argument(each: Any) -> Any:
        if isinstance(each, TensorMap):
            return dataclasses.replace(each, memory=argument(each.memory))
        return names.get(each, each)

    return dataclasses.replace(launch, kernel=kernel, arguments=tuple(map(argument, launch.arguments)))


def pack(plan: LaunchPlan, image: bytes) -> bytes:
    """An artifact's library: the plan, then the code, which is empty if there was no compiler to make it."""
    return plan.to_text().encode() + b"\n" + image


def unpack(library: bytes) -> tuple[LaunchPlan, bytes]:
    text, _, image = library.partition(b"\n")
    return LaunchPlan.from_text(text), image


def _launch(data: dict[str, Any]) -> Launch:
    arguments = [TensorMap(**_frozen(each)) if isinstance(each, dict) else each for each in data["arguments"]]
    return Launch(**_frozen(data | {"arguments": arguments}))


def _frozen(data: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
