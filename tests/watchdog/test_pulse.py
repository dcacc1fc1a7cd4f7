import sys

from tests.support.launch import launch

# The handler is libc's strlen, which faults on the signal's number as a stack dump may on a moving frame.
FAULTING_DUMP = """
import ctypes, signal, socket
from ringreduce._native import start_pulse
from ringreduce.watchdog import plan

ours, wardens = socket.socketpair()
start_pulse(ours.fileno(), 0.05, signal.SIGUSR1)
libc = ctypes.CDLL(None)
libc.signal(int(signal.SIGUSR1), libc.strlen)
wardens.send(plan.DUMP)
while plan.DUMPED not in wardens.recv(64):
    pass
print("alive")
"""


def test_a_stack_dump_that_crashes_spares_the_rank():
    job = launch([sys.executable, "-c", FAULTING_DUMP])
    assert (job.returncode, job.stdout) == (0, "alive\n")
