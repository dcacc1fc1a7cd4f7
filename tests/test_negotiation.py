"""Whole jobs simulated in one process, against a model that simply knows what every rank has asked."""

import functools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringreduce.coordinator import vote
from ringreduce.coordinator.negotiation import Negotiation
from ringreduce.coordinator.vote import CONFLICT


class Job:
    def __init__(self, size, capacity, seed=0):
        self.ranks = [Negotiation(rank, size, capacity) for rank in range(size)]
        self.random = random.Random(seed)
        self.largest_vote = 0

    def round(self):
        """Merges along a random tree, with some votes counted twice. Returns each rank's matches."""
        votes = [vote.encode(rank.vote()) for rank in self.ranks]
        votes += self.random.choices(votes, k=2)
        self.random.shuffle(votes)
        self.largest_vote = max(map(len, votes))
        while len(votes) > 1:
            votes.insert(self.random.randrange(len(votes)), vote.merge_encoded([votes.pop(), votes.pop()]))
            self.largest_vote = max(self.largest_vote, len(votes[-1]))
        return [rank.apply(vote.decode(votes[0])) for rank in self.ranks]


class Model:
    """A request is (rank, name, signature, serial number)."""

    def __init__(self, size):
        self.pending = [[] for _ in range(size)]
        self.joined = set()

    def oldest(self, rank, name):
        return next((request for request in self.pending[rank] if request[1] == name), None)

    def is_ready(self, name):
        present = [self.oldest(rank, name) for rank in range(len(self.pending))]
        return any(present) and all(request or rank in self.joined for rank, request in enumerate(present))

    def check(self, matches_by_rank):
        for match in zip(*matches_by_rank, strict=True):
            (agreed,) = {signature for signature, _ in match}
            requests = [request for _, request in match if request]
            (name,) = {request[1] for request in requests}
            assert self.is_ready(name)
            assert [request for _, request in match] == [
                self.oldest(rank, name) for rank in range(len(match))
            ]
            signatures = {request[2] for request in requests}
            assert agreed == (signatures.pop() if len(signatures) == 1 else CONFLICT)
            for request in requests:
                self.pending[request[0]].remove(request)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 5), capacity=st.sampled_from([0, 1, 3, 100]), seed=st.integers(0, 2**32))
def test_random_programs_match_exactly_what_every_rank_has_asked(size, capacity, seed):
    job, model, choose = Job(size, capacity, seed), Model(size), random.Random(seed)
    names = [None, None, *"abcde"]

    def run_round():
        model.check(job.round())
        if job.ranks[0].last_to_join is not None:
            assert len(model.joined) == size
            assert len({rank.last_to_join for rank in job.ranks}) == 1
            assert not any(model.pending)
            model.joined.clear()

    for serial in range(250):
        rank, name, dice = choose.randrange(size), choose.choice(names), choose.random()
        if dice < 0.02 and rank not in model.joined:
            job.ranks[rank].join()
            model.joined.add(rank)
        elif dice < 0.2:
            run_round()
        elif dice < 0.25:  # Whatever is ready matches within two rounds.
            run_round()
            run_round()
            assert not any(map(model.is_ready, names))
        elif name is None or not model.oldest(rank, name):
            request = rank, name, b"rare" if choose.random() < 0.1 else b"usual", serial
            job.ranks[rank].add(name, request[2], request)
            model.pending[rank].append(request)


def submit_everywhere(job, names):
    for rank in job.ranks:
        for name in job.random.sample(names, len(names)):
            rank.add(name, b"a long signature " * 5, name)


@pytest.mark.parametrize("size", [2, 1024])
def test_a_request_seen_before_costs_about_a_bit_at_any_size(size):
    job, names = Job(size, 4096), [f"layer {i}" for i in range(160)]
    for _ in range(2):
        submit_everywhere(job, names)
        assert Counter(len(matches) for matches in job.round()) == {160: size}
    assert job.largest_vote < 60


def test_a_rank_that_is_far_ahead_votes_little():
    job = Job(2, 16)
    for serial in range(5000):
        job.ranks[0].add(None, b"x", serial)
        job.ranks[0].add(f"name {serial}", b"x", serial)
    job.round()
    for serial in range(3):
        job.ranks[1].add(None, b"x", serial)
        assert job.round() == [[(b"x", serial)]] * 2
        assert job.largest_vote < 1000


def test_join_reports_the_last_rank():
    job = Job(3, 16)
    for rank in 2, 0, 1:
        assert job.ranks[0].last_to_join is None
        job.ranks[rank].join()
        job.round()
    assert [rank.last_to_join for rank in job.ranks] == [1, 1, 1]


votes = st.builds(
    lambda cached, described, unnamed, joined: (cached, described, unnamed, bool(joined), joined),
    st.integers(-4, 15),
    st.dictionaries(st.sampled_from("ab"), st.tuples(st.sampled_from([b"x", b"y"]), st.integers(1, 7))),
    st.lists(st.sampled_from([0, 1, b"x"]), max_size=4),
    st.integers(0, 2),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(votes, min_size=3, max_size=3))
def test_merging_is_commutative_associative_and_idempotent(three):
    a, b, c = three
    assert functools.reduce(vote.merge, [c, a, b, a]) == vote.merge(a, vote.merge(b, c))
