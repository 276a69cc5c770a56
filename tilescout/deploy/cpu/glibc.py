"""Make a library that was linked with a recent glibc load with every glibc that TVM's wheel does.

The linker ties each function to its newest version: pthread_create to 2.34, pow to 2.29, fmod to 2.38. Older releases
have the same functions, and a reference with no version finds them in any release, whichever library they are in.
"""

import re
import struct
from collections.abc import Iterator

# Both libc and libm define this version, on x86-64 and on aarch64.
_OLDEST, _OLDEST_HASH = b"GLIBC_2.27", 0x06969187
_RELEASE = re.compile(rb"GLIBC_2\.\d\d(?=\0)")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# The types of the sections .gnu.version_r and .gnu.version.
_NEEDED_VERSIONS, _SYMBOL_VERSIONS = 0x6FFFFFFE, 0x6FFFFFFF
_NO_VERSION = 1


def portable(library: bytes) -> bytes:
    """The library, with its later versions lowered and their symbols left without one. The others keep theirs."""
    if not library.startswith(_ELF_64_LITTLE_ENDIAN):
        return library
    sections, edited, lowered = _sections(library), bytearray(library), set()
    for entry, name in _needed_versions(library, sections):
        if (release := _RELEASE.match(library, name)) and release[0] > _OLDEST:
            edited[name : release.end()] = _OLDEST
            struct.pack_into("<I", edited, entry, _OLDEST_HASH)
            lowered.add(library[entry + 6 : entry + 8])
    for kind, start, size, _, _ in sections:
        for symbol in range(start, start + size, 2) if kind == _SYMBOL_VERSIONS else ():
            if library[symbol : symbol + 2] in lowered:
                struct.pack_into("<H", edited, symbol, _NO_VERSION)
    return bytes(edited)


def _sections(library: bytes) -> list[tuple[int, ...]]:
    """Each one's type, offset, size, link and info."""
    start, size, count = struct.unpack_from("<Q10xHH", library, 0x28)
    return [struct.unpack_from("<4xI16xQQII", library, start + number * size) for number in range(count)]


def _needed_versions(library: bytes, sections: list[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """The offsets of each Elf64_Vernaux entry and of its name."""
    for kind, needed, _, strings, libraries in sections:
        for _ in range(libraries if kind == _NEEDED_VERSIONS else 0):
            versions, first, next_library = struct.unpack_from("<2xH4xII", library, needed)
            entry = needed + first
            for _ in range(versions):
                name, next_entry = struct.unpack_from("<8xII", library, entry)
                yield entry, sections[strings][1] + name
                entry += next_entry
            needed += next_library
