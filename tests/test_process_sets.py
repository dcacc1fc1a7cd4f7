"""Process sets and jobs that are given to init(). tests/behaviour covers the sets that are added later."""

from tests.support.launch import ringrun

PRELUDE = "from mpi4py import MPI\nimport pytest, ringreduce as hvd\nworld = MPI.COMM_WORLD\n"


def passes(source, ranks=4):
    job = ringrun(ranks, "-c", f"{PRELUDE}{source}\nprint('finished')")
    assert (job.returncode, job.stdout.count("finished")) == (0, ranks), job.stdout


def test_static_sets_from_ranks_and_from_a_communicator():
    passes("""
odd = world.Split(0 if world.rank % 2 else MPI.UNDEFINED)
sets = [hvd.ProcessSet([2, 0, 1]), hvd.ProcessSet(odd)]
assert sets[0].process_set_id is None and sets[0].included() is None
for _ in range(2):
    hvd.init(process_sets=sets)
    facts = [(each.process_set_id, each.ranks, each.size()) for each in sets]
    assert facts == [(1, [0, 1, 2], 3), (2, [1, 3], 2)]
    for each in sets:
        assert each.included() == (hvd.rank() in each.ranks)
        if each.included():
            assert hvd.allgather_object(hvd.rank(), process_set=each) == each.ranks
    assert not hvd.remove_process_set(hvd.global_process_set)
    hvd.shutdown()
""")


def test_each_half_of_a_split_as_a_set_of_its_own():
    passes("""
half = world.Split(world.rank % 2)
hvd.init()
own = hvd.add_process_set(half)
assert own.ranks == [world.rank % 2, world.rank % 2 + 2]
assert hvd.allgather_object(hvd.rank(), process_set=own) == own.ranks
assert hvd.remove_process_set(own)
""")


def test_a_job_on_some_ranks_and_then_on_all():
    passes("""
if world.rank in (1, 3):
    hvd.init([3, 1])
    assert (hvd.size(), hvd.allgather_object(world.rank)) == (2, [3, 1])
    hvd.shutdown()
else:
    with pytest.raises(ValueError, match="this one among them"):
        hvd.init([3, 1])
hvd.init()
assert hvd.allreduce(1, op=hvd.Sum) == 4
""")


def test_sets_that_cannot_be():
    passes("""
with pytest.raises(ValueError, match="already a process set"):
    hvd.init(process_sets=[hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 0])])
assert not hvd.is_initialized()
hvd.init(process_sets="dynamic")
for ranks in [], [0, 0], [1, 4], [-1, 0]:
    with pytest.raises(ValueError, match="distinct ranks below 4"):
        hvd.add_process_set(ranks)
with pytest.raises(hvd.MismatchError, match="process set"):
    hvd.add_process_set([0, 1 + hvd.rank() % 2])
with pytest.raises(ValueError, match="not registered"):
    hvd.barrier(hvd.ProcessSet([0, 1]))
hvd.barrier()
""")
