"""The .tsk file: a zip of a manifest, one shared library and the constants. docs/deployment.md has the format."""

import json
import os
import sys
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilescout.deploy import host
from tilescout.deploy.arrays import aligned_empty
from tilescout.drafts import replacing
from tilescout.errors import ArchiveError
from tilescout.ir import sizes
from tilescout.ir.operand import Operand
from tilescout.version import DEPLOY_ONLY, VERSION, tvm_version

FORMAT_VERSION = 3
# Small enough to stay in the cache between the checksum and the copy.
_CHUNK_BYTES = 1 << 18
# What a file with arbitrary damage can make zipfile, json or a look-up in the manifest raise.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError, OSError)


@dataclass(frozen=True)
class Archive:
    # "kernel" or "model": says how to read `content`.
    kind: str
    content: dict[str, Any]
    library: bytes
    constants: dict[str, np.ndarray]
    architecture: str
    features: tuple[str, ...]
    # The `Artifact.object_code` of each of a model's libraries. It is not written.
    objects: dict[str, bytes] = field(default_factory=dict, repr=False)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Replace `path` in one step, so that a failure leaves the old file whole."""
        manifest = {
            "format": _lowest_format(self.content),
            "kind": self.kind,
            "tilescout": VERSION,
            "tvm": None if DEPLOY_ONLY else tvm_version(),
            "system": sys.platform,
            "architecture": self.architecture,
            "features": self.features,
            "constants": [
                {"name": name, "shape": array.shape, "dtype": array.dtype.name}
                for name, array in self.constants.items()
            ],
            "content": self.content,
        }
        with replacing(Path(path), ArchiveError) as draft, zipfile.ZipFile(draft, "w") as file:
            file.writestr("manifest.json", json.dumps(manifest, indent=1, default=sizes.to_json))
            file.writestr("library.so", self.library)
            for number, array in enumerate(self.constants.values()):
                file.writestr(f"constants/{number}", array.reshape(-1).view(np.uint8).data)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Verify every member's checksum, and that this machine can run the code, before any of it is loaded."""
        try:
            stream = Path(path).open("rb")  # noqa: SIM115  (a missing file and a damaged one get different messages)
        except OSError as error:
            raise ArchiveError(f"Cannot open {path}: {error.strerror}.") from None
        try:
            with stream, zipfile.ZipFile(stream) as file:
                manifest = json.loads(file.read("manifest.json"), object_hook=sizes.from_json)
                _require_supported(manifest, path)
                constants = {
                    entry["name"]: _read_constant(file, f"constants/{number}", entry)
                    for number, entry in enumerate(manifest["constants"])
                }
                library, features = file.read("library.so"), tuple(manifest["features"])
                return cls(
                    manifest["kind"], manifest["content"], library, constants, manifest["architecture"], features
                )
        except _DAMAGE as error:
            raise ArchiveError(f"{path} is damaged, or is not a .tsk file ({error}). Export it again.") from None


def _lowest_format(content: dict[str, Any]) -> int:
    """An older release must refuse what it does not know: it would run a model with state, and drop the state."""
    if content.keys() & {"state", "needs"} or sizes.symbols_of(content):
        return 3
    return 2 if "more_outputs" in content.get("artifact", ()) else 1


def _require_supported(manifest: dict[str, Any], path: object) -> None:
    if manifest["format"] > FORMAT_VERSION:
        raise ArchiveError(
            f"{path} has format {manifest['format']}, and this tilescout reads up to {FORMAT_VERSION}. "
            "Upgrade tilescout."
        )
    theirs, ours = f"{manifest['architecture']} {manifest['system']}", f"{host.architecture()} {sys.platform}"
    if theirs != ours:
        raise ArchiveError(f"{path} holds code for {theirs}, and this machine is {ours}. Export it for this machine.")
    if missing := sorted(set(manifest["features"]) - host.cpu_features()):
        raise ArchiveError(
            f"{path} uses instructions that this CPU lacks: {', '.join(missing)}. Export it for this machine."
        )


def _read_constant(file: zipfile.ZipFile, member: str, entry: dict[str, Any]) -> np.ndarray:
    constant = Operand(entry["name"], tuple(entry["shape"]), entry["dtype"])
    if file.getinfo(member).file_size != constant.bytes:
        raise ValueError(f"constant {constant.name} has the wrong length")
    array = aligned_empty(constant.shape, constant.dtype)
    raw = array.reshape(-1).view(np.uint8)
    with file.open(member) as source:
        for start in range(0, raw.size, _CHUNK_BYTES):
            raw[start : start + _CHUNK_BYTES] = np.frombuffer(source.read(_CHUNK_BYTES), np.uint8)
    return array
