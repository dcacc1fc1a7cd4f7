"""A first exchange under a deadline. MPI starts happily on a broken network, and hangs on its first send."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from itertools import chain

from mpi4py import MPI

from ringreduce.errors import RingreduceError, name_ranks
from ringreduce.mpi import devices, launchers, tuning
from ringreduce.mpi.library import Vendor

_TAG = 32767  # The highest that every MPI allows, to stay clear of a script's own messages.
# Open MPI deals small messages out to its interfaces in turn, and stripes large ones over all of them.
# The large one also takes RDMA's zero-copy path, which needs locked memory.
_SIZES = [1] * 8 + [1 << 19]
_COMPARING_NOTES = 2.0  # Seconds for failed ranks to learn about each other.
_LATE = 1800.0
_log = logging.getLogger(__name__)
_unfinished: list[object] = []  # Requests hold their buffers, to which MPI may still write.


def partners(rank: int, size: int) -> list[int]:
    """The ranks at distances 1, 2, 4, ... either way: the ring's neighbours and dissemination's partners."""
    distances = [1 << power for power in range((size - 1).bit_length())]
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})


def _wait(requests: Sequence[MPI.Request], deadline: float) -> bool:
    began = time.monotonic()
    while not MPI.Request.Testall(requests):
        now = time.monotonic()
        if now > deadline:
            return False
        # Sleep a tenth of the time so far. Open MPI looks at new connections on some polls only.
        if not any(MPI.Request.Testall(requests) for _ in range(16)):
            time.sleep(min((now - began) / 10, 0.02))
    return True


def make(world: MPI.Intracomm, vendor: Vendor, timeout: float, together: bool) -> None:
    """Exchange messages with each partner, or raise an error that names the hosts and the cure.

    Unless the ranks are known to come `together`, silence may be a rank that is only late. The error is then
    a warning at first.
    """
    requests: dict[int, list[MPI.Request]] = {peer: [] for peer in partners(world.rank, world.size)}
    barrier: list[MPI.Request] = []  # It makes all ranks fail together, even those whose own links work.

    def finishes_in(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(MPI.Exception):  # Some transports give up by themselves.
            for peer in (peer for peer in requests if not requests[peer]):
                requests[peer] += [world.Irecv(bytearray(size), peer, _TAG) for size in _SIZES]
                requests[peer] += [world.Isend(bytes(size), peer, _TAG) for size in _SIZES]
            if _wait(list(chain(*requests.values())), deadline):
                barrier[:] = barrier or [world.Ibarrier()]
                return _wait(barrier, deadline)
        return False

    if finishes_in(timeout):
        return
    silent = [peer for peer, own in requests.items() if not (own and _is_done(own))]
    message = _explain(world.rank, silent, vendor, timeout)
    if not together:
        _log.warning(f"{message}\nSome rank may only be late for init(), so this one waits {_LATE:g} s more.")
        if finishes_in(_LATE):
            return
    _unfinished.append(requests)
    raise RingreduceError(message)


def _is_done(requests: Sequence[MPI.Request]) -> bool:
    try:
        return MPI.Request.Testall(requests)
    except MPI.Exception:
        return False


def _describe_peers(rank: int, description: str, peers: Iterable[int]) -> dict[int, str]:
    """Swap descriptions through the launcher's name service, which does not use the broken network."""
    found: dict[int, str] = {}

    def swap() -> None:
        with contextlib.suppress(MPI.Exception):
            # Port names have a length limit, and Hydra's protocol cannot carry spaces.
            MPI.Publish_name(f"ringreduce-{rank}", description[: MPI.MAX_PORT_NAME - 1].replace(" ", "+"))
            time.sleep(_COMPARING_NOTES / 2)
            for peer in peers:
                with contextlib.suppress(MPI.Exception):
                    found[peer] = MPI.Lookup_name(f"ringreduce-{peer}").replace("+", " ")

    thread = threading.Thread(target=swap, daemon=True)
    thread.start()
    thread.join(_COMPARING_NOTES)
    return dict(found)


def _explain(rank: int, silent: list[int], vendor: Vendor, timeout: float) -> str:
    own = devices.summary()
    by_host = {own: [rank]}
    for peer, description in _describe_peers(rank, own, silent).items():
        by_host.setdefault(description, []).append(peer)
    peers = name_ranks(silent) if silent else "some ranks"
    lines = [
        f"rank {rank} on {socket.gethostname()} could not finish a first exchange with {peers} in "
        f"{timeout:g} s (RINGREDUCE_START_TIMEOUT).",
        *(f"  {name_ranks(ranks)} on {description}" for description, ranks in by_host.items()),
        "Check the firewalls between these hosts, and any MPI settings of your own."
        if launchers.INIT_PIPE in os.environ  # ringrun has chosen and tested the interface.
        else tuning.interface_advice(vendor),
    ]
    return "\n".join(lines)
