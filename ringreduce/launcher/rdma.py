"""Choosing RDMA ports. A port that is up proves nothing, so each must carry a trial job first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from ringreduce.mpi.devices import Port, Rail, alike, rail_name, rails, why_no_rail


async def prove(
    names: Sequence[str],
    hosts: Sequence[Sequence[Port]],
    trial: Callable[[Rail], Awaitable[str | None]],
    say: Callable[[str], None],
) -> list[list[Port]]:
    """For each host, the ports that carried traffic. Empty if the job must use sockets."""
    candidates = rails(hosts)
    if not candidates:
        if reason := why_no_rail(names, hosts):
            say(f"the hosts use sockets and not RDMA: {reason}.")
        return []

    problems = dict(zip(candidates, await asyncio.gather(*map(trial, candidates)), strict=True))
    working = [rail for rail in candidates if not problems[rail]]
    details = "".join(
        f"\n  {rail_name(rail)} ({rail[0].link_layer}): {problem}"
        for rail, problem in problems.items()
        if problem
    )
    if not working:
        say(f"the hosts use sockets: no traffic crossed their RDMA ports (--tcp skips the test).{details}")
        return []
    if details:
        say(f"some RDMA ports are left out, because no traffic crossed them.{details}")
    return [list(ports) for ports in zip(*alike(working), strict=True)]
