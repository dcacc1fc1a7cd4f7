"""--host-discovery-script: asking the user's program which hosts there are."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import errno
import os
import shlex
import signal
import subprocess

from ringreduce.launcher import hosts
from ringreduce.launcher.children import end_with_parent
from ringreduce.launcher.failure import USAGE, LaunchError, describe_exit
from ringreduce.launcher.hosts import Host


def _command(script: str) -> list[str]:
    """A file's name is taken as it is. Anything else is a program and its arguments, with no shell."""
    if os.path.isfile(script):
        return [os.path.abspath(script)]
    try:
        return shlex.split(script) or [script]
    except ValueError as error:
        raise LaunchError(f"--host-discovery-script {script!r}: {error}.", USAGE) from None


def _cure(program: str, error: OSError) -> str:
    if error.errno == errno.EACCES:
        return "Make it executable with `chmod +x`."
    if os.path.isfile(program):
        return "Start it with a line such as #!/bin/sh, and save it with Unix line ends and no BOM."
    return "Check its path."


async def discover(script: str, slots: int, timeout: float) -> list[Host]:
    command, subject = _command(script), f"the discovery script {script}"
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    except OSError as error:
        reason = f"{error.strerror}. {_cure(command[0], error)}"
        raise LaunchError(f"cannot run {subject}: {reason}", USAGE) from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), timeout)
    except asyncio.TimeoutError:
        raise LaunchError(f"{subject} did not end within {timeout:g} s (--start-timeout).") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        said = "".join(f"\n    {line}" for line in errors.decode(errors="replace").splitlines()[-3:])
        raise LaunchError(f"{subject} {describe_exit(process.returncode)}.{said}")
    try:
        wide = output.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = output.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise LaunchError(f"{subject} printed something that is not UTF-8 text.", USAGE) from None
    return hosts.from_discovery(text, f"the output of {script}", slots)
