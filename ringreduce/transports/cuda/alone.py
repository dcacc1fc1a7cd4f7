"""CUDA tensors in a process set of one rank."""

from __future__ import annotations

from collections.abc import Sequence

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.protocol import Memory


class Alone:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        self.memory.scale(target, source, how)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        self.memory.scale(target, parts[0], how)

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        self.memory.copy(parts[0], source)

    def broadcast(self, data: Buffer, root: int) -> None:
        """The only rank is the root."""

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        self.memory.copy(incoming[0], outgoing[0])
