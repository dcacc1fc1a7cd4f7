"""CUDA tensors through pinned memory and a CPU transport, with no NCCL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ringreduce._native import Buffer, Reduction
from ringreduce.transports.cuda.gpu import PINNED_STEP, Gpu, Mark
from ringreduce.transports.cuda.turns import largest
from ringreduce.transports.protocol import EMPTY, Transport, cut, share

# A transfer among the ranks' copies, in pinned memory, of what goes out and what comes in.
Transfer = Callable[[list[Buffer], list[Buffer]], None]


class _Step(NamedTuple):
    outgoing: Sequence[Buffer]
    incoming: Sequence[Buffer]


class Staged:
    """The thread that runs a collective waits for the GPU, which the NCCL transport never does."""

    def __init__(self, gpu: Gpu, cpu: Transport, rank: int, size: int, most_bytes: int) -> None:
        self.memory = gpu.memory
        self._gpu, self._cpu, self._rank = gpu, cpu, rank
        self._slots = gpu.pinned[:2], gpu.pinned[2:]
        self._step = min(most_bytes, PINNED_STEP)
        self._share = share(self._step, size)

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        self._run(
            _steps([source], [target], source.size, self._step),
            lambda outgoing, incoming: self._cpu.allreduce(outgoing[0], incoming[0], how),
        )

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        self._run(
            _steps(parts, [target], max(part.size for part in parts), self._share),
            lambda outgoing, incoming: self._cpu.reducescatter(outgoing, incoming[0], how),
        )

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        self._run(
            _steps([source], parts, max(part.size for part in parts), self._share),
            lambda outgoing, incoming: self._cpu.allgather(outgoing[0], incoming),
        )

    def broadcast(self, data: Buffer, root: int) -> None:
        sent, received = (data, EMPTY) if self._rank == root else (EMPTY, data)
        self._run(
            _steps([sent], [received], data.size, self._step),
            lambda outgoing, incoming: self._cpu.broadcast(Buffer.join(outgoing + incoming), root),
        )

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        (longest,) = largest(self._cpu, [max(part.size for part in outgoing)])
        self._run(_steps(outgoing, incoming, longest, self._share), self._cpu.alltoall)

    def _run(self, steps: Sequence[_Step], transfer: Transfer) -> None:
        """The GPU fills one slot while the CPU works on the other.

        A slot's upload is queued before its next download, so waiting for that download frees all of it.
        """
        filled = [self._download(step, index) for index, step in enumerate(steps[:2])]
        for index, step in enumerate(steps):
            outbound, inbound = self._slots[index % 2]
            self._gpu.wait(filled[index % 2])
            transfer(cut(outbound, _sizes(step.outgoing)), cut(inbound, _sizes(step.incoming)))
            self.memory.copy(Buffer.join(step.incoming), inbound)
            if index + 2 < len(steps):
                filled[index % 2] = self._download(steps[index + 2], index)

    def _download(self, step: _Step, index: int) -> Mark:
        self.memory.copy(self._slots[index % 2][0], Buffer.join(step.outgoing))
        return self._gpu.mark(self._gpu.stream)


def _steps(outgoing: Sequence[Buffer], incoming: Sequence[Buffer], longest: int, step: int) -> list[_Step]:
    return [
        _Step([each.slice(at, step) for each in outgoing], [each.slice(at, step) for each in incoming])
        for at in range(0, longest, step)
    ]


def _sizes(buffers: Sequence[Buffer]) -> Iterable[int]:
    return (buffer.size for buffer in buffers)
