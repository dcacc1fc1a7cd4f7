"""CUDA tensors through NCCL. Every call only queues work on our stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ringreduce._native import Buffer, Element, Operation, Reduction
from ringreduce.transports.cuda.gpu import DEVICE_STEP, Gpu
from ringreduce.transports.cuda.libraries import load_nccl
from ringreduce.transports.cuda.memory import FLOATS
from ringreduce.transports.protocol import share, weight

_INTEGERS = (Element.int8, Element.uint8, Element.int32, Element.uint32, Element.int64, Element.uint64)
_OPERATIONS = {Operation.sum: "SUM", Operation.product: "PROD", Operation.min: "MIN", Operation.max: "MAX"}

_UNNARROWED_BYTES = 32 << 10  # Up to this, the launches cost more than the bytes.


def _nccl_reduces(how: Reduction) -> bool:
    """Otherwise NCCL only moves the terms, and our kernel reduces them."""
    if how.element not in FLOATS:
        return how.element in _INTEGERS
    if how.element == Element.float16 and (how.divisor, how.scale) != (1, 1):
        return False  # Its range has no room: scaling first loses small values, and scaling last large ones.
    return how.operation in (Operation.sum, Operation.product)  # NCCL's min and max drop NaNs.


def _shrinkage(how: Reduction) -> int:
    return 1 if how.wire == how.element else 2


class Nccl:
    """Steps depend only on sizes, because a buffer that is contiguous on one rank need not be on another."""

    def __init__(self, gpu: Gpu, communicator: Any, rank: int, size: int, most_bytes: int) -> None:
        self.memory = gpu.memory
        self.rank, self.size = rank, size
        self._nccl, self._communicator, self._stream = load_nccl(), communicator, gpu.stream
        self._calling = gpu.watch.calling
        self._bytes = self._nccl.NCCL_UINT8
        self._outbound, self._inbound = gpu.outbound, gpu.inbound
        self._step = min(most_bytes, DEVICE_STEP)
        self._share = 2 * share(self._step, 2 * size)  # A multiple of the strides' alignment.
        self._unnarrowed = min(_UNNARROWED_BYTES, self._step // 8)
        self._peak = _address(self._inbound)  # Which is otherwise free where NCCL reduces.

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        how = self._with_useful_wire(how, source.size)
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
            with self._calling():
                self._communicator.allReduce(
                    _address(terms), _address(total), *self._reducing(result.size, how)
                )
            self._unpack(result, total, how)

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        how = self._with_useful_wire(how, sum(part.size for part in parts))
        for at, pieces, stride in self._steps(parts):
            result = target.slice(at, self._share)
            if _nccl_reduces(how):
                shrinkage = _shrinkage(how)
                stripes = _stripes(self._outbound, pieces, stride, shrinkage)
                self._pack(Buffer.join(stripes), Buffer.join(pieces), how)
                start = _address(self._outbound)
                own = start + self.rank * stride // shrinkage  # The padding is reduced too, and never read.
                with self._calling():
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
            with self._calling():
                self._communicator.allGather(
                    start + self.rank * stride, start, stride, self._bytes, self._stream
                )
            self.memory.copy(Buffer.join(pieces), Buffer.join(stripes))

    def broadcast(self, data: Buffer, root: int) -> None:
        for at in range(0, data.size, self._step):
            piece = data.slice(at, self._step)
            packed = self._contiguous(piece)
            if self.rank == root:
                self.memory.copy(packed, piece)
            start = _address(packed)
            with self._calling():
                self._communicator.broadcast(start, start, piece.size, self._bytes, root, self._stream)
            if self.rank != root:
                self.memory.copy(piece, packed)

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        self.memory.copy(incoming[self.rank], outgoing[self.rank])
        with self._calling(), self._group():
            for post, buffers in (self._communicator.send, outgoing), (self._communicator.recv, incoming):
                for peer, buffer in enumerate(buffers):
                    if peer != self.rank and buffer.size:
                        post(_address(buffer), buffer.size, self._bytes, peer, self._stream)

    @contextmanager
    def _group(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _contiguous(self, buffer: Buffer) -> Buffer:
        return buffer if buffer.contiguous else self._outbound.slice(0, buffer.size)

    def _with_useful_wire(self, how: Reduction, size: int) -> Reduction:
        if how.wire == how.element or (how.element == Element.float32 and size > self._unnarrowed):
            return how
        return Reduction(how.element, how.operation, how.divisor, how.scale)

    def _headroom(self, how: Reduction) -> float:
        """What terms are divided by, so that their sum cannot overflow even if it is always rounded up."""
        if how.wire == Element.float16 != how.element:  # A Sum needs it too: the terms fill the range.
            return 1 << (2 * self.size - 1).bit_length()
        return weight(how, 2 * self.size)

    def _pack(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        factor, peak = 1 / self._headroom(how), self._peak
        if how.wire == how.element:
            return self.memory.scale(target, source, Reduction(how.element, Operation.sum, 1, factor))
        if how.wire == Element.float16:  # The ranks agree on a scale on the device: the host need not wait.
            self.memory.find_peak(peak, source)
            nccl = self._nccl
            with self._calling():
                self._communicator.allReduce(peak, peak, 1, nccl.NCCL_UINT32, nccl.NCCL_MAX, self._stream)
        self.memory.narrow(target, source, how.wire, factor, peak)

    def _unpack(self, target: Buffer, source: Buffer, how: Reduction) -> None:
        if how.wire == how.element:
            self.memory.scale(target, source, how, self._headroom(how))
        else:
            self.memory.widen(target, source, how, self._headroom(how), self._peak)

    def _reducing(self, size: int, how: Reduction) -> tuple[int, int, int, int]:
        """The last arguments of NCCL's reductions, for so many bytes of the caller's."""
        datatype = getattr(self._nccl, f"NCCL_{how.wire.name.upper()}")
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
