"""Starts a warden on each host, from its first rank."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ringreduce import memfd
from ringreduce.mpi import devices, launchers, tuning
from ringreduce.mpi.library import Vendor
from ringreduce.transports.topology import Topology
from ringreduce.watchdog.plan import SECRET_BYTES, Plan, Timing, encode

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

log = logging.getLogger(__name__)

_WARDEN = "import sys; sys.path.append(sys.argv[1]); from ringreduce.watchdog.warden import main; main()"


class Introduction(NamedTuple):
    hostname: str
    neighbourhood: tuple[object, ...]  # Ranks that share it can reach one warden without a network.
    pid: int
    earlier: object  # The same on all ranks if they can keep the watchdog that they have.


def start_wardens(comm: Intracomm, timing: Timing, everyone: list[Introduction]) -> tuple[bytes, str, bool]:
    """Collective, also where it fails. The secret, this host's address, and whether this rank leads here."""
    topology = Topology((each.neighbourhood for each in everyone), comm.Get_rank())
    secret = os.urandom(SECRET_BYTES)
    address = f"\0ringreduce-{os.urandom(12).hex()}"  # Abstract, so that it leaves no file behind.
    leads, addresses, port = topology.local_rank == 0, [], 0
    with contextlib.ExitStack() as listeners:
        local = network = None
        with or_go_without():
            if leads:
                local = listeners.enter_context(socket.socket(socket.AF_UNIX))
                local.bind(address)
                local.listen(socket.SOMAXCONN)
            if topology.rank == 0 and len(topology.hosts) > 1:
                addresses = _own_addresses()
                only = addresses[0] if len(addresses) == 1 else ""
                network = listeners.enter_context(socket.create_server((only, 0), backlog=socket.SOMAXCONN))
                port = network.getsockname()[1]
        offers = comm.allgather((secret, address, addresses, port) if leads else None)
        secret, _, addresses, port = offers[0]
        with or_go_without():
            if local:
                hosts = [(everyone[ranks[0]].hostname, ranks) for ranks in topology.hosts]
                pids = [everyone[rank].pid for rank in topology.local_ranks]
                if topology.host:  # An address that this host has too most likely leads back to it.
                    own = {each.address for each in devices.interfaces()}
                    addresses = [each for each in addresses if each not in own] or addresses
                descriptors = local.fileno(), network.fileno() if network else None
                place = hosts, topology.host, pids
                _spawn(Plan(secret.hex(), timing, _is_abrupt(), *place, addresses, port, *descriptors))
    return secret, offers[topology.local_ranks[0]][1], leads


@contextlib.contextmanager
def or_go_without() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning(
            f"The watchdog cannot start ({error}). The job goes on, but a hang will not be explained."
        )


def _is_abrupt() -> bool:
    launcher = launchers.detect(os.environ)
    return bool(launcher and launcher.vendor is Vendor.MPICH and "RINGREDUCE_RANK" not in os.environ)


def _own_addresses() -> list[str]:
    """Those of the interfaces that MPI was told to use, so that a cut link cuts the watchdog's too."""
    interfaces = devices.interfaces()
    names = os.environ.get(tuning.TCP_INCLUDE, "").split(",")
    chosen = [each for each in interfaces if each.name in names or each.subnet in names]
    real = [each for each in interfaces if not each.name.startswith(devices.CONTAINER_BRIDGES)]
    return [each.address for each in chosen or real or interfaces]


def _spawn(plan: Plan) -> None:
    """As nobody's child, and in a session of its own: what stops or kills a rank must not reach it."""
    with open(memfd.create("warden's plan"), "w+b") as file:  # Arguments are public, and it has a secret.
        file.write(encode(plan))
        file.seek(0)
        descriptors = [file.fileno(), plan.local_listener, *filter(None, [plan.network_listener])]
        warden = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _WARDEN,
            str(Path(__file__).parents[2]),
            str(file.fileno()),
        ]
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *warden],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
