"""Asking the hosts which networks they have, and testing which of them carry traffic."""

from __future__ import annotations

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ringreduce.launcher import networks
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.job import Site
from ringreduce.launcher.networks import Filter, Network
from ringreduce.mpi import tuning
from ringreduce.mpi.devices import Interface, Port
from ringreduce.mpi.library import Vendor

_PROBE_TIMEOUT = 5.0  # Long enough for two lost SYNs.
_HEAD_START = 0.25  # Seconds that better networks still get once a worse one has worked.
_ALL_PAIRS = 32  # Beyond this many hosts, each probes those at distances 1, 2, 4, ...
_CHOICES = (tuning.TCP_INCLUDE, tuning.TCP_EXCLUDE, tuning.NCCL_INTERFACES, *tuning.TRANSPORT_CHOICES)


class Survey:
    def __init__(self, sites: Sequence[Site], timeout: float) -> None:
        self._links = [site.link for site in sites]
        self.names = [link.host.name for link in self._links]
        self._timeout = min(timeout, _PROBE_TIMEOUT)
        self._secret = secrets.token_hex(32)
        self._tests: dict[Network, asyncio.Task[str | None]] = {}
        self._unanswered: list[str] = []
        self._misses: dict[Network, Counter[str]] = {}  # How many failed probes each host had a part in.

    def awaited(self) -> set[str]:
        return set(self._unanswered)

    async def _ask(self, host: int, kind: str, **fields: object) -> Any:
        self._unanswered.append(self.names[host])
        answer = await self._links[host].ask(kind, secret=self._secret, **fields)
        self._unanswered.remove(self.names[host])
        return answer

    async def take(self) -> None:
        answers = await asyncio.gather(
            *(self._ask(i, "survey", choices=_CHOICES) for i in range(len(self.names)))
        )
        self._interfaces = [[Interface(**each) for each in answer["interfaces"]] for answer in answers]
        self._probe_ports = [answer["probe_port"] for answer in answers]
        self.ports = [[Port(**each) for each in answer["ports"]] for answer in answers]
        self.choices: dict[str, str] = {
            name: value for one in answers for name, value in one["choices"].items()
        }

    def close(self) -> None:
        for test in self._tests.values():
            test.cancel()
        for link in self._links:
            link.send("stop_listening")

    async def choose(self, flag: Sequence[str], choices: dict[str, str]) -> Network:
        """The best network that works. Each of the user's own choices must work too."""
        # Each one's spelling, what it allows, and whether all of that is used.
        limits: list[tuple[str, Filter, bool]] = []
        if flag:
            limits.append((f"--network-interface {','.join(flag)}", networks.among(flag), False))
        if self._links[0].about["vendor"] == Vendor.OPEN_MPI:
            if value := choices.get(tuning.TCP_INCLUDE):
                limits.append((f"btl_tcp_if_include={value}", networks.among(value.split(",")), True))
            elif value := choices.get(tuning.TCP_EXCLUDE):
                excluded = networks.among(value.split(","))
                limits.append((f"btl_tcp_if_exclude={value}", lambda each: not excluded(each), True))
        if value := choices.get(tuning.NCCL_INTERFACES):
            limits.append((f"{tuning.NCCL_INTERFACES}={value}", networks.nccl_syntax(value), False))
        found = [await self._best(*limit) for limit in limits]
        return found[0] if found else await self._best(None, lambda _: True, False)

    async def _best(self, choice: str | None, allowed: Filter, needs_all: bool) -> Network:
        options = networks.candidates([networks.usable(each, allowed) for each in self._interfaces])
        tests = [self._test(network) for network in options]
        for finished in asyncio.as_completed(tests):
            if await finished is None and not needs_all:
                break
        working = [index for index, test in enumerate(tests) if test.done() and test.result() is None]
        if working and working[0]:
            await asyncio.wait(tests[: working[0]], timeout=_HEAD_START)
        verdicts = {
            network: test.result() for network, test in zip(options, tests, strict=True) if test.done()
        }
        failed = {network: problem for network, problem in verdicts.items() if problem}
        if working and not (needs_all and failed):
            return next(network for network in verdicts if network not in failed)

        lines = [f"  {networks.title(network)}: {problem}" for network, problem in failed.items()]
        for name, interfaces in list(zip(self.names, self._interfaces, strict=True))[:_ALL_PAIRS]:
            lines.append(f"  {name} has {', '.join(map(str, interfaces)) or 'no IPv4 interface that is up'}")
        if any(len({each.device for each in host}) < len(host) for host in self._interfaces):
            lines.append("  MPI uses only the first address of an interface, so that one must work.")
        if choice is None:
            headline = "there is no network on which all hosts reach each other."
            cure = "Put the hosts on one network, and let TCP connections between them pass on all ports."
        else:
            headline = f"the hosts do not reach each other with {choice}."
            cure = "Name an interface that works, or leave the choice out and ringrun will find one."
        # An elastic job goes on without the host that spoils the most promising network.
        misses = min(filter(None, self._misses.values()), key=Counter.total, default=None)
        worst = [max(reversed(self.names), key=misses.__getitem__)] if misses else []
        raise LaunchError(
            "\n".join([headline, *lines, cure]), symptom="unreachable" * len(worst), hosts=worst
        )

    def _test(self, network: Network) -> asyncio.Task[str | None]:
        if network not in self._tests:
            self._tests[network] = asyncio.create_task(self._probe(network))
        return self._tests[network]

    async def _probe(self, network: Network) -> str | None:
        if address := networks.repeated_address(network):
            return f"several hosts have the address {address}"
        count = len(network)
        distances = [d for d in range(1, count) if count <= _ALL_PAIRS or d & (d - 1) == 0]

        async def from_host(host: int) -> list[str]:
            peers = [(host + distance) % count for distance in distances]
            targets = [(network[peer].address, self._probe_ports[peer]) for peer in peers]
            results = await self._ask(
                host, "probe", source=network[host].address, targets=targets, timeout=self._timeout
            )
            for peer in (peer for peer, result in zip(peers, results, strict=True) if result):
                self._misses.setdefault(network, Counter()).update((self.names[host], self.names[peer]))
            return [
                f"{self.names[host]} to {self.names[peer]} at {network[peer].address}: {result}"
                for peer, result in zip(peers, results, strict=True)
                if result
            ]

        problems = [each for some in await asyncio.gather(*map(from_host, range(count))) for each in some]
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        return "; ".join(problems[:3]) + more or None
