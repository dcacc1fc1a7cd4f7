"""The search and the defaults, with made-up times and hosts."""

import random

import pytest

from ringreduce.coordinator.autotune.search import DEFAULT, Search
from ringreduce.settings import Settings
from ringreduce.transports.defaults import KIB, choose
from ringreduce.transports.topology import Place


def run(costs, disturbance=lambda sample: 1, search=None, kind="work"):
    search = search or Search(len(costs), warmup=3, samples=20)
    while not search.is_complete(kind):
        search.add(kind, costs[search.turn(kind)] * disturbance(search.taken(kind)))
    return search


def test_candidates_take_turns_there_and_back_after_the_warmup():
    search, turns = Search(3, warmup=2, samples=1), []
    while not search.is_complete("work"):
        turns.append(search.turn("work"))
        search.add("work", 1.0)
    assert turns == [0, 0, 0, 1, 2, 2, 1, 0, 0, 1, 2, 2, 1, 0]
    assert search.turn("work") == DEFAULT


def test_the_fastest_wins_whatever_the_warmup_took():
    verdict = run([1, 0.9, 0.5, 2], lambda sample: 100 if sample < 3 else 1).verdict()
    assert verdict == (2, pytest.approx(0.5))


def test_a_slight_gain_leaves_the_default():
    assert run([1, 0.98, 1, 1]).verdict().winner == DEFAULT


@pytest.mark.parametrize("rate", [0.95, 1.05])
def test_drift_neither_makes_a_winner_nor_hides_one(rate):
    assert run([1, 1, 1, 1], lambda sample: rate**sample).verdict().winner == DEFAULT
    assert run([1, 0.7, 1, 1], lambda sample: rate**sample).verdict().winner == 1


@pytest.mark.parametrize("factor", [0.01, 100])
@pytest.mark.parametrize("odd", [3, 4, 9, 22])
def test_one_odd_sample_changes_nothing(odd, factor):
    assert run([1, 1, 1, 1], lambda sample: factor if sample == odd else 1).verdict().winner == DEFAULT
    assert run([1, 0.8, 1, 1], lambda sample: factor if sample == odd else 1).verdict().winner == 1


def test_noise_seldom_makes_a_winner_or_hides_one():
    noise = random.Random(0)

    def winners(costs):
        return [run(costs, lambda _: noise.lognormvariate(0, 0.05)).verdict().winner for _ in range(200)]

    assert winners([1, 1, 1, 1]).count(DEFAULT) >= 180
    assert winners([1, 1, 0.75, 1]).count(2) >= 190


@pytest.mark.parametrize(("more_small_work", "winner"), [(0, 1), (10_000, DEFAULT)])
def test_kinds_of_work_count_by_the_time_that_they_take(more_small_work, winner):
    search = run([0.01, 0.02], search=run([1, 0.8], kind="large"), kind="small")
    for _ in range(more_small_work):
        search.count("small")
    assert search.verdict().winner == winner


def places(*ranks_per_host, cores=64, cache=1024 * KIB):
    hosts = [host for host, ranks in enumerate(ranks_per_host) for _ in range(ranks)]
    return [Place(f"host{host}", "", 0, frozenset(range(cores)), cache) for host in hosts]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (places(2), ("shared_memory", 256, 0)),
        (places(2, cache=0), ("shared_memory", 256, 0)),
        (places(2, cache=512 * KIB), ("shared_memory", 128, 0)),
        (places(3, cores=2), ("shared_memory", 512, 0)),
        (places(8, cores=2), ("shared_memory", 256, 0)),
        (places(64), ("shared_memory", 1024, 0)),
        (places(*[1] * 64), ("ring", 0, 256)),
        (places(2, 2), ("hierarchical", 256, 256)),
        (places(8, 8, 8, 8), ("hierarchical", 256, 128)),
        (places(*[8] * 64), ("hierarchical", 256, 64)),
        (places(8, *[1] * 63), ("hierarchical", 256, 256)),
    ],
)
def test_defaults_follow_the_layout(layout, expected):
    assert choose(layout, Settings()) == (expected[0], expected[1] * KIB, expected[2] * KIB)


def test_settings_win_over_defaults():
    pinned = Settings(transport="hierarchical", slot_bytes=512, segment_bytes=128)
    assert choose(places(1, 1), pinned) == ("hierarchical", 512, 128)
