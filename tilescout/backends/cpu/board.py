"""A CPU that is not this machine's, written `cpu:INSTRUCTIONS@HOST`. Its records are tuned for it alone."""

import dataclasses

from tilescout.backends.cpu import target
from tilescout.backends.cpu.target import Cpu
from tilescout.errors import TargetError

# A board's caches are not asked for, so that its programs can be rebuilt without it. These fit nearly any.
_CACHES = (32 << 10, 512 << 10, 2 << 20)


@dataclasses.dataclass(frozen=True)
class Board(Cpu):
    @property
    def runnable(self) -> bool:
        return False


def resolve(variant: str, threads: int | None) -> Board:
    instructions, _, host = variant.partition("@")
    if not instructions or not host:
        raise TargetError(f"cpu:{variant} needs both instructions and a host, as in cpu:neon@board.")
    plain = target.resolve(instructions, threads)
    return Board(f"{plain.name}@{host}", f"board {host}", plain.instructions, *_CACHES, plain.threads, plain.extensions)
