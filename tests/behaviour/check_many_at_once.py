"""Async calls that are fused, and calls that are made again under the same name."""

import weakref

import numpy as np
import pytest

import ringreduce as hvd


def values(rank, index, rows, dtype="float32"):
    return (np.arange(rows * (index % 4)).reshape(rows, index % 4) + 7 * rank + index).astype(dtype)


def test_every_kind_of_request_in_a_crowd(lib):
    rank, ranks = hvd.rank(), range(hvd.size())
    if rank == 0:
        hvd.barrier()  # The others have submitted everything by now, so it matches in few rounds.
    started = []
    for index in range(12):
        dtype, root, rows = "int64" if index % 3 else "float32", index % 2 % hvd.size(), 5 + 30 * (index == 5)
        same = [values(each, index, rows, dtype) for each in ranks]
        ragged = [values(each, index, (each + index) % 3, dtype) for each in ranks]
        splits = [[(index + each * to) % 3 for to in ranks] for each in ranks]
        dealt = [
            np.split(values(each, index, sum(splits[each]), dtype), np.cumsum(splits[each])) for each in ranks
        ]
        own, name = lib.tensor(same[rank]), f"crowd {index} "
        started += [
            (lib.hvd.broadcast_async(own, root, name + "a"), same[root]),
            (lib.hvd.broadcast_async_(lib.tensor(same[rank].T).T, root, name + "b"), same[root]),
            (lib.hvd.allgather_async(lib.tensor(ragged[rank]), name + "c"), np.concatenate(ragged)),
            (
                lib.hvd.reducescatter_async(own, name + "d", hvd.Sum),
                np.array_split(sum(same), len(ranks))[rank],
            ),
            (lib.hvd.allreduce_async(own, name=name + "e", op=hvd.Sum, prescale_factor=2), 2 * sum(same)),
            (
                lib.hvd.alltoall_async(lib.tensor(np.concatenate(dealt[rank])), splits[rank], name + "f"),
                np.concatenate([each[rank] for each in dealt]),
            ),
        ]
    if rank:
        hvd.barrier()
    for handle, expected in started:
        result = hvd.synchronize(handle)
        lib.assert_same(result[0] if isinstance(result, tuple) else result, expected)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_name_may_return_with_anything(lib, in_place):
    start, results = lib.hvd.allreduce_async_ if in_place else lib.hvd.allreduce_async, []
    usual = {"rows": 3, "dtype": "float32", "op": hvd.Sum, "scale": 1, "strided": False}
    changes = [{}, {}, {"rows": 4}, {}, {"dtype": "int32"}, {}, {"op": hvd.Max}, {}, {"scale": 2}, {}]
    for step, change in enumerate([*changes, {"strided": True}, {"strided": True}, {}, {}]):
        rows, dtype, op, scale, strided = (usual | change).values()
        terms = np.array([values(each + step, 2, rows, dtype) for each in range(hvd.size())])
        tensor = lib.tensor(terms[hvd.rank()].T.copy()).T if strided else lib.tensor(terms[hvd.rank()])
        handle = start(tensor, name="again", op=op, postscale_factor=scale)
        expected = scale * (terms.sum(0, dtype) if op == hvd.Sum else terms.max(0))
        results += [(handle, result := hvd.synchronize(handle), expected)]
        assert (result is tensor) == in_place
    for handle, result, expected in results:
        assert hvd.synchronize(handle) is None
        lib.assert_same(result, expected)


@pytest.mark.usefixtures("route")
def test_a_name_that_returns_is_still_compared_and_keeps_no_tensor():
    for _ in range(2):
        alive = weakref.ref(array := np.ones(2))
        hvd.synchronize(hvd.allreduce_async_(array, name="known"))
        del array
        assert alive() is None
    if hvd.size() > 1:
        with pytest.raises(hvd.MismatchError, match="shape"):
            hvd.synchronize(hvd.allreduce_async_(np.ones(2 + (hvd.rank() == 1)), name="known"))
    hvd.synchronize(hvd.allreduce_async_(np.ones(2), name="known"))
    with pytest.raises(TypeError, match=f"allreduce 'known' on rank {hvd.rank()}"):
        hvd.allreduce_async_([1.0, 1.0], name="known")


@pytest.mark.parametrize(("op", "factor"), [(hvd.Product, 2), (hvd.Min, -1), (hvd.Max, 0)])
def test_a_joined_rank_stays_neutral_under_a_prescale(lib, op, factor):
    if hvd.rank() == 0:
        how, threes = {"op": op, "prescale_factor": factor}, lib.tensor(np.full(2, 3.0))
        handles = [lib.hvd.allreduce_async(threes, name=f"scaled {index}", **how) for index in range(3)]
        results = [*map(hvd.synchronize, handles), lib.hvd.allreduce(threes, **how)]
    hvd.join()
    for result in results if hvd.rank() == 0 else ():
        lib.assert_same(result, np.full(2, 3.0 * factor))
