"""What `torch.compile(..., options=...)` takes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from tilescout.deploy.host import allowed_cpus
from tilescout.errors import ModelError, suggest
from tilescout.logs.store import Folder


@dataclass(frozen=True)
class Options:
    logs: Folder = None
    threads: int | None = None
    require: str | None = None
    seconds: float | None = None
    trials: int | None = None
    winograd: bool = True
    check: bool = True
    fallback: bool = True

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        names = [each.name for each in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                raise ModelError(f"The tilescout backend has no option {name!r}. {suggest(name, names)}")
        return cls(**given)

    @property
    def thread_count(self) -> int:
        return min(torch.get_num_threads(), allowed_cpus()) if self.threads is None else self.threads
