"""ringreduce.run."""

import os
import subprocess
import sys

import psutil
import pytest

import ringreduce as hvd
from ringreduce.errors import RingreduceError
from ringreduce.launcher.function import run
from tests.launcher.tools import alive, assert_empties, await_lines, python


def test_results_come_in_rank_order_whatever_their_size():
    blob = os.urandom(3 << 20)

    def work(prefix, *, times):
        return prefix + os.environ["RINGREDUCE_RANK"] * times, blob

    assert run(work, ("r",), {"times": 2}, np=3) == [("r00", blob), ("r11", blob), ("r22", blob)]


def test_the_manuals_example():
    def job(scale):
        hvd.init()
        return hvd.rank() * scale

    assert hvd.run(job, args=(10,), num_proc=3) == [0, 10, 20]


def test_a_failure_brings_its_traceback():
    with pytest.raises(RingreduceError, match=r"(?s)rank 1 on .*Traceback.*ZeroDivisionError"):
        run(lambda: 1 / (1 - int(os.environ["RINGREDUCE_RANK"])), num_proc=2)


def test_leaving_without_a_result_is_an_error():
    with pytest.raises(RingreduceError, match="rank 0 exited without returning"):
        run(sys.exit, (0,))


def test_a_bad_argument_is_a_value_error():
    with pytest.raises(ValueError, match="3 ranks do not fit on localhost:2"):
        run(print, num_proc=3, hosts="localhost:2")


def test_the_job_ends_with_its_caller():
    code = "from ringreduce.launcher.function import run; run(lambda: (print('up'), time.sleep(300)), np=2)"
    with subprocess.Popen(python(code), stdout=subprocess.PIPE) as caller:
        try:
            await_lines(caller.stdout, 2)
            processes = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
        assert_empties(lambda: alive(processes))
