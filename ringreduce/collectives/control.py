"""barrier and join: collectives that carry no data."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ringreduce.collectives.allreduce import AbsentAllreduce
from ringreduce.coordinator import request
from ringreduce.coordinator.signature import Signature
from ringreduce.process_sets import ProcessSet, global_process_set, registered
from ringreduce.transports.cuda.flight import arrive_all

# Front ends add what must precede a join, and what must follow it, given each set's last rank.
before_join: list[Callable[[], None]] = []
after_join: list[Callable[[Mapping[ProcessSet, int]], None]] = []
# By collective: what a rank that has joined does for a joinable request that is not an allreduce.
stand_ins: dict[str, Callable[[Signature, ProcessSet], request.Request]] = {}


class Barrier(request.Request):
    """Being matched is all there is to it."""

    signature = Signature("barrier", joinable=True)


stand_ins["barrier"] = lambda *_: Barrier()


class Join(request.Join):
    def __init__(self, process_set: ProcessSet, device: int) -> None:
        self._process_set, self._device = process_set, device

    def stand_in(self, signature: Signature) -> request.Request:
        if make := stand_ins.get(signature.collective):
            return make(signature, self._process_set)
        return AbsentAllreduce(signature, self._device)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait for every rank, and for all that they had submitted in common before."""
    coordinator = process_set.coordinator()
    coordinator.run(Barrier())
    coordinator.release_finished_names()
    arrive_all()


def join(device: int = -1) -> int:
    """Wait until every rank has called join(), and return the last one that did.

    Meanwhile this rank takes part in the allreduces of all its process sets, with values that change nothing.
    An average is still divided by the number of all ranks.
    `device` is this rank's GPU, and is needed only if no collective has used it yet.
    """
    global_process_set.coordinator()  # Raises before init().
    for prepare in before_join:
        prepare()
    joins = {each: Join(each, device) for each in registered if each.included()}
    for process_set, joining in joins.items():
        process_set.coordinator().submit(joining)
    for process_set, joining in joins.items():
        process_set.coordinator().wait(joining)
    last_ranks: dict[ProcessSet, int] = {each: joining.result for each, joining in joins.items()}
    for react in after_join:
        react(last_ranks)
    return last_ranks[global_process_set]
