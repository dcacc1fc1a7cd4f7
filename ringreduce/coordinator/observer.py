"""Where the timeline listens to every coordinator of this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ringreduce.coordinator.request import Request
from ringreduce.transports.group import Group


class Observer(Protocol):
    """Called in any thread, and from any point in a request's life on. It must not block or raise."""

    def submitted(self, request: Request, group: Group) -> None: ...

    def wait_began(self, request: Request) -> None: ...

    def wait_ended(self, request: Request) -> None: ...

    def round_began(self, group: Group) -> None: ...

    def round_ended(self, group: Group, number: int, matched: int) -> None:
        """A round has the same number on all ranks of the group."""

    def transfer_began(self, batch: Sequence[Request], group: Group) -> None: ...

    def finished(self, requests: Sequence[Request]) -> None: ...


current: Observer | None = None
