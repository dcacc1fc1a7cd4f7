"""Real ranks record traces."""

import os
import shutil
import sys
from itertools import takewhile

import pytest

from ringreduce.timeline.clock import Offset
from tests.diagnostics.tools import STEPS, names, read, record, ringreduce, slices, succeeds
from tests.launcher.tools import MPICH, needs_mpich

EVERYTHING = """
handles = [hvd.allreduce_async(np.ones(100), name=f"small {i}") for i in range(50)]
for handle in handles:
    hvd.synchronize(handle)
hvd.allreduce(np.ones(1 << 20, "float32"), name="large")
hvd.allgather(np.ones(hvd.rank() + 1))
try:
    hvd.allreduce(np.ones(hvd.rank() + 1), name="odd")
except hvd.MismatchError:
    pass
others = hvd.add_process_set([1, 2])
if hvd.rank():
    hvd.broadcast(np.ones(3), 1, name="apart", process_set=others)
    hvd.allreduce(np.ones(3), name="without 0")
hvd.join()
"""


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    assert succeeds(record(path, 3, EVERYTHING, RINGREDUCE_TIMELINE_MARK_CYCLES="1")) == ""
    return path


def test_every_operation_of_every_rank_is_there(everything):
    events = read(everything)
    common = {*(f"allreduce small {i}" for i in range(50)), "allreduce large", "allgather", "join"}
    common.add("add_process_set")
    assert set(names(events, 0)) == common
    for rank in (1, 2):
        assert set(names(events, rank)) == common | {"broadcast apart", "allreduce without 0"}
    ids = {(event["name"], event["args"]["id"]) for event in events if event.get("cat") == "tensor"}
    in_all = sorted(name for name, key in ids if key.startswith("all/"))
    assert in_all == sorted({*common, "allreduce without 0"}), "an operation has one id on all ranks"
    assert max(event["args"]["fused"] for event in slices(events, "tensor", 0)) > 1
    assert [event["args"]["error"] for event in slices(events, "failed", 2)] == ["MismatchError"]
    assert slices(events, "round", 1) and "allreduce large" in names(events, 1, "blocked")


def test_the_phases_fill_a_tensors_slice(everything):
    events = read(everything)
    (large,) = (event for event in slices(events, "tensor", 1) if event["name"] == "allreduce large")
    assert large["args"]["bytes"] == 4 << 20 and large["args"]["from"].startswith("<string>:")
    order = ["waiting", "negotiation", "fusion", "transfer"]
    phases = list(takewhile(lambda event: event["name"] in order, events[events.index(large) + 1 :]))
    assert phases == sorted(phases, key=lambda phase: order.index(phase["name"]))
    assert phases[-1]["name"] == "transfer" and set(order) <= {event["name"] for event in events}
    assert phases[0]["ts"] == large["ts"] and sum(phase["dur"] for phase in phases) == large["dur"]


def test_perfetto_reads_it(everything):
    program = os.environ.get("TRACE_PROCESSOR") or shutil.which("trace_processor_shell")
    if not program:  # Without a path, the package would download one.
        pytest.skip("no trace_processor_shell on PATH or in TRACE_PROCESSOR")
    from perfetto.trace_processor import TraceProcessor, TraceProcessorConfig

    with TraceProcessor(str(everything), config=TraceProcessorConfig(bin_path=program)) as perfetto:
        assert len(perfetto.query("select id from slice")) == sum(e["ph"] == "X" for e in read(everything))
        assert len(perfetto.query("select pid from process where name like 'rank % on %'")) == 3
        faults = perfetto.query("select name from stats where severity != 'info' and value > 0")
        assert [row.name for row in faults] == []


@pytest.mark.parametrize(
    "mpi", ["", pytest.param(str(MPICH / "lib"), marks=needs_mpich)], ids=["own", "MPICH"]
)
def test_start_and_stop_need_no_setting_and_can_be_repeated(tmp_path, mpi):
    source = """
        import json
        hvd.stop_timeline()
        early = hvd.allreduce_async(np.ones(1), name="before")
        for part in "abc":
            hvd.start_timeline(TRACE + part)
            hvd.allreduce(np.ones(1), name=part)
            if part == "a":
                hvd.stop_timeline()
                assert hvd.rank() or len({e["pid"] for e in json.load(open(TRACE + part))}) == 2
                hvd.allreduce(np.ones(1), name="between")
        hvd.shutdown()
        hvd.init()
        hvd.start_timeline(TRACE + "d")
        hvd.allreduce(np.ones(1), name="d")
        hvd.shutdown()
        from mpi4py import MPI
        hvd.init()
        hvd.start_timeline(TRACE + "e")
        hvd.allreduce(np.ones(1), name="e")
        MPI.Finalize()
    """
    assert (
        succeeds(record(tmp_path / "t", 2, source, False, HOROVOD_TIMELINE="DYNAMIC", MPI4PY_LIBMPI=mpi))
        == ""
    )
    assert not os.path.exists("DYNAMIC")
    for part in "abcde":
        events = read(tmp_path / f"t{part}")
        assert names(events, 0) == names(events, 1) == [f"allreduce {part}"]
        assert not slices(events, "round", 0)


def test_no_rank_depends_on_another_calling_start_or_stop(tmp_path):
    source = """
        from ringreduce.timeline import control
        control.PATIENCE = 2
        hvd.allreduce(np.ones(1), name="all")
        if hvd.rank() == 0:
            hvd.stop_timeline()
            hvd.start_timeline(TRACE + "0")
        hvd.allreduce(np.ones(1), name="only 0")
        hvd.stop_timeline()
        hvd.barrier()
        control.PATIENCE = 0.2
        if hvd.rank() == 1:
            hvd.start_timeline(TRACE + "1")
        hvd.barrier()
    """
    said = succeeds(record(tmp_path / "t", 2, source))
    assert names(read(tmp_path / "t"), 1) == ["allreduce all"]
    assert names(read(tmp_path / "t0"), 0) == ["allreduce only 0"]
    assert "no collective of rank 1" in succeeds(ringreduce("report", tmp_path / "t0"))
    assert said.count("WARNING") == 1 and "rank 1 WARNING" in said and "It must record too" in said


def test_hosts_a_minute_apart_and_without_a_shared_folder(two_hosts, time_namespaces, tmp_path):
    program = f"import time, numpy as np, ringreduce as hvd\nhvd.init()\n{STEPS}"
    shifted = 'exec unshare --time --fork --monotonic $([ $(hostname) = host2 ] && echo 60 || echo 0) "$@"'
    command = ["sh", "-c", shifted, "sh", sys.executable, "-c", program]
    done = two_hosts.run(["ringrun", "-H", "host1,host2", "--timeline-filename", "/dev/shm/t", *command])
    assert done.returncode == 0, done.stderr
    assert two_hosts.run(["test", "-e", "/dev/shm/t"], host="host2").returncode == 1
    (path := tmp_path / "t.json").write_text(two_hosts.shell("cat /dev/shm/t", "host1"))
    events = read(path)
    clock = [event["args"] for event in events if event["name"] == "ringreduce" and event["pid"] == 2][-1]
    assert abs(clock["clock_offset_us"] + 60_000_000) <= clock["clock_error_us"] + 2 < 10_000
    pairs = list(zip(slices(events, "tensor", 0), slices(events, "tensor", 1), strict=True))
    assert len(pairs) == 10
    for pair in pairs:  # Neither rank can finish before the other has come.
        first_end = min(each["ts"] + each["dur"] for each in pair)
        assert max(each["ts"] for each in pair) <= first_end + 10_000
    assert "Straggler: rank 1 on host2" in succeeds(ringreduce("report", path))


def test_an_offset_stays_within_its_error_through_drift_and_jumps():
    offset = Offset()
    offset.add(1000, 1500, 9000)
    assert offset.value == 0, "nothing shows that the clocks differ"
    for second in range(1, 200):
        now, truth = second * 10**9, 60 * 10**9 * (1 if second < 100 else -1) + 50_000 * second
        there, back = (30_000, 5_000_000) if second % 2 else (5_000_000, 30_000)
        offset.add(now, now + there + truth, now + there + back)
        assert abs(offset.value - truth) <= offset.error + 1000
    assert offset.error < 500_000, "two lopsided readings make a good one"


@pytest.mark.parametrize(
    "crash",
    ["time.sleep(2.5); os.kill(os.getpid(), 9)", "time.sleep(0.5); raise KeyError"],
    ids=["kill", "raise"],
)
def test_a_crash_leaves_a_whole_file_with_what_was_unfinished(tmp_path, crash):
    source = f"""
        hvd.allreduce(np.ones(1), name="done")
        hvd.allreduce_async(np.ones(1), name=f"lonely {{hvd.rank()}}")
        if hvd.rank() == 0:
            {crash}
        time.sleep(30)
    """
    assert record(tmp_path / "t", 2, source).returncode != 0
    events = read(tmp_path / "t")
    assert names(events, 0) == names(events, 1) == ["allreduce done"]
    said = succeeds(ringreduce("report", tmp_path / "t"))
    if "kill" in crash:
        assert all(f"Unfinished at the end: allreduce lonely {r} on rank {r}" in said for r in (0, 1))
    else:
        assert "allreduce lonely 0" in said


def test_a_disk_that_stalls_costs_events_and_neither_memory_nor_the_job(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It never reads.
    source = """
        import tracemalloc
        from ringreduce.timeline import control, recorder
        recorder.CAPACITY, control.PATIENCE = 250, 0.3
        def work():
            for _ in range(500):
                hvd.allreduce(np.ones(1))
        for _ in range(3):
            work()
            time.sleep(0.4)
        tracemalloc.start()
        work()
        work()
        held = tracemalloc.get_traced_memory()[0]
        assert held < 375_000, held  # Their records would take twice that.
    """
    try:
        said = succeeds(record(path, 2, source))
    finally:
        os.close(reader)
    assert "is still being written. Put it on a faster disk" in said
    assert "rank 1 WARNING: The timeline lacks" in said


def test_a_full_disk_is_reported_once_and_the_file_stays_whole(tmp_path):
    source = """
        import resource
        hvd.allreduce(np.ones(1), name="first")
        while open(TRACE).read().count('"cat":"tensor"') < 2:
            time.sleep(0.01)
        room = os.path.getsize(TRACE) + 200  # For a part of the next operation.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        for _ in range(2):
            hvd.allreduce(np.ones(1))
            time.sleep(0.4)
    """
    said = succeeds(record(tmp_path / "t", 2, source))
    assert said.count("ringreduce rank") == 1 and "cannot be written: File too large" in said
    assert names(read(tmp_path / "t"), 0) == ["allreduce first"]


def test_a_path_that_cannot_be_written_ends_the_job_at_its_start(tmp_path):
    job = record(tmp_path / "missing/t.json", 2, "hvd.barrier(); print('trained')")
    assert job.returncode != 0 and "trained" not in job.stdout
    assert "rank 0 cannot write the timeline" in job.stdout and "Name a file in a folder" in job.stdout


def test_children_leave_the_trace_alone_and_tensors_are_not_kept(tmp_path):
    source = """
        import subprocess, weakref
        tensor = np.ones(1)
        alive = weakref.ref(tensor)
        hvd.allreduce_(tensor, name="parent")
        del tensor
        assert alive() is None
        if os.fork() == 0:
            hvd.stop_timeline()
            sys.exit()
        os.wait()
        subprocess.run([sys.executable, "-c", "import ringreduce as h; h.init(); h.barrier()"], check=True)
    """
    assert "another process is writing" in succeeds(record(tmp_path / "t", 1, source))
    assert names(read(tmp_path / "t"), 0) == ["allreduce parent"]


def test_gpu_time_comes_from_events_on_each_ranks_device(double, tmp_path):
    source = """
        import cupy
        from ringreduce.transports.cuda.gpu import Gpu
        cupy.cuda.Device(hvd.rank()).use()
        ones = cupy.asarray(np.ones(4))
        hvd.allreduce(ones, name="first").get()
        if hvd.rank() == 1:  # The GPU is late, and its host is not.
            cupy.cuda.streams[Gpu.own.stream].queue(lambda: time.sleep(1))
        assert hvd.allreduce(ones, name="second").tolist() == [1] * 4
    """
    assert succeeds(record(tmp_path / "t", 2, source, **double, DOUBLE_DEVICES="2")) == ""
    events = read(tmp_path / "t")
    work = [slices(events, "gpu", rank)[1] for rank in (0, 1)]
    assert [(each["name"], each["args"]["device"]) for each in work] == [
        ("allreduce second", f"cuda:{rank}") for rank in (0, 1)
    ]
    on_host = slices(events, "tensor", 0)[1]
    assert on_host["dur"] < 400_000 < work[0]["dur"] and abs(work[0]["ts"] - on_host["ts"]) < 400_000
    assert work[1]["ts"] - work[0]["ts"] > 400_000
    assert slices(events, "gpu_blocked", 0)[-1]["dur"] > 400_000
    assert "Straggler: rank 1" in succeeds(ringreduce("report", tmp_path / "t"))
