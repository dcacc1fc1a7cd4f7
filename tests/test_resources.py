"""Processor time and memory."""

import re

import pytest

from tests.support.launch import run_script

both_transports = pytest.mark.parametrize("env", [{}, {"RINGREDUCE_TRANSPORT": "ring"}], ids=["auto", "ring"])


def figures(job, label):
    assert job.returncode == 0, job.stdout
    found = re.findall(rf"{label} (\S+)", job.stdout)
    assert found, job.stdout
    print(label, *found)
    return [float(each) for each in found]


@both_transports
def test_idling_and_waiting_take_under_two_percent_of_a_core(env):
    source = """
        def share_of_a_core(label, work):
            hvd.barrier()
            processor, clock = time.process_time(), time.monotonic()
            work()
            print(label, (time.process_time() - processor) / (time.monotonic() - clock))

        share_of_a_core("idle", lambda: time.sleep(1))
        share_of_a_core("waiting", lambda: (time.sleep(2 * hvd.rank()), hvd.barrier()))
        """
    job = run_script(2, source, env=env)
    assert max(figures(job, "idle") + figures(job, "waiting")) < 0.02


def test_memory_is_flat_over_100_000_unique_names():
    source = """
        import psutil

        def run(numbers):
            for number in numbers:
                handle = hvd.allreduce_async(np.ones(1 + number % 5000), name=f"operation {number}")
                hvd.synchronize(handle)
            return np.array([psutil.Process().memory_info().rss, sys.getallocatedblocks()])

        warm = run(range(20_000))
        print("bytes {} objects {}".format(*run(range(20_000, 120_000)) - warm))
        """
    job = run_script(2, source, timeout=200)
    assert max(figures(job, "objects")) < 500
    assert max(figures(job, "bytes")) < 2 << 20  # It wanders by a megabyte either way.


@pytest.mark.parametrize(("env", "passes"), [({}, 1), ({}, 2), ({"RINGREDUCE_TRANSPORT": "ring"}, 1)])
def test_extra_memory_does_not_grow_with_the_model(env, passes):
    source = """
        import resource, torch, ringreduce.torch

        def peak_after_training(parameters, optimizer):
            for _ in range(3):
                optimizer.zero_grad()
                for _ in range(int(os.environ["PASSES"])):
                    sum(each.sum() for each in parameters).backward()
                optimizer.step()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        parameters = [torch.nn.Parameter(torch.ones(1 << 20)) for _ in range(100)]
        optimizer = torch.optim.SGD(parameters)
        alone = peak_after_training(parameters, optimizer)
        ringreduce.torch.broadcast_parameters(parameters, 0)
        optimizer = ringreduce.torch.DistributedOptimizer(optimizer)
        print("extra", peak_after_training(parameters, optimizer) - alone)
        """
    # A fixed threshold keeps malloc's own hoarding out of the figure. The gradients are 400 MiB.
    job = run_script(2, source, env={**env, "MALLOC_MMAP_THRESHOLD_": "65536", "PASSES": str(passes)})
    # A second pass may have three buckets of 16 MiB in flight while it fills a fourth.
    assert max(figures(job, "extra")) < (16 if passes == 1 else 80) << 20


@both_transports
def test_more_than_2_to_the_31_elements(env):
    source = """
        length, marks = 2**31 + 1001, [0, 2**30, 2**31 - 1, 2**31, -1]

        def check(array, expected):
            assert array[marks].tolist() == [expected] * 5 and np.count_nonzero(array) == 5

        array = np.zeros(length, "int8")
        array[marks] = hvd.rank() + 1
        check(hvd.broadcast_(array, 1), 2)
        check(hvd.allreduce_(array, op=hvd.Sum), 4)
        own = array if hvd.rank() else array[:0]
        received, _ = hvd.alltoall(own, [len(own), 0])
        del array, own
        check(hvd.allgather(received), 4)
        print("checked", length)
        """
    assert figures(run_script(2, source, timeout=200, env=env), "checked") == [2**31 + 1001] * 2


def test_gradients_are_not_faulted_in_again_on_every_step():
    source = """
        import resource, torch, ringreduce.torch

        parameters = [torch.nn.Parameter(torch.ones(1 << 18)) for _ in range(40)]
        optimizer = ringreduce.torch.DistributedOptimizer(torch.optim.SGD(parameters))
        faults = []
        for _ in range(12):
            optimizer.zero_grad()
            sum(each.sum() for each in parameters).backward()
            optimizer.step()
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print("faults", np.median(np.diff(faults)))
        """
    assert max(figures(run_script(2, source), "faults")) < 1000  # The gradients have 10,240 pages.
