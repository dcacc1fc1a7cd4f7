"""Packs the requests that one round matched into as few transfers as the threshold allows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ringreduce.coordinator.request import Request


def fuse(requests: Iterable[Request], threshold: int) -> list[list[Request]]:
    """Batches in the order of their first requests. Every rank gets the same ones."""
    batches: list[list[Request]] = []
    filling: dict[Hashable, list[Request]] = {}
    room: dict[Hashable, int] = {}
    for request in requests:
        key = request.signature.fusion_key
        if key is None or not threshold:
            batches.append([request])
            continue
        size = sum(request.signature.sizes)
        if size > room.get(key, -1):
            filling[key], room[key] = [], threshold
            batches.append(filling[key])
        filling[key].append(request)
        room[key] -= size
    return batches
