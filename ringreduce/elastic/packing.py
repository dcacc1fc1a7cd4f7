"""Named values to a commit's sections and back. Large arrays are not copied on the way in.

This is part of the stored format.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

# Front ends add reducers that give their tensors' memory as a PickleBuffer.
reducers: dict[type, Callable[[Any], Any]] = {}

_PROTOCOL = 5
_PROBES, _PROBE_BYTES = 16, 256


class Packed(NamedTuple):
    pickled: bytes
    buffers: Sequence[bytes | memoryview]

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(map(len, self.buffers))

    def fingerprint(self) -> int:
        """A checksum of pieces from all over. One of every byte would cost more than the commit."""
        checksum = zlib.crc32(self.pickled)
        for buffer in self.buffers:
            for start in range(0, len(buffer), max(_PROBE_BYTES, len(buffer) // _PROBES)):
                checksum = zlib.crc32(buffer[start : start + _PROBE_BYTES], checksum)
        return checksum

    def load(self) -> Any:
        # Copies, so that no value keeps a whole commit alive or changes with the next one.
        return pickle.loads(self.pickled, buffers=map(bytearray, self.buffers))


def pack(value: Any) -> Packed:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(stream, _PROTOCOL, buffer_callback=buffers.append)
    pickler.dispatch_table = {**copyreg.dispatch_table, **reducers}
    try:
        pickler.dump(value)  # Classes go by name, so that they are the script's own after a relaunch.
    except (pickle.PicklingError, AttributeError):  # A lambda, or a class inside a function.
        return Packed(cloudpickle.dumps(value, _PROTOCOL), [])
    return Packed(stream.getvalue(), [buffer.raw() for buffer in buffers])


def own_section(values: Mapping[str, Packed]) -> bytes:
    plain = {name: (each.pickled, list(map(bytes, each.buffers))) for name, each in values.items()}
    return pickle.dumps(plain, _PROTOCOL)


def own_values(section: memoryview) -> dict[str, Packed]:
    return {name: Packed(*parts) for name, parts in pickle.loads(section).items()}


def common_sections(values: Mapping[str, Packed]) -> list[bytes | memoryview]:
    """An index, and then every buffer."""
    index = {name: (each.pickled, len(each.buffers)) for name, each in values.items()}
    return [pickle.dumps(index, _PROTOCOL), *(buffer for each in values.values() for buffer in each.buffers)]


def common_values(sections: Sequence[memoryview]) -> dict[str, Packed]:
    buffers = iter(sections[1:])
    return {
        name: Packed(pickled, [next(buffers) for _ in range(count)])
        for name, (pickled, count) in pickle.loads(sections[0]).items()
    }
