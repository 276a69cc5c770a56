"""Write a library, its header and its weights into a folder."""

import contextlib
import sys
import tempfile
from pathlib import Path
from string import Template

from tvm_ffi import libinfo

from tilescout.backends import Target
from tilescout.backends.cpu import toolchain
from tilescout.backends.cpu.target import Cpu
from tilescout.c_export import names
from tilescout.c_export.contents import Contents, contents_of
from tilescout.c_export.tables import tables_source
from tilescout.c_export.weights import write_weights
from tilescout.deploy import Kernel, Model
from tilescout.deploy.cpu import glibc
from tilescout.deploy.dimensions import Dimensions
from tilescout.drafts import replacing
from tilescout.errors import ArchiveError, TargetError

_HERE = Path(__file__).parent
_MARK_WITHIN_BYTES = 1 << 26
_MOST_AXES = 16


def files_in(folder: Path, name: str) -> dict[str, Path]:
    name = names.library_name(name)
    return {"library": folder / f"lib{name}.so", "header": folder / f"{name}.h", "weights": folder / f"{name}.weights"}


def require_exportable(target: Target, folder: Path, name: str) -> None:
    """What can be refused before anything is compiled. An export replaces only the files of an earlier one."""
    if not isinstance(target, Cpu) or sys.platform != "linux":
        raise TargetError(f"A C library is for a CPU under Linux, not {target} under {sys.platform}. Export a .tsk.")
    for path in files_in(folder, name).values():
        try:
            with path.open("rb") as file:
                ours = names.MARK.encode() in file.read(_MARK_WITHIN_BYTES)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise ArchiveError(f"Cannot write {path}: {error.strerror}.") from None
        if not ours:
            raise ArchiveError(f"{path} exists, and is not from an export. Choose another folder, or another --name.")


def write_folder(compiled: Kernel | Model, folder: Path, name: str) -> None:
    """No file is replaced until all three are written."""
    contents, files, name = contents_of(compiled), files_in(folder, name), names.library_name(name)
    header = _header(contents, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArchiveError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    with contextlib.ExitStack() as stack:

        def draft(part: str) -> Path:
            return stack.enter_context(replacing(files[part], ArchiveError))

        draft("header").write_text(header)
        weights = write_weights(draft("weights"), contents.weights)
        code = _link(contents, name, {"interface.h": header, "tables.h": tables_source(contents, weights, name)})
        (library := draft("library")).write_bytes(code)
        library.chmod(library.stat().st_mode | 0o111)


def _header(contents: Contents, name: str) -> str:
    plan, about, lists = contents.plan, [], {}
    for role, slots in (("input", plan.inputs), ("output", plan.outputs)):
        constants = names.constants(f"{name}_{role}", (slot.name for slot in slots))
        lists[f"{role}s"] = ", ".join([*constants, f"{name}_{role}s".upper()])
        for slot in slots:
            if len(slot.shape) > _MOST_AXES:
                raise ArchiveError(f"The {role} {slot.name} has more than the {_MOST_AXES} axes that C's may have.")
            about.append(f"{role} {slot.name}: {slot.dtype}[{', '.join(map(str, slot.shape))}]")
    about += [f"{dimension} is {least}..{most}" for dimension, (least, most) in Dimensions(plan).ranges.items()]
    comment = "\n".join(f" * {names.commented(line)}" for line in about)
    template = Template((_HERE / "interface.h").read_text())
    return template.substitute(lists, mark=names.MARK, name=name, NAME=name.upper(), about=comment, axes=_MOST_AXES)


def _link(contents: Contents, name: str, headers: dict[str, str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilescout-") as temporary:
        folder = Path(temporary)
        for file, text in headers.items():
            (folder / file).write_text(text)
        objects = [folder / f"{number}.o" for number in range(len(contents.objects))]
        for number, code in enumerate(contents.objects.values()):
            objects[number].write_bytes(code.replace(names.TVM_PREFIX.encode(), names.symbol_prefix(number).encode()))
        # The pool's two functions stay visible, so that the libraries of one program share the first one's threads.
        (folder / "visible").write_text(f"{{ global: {name}_*; tilescout_launch; tilescout_use_threads; local: *; }};")
        # The workers outlive a session, so their code must never be unmapped.
        linker = ["-soname", f"lib{name}.so", f"--version-script={folder}/visible", "-z", "defs", "-z", "nodelete"]
        toolchain.run_compiler(
            contents.architecture,
            *(f"-I{each}" for each in (folder, libinfo.find_include_path(), libinfo.find_dlpack_include_path())),
            *(word for each in linker for word in ("-Xlinker", each)),
            *("-shared", "-o", folder / "library", _HERE / "runtime.c", _HERE / "workspace.c", toolchain.THREAD_POOL),
            *objects,
            "-lm",
        )
        return glibc.portable((folder / "library").read_bytes())
