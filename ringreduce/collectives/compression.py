"""Changing a tensor for the journey, and back."""

from __future__ import annotations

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
