"""One run from init() to shutdown(): where the ranks are, and their process sets."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ringreduce._native import PeerLeft
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.coordinator.request import Request, find_call_site
from ringreduce.coordinator.signature import Signature
from ringreduce.errors import RingreduceError, name_ranks, rank_table
from ringreduce.process_sets import ProcessSet, global_process_set, registered
from ringreduce.settings import Settings
from ringreduce.timeline.control import Timeline
from ringreduce.transports.cuda import watch
from ringreduce.transports.group import Group
from ringreduce.transports.topology import Place, Topology
from ringreduce.transports.wire import Wire
from ringreduce.version import __version__
from ringreduce.watchdog import member

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Job:
    """Making one is collective over `comm`, which stays the caller's. Without it, there is one rank."""

    def __init__(self, comm: Intracomm | None, settings: Settings) -> None:
        self.settings = settings
        self.comm = _meet(comm) if comm else None
        self.rank = comm.Get_rank() if comm else 0
        own = Place.here(settings.host_id), {"ringreduce's version": __version__, **settings.agreed()}
        introductions = self.comm.allgather(own) if self.comm else [own]
        _check_alike([terms for _, terms in introductions])
        self.places = [place for place, _ in introductions]
        self.size = len(self.places)
        self.topology = Topology((place.host for place in self.places), self.rank)
        self.timeline = Timeline(self.comm and _duplicate(self.comm), own[0].hostname, settings)

        self.coordinators: list[Coordinator] = []
        self._families: dict[ProcessSet, list[ProcessSet]] = {}  # What one call of add() has registered.
        self._pairs: dict[int, Pair] = {}
        self._pairing = threading.Lock()
        self._numbers = itertools.count()
        self.departed: set[int] = set()  # Ranks that have left, as far as the watchdog has had to say.
        watch.set_deadline(member.timing_of(settings).shutdown)
        if self.comm:
            member.attach(self.comm, settings, self.coordinators, self.departed.add)
        self._register(global_process_set, list(range(self.size)))

    def add(self, process_set: ProcessSet) -> None:
        """Collective. Each part of a split communicator becomes a set, and this rank's is `process_set`."""
        parts = self._parts_of(process_set)
        self._agree("add_process_set", parts)
        for ranks in parts:
            if not ranks or len(set(ranks)) < len(ranks) or not 0 <= ranks[0] <= ranks[-1] < self.size:
                raise ValueError(
                    f"rank {self.rank}: a process set takes distinct ranks below {self.size}, not {ranks}."
                )
            if any(ranks == each.ranks for each in registered):
                raise ValueError(
                    f"rank {self.rank}: there is already a process set of {name_ranks(ranks)}. Use that one."
                )
        own = next((ranks for ranks in parts if self.rank in ranks), parts[0])
        self._families[process_set] = [process_set if ranks is own else ProcessSet(ranks) for ranks in parts]
        for each, ranks in zip(self._families[process_set], parts, strict=True):
            self._register(each, ranks)

    def remove(self, process_set: ProcessSet) -> bool:
        """Collective."""
        if process_set not in self._families:
            return False
        self._agree("remove_process_set", [each.ranks for each in self._families[process_set]])
        for each in self._families.pop(process_set):
            if coordinator := each.unregister():
                self.coordinators.remove(coordinator)
                coordinator.begin_closing(abandon=False)
                _await_closed(coordinator, abandon=False)
        return True

    def pair_with(self, peer: int) -> Pair:
        with self._pairing:
            if peer not in self._pairs:
                self._pairs[peer] = Pair(self, peer)
                self.coordinators.append(self._pairs[peer].coordinator)
        return self._pairs[peer]

    def connect(self, group: Group, tag: int) -> None:
        """Collective over the group. Calls that overlap in time need different tags."""
        comm = self.comm and self.comm.Create_group(self.comm.Get_group().Incl(group.ranks), tag)
        group.connect(comm, [self.places[rank] for rank in group.ranks], self.settings)

    def close(self, abandon: bool) -> None:
        for coordinator in self.coordinators:  # All at once: a peer may be waiting in any of them.
            coordinator.begin_closing(abandon)
        for process_set in list(registered):
            process_set.unregister()
        for coordinator in self.coordinators:
            _await_closed(coordinator, abandon)
        member.note_shutdown()
        self.timeline.close(abandon)
        if self.comm and Wire.usable():
            self.comm.Free()

    def _parts_of(self, process_set: ProcessSet) -> list[list[int]]:
        if process_set.mpi_comm is None or self.comm is None:
            return [list(process_set.ranks or ())]
        members = process_set.mpi_comm  # It is COMM_NULL on a rank that a split has left out.
        own = members.Get_group().Translate_ranks(None, self.comm.Get_group()) if members else []
        self._agree("add_process_set", "of a communicator")
        parts = {tuple(sorted(part)) for part in self.comm.allgather(own) if part}
        return [list(part) for part in sorted(parts)] or [[]]

    def _agree(self, action: str, subject: object) -> None:
        request = Request()
        request.signature = Signature(action, purpose=f"the process sets {subject}")
        global_process_set.coordinator().run(request)

    def _register(self, process_set: ProcessSet, ranks: list[int]) -> None:
        coordinator = None
        if self.rank in ranks:
            group = Group(ranks, self.rank)
            self.connect(group, tag=0)
            coordinator = Coordinator(group, self.settings)
            self.coordinators.append(coordinator)
        process_set.register(next(self._numbers), ranks, self.rank, coordinator)


class Pair:
    """Two ranks that send each other messages. They connect on first use, in the background."""

    _GREETING_TAG = 32767  # The highest that every MPI allows.

    def __init__(self, job: Job, peer: int) -> None:
        assert job.comm is not None
        self._job, self._peer, self._wire = job, peer, Wire(job.comm)
        self._group = Group(sorted([job.rank, peer]), job.rank)
        self._numbers = {rank: itertools.count(1) for rank in self._group.ranks}
        self._greetings = [
            post(bytearray(), peer, self._GREETING_TAG) for post in (job.comm.Isend, job.comm.Irecv)
        ]
        self._waited = 0.0
        self.coordinator = Coordinator(self._group, job.settings, self._connect)

    def next_number(self, sender: int) -> int:
        return next(self._numbers[sender])

    def _connect(self, patience: float) -> None:
        """MPI's blocking calls spin and cannot be left, so first make sure that the peer is there."""
        if self._peer in self._job.departed:
            raise PeerLeft(self._peer)
        while any(self._greetings):
            if not self._wire.wait_some(filter(None, self._greetings), patience, self._waited):
                self._waited += patience
                return
        self._job.connect(self._group, tag=1 + sum(self._group.ranks) % (self._GREETING_TAG - 1))


def _await_closed(coordinator: Coordinator, abandon: bool) -> None:
    coordinator.await_closed()
    if not abandon and not coordinator.broken:  # Or else a transfer may still use the memory.
        coordinator.group.release()


def _meet(comm: Intracomm) -> Intracomm:
    init = Request()
    init.site = find_call_site(1)
    with member.starting(comm, init):
        return _duplicate(comm)


def _duplicate(comm: Intracomm) -> Intracomm:
    """MPI's blocking calls spin, so this is where a rank that is early waits."""
    duplicate, request = comm.Idup()
    Wire(comm).wait([request])
    return duplicate


def _check_alike(terms: Sequence[dict[str, object]]) -> None:
    for name in terms[0]:
        values = [str(own.get(name)) for own in terms]
        if len(set(values)) > 1:
            rows = "\n".join(rank_table(enumerate(values)))
            raise RingreduceError(
                f"init: the ranks disagree on {name}.\n{rows}\nMake it the same on every host. "
                "mpirun forwards a variable only when given -x NAME."
            )
