"""A model, not a measurement, of an allreduce on 8 to 1,024 ranks: python -m benchmarks.scaling --help

The negotiation is simulated with the real state machine, and timed along one leader's path: its vote,
merging its host's votes, one merge per hop between hosts, and applying the verdict. In the simulated
round every rank is a random number of ResNet-50's 161 gradients ahead, so no two votes are alike.
The network is three constants, which `make bench` and `make bench-cluster` measure.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

from benchmarks.models import resnet_shapes
from ringreduce.coordinator import vote
from ringreduce.coordinator.negotiation import Negotiation

T = TypeVar("T")

RANKS_PER_HOST = 8
SHAPES = resnet_shapes((3, 4, 6, 3))
GRADIENT_BYTES = 4 * sum(map(math.prod, SHAPES))


def hops(ranks: int) -> int:
    return (ranks // RANKS_PER_HOST - 1).bit_length()


class Simulation:
    def __init__(self, ranks: int) -> None:
        self._ranks = [Negotiation[str](rank, ranks, 4096) for rank in range(ranks)]
        self._random = random.Random(0)
        self._seconds = 0.0
        self.longest_message = 0

    def step(self) -> float:
        """Submit every gradient. Return the leader's time for the round in which the ranks are uneven."""
        names = [f"gradient {index}" for index in range(len(SHAPES))]
        ahead = [self._random.randint(len(names) // 2, len(names)) for _ in self._ranks]
        uneven = self._round([names[:count] for count in ahead])
        self._round([names[count:] for count in ahead])
        return uneven

    def _timed(self, leads: bool, work: Callable[..., T], *arguments: object) -> T:
        start = time.perf_counter()
        result = work(*arguments)
        self._seconds += leads * (time.perf_counter() - start)
        return result

    def _round(self, submitted: list[list[str]]) -> float:
        self._seconds = 0
        for rank, names in zip(self._ranks, submitted):
            for name in names:
                rank.add(name, b"signature", name)
        votes = [self._timed(i == 0, lambda r: vote.encode(r.vote()), r) for i, r in enumerate(self._ranks)]
        held = [
            self._timed(first == 0, vote.merge_encoded, votes[first : first + RANKS_PER_HOST])
            for first in range(0, len(votes), RANKS_PER_HOST)
        ]
        for hop in range(hops(len(votes))):
            pairs = [(own, held[host - (1 << hop)]) for host, own in enumerate(held)]
            held = [self._timed(host == 0, vote.merge_encoded, pair) for host, pair in enumerate(pairs)]
        self.longest_message = max(map(len, held))
        for index, rank in enumerate(self._ranks):
            self._timed(index == 0, lambda r: r.apply(vote.decode(held[0])), rank)
        return self._seconds


def transfer_seconds(ranks: int, hop: float, link_rate: float, host_rate: float) -> float:
    """The stages overlap, so the slower one counts. Filling the ring takes a hop for each of its steps."""
    steps = 2 * (ranks // RANKS_PER_HOST - 1)
    on_the_wire = steps / (ranks // RANKS_PER_HOST) * GRADIENT_BYTES / link_rate
    return max(on_the_wire, GRADIENT_BYTES / host_rate) + steps * hop


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hop-us", type=float, required=True, help="a small message between hosts")
    parser.add_argument("--host-gb", type=float, required=True, help="allreduce inside a host, in GB/s")
    parser.add_argument("--link-gbit", type=float, nargs="+", required=True, help="what each link carries")
    options = parser.parse_args()
    hop = options.hop_us * 1e-6

    columns = [
        "Ranks",
        "Hops",
        "Vote",
        "Round",
        *(f"102 MB at {rate:g} Gbit/s" for rate in options.link_gbit),
    ]
    print(f"| {' | '.join(columns)} |\n{'|---:' * len(columns)}|")
    for ranks in (8 << doublings for doublings in range(8)):
        simulation = Simulation(ranks)
        simulation.step()  # It fills the cache.
        one_round = statistics.median(simulation.step() for _ in range(9)) + hops(ranks) * hop
        cells = [
            f"{ranks:,}",
            str(hops(ranks)),
            f"{simulation.longest_message} B",
            f"{one_round * 1e6:.0f} us",
        ]
        for rate in options.link_gbit:
            seconds = one_round + transfer_seconds(ranks, hop, rate * 1e9 / 8, options.host_gb * 1e9)
            cells.append(f"{seconds * 1e3:,.0f} ms")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
