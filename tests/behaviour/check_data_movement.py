import threading

import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.libraries import COMPLEX, DTYPES, everyones, reduced, values


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(lib, dtype):
    rank, size = hvd.rank(), hvd.size()
    terms = everyones((2 * size, 9), dtype)
    tensor = lib.tensor(terms[rank])
    lib.assert_same(lib.hvd.allgather(tensor), np.concatenate(terms))
    lib.assert_same(lib.hvd.broadcast(tensor, size - 1), terms[-1])
    lib.assert_same(lib.hvd.alltoall(tensor), np.concatenate(terms[:, 2 * rank : 2 * rank + 2]))
    for op in [hvd.Average, hvd.Sum] + ([] if dtype in COMPLEX else [hvd.Min]):
        lib.assert_same(lib.hvd.reducescatter(tensor, op=op), reduced(terms, op)[2 * rank : 2 * rank + 2])
    lib.assert_same(tensor, terms[rank])


@pytest.mark.parametrize("row", [(), (0,), (3, 50)])
def test_allgather_of_unequal_lengths(lib, row):
    parts = [values(rank, ((rank * 2 + 3) % 5, *row)) for rank in range(hvd.size())]
    own = lib.tensor(parts[hvd.rank()])
    lib.assert_same(lib.hvd.allgather(own), np.concatenate(parts))
    lib.assert_same(hvd.synchronize(lib.hvd.allgather_async(own)), np.concatenate(parts))


def test_grouped_allgather(lib):
    kinds = [("float32", 40), ("int8", 3), ("float32", 1)]
    groups = [
        [values(r, (r + i, n), dtype, i) for r in range(hvd.size())] for i, (dtype, n) in enumerate(kinds)
    ]
    own = [lib.tensor(parts[hvd.rank()]) for parts in groups]
    for results in lib.hvd.grouped_allgather(own), hvd.synchronize(lib.hvd.grouped_allgather_async(own)):
        for result, parts in zip(results, groups, strict=True):
            lib.assert_same(result, np.concatenate(parts))


@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (40, 30)])
def test_broadcast_from_every_root(lib, shape):
    terms = everyones(shape)
    for root in range(hvd.size()):
        tensor = lib.tensor(terms[hvd.rank()])
        lib.assert_same(hvd.synchronize(lib.hvd.broadcast_async(tensor, root)), terms[root, ...])
        lib.assert_same(tensor, terms[hvd.rank(), ...])
        assert lib.hvd.broadcast_(tensor, root) is tensor
        lib.assert_same(tensor, terms[root, ...])


def test_strided_tensors(lib):
    terms = everyones((hvd.size(), hvd.size()))
    flipped, tensor = terms.transpose(0, 2, 1), lib.tensor(terms[hvd.rank()])
    lib.assert_same(lib.hvd.allgather(tensor.T), np.concatenate(flipped))
    lib.assert_same(lib.hvd.alltoall(tensor.T), flipped[:, hvd.rank()])
    lib.assert_same(lib.hvd.reducescatter(tensor.T, op=hvd.Sum), flipped.sum(0)[None, hvd.rank()])
    hvd.synchronize(lib.hvd.broadcast_async_(tensor.T, 0))
    lib.assert_same(tensor, terms[0])


@pytest.mark.parametrize("width", [0, 1, 70])
def test_alltoall_with_splits(lib, width):
    rank, size = hvd.rank(), hvd.size()
    splits = np.random.default_rng(1).integers(0, 6, (size, size), "int32")
    sent = [values(r, (splits[r].sum(), width)) for r in range(size)]
    expected = np.concatenate([np.split(sent[r], splits[r].cumsum())[rank] for r in range(size)])
    for result, received in (
        lib.hvd.alltoall(lib.tensor(sent[rank]), lib.tensor(splits[rank])),
        hvd.synchronize(lib.hvd.alltoall_async(lib.tensor(sent[rank]), splits[rank].tolist())),
    ):
        lib.assert_same(result, expected)
        assert received.tolist() == splits[:, rank].tolist()
        assert str(received.dtype).endswith("int32")


@pytest.mark.parametrize("shape", [(0,), (2,), (9, 0), (9, 2), (23, 101)])
def test_reducescatter_gives_the_first_ranks_the_extra_rows(lib, shape):
    terms = everyones(shape)
    expected = np.array_split(reduced(terms, hvd.Average), hvd.size())[hvd.rank()]
    tensor = lib.tensor(terms[hvd.rank()])
    lib.assert_same(hvd.synchronize(lib.hvd.reducescatter_async(tensor)), expected)
    lib.assert_same(lib.hvd.reducescatter(tensor, prescale_factor=4, postscale_factor=0.5), expected * 2)
    lib.assert_same(tensor, terms[hvd.rank()])


def test_grouped_reducescatter(lib):
    groups = [everyones((10, 31)), everyones((5,), "int16"), everyones((3, 2), seed=1)]
    own = [lib.tensor(terms[hvd.rank()]) for terms in groups]
    for results in (
        lib.hvd.grouped_reducescatter(own),
        hvd.synchronize(lib.hvd.grouped_reducescatter_async(own)),
    ):
        for result, terms in zip(results, groups, strict=True):
            lib.assert_same(result, np.array_split(reduced(terms, hvd.Average), hvd.size())[hvd.rank()])


def test_objects(route):
    rank, last = hvd.rank(), hvd.size() - 1
    assert hvd.allgather_object({"text": "é" * 900 * rank}) == [
        {"text": "é" * 900 * r} for r in range(last + 1)
    ]
    assert hvd.broadcast_object((lambda: rank) if rank == last else threading.Lock(), last)() == last
    assert hvd.broadcast_object(None) is None


def test_an_object_that_cannot_be_pickled_fails_on_every_rank(route):
    with pytest.raises(RuntimeError, match="rank 0 cannot pickle"):
        hvd.allgather_object(threading.Lock() if hvd.rank() == 0 else 1)
