"""Packs the requests that one round matched into as few transfers as the threshold allows."""

from __future__ import annotations

from collections.abc import Iterable

from ringreduce.coordinator.request import Request


def fuse(requests: Iterable[Request], threshold: int) -> list[list[Request]]:
    """Batches in the order of their first requests. Every rank gets the same ones."""
    batches: list[list[Request]] = []
    filling: dict[str, list[Request]] = {}
    room: dict[str, int] = {}
    for request in requests:
        key, size = request.signature.fusion_key, request.signature.size
        if key is None or not threshold:
            batches.append([request])
            continue
        if size > room.get(key, -1):
            filling[key], room[key] = [], threshold
            batches.append(filling[key])
        filling[key].append(request)
        room[key] -= size
    return batches
