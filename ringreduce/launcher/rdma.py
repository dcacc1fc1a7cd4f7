"""Choosing RDMA ports. A port that is up proves nothing, so each must carry a trial job first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from ringreduce.mpi.devices import Port

Rail = tuple[Port, ...]  # One port on each host, in the hosts' order.


def rails(hosts: Sequence[Sequence[Port]]) -> list[Rail]:
    """Active ports that may be wired together, InfiniBand first: paired by name, or else in order."""
    found: list[Rail] = []
    layers = {port.link_layer for port in hosts[0]}
    for layer in sorted(layers, key=lambda layer: (layer != "InfiniBand", layer)):
        active = [
            {port.name: port for port in ports if port.active and port.link_layer == layer} for ports in hosts
        ]
        for name in [name for name in active[0] if all(name in ports for ports in active)]:
            found.append(tuple(ports.pop(name) for ports in active))
        found += zip(*(ports.values() for ports in active), strict=False)
    return found


async def prove(
    names: Sequence[str],
    hosts: Sequence[Sequence[Port]],
    trial: Callable[[Rail], Awaitable[str | None]],
    say: Callable[[str], None],
) -> list[list[Port]]:
    """For each host, the ports that carried traffic. Empty if the job must use sockets."""
    candidates = rails(hosts)
    if not candidates:
        if any(port.active for ports in hosts for port in ports):
            without = [
                name for name, ports in zip(names, hosts, strict=True) if not any(p.active for p in ports)
            ]
            reason = (
                f"no RDMA port is active on {', '.join(without)}" if without else "their link layers differ"
            )
            say(f"the hosts use sockets and not RDMA: {reason}.")
        return []

    problems = dict(zip(candidates, await asyncio.gather(*map(trial, candidates)), strict=True))
    working = [rail for rail in candidates if not problems[rail]]
    details = "".join(
        f"\n  {'/'.join(dict.fromkeys(port.name for port in rail))} ({rail[0].link_layer}): {problem}"
        for rail, problem in problems.items()
        if problem
    )
    if not working:
        say(f"the hosts use sockets: no traffic crossed their RDMA ports (--tcp skips the test).{details}")
        return []
    if details:
        say(f"some RDMA ports are left out, because no traffic crossed them.{details}")
    # NCCL cannot mix InfiniBand and RoCE.
    alike = [rail for rail in working if rail[0].link_layer == working[0][0].link_layer]
    return [list(ports) for ports in zip(*alike, strict=True)]
