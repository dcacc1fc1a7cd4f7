"""The judge after a death, in orders of events that real ranks produce only now and then."""

import asyncio

import pytest

from ringreduce.watchdog.judge import Judge
from ringreduce.watchdog.plan import Timing


@pytest.mark.parametrize("race", ["killed between two jobs", "the launcher ends the other rank"])
def test_a_killed_rank_is_reported_though_nobody_is_seen_waiting(race):
    reports = []

    async def hold():
        def obey(order):
            if order["kind"] == "ask" and "launcher" in race:
                judge.hear({"kind": "gone", "rank": 0, "code": -15})

        judge = Judge([("node0", [0, 1])], Timing(30, 10, 1800, 60, 10), obey, reports.append)
        for rank in 0, 1:
            judge.hear({"kind": "awake", "rank": rank})
        if "between" in race:
            judge.hear({"kind": "left", "rank": 1, "generation": 1})
        judge.hear({"kind": "gone", "rank": 1, "code": -9})
        await asyncio.wait_for(judge.run(), 10)

    asyncio.run(hold())
    assert reports == ["ringreduce watchdog: rank 1 on node0 died of SIGKILL.\nThe job ends.\n"]
