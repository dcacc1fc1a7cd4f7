"""Separate hosts on one machine, made of Linux namespaces. Needs root, iproute2 and util-linux.

    with Cluster(2, shm_mb=64, docker0=True, firewalled=True, rate="1gbit") as cluster:
        done = cluster.run(["ssh", "host2", "hostname"])             # on the launcher
        job = cluster.popen(["ringrun", "-H", "host1:2,host2:1", "python", "train.py"])
        cluster.run(["ip", "address"], host="host1")
        cluster.bytes_sent("host1")
        cluster.cut("host2")
        job.send_signal(signal.SIGKILL)                              # reaches ringrun itself
        cluster.processes("host2")

The hosts `host1`, `host2`, ... hang by their `eth0` on a bridge in one more host, `launcher`. There is no
route out. Each has its own name, interfaces, /dev/shm and $TMPDIR; other files are this machine's, except
/etc/hosts and /run. Commands find a stand-in `ssh` (ssh.py) first on their PATH, then this interpreter.

All of it lives in one PID namespace, whose first process exits when its owner closes a pipe or dies. The
kernel then kills every process and frees every link and mount, so not even SIGKILL leaves anything behind.
One consequence: `os.getpid()` in there is not a pid out here. Find processes with `processes()`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from tests.support import ssh

LAUNCHER = "launcher"
INTERFACE = "eth0"
NETWORK = "10.77.0.0/24"
FIREWALLED_INTERFACE = "eno1"
FIREWALLED_NETWORK = "10.76.0.0/24"

# Keeps namespaces alive. It ignores SIGCHLD so that, as process 1, it leaves no zombies.
_HOLDER = (
    "import os, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
    "print(os.getpid(), flush=True); os.read(0, 1)"
)
_PYTHON = [sys.executable, "-I", "-S"]
_UNTIL_CLOSED: dict[str, Any] = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "start_new_session": True,
}

Command = Sequence[str | os.PathLike[str]]


@functools.cache
def available() -> bool:
    """Whether this process may make a cluster."""
    try:
        with Cluster(1):
            return True
    except (OSError, RuntimeError):
        return False


class Cluster:
    """`hosts` hosts and a launcher, alive inside a `with` block.

    shm_mb      the size of each /dev/shm; by default half of memory
    docker0     give each host a bridge with the same address, as Docker does
    firewalled  give each host an interface on a second network that silently drops everything;
                it comes before eth0 by index, by name and by address
    rate        what each host can send, in tc's spelling: "1gbit"
    delay_ms    added on the way from one host to another, so twice to a round trip
    """

    def __init__(
        self,
        hosts: int,
        *,
        shm_mb: int | None = None,
        docker0: bool = False,
        firewalled: bool = False,
        rate: str | None = None,
        delay_ms: float = 0,
    ) -> None:
        self.hosts = [f"host{number}" for number in range(1, hosts + 1)]
        self._shm_size = f"{shm_mb}m" if shm_mb else "50%"
        self._docker0 = docker0
        self._firewalled = firewalled
        self._rate = rate
        self._delay_ms = delay_ms
        self._holders: dict[str, subprocess.Popen[str]] = {}
        self._inner_pids: dict[str, int] = {}
        self._fixtures: set[int] = set()
        self._children: list[subprocess.Popen[Any]] = []

    def __enter__(self) -> Cluster:
        try:
            self._start_launcher()
            for host in self.hosts:
                self._start_host(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if LAUNCHER not in self._holders:
            return
        launcher = self._holders[LAUNCHER]
        assert launcher.stdin
        launcher.stdin.close()
        # Process 1 cannot finish dying until our own children in its namespace have been reaped.
        for process in [*self._children, launcher]:
            process.wait(timeout=30)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
        self._holders.clear()
        self._children.clear()

    def address(self, host: str, network: str = NETWORK) -> str:
        number = 254 if host == LAUNCHER else self.hosts.index(host) + 1
        return network.replace("0/24", str(number))

    def popen(
        self,
        command: Command,
        *,
        host: str = LAUNCHER,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Start `command` on `host`, with `env` added to this process's environment. Options are Popen's."""
        environment = {**os.environ, "TMPDIR": ssh.TMPDIR}
        environment["PATH"] = f"{ssh.BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}:{ssh.PATH}"
        enter = ssh.enter(self._holders[host].pid, os.path.abspath(cwd or "."))
        options = {"text": True, "stdin": subprocess.DEVNULL, **options}
        with self._children_inside():
            process = subprocess.Popen([*enter, *command], env={**environment, **(env or {})}, **options)
        self._children.append(process)
        return process

    def run(
        self, command: Command, *, timeout: float = 60, input: str | None = None, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run `command` to its end and capture its output. Options are those of `popen`."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.popen(command, **{**pipes, **options})
        try:
            output, errors = process.communicate(input, timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def shell(self, script: str, host: str = LAUNCHER) -> str:
        """Run shell lines that must all succeed, and return their output."""
        done = self.run(["sh", "-ec", script], host=host)
        if done.returncode:
            raise RuntimeError(f"on {host}: {done.stderr}while running:\n{script}")
        return done.stdout

    def cut(self, host: str) -> None:
        """Silently drop all traffic to and from `host`. The stand-in ssh uses no network and still works."""
        self.shell(f"ip link set to-{host} nomaster")

    def reconnect(self, host: str) -> None:
        self.shell(f"ip link set to-{host} master {INTERFACE} up")

    def bytes_sent(self, host: str, interface: str = INTERFACE) -> int:
        return int(self.shell(f"cat /sys/class/net/{interface}/statistics/tx_bytes", host))

    def processes(self, host: str) -> list[psutil.Process]:
        """What is alive on `host`, apart from the cluster's own fixtures."""
        namespace = os.readlink(f"/proc/{self._holders[host].pid}/ns/uts")
        found = []
        for pid in set(psutil.pids()) - self._fixtures:
            with contextlib.suppress(OSError, psutil.Error):  # A zombie has no namespace.
                if os.readlink(f"/proc/{pid}/ns/uts") == namespace:
                    found.append(psutil.Process(pid))
        return found

    def _start_launcher(self) -> None:
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._hold(
            LAUNCHER, subprocess.Popen([*unshare, *_PYTHON, "-c", _HOLDER], text=True, **_UNTIL_CLOSED)
        )
        names = [f"{self.address(host)} {host}" for host in [LAUNCHER, *self.hosts]]
        stand_in = f'exec {shlex.join([*_PYTHON, ssh.__file__])} "$@"'
        self.shell(f"""
            mount -t tmpfs -o mode=755 tmpfs /run
            mkdir -p {ssh.BIN} {ssh.HOSTS} {ssh.TMPDIR}
            printf '%s\\n' '#!/bin/sh' {shlex.quote(stand_in)} > {ssh.BIN}/ssh
            chmod +x {ssh.BIN}/ssh
            printf '%s\\n' '127.0.0.1 localhost' {shlex.join(names)} > /run/hosts
            mount --bind /run/hosts /etc/hosts
            ip link add {INTERFACE} type bridge
        """)
        self._boot(LAUNCHER)

    def _start_host(self, host: str) -> None:
        unshare = ["unshare", "--net", "--uts", "--ipc", "--mount"]
        self._hold(host, self.popen([*unshare, *_PYTHON, "-c", _HOLDER], **_UNTIL_CLOSED))
        if self._docker0:
            self.shell(f"ip link add docker0 type bridge; {_bring_up('docker0', '172.17.0.1/16')}", host)
        if self._firewalled:
            self._add_firewalled_interface(host)
        self._add_link(host)
        self._boot(host)
        if self._rate:
            self.shell(
                f"tc qdisc add dev {INTERFACE} root tbf rate {self._rate} burst 256kb latency 20ms", host
            )

    def _hold(self, host: str, holder: subprocess.Popen[str]) -> None:
        self._holders[host] = holder
        self._inner_pids[host] = int(self._await_fixture(holder))

    def _await_fixture(self, process: subprocess.Popen[str]) -> str:
        assert process.stdout
        line = process.stdout.readline()
        if not line:
            raise RuntimeError(f"could not start {process.args!r}")
        self._fixtures |= {process.pid, *(child.pid for child in psutil.Process(process.pid).children())}
        return line

    def _boot(self, host: str) -> None:
        address = self.address(host)
        script = f"""
            echo {host} > /proc/sys/kernel/hostname
            mount -t sysfs sysfs /sys
            mount -t tmpfs -o size={self._shm_size} tmpfs /dev/shm
            mount -t tmpfs tmpfs {ssh.TMPDIR}
            ip link set lo up
            {_bring_up(INTERFACE, f"{address}/24")}
            echo {self._inner_pids[host]} | tee {ssh.HOSTS}/{host} > {ssh.HOSTS}/{address}
        """
        self.shell(script, host)

    def _add_link(self, host: str) -> None:
        if self._delay_ms:
            line = [*_PYTHON, str(Path(__file__).with_name("delay_line.py")), f"in-{host}", f"to-{host}"]
            self._await_fixture(self.popen([*line, str(self._delay_ms)], **_UNTIL_CLOSED))
        else:
            self.shell(f"ip link add name in-{host} type veth peer name to-{host}")
        self.shell(f"ip link set in-{host} netns {self._inner_pids[host]} name {INTERFACE}")
        self.reconnect(host)

    def _add_firewalled_interface(self, host: str) -> None:
        # The cable leads nowhere. Fixed neighbours keep ARP from noticing, so connections hang.
        name = FIREWALLED_INTERFACE
        self.shell(
            f"ip link add name wall-{host} up type veth peer name {name} netns {self._inner_pids[host]}"
        )
        lines = [_bring_up(name, f"{self.address(host, FIREWALLED_NETWORK)}/24")]
        for peer in self.hosts:
            address = self.address(peer, FIREWALLED_NETWORK)
            lines.append(f"ip neighbour add {address} lladdr 02:00:00:00:00:01 dev {name}")
        self.shell("\n".join(lines), host)

    @contextlib.contextmanager
    def _children_inside(self) -> Iterator[None]:
        # `nsenter --pid` would fork, and signals sent to the Popen would then miss the command.
        ssh.set_namespace(f"/proc/{self._holders[LAUNCHER].pid}/ns/pid_for_children")
        try:
            yield
        finally:
            ssh.set_namespace("/proc/self/ns/pid")


def _bring_up(interface: str, address: str) -> str:
    return f"ip address add {address} dev {interface}; ip link set {interface} up"
