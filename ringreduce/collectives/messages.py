"""send and recv: a broadcast between two ranks, with all its checks and transports."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ringreduce import runtime
from ringreduce.collectives.broadcast import Broadcast
from ringreduce.collectives.framework import Framework
from ringreduce.collectives.operands import signature_of
from ringreduce.job import Pair
from ringreduce.transports.group import Group


class Message(Broadcast):
    collective = "message"

    def __init__(self, framework: Framework, group: Group, tensors: Sequence[Any], sender: int) -> None:
        receiving = group.job_rank != sender
        described = self._unpack(framework, tensors, writable=receiving)
        self.signature = signature_of(self.collective, described, root=sender, fusable=True)
        if receiving:
            self._make_results(tensors, in_place=True)
        else:
            self.result, self.targets = [None], self.sources


def channel(peer: int, sending: bool) -> tuple[Pair, int, int]:
    """What this rank shares with `peer`, the sender and the receiver."""
    job = runtime.current_job()
    if not hasattr(peer, "__index__") or not 0 <= peer < job.size or peer == job.rank:
        raise ValueError(
            f"{'send' if sending else 'recv'} on rank {job.rank}: the peer must be another rank "
            f"from 0 to {job.size - 1}, not {peer!r}."
        )
    peer = operator.index(peer)
    return job.pair_with(peer), *((job.rank, peer) if sending else (peer, job.rank))
