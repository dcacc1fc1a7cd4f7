"""What must be the same on every rank for a request to run."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from ringreduce.dtypes import DTYPES

FREE = -1  # A dimension that may differ between ranks.


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device: str  # The kind: "cpu" or "cuda".


@dataclass(frozen=True)
class Signature:
    collective: str
    tensors: tuple[TensorType, ...] = ()
    op: str = ""
    prescale: float = 1.0
    postscale: float = 1.0
    wire: str = ""  # The 16-bit dtype in which sums of wider floats may travel.
    root: int | None = None
    purpose: str = ""  # Whatever else the caller needs the ranks to agree on, in words.
    joinable: bool = False  # It can run without the ranks that have joined.
    # Fusion depends on timing and changes the ring's order of addition, so a request whose bits must
    # repeat is not fusable. Ranks may differ in this, and the request then runs alone.
    fusable: bool = False

    @cached_property
    def encoded(self) -> bytes:
        return json.dumps([getattr(self, field.name) for field in fields(self)]).encode()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def decode(encoded: bytes) -> Signature:
        collective, tensors, *rest = json.loads(encoded)
        types = tuple(TensorType(dtype, tuple(shape), device) for dtype, shape, device in tensors)
        return Signature(collective, types, *rest)

    @cached_property
    def sizes(self) -> list[int]:
        """The bytes in each tensor; in each row, where the first dimension is free."""
        return [DTYPES[dtype].size * abs(math.prod(shape)) for dtype, shape, _ in self.tensors]

    @cached_property
    def kinds(self) -> dict[tuple[str, str], list[int]]:
        """The indices of the tensors that have each dtype and device, and so can travel together."""
        kinds: dict[tuple[str, str], list[int]] = {}
        for index, (dtype, _, device) in enumerate(self.tensors):
            kinds.setdefault((dtype, device), []).append(index)
        return kinds

    @cached_property
    def journeys(self) -> list[tuple[str, str, list[int] | None]]:
        """The same as a list, in which None stands for all tensors, also those of a fused batch."""
        return [(*kind, indices if len(self.kinds) > 1 else None) for kind, indices in self.kinds.items()]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def fusion_key(self) -> str | None:
        """Equal for requests that can be fused with each other, and None for those that cannot be."""
        key = self.collective, *self.kinds, self.op, self.prescale, self.postscale, self.root, self.wire
        return repr(key) if self.fusable and len(self.kinds) == 1 else None
