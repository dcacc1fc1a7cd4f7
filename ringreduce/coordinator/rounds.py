"""Takes one process set through its rounds: vote, hear the verdict, run what matched."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ringreduce.coordinator import mismatch, observer
from ringreduce.coordinator.autotune.journal import Journal
from ringreduce.coordinator.autotune.transfers import TransferTuner
from ringreduce.coordinator.fusion import fuse
from ringreduce.coordinator.lines import Lines, unmark
from ringreduce.coordinator.negotiation import Match, Negotiation
from ringreduce.coordinator.request import Join, Request
from ringreduce.coordinator.signature import Signature
from ringreduce.coordinator.vote import CONFLICT, Vote, decode, encode, merge_encoded
from ringreduce.errors import MismatchError, RingreduceError
from ringreduce.settings import Settings
from ringreduce.transports.cuda.route import Refused
from ringreduce.transports.group import Group


class Rounds:
    """Any thread may append to `inbox`. One thread at a time calls `advance`."""

    def __init__(self, group: Group, settings: Settings, finish: Callable[[Sequence[Request]], None]) -> None:
        self.inbox: deque[Request] = deque()
        self.fruitful = 0  # How many rounds have matched something. At rest, all ranks have the same.
        self.transferring = False
        self._lines = Lines()
        self._group = group
        self._fusion_threshold = settings.fusion_threshold
        self._finish = finish
        self._negotiation: Negotiation[Request] = Negotiation(group.rank, group.size, settings.cache_capacity)
        self._join: Join | None = None
        self._number = 0
        self._under_way: tuple[Vote, bytes, Iterator[bytes | None]] | None = None
        self.journal: Journal | None = None  # With --autotune.
        self._tuner: TransferTuner | None = None
        if settings.autotune and group.connected and group.size > 1:  # A pair for send() connects later.
            self.journal = Journal(group, settings)
            self._tuner = TransferTuner(group, self.journal)

    @property
    def under_way(self) -> bool:
        return self._under_way is not None

    def advance(self, patience: float) -> bool | None:
        """Whether the round matched anything; None if some rank has not come within `patience` seconds."""
        negotiation, consensus = self._negotiation, self._group.consensus
        if self._under_way is None:
            if (timeline := observer.current) is not None:
                timeline.round_began(self._group)
            inbox = self.inbox
            while inbox:
                request = inbox.popleft()
                if request.name is not None:
                    negotiation.add(request.name, request.signature.encoded, request)
                elif isinstance(request, Join):
                    self._join = request
                    negotiation.join()
                elif request.signature.op and self._lines.comparing:
                    negotiation.add(None, self._lines.mark(request), request)
                else:
                    negotiation.add(None, request.signature.encoded, request)
            vote = negotiation.vote()
            message = encode(vote)
            self._under_way = vote, message, consensus.reach(message, merge_encoded)
        vote, message, steps = self._under_way
        consensus.patience = patience
        verdict = next(steps)
        if verdict is None:
            return None
        self._under_way = None

        matches = negotiation.apply(vote if verdict == message else decode(verdict))
        self._number += 1
        if (timeline := observer.current) is not None:
            timeline.round_ended(self._group, self._number, len(matches))
        if matches:
            self.transferring = True
            self.fruitful += 1
            self._run(matches)
            self.transferring = False
        if self._join and negotiation.last_to_join is not None:
            join, self._join = self._join, None
            join.result = self._group.ranks[negotiation.last_to_join]
            self._finish([join])
        return bool(matches)

    def _run(self, matches: list[Match[Request]]) -> None:
        agreed, joined = [], self._negotiation.joined
        for signature, request in matches:
            if signature == CONFLICT or joined:
                request = self._settle(unmark(signature), request)
            if request is not None:
                agreed.append(request)
        for batch in [agreed] if len(agreed) == 1 else fuse(agreed, self._fusion_threshold):
            if (timeline := observer.current) is not None:
                timeline.transfer_began(batch, self._group)
            if batch[0].flight is not None:
                self._launch(batch)
            elif self._tuner is None or self._tuner.finished:
                batch[0].run(batch, self._group)
            else:
                self._tuner.run(batch)
            self._finish(batch)

    def _launch(self, batch: list[Request]) -> None:
        by_flight = {request.flight: request for request in batch if request.flight}
        try:
            with self._group.gpu.launching(batch[0].label, by_flight):
                batch[0].run(batch, self._group)
        except Refused as refusal:
            for request in batch:
                request.error = RingreduceError(f"{request.label} failed {refusal}")
                request.error.__cause__ = refusal.__cause__

    def _settle(self, encoded: bytes, request: Request | None) -> Request | None:
        """What to run for a match that is disputed or lacks ranks. Nothing, if it has failed."""
        if encoded != CONFLICT and Signature.decode(encoded).joinable:
            signature = Signature.decode(encoded)
        else:
            accounts = mismatch.hear(request, self._group)
            absent = set(self._group.ranks) - accounts.keys()
            if text := mismatch.explain(request.name if request else None, accounts, absent):
                if request is not None:
                    request.error = MismatchError(text)
                    self._finish([request])
                return None
            if request is not None and request.name is None:
                self._lines.compare(accounts, self._group.job_rank)
            signature = replace(accounts[min(accounts)].signature, fusable=False)
        if request is None:
            assert self._join is not None
            return self._join.stand_in(signature)
        request.signature, request.short_handed = signature, bool(self._negotiation.joined)
        return request
