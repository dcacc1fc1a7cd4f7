"""Adasum, ragged gathers, rooted collectives and messages between two ranks."""

import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.check_coordination import need_ranks
from tests.behaviour.libraries import FLOATS, everyones, reduced, values


def adasum(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    a, b = adasum(terms[:half]), adasum(terms[half:])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x))) for x in (a, b) if x.any()) + 0 * a


@pytest.mark.parametrize("dtype", FLOATS)
def test_adasum(lib, dtype):
    groups = [everyones(shape, dtype, largest=20) for shape in [(2,), (0,), (9, 31)]]
    groups[0][0] = 0
    results = lib.hvd.grouped_allreduce([lib.tensor(terms[hvd.rank()]) for terms in groups], op=hvd.Adasum)
    for result, terms in zip(results, groups, strict=True):
        tolerance = {"bfloat16": 1e-2, "float16": 1e-3}.get(dtype, 1e-6)
        np.testing.assert_allclose(
            lib.array(result).astype(float), adasum(terms.astype(float)), tolerance, 1e-9
        )


def test_adasum_adds_what_is_orthogonal_and_averages_what_is_parallel(lib):
    own = [np.eye(hvd.size())[hvd.rank()], np.arange(5.0)]
    handles = [lib.hvd.allreduce_async_(lib.tensor(each), op=hvd.Adasum, postscale_factor=2) for each in own]
    lib.assert_same(hvd.synchronize(handles[0]), np.full(hvd.size(), 2.0))
    lib.assert_same(hvd.synchronize(handles[1]), own[1] * 2)


def test_where_adasum_is_refused(lib):
    with pytest.raises(ValueError, match="Adasum needs floating-point"):
        lib.hvd.allreduce(lib.tensor(np.ones(2, "int32")), op=hvd.Adasum)
    with pytest.raises(RuntimeError, match="Adasum works with allreduce only"):
        lib.hvd.reducescatter(lib.tensor(np.ones(2)), op=hvd.Adasum)


def test_allgather_ragged(lib):
    shapes = [(25, 15, 9), (25, 17, 9), (), (0, 3), (4,), (1, 1), (2,)]
    parts = [values(rank, shapes[rank]) for rank in range(hvd.size())]
    for result, expected in zip(lib.hvd.allgather_ragged(lib.tensor(parts[hvd.rank()])), parts, strict=True):
        lib.assert_same(result, expected)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_gather_and_reduce(lib, dtype):
    terms = everyones((hvd.size(), 70), dtype)
    own = lib.tensor(terms[hvd.rank()])
    for root in {0, hvd.size() - 1}:
        gathered, average = lib.hvd.gather(own[: hvd.rank() + 1], root), lib.hvd.reduce(own, root)
        scalar = lib.hvd.reduce(lib.tensor(terms[hvd.rank(), 0, 0]), root, op=hvd.Max)
        if hvd.rank() == root:
            lib.assert_same(gathered, np.concatenate([rows[: rank + 1] for rank, rows in enumerate(terms)]))
            lib.assert_same(average, reduced(terms, hvd.Average))
            lib.assert_same(scalar, reduced(terms[:, 0, 0], hvd.Max))
        else:
            assert gathered is average is scalar is None


def test_messages_round_a_ring(lib):
    need_ranks(2)
    rank, size = hvd.rank(), hvd.size()
    terms = everyones((2, 300))
    sends = [lib.hvd.send_async(lib.tensor(row), (rank + 1) % size) for row in terms[rank]]
    for expected in terms[rank - 1]:
        lib.assert_same(lib.hvd.recv(lib.tensor(np.zeros(300, "float32")), (rank - 1) % size), expected)
    list(map(hvd.synchronize, sends))


def test_a_message_concerns_only_its_two_ranks(lib):
    need_ranks(2)
    last, one = hvd.size() - 1, np.ones(3, "int8")
    if hvd.rank() == 0:
        first = lib.hvd.send_async(lib.tensor(one), last, name="first")
        lib.hvd.send(lib.tensor(one * 2), last, name="second")
        hvd.synchronize(first)
    if hvd.rank() == last:
        lib.assert_same(lib.hvd.recv(lib.tensor(one * 0), 0, name="second"), one * 2)
        lib.assert_same(hvd.synchronize(lib.hvd.recv_async(lib.tensor(one * 0), 0, name="first")), one)
    with pytest.raises(hvd.MismatchError, match="disagree on its shape"):
        if hvd.rank() == 0:
            lib.hvd.send(lib.tensor(one), last)
        elif hvd.rank() == last:
            lib.hvd.recv(lib.tensor(one[:2]), 0)
        else:
            raise hvd.MismatchError("disagree on its shape")
    with pytest.raises(ValueError, match="another rank"):
        lib.hvd.send(lib.tensor(one), hvd.rank())
