"""What every kind of machine tells the rest of the toolkit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from tilescout.errors import TargetError


class Target(ABC):
    """A machine as data. Subclasses are frozen dataclasses, and travel to workers by pickle."""

    # Its backend's name in the registry.
    kind: ClassVar[str]
    # Whether its times come from a model instead of a clock.
    modelled: ClassVar[bool] = False

    # The text that `resolve` reads back as this target.
    name: str
    threads: int
    chips: int = 1

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """`kind`, `device`, `features` and `threads`, as JSON. A record is tuned for a target only if all match."""

    @property
    @abstractmethod
    def runnable(self) -> bool:
        """False for a target that this machine can only compile for."""

    @abstractmethod
    def tvm_target(self) -> Any: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The parameters that schedules are built from, as JSON."""

    def changed(self, edits: Mapping[str, Any]) -> "Target":
        """The machine whose description differs in these keys."""
        raise TargetError(f"{self.name} has no description to change. Only an NPU has, such as npu:wormhole.")

    def __str__(self) -> str:
        return self.name
