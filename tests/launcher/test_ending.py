"""Ways in which a job on one host could hang, or lose output or an explanation."""

import re
import subprocess

import psutil

from tests.launcher.tools import RINGRUN, alive, assert_empties, await_lines, python, reports, ringrun, run


def test_a_rank_that_exits_before_the_others_call_init():
    code = """
        if os.environ["RINGREDUCE_RANK"] == "0":
            os.environ["HOROVOD_START_TIMEOUT"] = "0.2"
            time.sleep(1); start()
    """
    done = ringrun("-np", "2", *python(code))
    assert done.returncode == 1
    assert "rank 1 on" in done.stderr and "without calling init()" in done.stderr
    assert "interface" not in done.stderr


def test_a_rank_may_start_mpi_without_us():
    code = """
        if os.environ["RINGREDUCE_RANK"] == "0":
            start(); finish(); time.sleep(1.5)
        else:
            from mpi4py import MPI
        report("done")
    """
    assert reports(ringrun("-np", "2", *python(code))) == ["done"] * 2


def test_a_stalled_reader_does_not_keep_the_ranks_of_a_failed_job():
    script = "if [ $RINGREDUCE_RANK = 0 ]; then exec yes $(seq 100); else sleep 1; exit 3; fi"
    with subprocess.Popen([RINGRUN, "-np", "2", "sh", "-c", script], stdout=subprocess.PIPE) as job:
        try:
            await_lines(job.stdout, 1)
            processes = psutil.Process(job.pid).children(recursive=True)
            assert "ringrun" not in [each.name() for each in psutil.Process(job.pid).children()]
            assert_empties(lambda: alive(processes))
            job.communicate(timeout=30)
            assert job.returncode == 3
        finally:
            job.kill()


def test_output_that_cannot_be_written_fails_the_job():
    done = run(["sh", "-c", f"{RINGRUN} -np 2 echo hi >/dev/full"])
    assert done.returncode == 1 and "No space left on device" in done.stderr


def test_a_slow_filter_of_a_ranks_output_may_finish():
    done = ringrun("-np", "1", "bash", "-c", "exec > >(sleep 1.5; cat); echo precious")
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0] precious\n", "")


def test_what_mpi_says_about_a_failing_rank_is_shown():
    done = ringrun("-np", "2", "-x", "OMPI_MCA_pml=absent", *python("start()"))
    assert done.returncode and re.search(r"^\[mpi\] .*absent", done.stderr, re.MULTILINE), done.stderr


def test_a_missing_interpreter_is_not_a_missing_command(tmp_path):
    (script := tmp_path / "train.py").write_text("#!/usr/bin/python9\n")
    script.chmod(0o755)
    done = ringrun("-np", "1", str(script))
    assert done.returncode == 126 and "#!/usr/bin/python9" in done.stderr


def test_a_deleted_working_directory(tmp_path):
    done = run(["sh", "-c", f"mkdir gone; cd gone; rmdir ../gone; {RINGRUN} -np 1 true"], cwd=tmp_path)
    assert done.returncode == 2 and "working directory has been deleted" in done.stderr
