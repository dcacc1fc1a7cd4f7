"""One host's part of a job, inside its agent.

mpiexec only wires the ranks together. In place of each rank it starts a stub, and the agent starts the real
command with the stub's variables. The agent is therefore the parent that sees how each rank really ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from ringreduce.errors import RingreduceError
from ringreduce.launcher import environment, host_files
from ringreduce.launcher.channel import Channel, Message, pieces, pipe_writer
from ringreduce.launcher.children import Child, Children
from ringreduce.launcher.failure import describe_exit
from ringreduce.launcher.streams import Output, readable
from ringreduce.mpi import launchers, mpiexec, tuning
from ringreduce.mpi.library import Library

_STUB = [sys.executable, "-I", "-S", str(Path(__file__).with_name("stub.py"))]
_LINGER = 1.0  # Seconds for a rank's own children, such as tee, to finish writing.
# What mpiexec and the stub's shell change for their own sake.
_NOT_FOR_RANKS = {"PATH", "LD_LIBRARY_PATH", "IFS", "OPTIND", "PPID", "PS1", "PS2", "PS4"}


class HostJob:
    def __init__(
        self, order: Message, channel: Channel, children: Children, library: Library, elastic: dict[str, str]
    ) -> None:
        """`elastic` has the variables that lead ranks to their commits, if the job is of that kind."""
        self._elastic = elastic
        self._order, self._channel, self._children, self._library = order, channel, children, library
        self._ranks: dict[int, Child] = {}
        self._stopped_for: dict[int, float] = {}
        self._daemons: list[Child] = []
        self._outputs: list[Output] = []
        self._stubs: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._stdin: asyncio.StreamWriter | None = None
        self._ending = False
        self._flowing = asyncio.Event()
        self._flowing.set()

        self._scratch = tempfile.mkdtemp(prefix="ringrun.", dir=host_files.scratch_parent())
        self._shared = (
            tempfile.mkdtemp(prefix="ringrun.", dir="/dev/shm") if os.access("/dev/shm", os.W_OK) else ""
        )
        self.call_file = Path(self._scratch, "call")  # Exists in a job of ringreduce.run.
        self._inits = host_files.InitPipe(f"{self._scratch}/init", self._tell)
        self._stub = [*_STUB, f"{self._scratch}/agent"]
        self._remote_shell = f"{self._scratch}/start-daemon"
        self._mpi_environ = mpiexec.environment(
            library,
            launchers.without_identity(os.environ),
            self._scratch,
            self._remote_shell,
            order["interface"],
        )
        self._mpi_environ["RINGRUN_STUB"] = shlex.join(self._stub)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._stub[-1])  # In a folder that only this user can enter.
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._spawn(self._accept())

    def _tell(self, kind: str, **fields: Any) -> None:
        self._channel.send(kind, job=self._order["job"], **fields)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except (OSError, RingreduceError) as error:
                self._tell("broken", what=f"cannot start the job's processes: {error}")

        self._tasks.add(asyncio.create_task(guarded()))

    def start_mpiexec(self, placement: Sequence[tuple[str, int]], arguments: Sequence[str]) -> None:
        Path(self._remote_shell).write_text(f'#!/bin/sh\nexec {shlex.join(self._stub)} "$@"\n')
        os.chmod(self._remote_shell, 0o700)
        command = mpiexec.command(self._library, placement, self._remote_shell, arguments)
        # Each host's stub has its own path, which the daemon there has in its environment.
        self._spawn(self._run_daemon("mpiexec", [*command, "/bin/sh", "-c", 'eval "exec $RINGRUN_STUB"']))

    def start_daemon(self, script: str) -> None:
        command = mpiexec.daemon_command(script, self._order["first_interface"], self._order["interface"])
        self._spawn(self._run_daemon("MPI's daemon", command))

    async def _run_daemon(self, name: str, command: list[str]) -> None:
        output = Output(
            lambda text: self._tell("mpi_output", text=mpiexec.without_noise(text)), self._channel.drain
        )
        self._tasks.add(output.finished)
        child = self._children.start(
            command, env=self._mpi_environ, stdin=subprocess.DEVNULL, stdout=output.sink, stderr=output.sink
        )
        os.close(output.sink)
        self._daemons.append(child)
        code = await asyncio.shield(child.ended)
        output.catch_up()
        if signal.SIGKILL in (-code, code - 128) and (code < 0 or name != "mpiexec"):
            self._tell("broken", what=f"{name} {describe_exit(-signal.SIGKILL)}")
        elif code or name == "mpiexec":
            self._tell("lost", what=f"{name} {describe_exit(code)}")

    async def _accept(self) -> None:
        while True:
            stub, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            self._stubs.append(stub)
            self._spawn(self._serve(stub))

    async def _serve(self, stub: socket.socket) -> None:
        await readable(stub.fileno())
        _, descriptors, _, _ = socket.recv_fds(stub, 1, 1)
        pid, _, _ = struct.unpack("3i", stub.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if words := host_files.proc_strings(pid, "cmdline")[len(self._stub) :]:
            self._tell("daemon_wanted", address=words[0], script=" ".join(words[1:]))
        elif not self._ending:
            await self._run_rank(stub, pid, descriptors)

    def _rank_environment(self, stub_pid: int, descriptors: list[int]) -> dict[str, str]:
        given = dict(entry.partition("=")[::2] for entry in host_files.proc_strings(stub_pid, "environ"))
        # Take what mpiexec added, and not what we changed for mpiexec's own sake.
        added = {name: value for name, value in given.items() if self._mpi_environ.get(name) != value}
        added = {name: added[name] for name in added.keys() - _NOT_FOR_RANKS}
        added |= {launchers.DESCRIPTOR: str(descriptors[0])} if descriptors else {}
        added |= {"RINGRUN_CALL": str(self.call_file)} if self.call_file.exists() else {}
        added[launchers.INIT_PIPE] = self._inits.path
        defaults = self._order["defaults"] | tuning.scratch_defaults(self._shared or self._scratch)
        return environment.of_rank(added, self._order["exports"], defaults, self._library)

    def _output(self, rank: int, stream: str) -> Output:
        def deliver(text: str) -> None:
            self._tell("output", rank=rank, stream=stream, text=text)

        async def room() -> None:
            await self._flowing.wait()
            await self._channel.drain()

        self._outputs.append(Output(deliver, room, self._order["windows"].get(stream)))
        return self._outputs[-1]

    def pause_output(self, paused: bool) -> None:
        """A slow reader slows the ranks, but must not keep them from their last words and work."""
        if paused and not self._ending:
            self._flowing.clear()
        else:
            self._flowing.set()

    async def _run_rank(self, stub: socket.socket, stub_pid: int, descriptors: list[int]) -> None:
        environ = self._rank_environment(stub_pid, descriptors)
        rank = int(environ["RINGREDUCE_RANK"])
        verdict_file = Path(self._scratch, f"verdict.{rank}")
        if self._elastic:
            environ |= {**self._elastic, "RINGRUN_VERDICT": str(verdict_file)}
        stdout, stderr = self._output(rank, "stdout"), self._output(rank, "stderr")
        stdin, feed = os.pipe()
        own_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, os.sched_getaffinity(stub_pid))  # The rank inherits mpiexec's binding.
        try:
            child = self._children.start(
                self._order["command"],
                env=environ,
                cwd=f"/proc/{stub_pid}/cwd",  # Where mpiexec's -wdir has put the stub.
                stdin=stdin,
                stdout=stdout.sink,
                stderr=stderr.sink,
                pass_fds=descriptors,
            )
        except OSError as error:
            shebang = host_files.shebang(self._order["command"][0], environ.get("PATH"))
            self._tell("not_started", rank=rank, errno=error.errno, shebang=shebang)
            return
        finally:
            os.sched_setaffinity(0, own_cpus)
            for descriptor in (stdin, stdout.sink, stderr.sink, *descriptors):
                os.close(descriptor)
        self._ranks[rank] = child
        stub.send(str(child.process.pid).encode())
        if rank == 0:
            self._stdin = await pipe_writer(feed)
        else:
            os.close(feed)
        self._tell("started", rank=rank)

        stub_gone = asyncio.create_task(readable(stub.fileno()))
        self._tasks.add(stub_gone)
        either: list[asyncio.Future[Any]] = [child.ended, stub_gone]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not child.ended.done():
            self._tell("lost", what=f"MPI dropped rank {rank}")
        code = await asyncio.shield(child.ended)
        if self._ending:
            return  # How it ended is our own doing.
        stdout.catch_up()
        stderr.catch_up()
        self._inits.catch_up()
        if (outcome := self.call_file.with_suffix(f".{rank}")).exists():
            for piece in pieces(outcome):
                self._tell("outcome", rank=rank, text=piece)
        self._tell("exited", rank=rank, code=code, verdict=host_files.read_verdict(verdict_file))
        # MPI hears only of clean exits, which it may find too early. A failure is ringrun's to report.
        if code == 0:
            self._release(stub)

    @staticmethod
    def _release(stub: socket.socket) -> None:
        with contextlib.suppress(OSError):  # It may be gone already.
            stub.send(b"\n")
            stub.shutdown(socket.SHUT_WR)

    def feed(self, text: str) -> None:
        """Pass ringrun's standard input on to rank 0; empty text ends it."""
        self._spawn(self._feed(text))

    async def _feed(self, text: str) -> None:
        assert self._stdin
        if not text:
            self._stdin.close()
        elif not self._stdin.is_closing():
            self._stdin.write(os.fsencode(text))
            try:
                await self._stdin.drain()
            except OSError:
                return  # Rank 0 has closed its end.
            self._tell("hungry")

    def signal_ranks(self, number: int) -> None:
        for rank in self._ranks.values():
            if not rank.ended.done():
                rank.signal_group(number)

    def look_for_frozen(self, elapsed: float, limit: float) -> None:
        """The watchdog needs a running peer, which a lone rank lacks, and one that is still starting."""
        for rank, child in self._ranks.items():
            self._stopped_for[rank] = self._stopped_for.get(rank, 0) + elapsed if child.is_stopped() else 0
            if self._stopped_for[rank] > limit:
                self._tell("frozen", rank=rank)

    async def end_ranks(self, number: int, grace: float, patient: bool = False) -> bool:
        """Signal the ranks, give them up to `grace` seconds to go, and say whether all output has ended.

        If they are gone already, their children get that long only if `patient`.
        """
        self._ending = True
        self.pause_output(False)
        running = [rank.ended for rank in self._ranks.values() if not rank.ended.done()]
        self.signal_ranks(number)
        self.signal_ranks(signal.SIGCONT)
        if self._outputs:  # They stay open while the command that a wrapper script started is still at work.
            waits: list[asyncio.Future[Any]] = [*running, *(output.finished for output in self._outputs)]
            await asyncio.wait(waits, timeout=grace if running or patient else min(grace, _LINGER))
        return all(output.finished.done() for output in self._outputs)

    async def clear(self) -> None:
        """Remove every process and file of the job."""
        self._ending = True
        for child in (*self._ranks.values(), *self._daemons):
            child.signal_group(signal.SIGKILL)
        for output in self._outputs:
            output.catch_up()
        tasks = [*self._tasks, *(output.finished for output in self._outputs)]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for stub in self._stubs:
            self._release(stub)
            stub.close()
        self._listener.close()
        self._inits.close()
        if self._stdin:
            self._stdin.close()
        if self._daemons:  # While they live they may make more files.
            await asyncio.wait([child.ended for child in self._daemons], timeout=_LINGER)
        for folder in filter(None, (self._scratch, self._shared)):
            shutil.rmtree(folder, ignore_errors=True)
