import subprocess

from tests.launcher.tools import BIN, LINGER, alive, assert_empties, await_lines, python
from tests.support import ssh
from tests.support.hosts import LAUNCHER

LAYOUT = "host1:2,host2:1,host3:1"
HOMES = ["host1", "host1", "host2", "host3"]


def everything(cluster):
    return [process for host in [LAUNCHER, *cluster.hosts] for process in cluster.processes(host)]


def assert_no_processes(cluster, servers=()):
    """Within 10 s nothing runs, but for programs with the names in `servers`."""
    assert_empties(lambda: alive(everything(cluster), servers))


def assert_refused(done, *phrases):
    """The job never started, and the message says why."""
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert all(phrase in done.stderr for phrase in phrases) and "Traceback" not in done.stderr, done.stderr


def start_lingering(cluster, *flags, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = cluster.popen(["ringrun", "-H", "host1,host2", *flags, *python(LINGER)], **pipes, **options)
    await_lines(job.stdout, 2)
    return job


def with_ssh(folder, script):
    """An environment in which `ssh` is these shell lines."""
    (folder / "ssh").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{BIN}:{ssh.PATH}"}
