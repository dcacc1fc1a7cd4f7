"""Starting the agent on another host, through ssh or srun, and saying why that failed."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ringreduce.launcher.channel import Channel, pipe_reader
from ringreduce.launcher.children import end_with_parent
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.hosts import Host
from ringreduce.launcher.link import Link

# The directory and the variables come through standard input, where no process listing shows them. A fresh
# interpreter then starts under them, so that PYTHONPATH and LD_LIBRARY_PATH count.
_BOOT = (
    "import json,os,sys;"
    "o=json.loads(os.fsdecode(sys.stdin.buffer.readline()));"
    'os.path.isdir(o["cwd"]) or sys.exit("no working directory");'
    'os.chdir(o["cwd"]);'
    'os.execve(sys.executable,[sys.executable,"-c",o["code"]],{**os.environ,**o["environ"]})'
)
_AGENT = (
    "import sys; sys.path[:] = filter(None, sys.path); "  # The user's files must not shadow modules.
    "from ringreduce.launcher.agent import serve_standard_streams; serve_standard_streams()"
)
COMMAND = [sys.executable, "-I", "-S", "-c", _BOOT]

# What ssh or the remote shell said, and what it means.
_CAUSES = {
    r"Could not resolve hostname": "the host name is unknown. Check its spelling, and ~/.ssh/config.",
    r"Host key verification failed": "ssh does not trust its key. Run `ssh {target}` and check the key.",
    r"Permission denied[ ,](\(|please)|[Pp]assword": (
        "ssh wants a password, or accepts none of your keys. Run `ssh-copy-id {target}`, or use -i KEY."
    ),
    r"Connection refused": "nothing listens on its ssh port. Start sshd there, or give the port with -p.",
    r"No route to host|Network is unreachable|timed out": "ssh cannot reach it. Check that the host is up.",
    r"^no working directory": "it has no directory {cwd}. Create it, or start from one that all hosts have.",
    r"No module named .?ringreduce": "its {python} has no ringreduce, or another version. Install this one.",
    re.escape(sys.executable) + r".*(not found|No such file)": (
        "it has no interpreter at {python}. Install the same environment at that path on every host."
    ),
}


def ssh_command(host: Host, port: int | None, identity_file: str | None) -> list[str]:
    options = ["-T", "-o", "BatchMode=yes"]
    options += ["-p", str(port)] if port else []
    options += ["-i", identity_file] if identity_file else []
    return ["ssh", *options, host.target, shlex.join(COMMAND)]


def srun_command(host: Host) -> list[str]:
    one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host.name}"]
    return [
        "srun",
        *one_task,
        "--overlap",
        "--whole",
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        *COMMAND,
    ]


def _diagnose(host: Host, program: str, said: str, was_ready: bool) -> str:
    last = said.strip().splitlines()[-3:]
    quoted = "".join(f"\n    {line.strip()}" for line in last)
    if was_ready and program == COMMAND[0]:
        return f"ringrun's agent there was killed.{quoted}"
    if was_ready:
        return f"the connection was lost: the host, its {program} or ringrun's agent there has died.{quoted}"
    for pattern, cause in _CAUSES.items():
        if match := re.search(f".*(?:{pattern}).*", said, re.MULTILINE):
            cause = cause.format(target=host.target, cwd=os.getcwd(), python=sys.executable)
            return cause if match[0].startswith("no working") else f"{cause}\n    {match[0].strip()}"
    return f"{program} ended before ringrun's agent had started.{quoted}"


async def connect(host: Host, command: Sequence[str], environ: Mapping[str, str]) -> Link:
    (stdin, outgoing), (incoming, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
    # An ssh that is still dialling would outlive us. srun sees its input end, and lets the agent clean up.
    tie = end_with_parent if command[0] == "ssh" else None
    try:
        # Without a terminal, ssh cannot prompt, and Ctrl-C does not cut the line that ends the job.
        process = subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True, preexec_fn=tie
        )
    except OSError as error:
        raise LaunchError(
            f"{host.name}: cannot run {command[0]} ({error.strerror}). Is it on PATH?"
        ) from None
    for descriptor in (stdin, stdout, stderr):
        os.close(descriptor)
    said = bytearray()

    async def listen() -> None:
        reader = await pipe_reader(errors)
        while data := await reader.read(4096):
            said[:] = said[-4096:] + data

    listening = asyncio.create_task(listen())

    async def explain() -> str:
        await asyncio.wait([listening], timeout=0.5)  # A ControlMaster may hold the pipe open.
        process.poll()
        return _diagnose(host, command[0], said.decode(errors="replace"), bool(link.about))

    link = Link(host, await Channel.over_pipes(incoming, outgoing), process.pid, explain)
    link.send("boot", cwd=os.getcwd(), environ=dict(environ), code=_AGENT)
    return link
