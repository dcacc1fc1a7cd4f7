"""Reads a timeline line by line, so that a large one fits in memory and a torn one gives what it has."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringreduce.errors import RingreduceError

Span = tuple[int, int]  # In microseconds.
Call = tuple[str, str, int]  # An operation's title, its id, and how often a rank has had that id before.


@dataclass
class Rank:
    host: str = "?"
    clock_error: int = 0
    dropped: int = 0
    blocked: list[Span] = field(default_factory=list)
    transfers: list[Span] = field(default_factory=list)
    calls: dict[Call, Span] = field(default_factory=dict)
    pending: dict[tuple[str, int], str] = field(default_factory=dict)  # (title, submitted) -> call site


@dataclass
class Operation:
    """All calls with one title, summed over the ranks."""

    site: str = ""
    calls: int = 0
    failures: int = 0
    size: int = 0
    transfer: float = 0
    blocked: int = 0


class Trace:
    def __init__(self, path: Path) -> None:
        self.size = 0
        self.whole = False
        self.ranks: defaultdict[int, Rank] = defaultdict(Rank)
        self.operations: defaultdict[str, Operation] = defaultdict(Operation)
        try:
            with path.open("rb") as file:
                if b'"ringreduce_version"' not in file.readline(1000):
                    raise RingreduceError(
                        f"{path} is not a timeline of ringreduce. Record one with --timeline-filename."
                    )
                for number, line in enumerate(file, start=2):
                    self.whole = line.strip() == b"]"
                    if line.endswith(b"\n") and (b'"cat":' in line or b'"ringreduce"' in line):
                        try:
                            self._add(json.loads(line[1:]))
                        except (ValueError, LookupError, TypeError) as error:
                            raise RingreduceError(
                                f"line {number} of {path} is damaged ({error!r}). Delete that line."
                            ) from None
        except OSError as error:
            raise RingreduceError(f"cannot read {path}: {error.strerror}.") from None

    def _add(self, event: dict[str, Any]) -> None:
        number, details, title = int(event["pid"]) - 1, event["args"], str(event["name"])
        rank = self.ranks[number]
        if event["ph"] == "M":
            self.size, rank.host = int(details["size"]), str(details["host"])
            rank.clock_error, rank.dropped = int(details["clock_error_us"]), int(details["dropped"])
            return
        kind, began = event["cat"], int(event["ts"])
        ended = began + int(event["dur"])
        if kind in ("blocked", "gpu_blocked"):
            rank.blocked.append((began, ended))
        if kind == "blocked":
            self.operations[title].blocked += ended - began
        elif kind == "pending":
            rank.pending[title, began] = str(details["from"])
        elif kind in ("tensor", "failed"):
            operation = self.operations[title]
            operation.site = operation.site or str(details["from"])
            operation.calls += 1
            operation.failures += kind == "failed"
            operation.size += int(details.get("bytes", 0))
            if rank.pending:
                self._settle(rank, title, began)
            if kind == "tensor":
                # For CUDA tensors the host only queues the transfer, and the GPU's slice follows.
                length = 0 if "cuda" in details["type"] else int(details["transfer_us"])
                self._add_call(number, title, str(details["id"]), (began, ended), length, details["fused"])
        elif kind == "gpu":
            self._add_call(number, title, f"GPU {details['id']}", (began, ended), ended - began, 1)

    def _add_call(self, number: int, title: str, key: str, span: Span, transfer: int, fused: int) -> None:
        rank, repeat = self.ranks[number], 0
        while (title, key, repeat) in rank.calls:  # A process set that is added again counts from 1 again.
            repeat += 1
        rank.calls[title, key, repeat] = span
        rank.transfers.append((span[1] - transfer, span[1]))
        self.operations[title].transfer += transfer / max(fused, 1)

    @staticmethod
    def _settle(rank: Rank, title: str, submitted: int) -> None:
        if rank.pending.pop((title, submitted), None) is None:  # The clock may have been corrected since.
            for key in [key for key in rank.pending if key[0] == title and abs(key[1] - submitted) < 10**5]:
                del rank.pending[key]
