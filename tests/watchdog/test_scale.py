"""The judge of 1,024 ranks, whose messages are simulated."""

import asyncio
import json
import math
import time

from ringreduce.watchdog.judge import Judge
from ringreduce.watchdog.plan import Timing, Wait

SIZE = 1024
HOSTS = [(f"node{host}", list(range(8 * host, 8 * host + 8))) for host in range(SIZE // 8)]


def simulate(wait_of, seconds):
    """Returns the reports and the orders."""
    reports, orders = [], []
    waits = [json.loads(json.dumps([wait] if (wait := wait_of(rank)) else [])) for rank in range(SIZE)]

    def answer(rank, question):
        state = {"matched": 7, "transferring": False, "joined": False}
        groups = {"0 set ranks 0-1023": {**state, "has": []}}
        groups |= {group: {**state, "has": [key]} for *_, group, key in waits[rank]}
        facts = {"waits": waits[rank], "stranded": [], "stuck_episode": 1, "stack": [f"line {rank % 100}"]}
        return {"kind": "answer", "rank": rank, "question": question, "groups": groups, **facts}

    def obey(order):
        orders.append(order)
        for rank in range(SIZE) if order["kind"] == "ask" else ():
            judge.hear(answer(rank, order["question"]))

    async def run():
        session = asyncio.create_task(judge.run())
        for rank, own in enumerate(waits):
            judge.hear({"kind": "awake", "rank": rank})
            judge.hear(
                {"kind": "waits", "rank": rank, "waits": own, "age": 0, "stuck": bool(own), "episode": 1}
            )
        for _ in range(seconds // 5):
            judge.tick(5)
            await asyncio.sleep(0)
        session.cancel()

    judge = Judge(HOSTS, Timing(30, 10, math.inf, 60, 10), obey, reports.append)
    began = time.process_time()
    asyncio.run(run())
    assert time.process_time() - began < 3
    return reports, orders


def everyones(name):
    return Wait(f"allreduce {name!r}", "train.py:9", [(0, SIZE)], "0 set ranks 0-1023", f"named {name}")


def test_one_late_rank_costs_a_few_questions_and_a_few_lines():
    reports, orders = simulate(lambda rank: rank != 700 and everyones("loss"), 250)
    assert [report.splitlines()[0] for report in reports] == [
        f"ringreduce watchdog: rank 700 on node87 has kept others waiting for {age} s."
        for age in (30, 60, 120, 240)
    ]
    assert "ranks 0-699, 701-1023  allreduce 'loss'" in reports[0] and len(reports[0].splitlines()) == 5
    assert [order["kind"] for order in orders] == ["ask"] * 5


def test_a_deadlock_in_which_every_rank_differs_fits_on_a_screen():
    (report,), orders = simulate(lambda rank: everyones(f"layer {rank}"), 15)
    assert "deadlock: ranks 0-1023" in report and "and 1008 more" in report and len(report.splitlines()) < 24
    assert orders[-1] == {"kind": "end", "cause": "deadlock", "ranks": list(range(SIZE))}


def test_a_chain_of_waits_is_traced_to_its_end():
    def for_the_next(rank):
        return rank < SIZE - 1 and Wait("message", "", [(rank, rank + 2)], f"0 pair {rank}", "named #1")

    (report,), _ = simulate(for_the_next, 30)
    assert report.startswith("ringreduce watchdog: rank 1023 on node127 has kept others waiting")
