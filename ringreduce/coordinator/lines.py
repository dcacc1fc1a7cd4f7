"""Notices unnamed reductions that pair up from different lines of code, at no cost in messages.

The line travels as part of the signature, which the cache soon makes a small number. Different lines
then look like a conflict, which the ranks settle slowly. They do so once, and stop comparing.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping

from ringreduce.coordinator.mismatch import Account, table
from ringreduce.coordinator.request import Request

log = logging.getLogger(__name__)

_SEPARATOR = b"\n"  # JSON has none.
_MOST_SITES = 4096


class Lines:
    def __init__(self) -> None:
        self.comparing = True
        self._marked: dict[tuple[bytes, int, int], bytes] = {}

    def mark(self, request: Request) -> bytes:
        """An unnamed reduction's signature, with its line."""
        assert request.site is not None
        code, offset = request.site
        key = request.signature.encoded, code.co_firstlineno, offset  # A code object is slow to hash.
        try:
            return self._marked[key]
        except KeyError:
            if len(self._marked) == _MOST_SITES:
                self._marked.clear()
            # A root is expected to have a branch of its own.
            line = request.call_site if request.signature.root is None else ""
            marked = self._marked[key] = key[0] + _SEPARATOR + line.encode(errors="replace")
            return marked

    def compare(self, accounts: Mapping[int, Account], job_rank: int) -> None:
        """Every rank calls it with the same accounts, of unnamed requests that are about to run together."""
        first = min(accounts)
        signature = accounts[first].signature
        differ = len({account.call_site for account in accounts.values()}) > 1
        if self.comparing and differ and signature.op and signature.root is None:
            self.comparing = False
            if job_rank == first:
                log.warning(
                    "%s: unnamed calls from different lines were paired up, by their order.\n%s\nIf they are "
                    "not the same quantity, some rank has skipped a call. If they are, give them one name=.",
                    signature.collective,
                    "\n".join(table(accounts, lambda signature: signature.collective)),
                )


def unmark(encoded: bytes) -> bytes:
    return encoded.partition(_SEPARATOR)[0]
