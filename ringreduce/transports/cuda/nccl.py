"""CUDA tensors through NCCL. Every call only queues work on our stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ringreduce._native import Buffer, Element, Operation, Reduction
from ringreduce.transports.cuda.gpu import DEVICE_STEP, Gpu
from ringreduce.transports.cuda.libraries import load_nccl
from ringreduce.transports.cuda.memory import FLOATS
from ringreduce.transports.protocol import share, weight

_INTEGERS = (Element.int8, Element.uint8, Element.int32, Element.uint32, Element.int64, Element.uint64)
_OPERATIONS = {Operation.sum: "SUM", Operation.product: "PROD", Operation.min: "MIN", Operation.max: "MAX"}


def _nccl_reduces(how: Reduction) -> bool:
    """Otherwise NCCL only moves the terms, and our kernel reduces them."""
    if how.element not in FLOATS:
        return how.element in _INTEGERS
    if how.element == Element.float16 and (how.divisor, how.scale) != (1, 1):
        return False  # Its range has no room: scaling first loses small values, and scaling last large ones.
    return how.operation in (Operation.sum, Operation.product)  # NCCL's min and max drop NaNs.


def _shrinkage(how: Reduction) -> int:
    """2 if the terms travel as bfloat16. So does float16, whose overflow the host would wait to see."""
    return 2 if how.element == Element.float32 and how.wire != how.element else 1


class Nccl:
    """Steps depend only on sizes, because a buffer that is contiguous on one rank need not be on another."""

    def __init__(self, gpu: Gpu, communicator: Any, rank: int, size: int, most_bytes: int) -> None:
        self.memory = gpu.memory
        self.rank, self.size = rank, size
        self._nccl, self._communicator, self._stream = load_nccl(), communicator, gpu.stream
        self._bytes = self._nccl.NCCL_UINT8
        self._outbound, self._inbound = gpu.outbound, gpu.inbound
        self._step = min(most_bytes, DEVICE_STEP)
        self._share = 2 * share(self._step, 2 * size)  # A multiple of the strides' alignment.

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        if not _nccl_reduces(how):
            results = target.split(self.size, how.element_size)
            self.reducescatter(source.split(self.size, how.element_size), results[self.rank], how)
            return self.allgather(results[self.rank], results)
        shrinkage = _shrinkage(how)
        for at in range(0, source.size, self._step):
            terms, result = source.slice(at, self._step), target.slice(at, self._step)
            total = self._contiguous(result) if shrinkage == 1 else self._outbound.slice(0, result.size // 2)
            if how.divisor != 1 or shrinkage != 1 or not terms.contiguous:
                self._pack(total, terms, how)
                terms = total
            self._communicator.allReduce(_address(terms), _address(total), *self._reducing(result.size, how))
            self._unpack(result, total, how)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        for at, pieces, stride in self._steps(parts):
            result = target.slice(at, self._share)
            if _nccl_reduces(how):
                shrinkage = _shrinkage(how)
                stripes = _stripes(self._outbound, pieces, stride, shrinkage)
                self._pack(Buffer.join(stripes), Buffer.join(pieces), how)
                start = _address(self._outbound)
                own = start + self.rank * stride // shrinkage  # The padding is reduced too, and never read.
                self._communicator.reduceScatter(start, own, *self._reducing(stride, how))
                self._unpack(result, stripes[self.rank], how)
            else:
                stripes = _stripes(self._outbound, pieces, stride)
                terms = _stripes(self._inbound, [result] * self.size, stride)
                self.memory.copy(Buffer.join(stripes), Buffer.join(pieces))
                self.alltoall(stripes, terms)
                self.memory.combine(result, terms[0], how, range(0, self.size * stride, stride))

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        for at, pieces, stride in self._steps(parts):
            stripes, start = _stripes(self._outbound, pieces, stride), _address(self._outbound)
            self.memory.copy(stripes[self.rank], source.slice(at, self._share))
            self._communicator.allGather(start + self.rank * stride, start, stride, self._bytes, self._stream)
            self.memory.copy(Buffer.join(pieces), Buffer.join(stripes))

    def broadcast(self, data: Buffer, root: int) -> None:
        for at in range(0, data.size, self._step):
            piece = data.slice(at, self._step)
            packed = self._contiguous(piece)
            if self.rank == root:
                self.memory.copy(packed, piece)
            start = _address(packed)
            self._communicator.broadcast(start, start, piece.size, self._bytes, root, self._stream)
            if self.rank != root:
                self.memory.copy(piece, packed)

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        self.memory.copy(incoming[self.rank], outgoing[self.rank])
        self._nccl.groupStart()
        try:
            for post, buffers in (self._communicator.send, outgoing), (self._communicator.recv, incoming):
                for peer, buffer in enumerate(buffers):
                    if peer != self.rank and buffer.size:
                        post(_address(buffer), buffer.size, self._bytes, peer, self._stream)
        finally:
            self._nccl.groupEnd()

    def _contiguous(self, buffer: Buffer) -> Buffer:
        return buffer if buffer.contiguous else self._outbound.slice(0, buffer.size)

    def _headroom(self, how: Reduction) -> float:
        """What terms are divided by, so that their sum cannot overflow even if it is always rounded up."""
        return weight(how, 2 * self.size)

    def _pack(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        factor = 1 / self._headroom(how)
        if _shrinkage(how) == 1:
            self.memory.scale(target, source, Reduction(how.element, Operation.sum, 1, factor))
        else:
            self.memory.narrow(target, source, factor)

    def _unpack(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        unpack = self.memory.scale if _shrinkage(how) == 1 else self.memory.widen
        unpack(target, source, how, self._headroom(how))

    def _reducing(self, size: int, how: Reduction) -> tuple[int, int, int, int]:
        """The last arguments of NCCL's reductions, for so many bytes of the caller's."""
        element = how.element if _shrinkage(how) == 1 else Element.bfloat16
        datatype = getattr(self._nccl, f"NCCL_{element.name.upper()}")
        operation = getattr(self._nccl, f"NCCL_{_OPERATIONS[how.operation]}")
        return size // how.element_size, datatype, operation, self._stream

    def _steps(self, parts: Sequence[Buffer]) -> Iterator[tuple[int, list[Buffer], int]]:
        """NCCL wants parts of one size, so each piece gets room for the longest, aligned for vectors."""
        for at in range(0, max(part.size for part in parts), self._share):
            pieces = [part.slice(at, self._share) for part in parts]
            yield at, pieces, -(-max(piece.size for piece in pieces) // 32) * 32


def _stripes(scratch: Buffer, pieces: Sequence[Buffer], stride: int, shrinkage: int = 1) -> list[Buffer]:
    return [scratch.slice(i * stride // shrinkage, piece.size // shrinkage) for i, piece in enumerate(pieces)]


def _address(contiguous: Buffer) -> int:
    return contiguous.runs()[0][0]
