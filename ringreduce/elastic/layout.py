"""The bytes of a commit, in memory and on disk: a header, then a body of sections.

This is a stored format, described in docs/elastic.md. Whatever changes it needs a new VERSION, and
must go on reading the old ones.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ringreduce.errors import RingreduceError

VERSION = 1
HEADER_BYTES = 64

_MAGIC = b"RRCOMMIT"
_FIELDS = struct.Struct("<8sIIQQIII16x")  # The CRC-32 of these 60 bytes follows.
_ALIGNMENT = 64


class Damaged(Exception):
    """The bytes are not a whole commit."""


class Header(NamedTuple):
    ranks: int
    number: int  # From 1, and on through every launch.
    length: int  # Of the body.
    series: int  # Which of the script's State objects it belongs to.
    writer: int  # The rank whose large values it has.
    mark: int  # A checksum of the ranks' own sections, by which ringrun tells progress from repetition.

    def pack(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, VERSION, *self)
        return fields + zlib.crc32(fields).to_bytes(4, "little")

    @classmethod
    def unpack(cls, data: bytes) -> Header:
        fields, checksum = data[: _FIELDS.size], int.from_bytes(data[_FIELDS.size : HEADER_BYTES], "little")
        if len(data) < HEADER_BYTES or not fields.startswith(_MAGIC) or zlib.crc32(fields) != checksum:
            raise Damaged("its header is damaged")
        _, version, *values = _FIELDS.unpack(fields)
        if version != VERSION:
            raise RingreduceError(
                f"it has format version {version}, and this ringreduce reads {VERSION}. Upgrade ringreduce."
            )
        return cls(*values)


def _starts(lengths: Sequence[int]) -> list[int]:
    """Where each section starts, and then where the body ends."""
    table = 8 * (1 + len(lengths))
    return list(accumulate(length + -length % _ALIGNMENT for length in (table, *lengths)))


class Body:
    """Sections that are yet to be written. They are copied only once, to where they will stay."""

    def __init__(self, sections: Sequence[bytes | memoryview]) -> None:
        self._sections = sections
        self._lengths = list(map(len, sections))
        *self._starts, self.length = _starts(self._lengths)

    def write(self, target: memoryview) -> None:
        count = len(self._lengths)
        struct.pack_into(f"<{1 + count}Q", target, 0, count, *self._lengths)
        end = 8 * (1 + count)
        for start, section in zip((*self._starts, self.length), (*self._sections, b""), strict=True):
            target[end:start] = bytes(start - end)  # What an older commit left here must not reach the disk.
            end = start + len(section)
            target[start:end] = section


def sections(body: memoryview) -> list[memoryview]:
    (count,) = struct.unpack_from("<Q", body)
    lengths = struct.unpack_from(f"<{count}Q", body, 8)
    return [body[start : start + length] for start, length in zip(_starts(lengths), lengths, strict=False)]
