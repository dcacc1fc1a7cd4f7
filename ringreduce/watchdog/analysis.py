"""Who waits for whom, from the ranks' answers. Pure functions, whose work is shared among equal waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ringreduce.watchdog.plan import Message, Wait
from ringreduce.watchdog.records import Record

Answers = Mapping[int, Message]


class Survey:
    def __init__(self, records: Sequence[Record], answers: Answers) -> None:
        self.records, self.answers = records, answers
        self._missing: dict[tuple[str, str], frozenset[int]] = {}
        self._at_rest: dict[str, bool] = {}

    def waits(self, rank: int, stranded: bool = False) -> list[Wait]:
        """With `stranded`, also those that a rank's leaving has cut short."""
        answer = self.answers.get(rank, {})
        if "waits" not in answer:
            return self.records[rank].waits
        return [Wait(*each) for each in answer["waits"] + (answer["stranded"] if stranded else [])]

    def missing(self, wait: Wait) -> frozenset[int]:
        """The ranks that have not asked for it, or cannot say. None, once its transfer has begun."""
        operation = wait.group, wait.key
        if operation not in self._missing:
            states = {rank: self._state(rank, wait) for rank in wait.ranks}
            begun = any(
                state and state["transferring"] and wait.key in state["has"] for state in states.values()
            )
            self._missing[operation] = frozenset(
                rank
                for rank, state in states.items()
                if not state or not (begun or state["joined"] or wait.key in state["has"])
            )
        return self._missing[operation]

    def deadlocked(self, stuck: set[int]) -> set[int]:
        """Those of `stuck` that can never go on, because each of their waits needs another of them."""
        caught = {
            rank
            for rank in stuck
            if self.answers.get(rank, {}).get("stuck_episode") == self.records[rank].episode
            and all(map(self.is_at_rest, self.records[rank].waits))
        }
        needs: dict[frozenset[int], list[int]] = {}
        for rank in caught:
            for wait in self.records[rank].waits:
                needs.setdefault(self.missing(wait), []).append(rank)
        while hopeful := [missing for missing in needs if caught.isdisjoint(missing)]:
            for missing in hopeful:
                caught.difference_update(needs.pop(missing))
        return caught

    def culprits(self, waiting: Sequence[int]) -> set[int]:
        """The missing ranks, without those that only pass a wait on."""
        waits = [wait for record in self.records for wait in record.waits]
        missing: set[int] = set().union(*{self.missing(wait) for wait in waits})
        answered = (rank for rank in missing if "waits" in self.answers.get(rank, {}))
        return missing - {rank for rank in answered if self.records[rank].waits} or missing or set(waiting)

    def _state(self, rank: int, wait: Wait) -> Message | None:
        state: Message | None = self.answers.get(rank, {}).get("groups", {}).get(wait.group)
        return state

    def is_at_rest(self, wait: Wait) -> bool:
        """No verdict and no data is on its way within that process set."""
        if wait.group not in self._at_rest:
            states = [state for rank in wait.ranks if (state := self._state(rank, wait))]
            moving = any(state["transferring"] for state in states)
            self._at_rest[wait.group] = not moving and len({state["matched"] for state in states}) == 1
        return self._at_rest[wait.group]
