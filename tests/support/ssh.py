"""The stand-in `ssh` of hosts.py: ssh's command line and behaviour, with nsenter instead of a network.

As with the real one, the words of the command are joined and given to a shell, in the home directory and
with a bare environment. The command is neither our descendant nor in our session, and talks to us through
pipes, so killing `ssh` does not kill it: it only sees its pipes close.
"""

from __future__ import annotations

import contextlib
import ctypes
import getopt
import os
import pwd
import subprocess
import sys
import threading
from pathlib import Path
from typing import NoReturn

BIN = "/run/bin"
HOSTS = "/run/holders"  # For each name and address, a file with the pid that holds the host's namespaces.
TMPDIR = "/run/tmp"  # Clusters have the same host names and pids, so MPI's files would collide in /tmp.
PATH = f"{BIN}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"


def enter(holder: int, directory: str) -> list[str]:
    """The words that make a command run on the host of `holder`, without a fork."""
    return ["nsenter", f"--target={holder}", "--net", "--uts", "--ipc", "--mount", "env", "-C", directory]


def set_namespace(path: str) -> None:
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def main(arguments: list[str]) -> NoReturn:
    try:
        before, (destination, *rest) = getopt.getopt(arguments, _OPTIONS)
        after, words = getopt.getopt(rest, _OPTIONS)
    except (getopt.GetoptError, ValueError):
        _fail("usage: ssh [options] destination [command [argument ...]]")
    host = destination.rpartition("@")[2]
    entry = Path(HOSTS, os.uname().nodename if host in ("localhost", "127.0.0.1") else host)
    if not entry.is_file():
        _fail(f"ssh: Could not resolve hostname {host}: Name or service not known")
    if ("-n", "") in before + after:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    user = pwd.getpwuid(os.getuid())
    environment = {"PATH": PATH, "TMPDIR": TMPDIR, "HOME": user.pw_dir, "SHELL": user.pw_shell}
    environment |= {"USER": user.pw_name, "LOGNAME": user.pw_name}
    shell = [user.pw_shell, "-c", " ".join(words)] if words else [user.pw_shell]
    os._exit(_run_detached(int(entry.read_text()), shell, environment))


def _run_detached(holder: int, command: list[str], environment: dict[str, str]) -> int:
    (its_in, our_in), (our_out, its_out), (our_err, its_err), (our_status, its_status) = (
        os.pipe() for _ in range(4)
    )
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:  # Plays sshd, and counts as a process of that host.
            set_namespace(f"/proc/{holder}/ns/uts")
            for descriptor in (our_in, our_out, our_err, our_status):
                os.close(descriptor)
            for standard, descriptor in enumerate((its_in, its_out, its_err)):
                os.dup2(descriptor, standard)
            status = subprocess.call([*enter(holder, environment["HOME"]), *command], env=environment)
            with contextlib.suppress(BrokenPipeError):
                os.write(its_status, bytes([status if status >= 0 else 255]))
        os._exit(0)
    os.wait()
    for descriptor in (its_in, its_out, its_err, its_status):
        os.close(descriptor)
    pumps = [threading.Thread(target=_pump, args=ends) for ends in ((0, our_in), (our_out, 1), (our_err, 2))]
    for pump in pumps:
        pump.start()
    for pump in pumps[1:]:
        pump.join()
    return (os.read(our_status, 1) or b"\xff")[0]


def _pump(source: int, sink: int) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(source, 1 << 16):
            while data:
                data = data[os.write(sink, data) :]
    for descriptor in (source, sink):
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(255)


if __name__ == "__main__":
    main(sys.argv[1:])
