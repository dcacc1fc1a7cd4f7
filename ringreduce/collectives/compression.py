"""Changing a tensor for the journey, and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Compressor:
    """Subclass it to compress in your own way. This one changes nothing."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """The tensor to reduce, and whatever `decompress` will need."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor

    @staticmethod
    def overflowed(tensor: Any, ctx: Any) -> bool:
        """Whether a reduced tensor may have left its range. The reduction is then repeated uncompressed."""
        return False


def overflowed(compression: Any, reduced: Iterable[tuple[Any, Any]]) -> bool:
    """A compressor need not be a subclass, and so may not have the method."""
    return hasattr(compression, "overflowed") and any(compression.overflowed(*each) for each in reduced)
