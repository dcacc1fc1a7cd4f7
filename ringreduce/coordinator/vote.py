"""What a rank says in one round of negotiation, and how that merges into a verdict.

Merging is commutative, associative and idempotent, so votes may be combined along any tree, and
a merged vote is no longer than the requests in it: it does not grow with the number of ranks,
except for one bit per rank.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Sequence

CONFLICT = b""  # Stands for a signature on which the ranks differ.

Token = int | bytes  # A cache slot, or a signature in full.

# A plain tuple, because a blocking call makes one and every microsecond shows:
#   cached     one bit for each cache slot whose named request is pending on every voter
#   described  named requests that are not in the cache, once each: name -> (signature, voters' bits)
#   unnamed    the oldest unnamed requests that every voter has, in order
#   endless    every voter has joined, and accepts whatever follows `unnamed`
#   joined     one bit for each voter that has joined
Vote = tuple[int, dict[str, tuple[bytes, int]], list[Token], bool, int]

_MARSHAL_VERSION = 2  # The last one without references, so equal votes give equal bytes.


def encode(vote: Vote) -> bytes:
    return marshal.dumps(vote, _MARSHAL_VERSION)


def decode(encoded: bytes) -> Vote:
    vote: Vote = marshal.loads(encoded)
    return vote


def merge_encoded(votes: Sequence[bytes]) -> bytes:
    return encode(functools.reduce(merge, map(decode, votes)))


def merge(first: Vote, second: Vote) -> Vote:
    cached, described, unnamed, endless, joined = first
    its_cached, its_described, its_unnamed, its_endless, its_joined = second

    described = dict(described)
    for name, claim in its_described.items():
        described[name] = merge_claims(described.get(name, claim), claim)

    common = [own if own == its else CONFLICT for own, its in zip(unnamed, its_unnamed, strict=False)]
    if its_endless:
        common += unnamed[len(its_unnamed) :]
    if endless:
        common += its_unnamed[len(unnamed) :]
    return cached & its_cached, described, common, endless and its_endless, joined | its_joined


def merge_claims(first: tuple[bytes, int], second: tuple[bytes, int]) -> tuple[bytes, int]:
    return first[0] if first[0] == second[0] else CONFLICT, first[1] | second[1]
