"""Tell a fault of the machine from a candidate's. It must leave no record, which would outlast it."""

import errno
import os
import re
import signal
import tempfile

from tilescout.errors import TargetError

_NO_FOLDER = "The temporary folder cannot be used. Set TMPDIR to another."
_SHORT_OF_MEMORY = "The machine is out of memory. Free some, or raise the limit."

# More than the files of most kernels take.
_PROBE_BYTES = 1 << 18


def _errors(*codes: int) -> list[str]:
    return [os.strerror(code) for code in codes]


# Compilers, linkers, the loader and LLVM give their causes only as text. Each remedy, and the words that call for it.
_SIGNS = {
    "A disk is full. Free some space, or set TMPDIR.": _errors(errno.ENOSPC, errno.EDQUOT),
    "A file passed the size limit. Raise it with `ulimit -f`.": [
        *_errors(errno.EFBIG),
        str(signal.strsignal(signal.SIGXFSZ)),
        "SIGXFSZ",
    ],
    "The process is out of file descriptors. Raise the limit with `ulimit -n`.": _errors(errno.EMFILE, errno.ENFILE),
    "No more processes or threads can start. Raise the limit with `ulimit -u`.": [
        *_errors(errno.EAGAIN),
        "can't start new thread",
    ],
    "Kernels are loaded from the temporary folder, which may be mounted noexec. Set TMPDIR to another.": [
        "failed to map segment"
    ],
    _NO_FOLDER: [
        *_errors(errno.EROFS, errno.EIO, errno.ESTALE),
        "No usable temporary directory",
        "Cannot create temporary file",
    ],
    "nvcc cannot run here. Check it and its host compiler.": ["nvcc fatal", "unsupported GNU version"],
    _SHORT_OF_MEMORY: [
        *_errors(errno.ENOMEM),
        *("MemoryError", "bad_alloc", "out of memory", "OUT_OF_MEMORY", "memory exhausted"),
        # No kernel sends itself this, and the system does when memory runs out.
        "killed by SIGKILL",
    ],
}


def diagnose(text: str) -> str | None:
    """The line of a failure's text that shows a fault of the machine, with the remedy, if there is one."""
    for remedy, signs in _SIGNS.items():
        if found := re.search("|".join(map(re.escape, signs)), text):
            before, after = text[: found.start()].rpartition("\n")[2], text[found.start() :].partition("\n")[0]
            return text if remedy in text else f"{before[-300:]}{after[:200].rstrip('. ')}. {remedy}".strip()
    return None


def machine_fault(error: Exception) -> str | None:
    """The cause and the remedy, if the exception is no fault of the candidate."""
    if isinstance(error, TargetError):
        return diagnose(str(error)) or str(error)
    if isinstance(error, OSError) and str(error.filename).startswith(f"{tempfile.tempdir}/tilescout-"):
        return diagnose(str(error)) or f"{error}. {_NO_FOLDER}"
    return diagnose(f"{type(error).__name__}: {error}")


def require_sound_machine(error: Exception) -> None:
    """Call this before blaming a schedule for an exception."""
    if cause := machine_fault(error):
        raise TargetError(cause) from error


def probe_temporary_folder() -> str | None:
    """LLVM ends the process when it cannot write, and its message is then lost for the same reason."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return machine_fault(error) or f"The temporary folder cannot be written: {error.strerror}. Set TMPDIR."
    return None


def is_shortage(error: Exception) -> bool:
    """Memory may be short for one candidate's scratch space, and enough for the others."""
    return _SHORT_OF_MEMORY in str(error)
