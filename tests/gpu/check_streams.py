"""Checks inside every rank that fail if a stream does not wait, or memory is used again too soon."""

import time

import numpy as np
import pytest

import ringreduce as hvd
from ringreduce.collectives.broadcast import Publish
from tests.behaviour.libraries import everyones, reduced

SHAPE = (12, 10)
_have_delayed = set()  # The libraries whose delaying kernel is loaded.


@pytest.fixture
def terms(lib):
    """Loading kernels and starting NCCL wait for the whole GPU, which would hide a missing wait."""
    terms = everyones(SHAPE)
    with lib.on(lib.stream()):
        if type(lib) not in _have_delayed:
            _have_delayed.add(type(lib))
            lib.delay()
        tensor = lib.tensor(terms[hvd.rank()])
        tensor.T[...] = lib.tensor(terms[hvd.rank()].T)
        lib.array(lib.hvd.allreduce_(tensor.T))
    return terms


def transport():
    return hvd.global_process_set.coordinator().group.gpu.transport


def late(lib, values):
    """A tensor that has these values only once the current stream has caught up."""
    source, tensor = lib.tensor(values), lib.tensor(np.zeros_like(values))
    lib.delay()
    tensor[...] = source
    return tensor


def test_a_late_producer_is_waited_for(lib, terms):
    with lib.on(lib.stream()):
        lib.assert_same(lib.hvd.allreduce(late(lib, terms[hvd.rank()])), reduced(terms, hvd.Average))
        lib.assert_same(lib.hvd.allgather(late(lib, terms[hvd.rank()])), np.concatenate(terms))
        strided = late(lib, terms[hvd.rank()]).T
        lib.assert_same(lib.hvd.allreduce_(strided, op=hvd.Sum), terms.sum(0).T)


@pytest.mark.parametrize("way", ["synchronize", "poll", "barrier"])
def test_the_result_is_safe_on_the_stream_that_asks_for_it(lib, terms, way):
    with lib.on(lib.stream()):
        tensor = late(lib, terms[hvd.rank()])
        handle = lib.hvd.allreduce_async_(tensor, op=hvd.Sum)
    with lib.on(lib.stream()):
        if way == "synchronize":
            hvd.synchronize(handle)
        elif way == "barrier":
            hvd.barrier()
        while way == "poll" and not hvd.poll(handle):
            time.sleep(0.001)
        lib.assert_same(tensor, terms.sum(0))


def test_an_input_that_is_dropped_is_not_overwritten(lib, terms):
    producer, consumer = lib.stream(), lib.stream()
    with lib.on(lib.stream()):
        blocker = lib.hvd.allreduce_async(late(lib, terms[0]))  # Our stream is busy with this.
    with lib.on(producer):
        handle = lib.hvd.allreduce_async(lib.tensor(terms[hvd.rank()]), op=hvd.Sum)
    with lib.on(consumer):
        result = hvd.synchronize(handle)
    with lib.on(producer):
        lib.assert_same(lib.tensor(-terms[0]), -terms[0])
    with lib.on(consumer):
        lib.assert_same(result, terms.sum(0))
        lib.assert_same(hvd.synchronize(blocker), terms[0])


def test_the_host_does_not_wait(lib, terms):
    if type(transport()).__name__ in ("Staged", "NcclAndRing"):
        pytest.skip("this route passes through the CPU")
    with lib.on(lib.stream()):
        tensor = late(lib, terms[hvd.rank()])
        handle = lib.hvd.allreduce_async_(tensor)
        flight = handle.request.flight
        hvd.synchronize(handle)
        assert not flight.launch.end.event.done
        lib.assert_same(tensor, reduced(terms, hvd.Average))


def test_a_late_peer_is_waited_for_and_keeps_its_terms(lib, terms):
    """Back to back, so that a rank that runs ahead would overwrite what a slow one has yet to read."""
    with lib.on(lib.stream()):
        tensors = [lib.tensor(terms[hvd.rank()] + index) for index in range(3)]
        if hvd.rank() == hvd.size() - 1:
            tensors[0] = late(lib, terms[-1])
        for tensor in tensors:
            lib.hvd.allreduce_(tensor, op=hvd.Sum)
        for index, tensor in enumerate(tensors):
            lib.assert_same(tensor, (terms + index).sum(0))


def test_more_tensors_than_one_launch_takes(lib):
    groups = [everyones((1 + seed % 3,), "uint8", seed) for seed in range(300)]
    results = lib.hvd.grouped_allreduce([lib.tensor(each[hvd.rank()]) for each in groups], op=hvd.Sum)
    for result, each in zip(results, groups, strict=True):
        lib.assert_same(result, reduced(each, hvd.Sum))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64", "bfloat16", "float32"])
def test_scaling_gives_the_cpus_bits(lib, dtype):
    own = everyones((200,), dtype)[hvd.rank()]
    own[0] = 2.0**-130  # Subnormal.
    for factor in 0.375, -3, 2.0**70, 0:
        expected = hvd.allreduce(own, op=hvd.Max, prescale_factor=factor)
        actual = lib.array(lib.hvd.allreduce(lib.tensor(own), op=hvd.Max, prescale_factor=factor))
        if own.itemsize == 8 and factor == 0.375:  # The CPU rounds its product to 64 bits first.
            assert abs(actual.astype(object) - expected.astype(object)).max() <= 1
        else:
            assert actual.tobytes() == expected.tobytes()


def test_each_rank_publishes_its_tensors(lib):
    """As a sharded optimizer does, with rows of parameters that need not be contiguous."""
    groups = [everyones((9, 1 + 20 * seed), seed=seed) for seed in range(5)]
    tensors, roots = [lib.tensor(each[hvd.rank()]) for each in groups], [n % hvd.size() for n in range(5)]
    coordinator = hvd.global_process_set.coordinator()
    framework = lib.hvd.allreduce.__self__._framework
    coordinator.run(Publish(framework, coordinator.group, [tensors[0], *(t.T for t in tensors[1:])], roots))
    for tensor, terms, root in zip(tensors, groups, roots, strict=True):
        lib.assert_same(tensor, terms[root])


def test_cpu_and_cuda_tensors_in_one_group(lib):
    terms = everyones(SHAPE)
    on_gpu, on_cpu = lib.hvd.grouped_allreduce([lib.tensor(terms[hvd.rank()]), lib.on_cpu(terms[hvd.rank()])])
    lib.assert_same(on_gpu, reduced(terms, hvd.Average))
    np.testing.assert_array_equal(on_cpu, reduced(terms, hvd.Average))


def test_process_sets_that_overlap_launch_in_one_order(lib):
    if hvd.size() < 3:
        pytest.skip("needs 3 ranks")
    sets = [hvd.add_process_set(pair) for pair in ([0, 1], [1, 2], [0, 2])]
    mine = [each for each in (*sets, hvd.global_process_set) if each.included()]
    terms, random = everyones(SHAPE), np.random.default_rng(hvd.rank())
    handles = [
        (mine[i], lib.hvd.allreduce_async(lib.tensor(terms[hvd.rank()]), op=hvd.Sum, process_set=mine[i]))
        for _ in range(10)
        for i in random.permutation(len(mine))
    ]
    for each, handle in handles:
        lib.assert_same(hvd.synchronize(handle), terms[each.ranks].sum(0))
    assert all(map(hvd.remove_process_set, sets))
