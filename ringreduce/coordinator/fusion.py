"""Packs the requests that one round matched into as few transfers as the threshold allows."""

from __future__ import annotations

from collections.abc import Iterable

from ringreduce.coordinator.request import Request


def fuse(requests: Iterable[Request], threshold: int) -> list[list[Request]]:
    """Batches in the order of their first requests. Every rank gets the same ones."""
    batches: list[list[Request]] = []
    filling: dict[str, tuple[list[Request], int]] = {}  # By key: the last batch, and the room in it.
    key: str | None = None
    batch: list[Request] = []
    room = -1
    for request in requests:
        signature = request.signature
        if signature.fusion_key != key or signature.size > room:
            if key is not None:
                filling[key] = batch, room
            key = signature.fusion_key if threshold else None
            batch, room = filling.get(key or "", (batch, -1))
            if signature.size > room:
                batch, room = [], -1 if key is None else threshold
                batches.append(batch)
        batch.append(request)
        room -= signature.size
    return batches
