"""What we take for granted of MPI and of mpi4py's private names. docs/assumptions.md has the list."""

import pytest

from tests.launcher.tools import MPICH, needs_mpich
from tests.support.launch import ringrun

SOURCE = """
import ctypes, threading
import numpy as np
import ringreduce as hvd
from ringreduce.transports.wire import Wire

# MPI asks that the thread which starts it also ends it, but init() may be called from any.
starter = threading.Thread(target=hvd.init)
starter.start()
starter.join()
from mpi4py import MPI
world, peer = MPI.COMM_WORLD, 1 - hvd.rank()
assert world.Get_attr(MPI.TAG_UB) >= 32767 and MPI.UNDEFINED < 0

# A request's handle lies at its address, and completing it there makes the object null.
inboxes = [bytearray(1), bytearray(1)]
requests = [world.Irecv(inbox, peer, tag) for tag, inbox in enumerate(inboxes)]
word = {4: ctypes.c_uint32, 8: ctypes.c_uint64}[MPI._sizeof(MPI.Request)]
assert word.from_address(MPI._addressof(requests[1])).value == word(requests[1].handle).value
assert MPI._sizeof(MPI.Status) >= 3 * ctypes.sizeof(ctypes.c_int)
world.Send(b"b", peer, 1)
assert Wire(world).wait_some(requests) == [1] and list(map(bool, requests)) == [True, False]
world.Barrier()
world.Send(b"a", peer, 0)
Wire(world).wait(requests[:1])
assert inboxes == [b"a", b"b"]

# A handle that is freed is used again, so the next one shows whether any has leaked.
def next_handle():
    handle = (comm := world.Dup()).toint()
    comm.Free()
    return handle

handles = set()
for _ in range(12):
    hvd.shutdown()
    hvd.init([1, 0])
    hvd.remove_process_set(hvd.add_process_set([0]))
    handles.add(next_handle())
assert len(handles) <= 5, handles

# MPI_Finalize returns although this is never answered, which the standard does not promise.
if hvd.rank() == 0:
    hvd.send_async(np.ones(1), 1)
print("done")
"""


@pytest.mark.parametrize(
    "mpi", ["", pytest.param(str(MPICH / "lib"), marks=needs_mpich)], ids=["own", "MPICH"]
)
def test_handles_tags_communicators_and_the_end(mpi):
    job = ringrun(2, "-c", SOURCE, env={"MPI4PY_LIBMPI": mpi})
    assert (job.returncode, job.stdout.count("done")) == (0, 2), job.stdout
