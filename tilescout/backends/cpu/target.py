"""CPUs: an instruction set, caches and a thread count."""

import functools
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout.backends.target import Target
from tilescout.deploy import host
from tilescout.errors import TargetError, suggest


@dataclass(frozen=True)
class InstructionSet:
    """Code is compiled for one of these levels and not for a model of CPU, so that its needs are known exactly."""

    name: str
    architecture: str
    # What the CPU must have, as Linux spells it.
    features: tuple[str, ...]
    llvm_cpu: str
    llvm_attributes: tuple[str, ...]
    # float32 values in a vector register.
    lanes: int
    registers: int


_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# From the most capable down, so that the first which a machine has is its best.
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512vnni", "x86_64", (*_V4, "avx512_vnni"), "x86-64-v4", ("+avx512vnni",), 16, 32),
        InstructionSet("avx512", "x86_64", _V4, "x86-64-v4", (), 16, 32),
        InstructionSet("avxvnni", "x86_64", (*_V3, "avx_vnni"), "x86-64-v3", ("+avxvnni",), 8, 16),
        InstructionSet("avx2", "x86_64", _V3, "x86-64-v3", (), 8, 16),
        InstructionSet("sse2", "x86_64", (), "x86-64", (), 4, 16),
        InstructionSet("neondot", "aarch64", ("asimddp",), "generic", ("+neon", "+dotprod"), 4, 32),
        InstructionSet("neon", "aarch64", (), "generic", ("+neon",), 4, 32),
    )
}


@dataclass(frozen=True)
class Extension:
    """A faster product that some CPUs of a level have. Code needs it only if it uses it."""

    name: str
    level: str
    dtypes: tuple[str, ...]
    # As Linux and LLVM spell it, and a pattern for LLVM's intrinsics.
    feature: str
    llvm_attribute: str
    intrinsics: str
    # The maker on whose CPUs it is known to be the faster. On others only a search chooses it.
    maker: str | None = None


EXTENSIONS = (
    # Intel's cores since Sapphire Rapids run it at no more than the rate of float32.
    Extension("bf16", "avx512vnni", ("bfloat16",), "avx512_bf16", "+avx512bf16", "dpbf16ps", "AMD"),
    Extension("bf16", "neondot", ("bfloat16",), "bf16", "+bf16", "bfmmla"),
    Extension("i8mm", "neondot", ("int8", "uint8"), "i8mm", "+i8mm", "smmla|ummla|usdot"),
)
# The features that LLVM spells otherwise.
_LLVM_NAMES = {"bmi1": "bmi", "abm": "lzcnt", "avx512_vnni": "avx512vnni", "avx_vnni": "avxvnni", "asimddp": "dotprod"}
# Bytes of L1, L2 and L3 for a machine that does not say: small enough to fit nearly any.
_ASSUMED_CACHES = (32 << 10, 512 << 10, 8 << 20)


@dataclass(frozen=True)
class Cpu(Target):
    kind = "cpu"

    name: str
    device: str
    instructions: InstructionSet
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    threads: int
    extensions: tuple[Extension, ...] = ()
    # Whether schedules multiply with them. Only the families of `schedules/cpu/extended.py` set it.
    extended: bool = False

    @property
    def lanes(self) -> int:
        return self.instructions.lanes

    @property
    def registers(self) -> int:
        return self.instructions.registers

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "device": self.device, "features": [self.instructions.name], "threads": self.threads}

    @property
    def runnable(self) -> bool:
        return _host_has(self.instructions) and all(each.feature in host.cpu_features() for each in self.extensions)

    def extension_for(self, dtype: str) -> Extension | None:
        return next((each for each in self.extensions if dtype in each.dtypes), None)

    def prefers_extension(self, dtype: str) -> bool:
        found = self.extension_for(dtype)
        return bool(found and found.maker and found.maker in self.device)

    def features_of(self, built: Any) -> tuple[str, ...]:
        """What a CPU must have to run a module that LLVM has built."""
        source = built.inspect_source("ll") if self.extensions else ""
        used = (each.feature for each in self.extensions if re.search(rf"@llvm\S*(?:{each.intrinsics})", source))
        return (*self.instructions.features, *used)

    def tvm_target(self) -> Any:
        from tvm.target import Target as TvmTarget

        instructions = self.instructions
        system = "apple-darwin" if sys.platform == "darwin" else "linux-gnu"
        return TvmTarget(
            {
                "kind": "llvm",
                "mtriple": f"{instructions.architecture}-{system}",
                "mcpu": instructions.llvm_cpu,
                "mattr": [*instructions.llvm_attributes, *(each.llvm_attribute for each in self.extensions)],
                "num-cores": self.threads,
            }
        )

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "instructions": self.instructions.name,
            "extensions": [each.name for each in self.extensions],
            "vector_bits": 32 * self.lanes,
            "vector_registers": self.registers,
            "l1_bytes": self.l1_bytes,
            "l2_bytes": self.l2_bytes,
            "l3_bytes": self.l3_bytes,
            "threads": self.threads,
        }


def names() -> list[str]:
    return ["cpu", *(f"cpu:{name}" for name in INSTRUCTION_SETS)]


def resolve(variant: str, threads: int | None) -> Cpu:
    level, *wanted = variant.lower().split("+")
    if not variant:
        instructions = next(filter(_host_has, INSTRUCTION_SETS.values()), None)
        if instructions is None:
            raise TargetError(f"This CPU is {host.architecture()}. tilescout generates code for x86_64 and aarch64.")
    elif (instructions := INSTRUCTION_SETS.get(level)) is None:
        raise TargetError(f"There is no target cpu:{variant}. {suggest(f'cpu:{variant}', names())}")
    offered = {each.name: each for each in EXTENSIONS if each.level == instructions.name}
    if unknown := [each for each in wanted if each not in offered]:
        raise TargetError(f"cpu:{level} has no extension {unknown[0][:40]!r}. It has {', '.join(offered) or 'none'}.")
    present = wanted if variant else [each.name for each in offered.values() if each.feature in host.cpu_features()]
    extensions = tuple(each for each in offered.values() if each.name in present)
    name = "+".join([f"cpu:{level}", *(each.name for each in extensions)]) if variant else "cpu"
    device, caches = (_host_name(), _host_caches()) if _host_has(instructions) else ("generic", _ASSUMED_CACHES)
    return Cpu(name, device, instructions, caches[0], caches[1], caches[2], host.thread_count(threads), extensions)


def name_for(tvm_target: Any) -> str:
    """The most capable level that an LLVM target has. One that names no CPU and no features is this machine."""
    from tvm.target import codegen

    machine = str(tvm_target.attrs.get("mtriple", host.architecture())).partition("-")[0].replace("arm64", "aarch64")
    if machine == host.architecture() and not (tvm_target.attrs.get("mcpu") or tvm_target.attrs.get("mattr")):
        return "cpu"
    for each in (each for each in INSTRUCTION_SETS.values() if each.architecture == machine):
        if all(codegen.target_has_features(_LLVM_NAMES.get(name, name), tvm_target) for name in each.features):
            return f"cpu:{each.name}"
    raise TargetError(f"TVM's target is for {machine[:40]}. tilescout generates code for x86_64 and aarch64.")


def _host_has(instructions: InstructionSet) -> bool:
    return instructions.architecture == host.architecture() and host.cpu_features() >= set(instructions.features)


def _host_name() -> str:
    """Virtual machines often give one name to several generations, so the model's numbers are part of it."""
    facts = host.cpu_facts()
    if "cpu family" in facts:
        return f"{facts.get('model name', 'x86')} (family {facts['cpu family']} model {facts.get('model')})"
    if "CPU part" in facts:
        return f"Arm (implementer {facts.get('CPU implementer')} part {facts['CPU part']})"
    return platform.processor() or host.architecture()


@functools.cache
def _host_caches() -> tuple[int, ...]:
    sizes = dict(enumerate(_ASSUMED_CACHES, 1))
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and int(size[:-1]) > 0:
                sizes[int(level)] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
        except (OSError, ValueError, KeyError):
            continue
    return sizes[1], sizes[2], sizes[3]
