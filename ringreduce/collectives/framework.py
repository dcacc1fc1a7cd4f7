"""All that the collectives need to know about a library's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ringreduce.dtypes import DTYPES
from ringreduce.transports.cuda.flight import Stream

Description = tuple[str, tuple[int, ...], str]  # The fields of a TensorType.


class Framework(Protocol):
    def unpack(self, tensor: Any, writable: bool) -> tuple[Any, int, Description]:
        """The tensor in C order (a copy, if it is not), its address, and what it is.

        Raises TypeError or ValueError, with the cure, for what cannot be sent or written to.
        """

    def finder(self, like: Any, writable: bool) -> Callable[[Any], int]:
        """Unpacks a tensor that is like this unpacked one, to its address alone. For any other it gives 0."""
        wanted = self.unpack(like, False)[2]

        def find(tensor: Any) -> int:
            dense, address, description = self.unpack(tensor, writable)
            return address if dense is tensor and description == wanted else 0

        return find

    def allocate(self, like: Any, shape: Sequence[int] | None = None) -> tuple[Any, int]:
        """A tensor in C order with the dtype and device of an unpacked one, and its address."""

    def assign(self, target: Any, source: Any) -> None:
        """Copy values, in any thread."""

    def streams(self, tensors: Sequence[Any]) -> Sequence[Stream]:
        """The current stream of each device that these CUDA tensors are on."""

    def counts(self, values: Sequence[int]) -> Any:
        """A tensor on the CPU: int32, or int64 if a value needs it."""


def unsupported_dtype(dtype: object) -> TypeError:
    return TypeError(f"dtype {dtype} is not supported. Convert the tensor to one of {', '.join(DTYPES)}.")
