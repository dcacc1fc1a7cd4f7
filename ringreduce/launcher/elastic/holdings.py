"""Finding the newest commit among the hosts, and bringing it to where the next ranks will be."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ringreduce.elastic.layout import Header
from ringreduce.launcher.failure import USAGE, LaunchError
from ringreduce.launcher.link import Link

Holdings = dict[Link, Header]


async def ask_keeper(link: Link, task: str, **arguments: Any) -> Any:
    return await link.ask("keeper", task=task, arguments=arguments)


async def survey(links: Sequence[Link], patience: float) -> Holdings:
    """The hosts that have the newest commit. A host that does not answer counts as lost."""

    async def look(link: Link) -> Header | None:
        try:
            await asyncio.wait_for(link.ask("sweep"), patience)
            fields = await ask_keeper(link, "newest")
        except asyncio.TimeoutError:
            link.lose(f"it did not answer within {patience:g} s.")
        except LaunchError:
            pass  # The pool reports it.
        else:
            return Header(*fields) if fields else None
        return None

    headers = await asyncio.gather(*map(look, links))
    highest = max((header.number for header in headers if header), default=0)
    return {link: each for link, each in zip(links, headers, strict=True) if each and each.number == highest}


def newest(holdings: Holdings) -> Header | None:
    return next(iter(holdings.values()), None)


async def load_from_disk(
    links: Sequence[Link], state_dir: str, held: int, say: Callable[[str], None]
) -> None:
    """One host after the other, so that a shared folder is read once. Memory has commit `held`."""
    best, damaged = held, 0
    said: set[str] = set()
    for link in links:
        answer = await ask_keeper(link, "load", above=best)
        if "problem" in answer:
            raise LaunchError(f"{link.host.name}: {answer['problem']}", USAGE)
        for note in answer["notes"]:
            if note not in said:
                say(f"{link.host.name}: {note}")
                said.add(note)
        best, damaged = max(best, answer["number"]), damaged + answer["damaged"]
    if best > held:
        say(f"resuming from commit {best} in {state_dir}.")
    elif damaged and not best:
        raise LaunchError(f"every commit in {state_dir} is damaged. To start afresh, move them away.", USAGE)


async def hand_over(holdings: Holdings, users: Sequence[Link]) -> None:
    """Ranks pass a commit on among themselves, so ringrun carries it only if none of their hosts has it."""
    if holdings and holdings.keys().isdisjoint(users):
        source, header = next(iter(holdings.items()))
        start = 0
        while start < header.length:
            piece = await ask_keeper(source, "give", start=start)
            start = await ask_keeper(users[0], "take", fields=header, start=start, piece=piece)
