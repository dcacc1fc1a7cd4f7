"""A second name for a loaded library.

mpi4py's wheel asks the loader for libmpi.so.12, but Debian calls its MPICH libmpich.so.12. A link would need
a folder on the loader's path, which is fixed once a process has started. So an empty library is made in
memory, which has the wanted name and depends on the real one.
"""

from __future__ import annotations

import ctypes
import os
import struct
from pathlib import Path

from ringreduce import memfd

# The records and constants of 64-bit ELF, as in elf(5).
_HEADER, _SEGMENT, _ENTRY = struct.Struct("=24s3QI6H"), struct.Struct("=2I6Q"), struct.Struct("=2Q")
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 1, 5, 6, 14
_READ_WRITE = 6
_SYMBOL_BYTES = 24


def provide(name: str, library: Path) -> None:
    """From now on, what asks the loader for `name` gets the symbols of `library`, which is loaded."""
    try:
        ctypes.CDLL(name, os.RTLD_LAZY | os.RTLD_NOLOAD)
    except OSError:
        descriptor = memfd.create(name)  # It stays open, because the loader remembers the path.
        os.write(descriptor, _empty_library(name, library))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_LAZY)


def _empty_library(name: str, needed: Path) -> bytes:
    with needed.open("rb") as file:
        kind, _, _, _, flags, *_ = _HEADER.unpack(file.read(_HEADER.size))  # A library for this processor.

    dynamic_at, dynamic_bytes = _HEADER.size + 3 * _SEGMENT.size, 5 * _ENTRY.size
    symbols_at = dynamic_at + dynamic_bytes
    strings = b"\0%s\0%s\0" % (name.encode(), bytes(needed))
    size = symbols_at + _SYMBOL_BYTES + len(strings)
    entries = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(name) + 2,
        _DT_SYMTAB: symbols_at,
        _DT_STRTAB: symbols_at + _SYMBOL_BYTES,
        _DT_NULL: 0,
    }

    def segment(role: int, start: int, length: int, alignment: int) -> bytes:
        return _SEGMENT.pack(role, _READ_WRITE, start, start, start, length, length, alignment)

    return b"".join(
        [
            _HEADER.pack(kind, 0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
            segment(_PT_LOAD, 0, size, os.sysconf("SC_PAGE_SIZE")),
            segment(_PT_DYNAMIC, dynamic_at, dynamic_bytes, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # Without it, the loader makes the stack executable.
            *(_ENTRY.pack(*entry) for entry in entries.items()),
            bytes(_SYMBOL_BYTES),
            strings,
        ]
    )
