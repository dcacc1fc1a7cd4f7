"""The watchdog's words. Each report has the cause first, then the ranks in groups, then the cure."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence

from ringreduce.errors import by_value, capped, name_hosts, name_ranks, name_signal, printable, rank_table
from ringreduce.watchdog.analysis import Survey
from ringreduce.watchdog.plan import Plan
from ringreduce.watchdog.records import Record

_MOST_STACKS = 8


def death(survey: Survey, culprits: Collection[int]) -> str:
    fates = by_value((rank, _fate(survey.records[rank])) for rank in culprits)
    causes = [f"{_who(survey, ranks)} {fate}" for fate, ranks in fates.items()]
    others = [rank for rank in range(len(survey.records)) if rank not in culprits]
    rows = _wait_rows(survey, others, stranded=True)
    lines = capped(causes, _MOST_STACKS)
    lines += ["The job ends. These ranks were waiting:", *rows] if rows else ["The job ends."]
    if rows and not any(survey.records[rank].failed for rank in culprits):
        lines.append(
            "Every rank must make the same collective calls; one that runs out of data early can call join()."
        )
    return _report(lines)


def silence(survey: Survey, culprits: Collection[int], seconds: float) -> str:
    def cause(rank: int) -> str:
        record = survey.records[rank]
        if record.unreachable_since is None and not record.lost:
            return f"frozen for {seconds:g} s: stopped by a signal or a debugger, or starved of memory."
        return f"unreachable for {seconds:g} s: the link is cut, or the host is down."

    causes = by_value((rank, cause(rank)) for rank in sorted(culprits))
    lines = [f"{_who(survey, ranks)} {_has(ranks)} been {text}" for text, ranks in causes.items()]
    rows = _wait_rows(survey, [rank for rank, record in enumerate(survey.records) if record.running])
    lines += ["The job ends. These ranks were waiting:", *rows] if rows else ["The job ends."]
    return _report([*lines, "To allow longer pauses, raise --silence-seconds; 0 is never."])


def deadlock(survey: Survey, caught: Collection[int]) -> str:
    return _report(
        [
            f"deadlock: {name_ranks(caught)} are blocked in operations that can never match. The job ends.",
            *_wait_rows(survey, sorted(caught), with_missing=True),
            "Make the same calls, with the same names and process sets, on every rank. Where their order "
            "differs, start them all with the _async forms before you wait for any.",
        ]
    )


def stall(
    survey: Survey, waiting: Sequence[int], culprits: Collection[int], age: float, limit: float, now: float
) -> str:
    if not any(survey.records[rank].watched for rank in culprits):
        cause = f"{_who(survey, waiting)} {_has(waiting)} been waiting for {age:.0f} s."
    elif not _is_the_network(survey, waiting, culprits):
        cause = f"{_who(survey, culprits)} {_has(culprits)} kept others waiting for {age:.0f} s."
    else:
        cause = f"every rank has come, but after {age:.0f} s the data has not arrived. Check the network."
    flag = "--stall-check-shutdown-time-seconds"
    if age >= limit:
        outlook = f"The job ends. If the wait is meant to be this long, raise {flag}; 0 is never."
    elif limit == math.inf:
        outlook = "The job goes on."
    else:
        outlook = f"The job goes on, and ends if the wait reaches {limit:g} s ({flag})."
    rows = _wait_rows(survey, waiting, with_missing=True)
    states = _states(survey, sorted(culprits), now)
    return _report([cause, *rows, *states, *_hints(survey, waiting, culprits), outlook])


def overview(survey: Survey, now: float) -> str:
    return _report(["what every rank is doing now.", *_states(survey, range(len(survey.records)), now)])


def not_connected(hosts: Sequence[tuple[str, list[int]]], plan: Plan) -> str:
    ranks = name_ranks(rank for _, ranks in hosts for rank in ranks)
    return _report(
        [
            f"{name_hosts(name for name, _ in hosts)} ({ranks}) could not connect to {plan.hosts[0][0]} "
            f"({', '.join(plan.judge_addresses)}) on TCP port {plan.judge_port} within "
            f"{plan.timing.connect:g} s. Is there a firewall?",
            "The job goes on, and each host watches its own ranks. A deadlock or a cut link between hosts "
            "will show only as a stall. Allow TCP between the job's hosts, on all unprivileged ports.",
        ]
    )


def _is_the_network(survey: Survey, waiting: Sequence[int], culprits: Collection[int]) -> bool:
    """Nobody is missing; or those that are still wait for a round that the others have finished."""
    waits = [wait for rank in waiting for wait in survey.records[rank].waits]
    if not any(map(survey.missing, waits)):
        return True
    all_wait = all(survey.answers.get(rank, {}).get("waits") for rank in culprits)
    return all_wait and not all(map(survey.is_at_rest, waits))


def _hints(survey: Survey, waiting: Sequence[int], culprits: Collection[int]) -> list[str]:
    answers = [survey.answers.get(rank, {}) for rank in culprits]
    if any(answer.get("script_ended") and not answer["waits"] for answer in answers):
        return ["Python waits for those even after sys.exit(). Stop them first, or use daemon threads."]
    if all(answer.get("waits") for answer in answers) and not _is_the_network(survey, waiting, culprits):
        return ["They wait for each other: a deadlock, unless another thread submits what is missing."]
    return []


def _report(lines: Sequence[str]) -> str:
    """Names and messages are the user's text, and must not steer a terminal."""
    plain = "\n".join(map(printable, "\n".join(lines).split("\n")))
    return f"ringreduce watchdog: {plain}\n"


def _has(ranks: Collection[int]) -> str:
    return "has" if len(ranks) == 1 else "have"


def _who(survey: Survey, ranks: Collection[int]) -> str:
    return f"{name_ranks(ranks)} on {name_hosts(survey.records[rank].host for rank in sorted(ranks))}"


def _fate(record: Record) -> str:
    if record.raised:
        summary, _, where = record.raised.rpartition("\n")
        return f"raised an exception at {where}: {summary}".replace("\n", "\n    ")
    if record.code is not None and record.code < 0:
        return f"died of {name_signal(-record.code)}."
    if record.code is not None:
        return f"exited with status {record.code}."
    if record.gone:
        return "vanished: a signal (out of memory?) or os._exit()."
    if record.wanted_code:
        return f"called sys.exit({record.wanted_code}), and Python waits for its non-daemon threads."
    return "exited." if record.exiting else "called shutdown()."


def _wait_rows(
    survey: Survey, ranks: Iterable[int], stranded: bool = False, with_missing: bool = False
) -> list[str]:
    said = []
    name_once = functools.cache(name_ranks)
    for rank in ranks:
        for wait in survey.records[rank].waits if with_missing else survey.waits(rank, stranded):
            whole_job = [list(each) for each in wait.members] == [[0, len(survey.records)]]
            among = "" if whole_job or " pair " in wait.group else f" among {wait.group.split(' ', 2)[2]}"
            missing = with_missing and survey.missing(wait)
            needs = f"waits for {name_once(missing)}" if missing else ""
            said.append((rank, (wait.label + among, wait.call_site, needs)))
    return rank_table(said)


def _states(survey: Survey, ranks: Iterable[int], now: float) -> list[str]:
    """Each rank's stack, with what else is known. The smallest groups come first: they are the odd ones."""

    def state(rank: int) -> str:
        record, answer = survey.records[rank], survey.answers.get(rank, {})
        waits = " and ".join(wait.label for wait in survey.waits(rank))
        if record.unreachable_since is not None:
            heading = f"unreachable for {now - record.unreachable_since:.0f} s"
        elif record.silent_since is not None:
            heading = "frozen: stopped by a signal or a debugger, or starved of memory"
        elif record.exiting:
            heading = "finished, and exiting"
        elif not record.running:
            heading = "not in touch with the watchdog"
        elif not answer:
            heading = "alive, but gave no answer"
        elif answer.get("holds_gil"):
            heading = "in a call that holds the GIL"
        elif answer.get("script_ended") and not waits:
            heading = "its script has ended, but a non-daemon thread or an exit handler has not"
        else:
            heading = f"waiting in {waits}" if waits else "running"
        return "\n  ".join([heading, *answer.get("stack", ())])

    groups = sorted(by_value((rank, state(rank)) for rank in ranks).items(), key=lambda group: len(group[1]))
    blocks = [f"{_who(survey, who)}: {text}" for text, who in groups]
    if len(blocks) <= _MOST_STACKS:
        return blocks
    rest = [rank for _, who in groups[_MOST_STACKS - 1 : -1] for rank in who]
    return [*blocks[: _MOST_STACKS - 1], f"{name_ranks(rest)}: elsewhere", blocks[-1]]
