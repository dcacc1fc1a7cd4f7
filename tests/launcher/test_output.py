"""What ranks write and read."""

import os
import pty
import re
import select
import subprocess
import termios
import time

from ringreduce.launcher.console import Labeller
from tests.launcher.tools import RINGRUN, await_lines, python, read_until, reports, ringrun, run


def merged(*writes):
    labeller = Labeller()
    return b"".join(labeller.merge((rank, "stdout"), b"[%d] " % rank, data) for rank, data in writes)


def test_no_line_holds_text_from_two_ranks():
    assert merged((0, b"ab"), (0, b"c"), (1, b"x\n\n"), (0, b"d\n")) == b"[0] abc\n[1] x\n[1] \n[0] d\n"


def test_a_progress_bar_stays_on_its_line_with_its_label():
    assert merged((0, b"\r1%"), (0, b"\r2%\r"), (0, b"\n")) == b"\r[0] 1%\r[0] 2%\r\n"


def test_every_byte_arrives_in_order_from_a_job_that_fails(tmp_path):
    code = """
        rank = int(os.environ["RINGREDUCE_RANK"])
        for line in range(3000):
            print("line", line, "of", rank)
        sys.stdout.buffer.write(b"\\xff\\x00 unfinished")
        sys.stderr.write("last words")
        start().barrier()
        os._exit(3)
    """
    done = ringrun("-np", "3", "--output-filename", tmp_path / "logs", *python(code), text=False)
    assert done.returncode == 3
    for rank in range(3):
        lines = [b"line %d of %d" % (line, rank) for line in range(3000)] + [b"\xff\x00 unfinished"]
        assert re.findall(rb"^\[%d\] (.*)$" % rank, done.stdout, re.MULTILINE) == lines
        assert b"[%d] last words\n" % rank in done.stderr
        assert (tmp_path / f"logs/rank.{rank}/stdout").read_bytes() == b"\n".join(lines)


def test_a_reader_that_stalls_loses_nothing():
    """Each rank writes more than the pipes and ringrun hold, so the ranks have to wait."""
    command = [RINGRUN, "-np", "2", "seq", "-f", "%0300g", "40000"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
    select.select([job.stdout], [], [], 60)
    time.sleep(1)
    output, _ = job.communicate(timeout=60)
    assert (job.returncode, output.count(b"\n"), output.count(b"040000\n")) == (0, 80000, 2)


def test_a_reader_that_leaves_ends_the_job_quietly():
    done = run(["bash", "-o", "pipefail", "-c", f"{RINGRUN} -np 2 yes | head -n 1"])
    assert (done.returncode, done.stdout[4:], done.stderr) == (141, "y\n", "")


def test_input_goes_to_rank_0_only():
    done = ringrun("-np", "2", "wc", "-c", input="x" * 1_000_000)
    assert reports(done) == [1_000_000, 0]


def test_timestamps():
    done = ringrun("-np", "1", "-prefix-timestamp", "echo", "hi")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[0\] hi\n", done.stdout)


def test_on_a_terminal_ranks_see_its_width_and_a_prompt_shows_before_its_answer():
    ours, theirs = pty.openpty()
    attributes = termios.tcgetattr(theirs)
    attributes[3] &= ~termios.ECHO
    termios.tcsetattr(theirs, termios.TCSANOW, attributes)
    subprocess.run(["stty", "cols", "123", "rows", "40"], stdin=theirs, check=True)
    code = "print(os.get_terminal_size().columns); print(end='name? '); print('hello', input())"
    job = subprocess.Popen([RINGRUN, "-np", "1", *python(code)], stdin=theirs, stdout=theirs)
    os.close(theirs)
    with open(ours, "r+b", 0) as terminal:
        try:
            shown = read_until(terminal, lambda text: text.endswith("name? "))
            terminal.write(b"Ann\n")
            assert shown + await_lines(terminal, 1) == "[0] 123\r\n[0] name? hello Ann\r\n"
            assert job.wait(30) == 0
        finally:
            job.kill()
