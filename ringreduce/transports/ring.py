"""The transport between hosts: a pipelined ring, with logarithmic paths for small messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial as bind

from ringreduce._native import Buffer, Reduction, combine, combine_packed, copy, pack, packed_size, unpack
from ringreduce.transports.host_memory import HOST, Scratch
from ringreduce.transports.pipeline import Pipeline, Task, Track
from ringreduce.transports.protocol import EMPTY, cut, partial, weight
from ringreduce.transports.wire import ALLTOALL_TAG, Wire

# Below this the number of hops matters more than the bytes, which the logarithmic paths send again.
_SMALL_BYTES = 32 << 10
# Up to this, 16 bits on the wire save less than an extra hop costs.
_UNPACKED_BYTES = 32 << 10
_LARGEST_MESSAGE = 1 << 30  # MPI counts are 32 bits wide.


class Ring:
    """`members` are ranks of the wire. Member i's values stand for terms[i] ranks: see `weight`."""

    memory = HOST

    def __init__(self, pipeline: Pipeline, members: Sequence[int], me: int, terms: Sequence[int]) -> None:
        self._pipeline = pipeline
        self._members = members
        self._me = me
        self._size = len(members)
        self._terms = terms
        self._segment = pipeline.segment_bytes
        self.block_bytes = self._segment * self._size
        self.small_bytes = self._segment if self._size == 2 else min(self._segment, _SMALL_BYTES)
        self._small = Scratch(self.small_bytes)

    def is_small(self, size: int, how: Reduction) -> bool:
        """Whether a reduction takes the fewest hops, and so is not packed."""
        return size <= self.small_bytes and (how.wire == how.element or size <= _UNPACKED_BYTES)

    def allreduce(self, source: Buffer, target: Buffer, how: Reduction) -> None:
        if self.is_small(source.size, how):
            return self._pipeline.run_one(bind(self._double, source, target, how))
        self._pipeline.run(
            self.allreduce_block(source.slice(at, self.block_bytes), target.slice(at, self.block_bytes), how)
            for at in range(0, source.size, self.block_bytes)
        )

    def allreduce_block(self, source: Buffer, target: Buffer, how: Reduction) -> Callable[[Track], Task]:
        def task(track: Track) -> Task:
            if source.size:
                results = target.split(self._size, how.element_size)
                parts = source.split(self._size, how.element_size)
                if how.wire == how.element:
                    yield from self._reduce_round(parts, results[self._me], how, track)
                    yield from self._pass_round(results, track)
                else:
                    yield from self._reduce_packed(parts, results[self._me], how, track, to_pass_on=True)
                    yield from self._pass_packed(results, how, track)

        return task

    def reducescatter(self, parts: Sequence[Buffer], target: Buffer, how: Reduction) -> None:
        sizes = [part.size for part in parts]
        if self.is_small(sum(sizes), how):
            everything = self._small.first(sum(sizes))
            self.allreduce(Buffer.join(parts), everything, how)
            return copy(target, cut(everything, sizes)[self._me])
        reduce = self._reduce_round if how.wire == how.element else self._reduce_packed
        self._pipeline.run(
            bind(reduce, self._block(parts, at), target.slice(at, self._segment), how)
            for at in range(0, max(sizes), self._segment)
        )

    def allgather(self, source: Buffer, parts: Sequence[Buffer]) -> None:
        copy(parts[self._me], source)
        sizes = [part.size for part in parts]
        if sum(sizes) <= self.small_bytes:
            return self._pipeline.run_one(bind(self._spread, parts))
        self._pipeline.run(
            bind(self._pass_round, self._block(parts, at)) for at in range(0, max(sizes), self._segment)
        )

    def broadcast(self, data: Buffer, root: int) -> None:
        if data.size <= self._segment:
            return self._pipeline.run_one(bind(self._branch, data, root))
        self._pipeline.run(
            bind(self._relay, data.slice(at, self._segment), root)
            for at in range(0, data.size, self._segment)
        )

    def alltoall(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        copy(incoming[self._me], outgoing[self._me])
        others = [(self._me + distance) % self._size for distance in range(1, self._size)]
        swap(self._pipeline.wire, [(self._members[i], outgoing[i], incoming[i]) for i in others])

    def _block(self, parts: Sequence[Buffer], at: int) -> list[Buffer]:
        return [part.slice(at, self._segment) for part in parts]

    def _neighbour(self, distance: int) -> int:
        return self._members[(self._me + distance) % self._size]

    def _reduce_round(self, parts: Sequence[Buffer], result: Buffer, how: Reduction, track: Track) -> Task:
        """Part i starts just after member i, and gathers a term at each hop until it is home."""
        me, own_terms = self._me, self._terms[self._me]
        outgoing, terms = parts[me - 1], 0
        for hop in range(1, self._size):
            own = parts[me - hop - 1]
            arrived = track.inbound.first(own.size)
            yield from track.exchange(outgoing, self._neighbour(1), arrived, self._neighbour(-1))
            terms += self._terms[me - hop]
            home = hop == self._size - 1
            outgoing = result if home else track.outbound.first(own.size)
            weighted = [(arrived, weight(how, terms)), (own, weight(how, own_terms))]
            combine(outgoing, weighted, how if home else partial(how, terms + own_terms))

    def _pass_round(self, parts: Sequence[Buffer], track: Track) -> Task:
        for hop in range(self._size - 1):
            outgoing, incoming = parts[self._me - hop], parts[self._me - hop - 1]
            yield from track.exchange(outgoing, self._neighbour(1), incoming, self._neighbour(-1))

    def _reduce_packed(
        self, parts: Sequence[Buffer], result: Buffer, how: Reduction, track: Track, to_pass_on: bool = False
    ) -> Task:
        """A reduce round in 16 bits. A result `to_pass_on` is left packed too, and rounded to match."""
        me, own_terms = self._me, self._terms[self._me]
        outgoing, terms = track.outbound.first(packed_size(parts[me - 1].size, how)), 0
        pack(outgoing, parts[me - 1], how)
        for hop in range(1, self._size):
            own = parts[me - hop - 1]
            arrived = track.inbound.first(packed_size(own.size, how))
            yield from track.exchange(outgoing, self._neighbour(1), arrived, self._neighbour(-1))
            terms += self._terms[me - hop]
            outgoing = track.outbound.first(arrived.size)
            weighted = (arrived, weight(how, terms)), (own, weight(how, own_terms))
            if hop < self._size - 1:
                combine_packed(outgoing, EMPTY, *weighted, partial(how, terms + own_terms))
            else:
                combine_packed(outgoing if to_pass_on else EMPTY, result, *weighted, how)

    def _pass_packed(self, parts: Sequence[Buffer], how: Reduction, track: Track) -> Task:
        """Each part is passed on as it arrived, so every member unpacks the same bits."""
        full, free = track.outbound, track.inbound
        for hop in range(self._size - 1):
            part = parts[self._me - hop - 1]
            outgoing = full.first(packed_size(parts[self._me - hop].size, how))
            arrived = free.first(packed_size(part.size, how))
            yield from track.exchange(outgoing, self._neighbour(1), arrived, self._neighbour(-1))
            unpack(part, arrived, how)
            full, free = free, full

    def _relay(self, segment: Buffer, root: int, track: Track) -> Task:
        if self._me != root:
            yield from track.exchange(EMPTY, 0, segment, self._neighbour(-1))
        if (self._me + 1) % self._size != root:
            yield from track.exchange(segment, self._neighbour(1), EMPTY, 0)

    def _double(self, source: Buffer, target: Buffer, how: Reduction, track: Track) -> Task:
        """Recursive doubling. Members beyond the last power of two hand their term to a proxy."""
        me, members = self._me, self._members
        doublers = 1 << (self._size.bit_length() - 1)
        if me >= doublers:
            yield from track.exchange(source, members[me - doublers], EMPTY, 0)
            yield from track.exchange(EMPTY, 0, target, members[me - doublers])
            return
        arrived = track.inbound.first(source.size)
        terms = self._terms[me]

        def absorb(peer: int, its_terms: int, last: bool) -> None:
            nonlocal source, terms
            weighted = [(source, weight(how, terms)), (arrived, weight(how, its_terms))]
            source, terms = target, terms + its_terms
            # Both sides take the terms in one order, so that even NaNs have the same bits.
            combine(target, weighted if me < peer else weighted[::-1], how if last else partial(how, terms))

        extra = me + doublers
        if extra < self._size:
            yield from track.exchange(EMPTY, 0, arrived, members[extra])
            absorb(extra, self._terms[extra], last=False)
        span = doublers // 2
        while span:
            peer = me ^ span
            yield from track.exchange(source, members[peer], arrived, members[peer])
            absorb(peer, sum(self._terms[peer % (2 * span) :: 2 * span]), last=span == 1)
            span //= 2
        if extra < self._size:
            yield from track.exchange(target, members[extra], EMPTY, 0)

    def _spread(self, parts: Sequence[Buffer], track: Track) -> Task:
        """Bruck's allgather: each hop doubles the number of parts that a member holds."""
        parts = [*parts[self._me :], *parts[: self._me]]
        held = 1
        while held < self._size:
            outgoing = Buffer.join(parts[: min(held, self._size - held)])
            incoming = Buffer.join(parts[held : 2 * held])
            yield from track.exchange(outgoing, self._neighbour(-held), incoming, self._neighbour(held))
            held *= 2

    def _branch(self, data: Buffer, root: int, track: Track) -> Task:
        """A binomial tree: each hop doubles the number of members that hold the data."""
        place = (self._me - root) % self._size
        holders = 1
        while holders < self._size:
            if holders <= place < 2 * holders:
                yield from track.exchange(EMPTY, 0, data, self._neighbour(-holders))
            elif place < min(holders, self._size - holders):
                yield from track.exchange(data, self._neighbour(holders), EMPTY, 0)
            holders *= 2


def swap(wire: Wire, trades: Iterable[tuple[int, Buffer, Buffer]]) -> None:
    """With each peer, send one buffer and receive another, each of its runs as messages of their own."""
    requests = [
        post(Buffer.at(address + at, min(size - at, _LARGEST_MESSAGE)), peer, ALLTOALL_TAG)
        for peer, outgoing, incoming in trades
        for post, buffer in ((wire.receive, incoming), (wire.send, outgoing))
        for address, size in buffer.runs()
        for at in range(0, size, _LARGEST_MESSAGE)
    ]
    wire.wait(requests)
