import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.libraries import everyones, reduced


def need_ranks(count):
    if hvd.size() < count:
        pytest.skip(f"needs {count} ranks")


def test_named_requests_in_any_order(lib):
    groups = {f"tensor {i}": everyones((i * 7,), "float32" if i % 3 else "int32", i) for i in range(30)}
    for step in range(3):  # The later steps come from the cache.
        names = random.Random(100 * step + hvd.rank()).sample(list(groups), len(groups))
        handles = {
            name: lib.hvd.allreduce_async(lib.tensor(groups[name][hvd.rank()]), name=name) for name in names
        }
        for name in names:
            lib.assert_same(hvd.synchronize(handles[name]), reduced(groups[name], hvd.Average))


def test_many_unnamed_requests_match_in_order(lib):
    terms = everyones((300, 2))
    handles = [lib.hvd.allreduce_async(lib.tensor(row), op=hvd.Sum) for row in terms[hvd.rank()]]
    for handle, expected in zip(handles, terms.sum(0), strict=True):
        lib.assert_same(hvd.synchronize(handle), expected)


def test_a_name_may_change_its_shape(route):
    for length in 2, 2, 3, 2:
        assert hvd.allreduce(np.ones(length), name="varies", op=hvd.Sum).tolist() == [hvd.size()] * length


def test_a_request_stays_unmatched_across_other_collectives(route):
    need_ranks(2)
    early = hvd.rank() == 0
    handle = hvd.allreduce_async(np.ones(1), name="slow", op=hvd.Sum) if early else None
    hvd.barrier()
    assert hvd.allgather_object(early and hvd.poll(handle)) == [False] * hvd.size()
    handle = handle or hvd.allreduce_async(np.ones(1), name="slow", op=hvd.Sum)
    assert hvd.synchronize(handle) == hvd.size()


def test_one_rank_blocks_where_another_does_not(route):
    own = np.full(50, hvd.rank() + 1.0)
    result = (
        hvd.allreduce(own, op=hvd.Max)
        if hvd.rank()
        else hvd.synchronize(hvd.allreduce_async(own, op=hvd.Max))
    )
    assert (result == hvd.size()).all()


def test_several_threads(lib):
    def work(thread):
        for step in range(10):
            terms = everyones((20 + thread,), seed=step)
            result = lib.hvd.allreduce(lib.tensor(terms[hvd.rank()]), name=f"thread {thread}")
            lib.assert_same(result, reduced(terms, hvd.Average))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_async_work_finishes_in_the_background(route):
    own = np.ones(100)
    handle = hvd.allreduce_async_(own, op=hvd.Sum)
    deadline = time.monotonic() + 20
    while not (own == hvd.size()).all():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert isinstance(handle, int)
    with pytest.raises(TypeError, match="the very object"):
        hvd.poll(int(handle))
    assert hvd.synchronize(handle) is own
    assert hvd.synchronize(handle) is None


@pytest.mark.parametrize("release", ["synchronize", "poll", "barrier"])
def test_a_name_is_in_flight_until_released(route, release):
    handle = hvd.allreduce_async(np.ones(1), name="once")
    with pytest.raises(
        ValueError, match=rf"'once' on rank {hvd.rank()}: .* in flight, from check_coordination"
    ):
        hvd.allreduce_async(np.ones(1), name="once")
    if release == "synchronize":
        hvd.synchronize(handle)
    elif release == "barrier":
        hvd.barrier()
    while release == "poll" and not hvd.poll(handle):
        time.sleep(0.001)
    assert hvd.allreduce(np.ones(1), name="once") == 1


def test_a_dropped_handle_frees_its_tensor(route):
    tensor = np.ones(3)
    reference = weakref.ref(tensor)
    hvd.allreduce_async_(tensor, name="dropped")
    del tensor
    for _ in range(2):
        hvd.allreduce(1.0)
    assert reference() is None
    hvd.barrier()


def test_a_barrier_waits_for_the_last_rank(route):
    time.sleep(0.03 * (hvd.rank() == hvd.size() - 1))
    arrived = time.monotonic()
    hvd.barrier()
    left = time.monotonic()
    assert left >= max(hvd.allgather_object(arrived))


def test_overlapping_process_sets(lib):
    need_ranks(3)
    rank, size = hvd.rank(), hvd.size()
    sets = [hvd.add_process_set(ranks) for ranks in (range(1, size), [size - 1, 0], [1])]
    terms = everyones((200,))
    mine = [each for each in sets if each.included()]
    order = mine if rank % 2 else mine[::-1]
    handles = [(each, lib.hvd.allreduce_async(lib.tensor(terms[rank]), process_set=each)) for each in order]
    for each, handle in handles:
        lib.assert_same(hvd.synchronize(handle), reduced(terms[each.ranks], hvd.Average))
    for each in mine:
        assert each.rank() == each.ranks.index(rank)
        root = each.ranks[-1]
        lib.assert_same(lib.hvd.broadcast(lib.tensor(terms[rank]), root, process_set=each), terms[root])
    if rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not in the process set"):
            hvd.barrier(sets[0])
    with pytest.raises(ValueError, match="already a process set"):
        hvd.add_process_set([0, size - 1])
    assert [hvd.remove_process_set(each) for each in [*sets, sets[0]]] == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_a_joined_rank_changes_nothing(lib, dtype):
    rank = hvd.rank()
    terms = everyones((70,), dtype, largest=2)
    for step in range(rank):  # Ranks up to `step` have joined.
        for op in hvd.Sum, hvd.Min, hvd.Max, hvd.Product:
            result = lib.hvd.allreduce(lib.tensor(terms[rank]), op=op, name="step" if op % 2 else None)
            lib.assert_same(result, reduced(terms[step + 1 :], op))
        zeroed = np.concatenate([np.zeros_like(terms[: step + 1]), terms[step + 1 :]])
        lib.assert_same(lib.hvd.allreduce(lib.tensor(terms[rank])), reduced(zeroed, hvd.Average))
    assert hvd.join() == hvd.size() - 1
    lib.assert_same(lib.hvd.allreduce(lib.tensor(terms[rank]), op=hvd.Max), reduced(terms, hvd.Max))


def test_only_some_collectives_run_without_a_joined_rank(route):
    need_ranks(2)
    if hvd.rank():
        hvd.barrier()
        with pytest.raises(hvd.MismatchError, match=r"allgather: rank 0 had already called join\(\)"):
            hvd.allgather(np.ones(1))
    assert hvd.join() > 0
