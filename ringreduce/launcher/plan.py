"""What the command line asks for, checked, before any host is contacted."""

from __future__ import annotations

import argparse
import os
import shlex
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ringreduce import as_horovod, settings
from ringreduce.launcher import environment, flags, hosts, remote
from ringreduce.launcher.failure import USAGE, LaunchError
from ringreduce.launcher.hosts import Host

if TYPE_CHECKING:
    from ringreduce.launcher.elastic.terms import Terms


@dataclass(frozen=True)
class Plan:
    command: list[str]
    hosts: list[Host]  # `slots` is the number of ranks.
    routes: dict[Host, list[str]]  # The command that reaches each host but this one.
    route: Callable[[Host], list[str]]  # The same for any host, this one too.
    elastic: Terms | None
    exports: dict[str, str]
    mpi_arguments: list[str]
    interfaces: list[str]
    sockets_only: bool
    start_timeout: float
    silence: float
    verbose: bool
    timestamps: bool
    output_folder: str | None
    call_folder: Path | None

    @property
    def size(self) -> int:
        return sum(host.slots for host in self.hosts)

    def describe(self) -> Iterator[str]:
        first = 0
        for host in self.hosts:
            ranks = f"ranks {first}-{first + host.slots - 1}" if host.slots > 1 else f"rank {first}"
            route = self.routes.get(host)
            yield f"{host.target}: {ranks}, " + (f"through {route[0]}" if route else "on this host")
            first += host.slots
        yield from self.elastic.describe() if self.elastic else ()
        yield f"directory: {os.getcwd()}"
        yield f"command: {shlex.join(self.command)}"
        if self.mpi_arguments:
            yield f"mpiexec also gets: {shlex.join(self.mpi_arguments)}"
        for name, value in self.exports.items():  # Any other value may be a secret.
            yield (
                f"variable: {name}={value}"
                if name in map(settings.variable, settings.DECLARATIONS)
                else f"variable: {name}"
            )


def _exports(options: argparse.Namespace) -> dict[str, str]:
    exports = {}
    for entry in options.exports:
        name, equals, value = entry.partition("=")
        if not name or not (equals or name in os.environ):
            raise LaunchError(
                f"-x {entry}: there is no such variable. Set it, or write -x NAME=VALUE.", USAGE
            )
        exports[name] = value if equals else os.environ[name]
    for name in settings.DECLARATIONS:
        if (value := getattr(options, name, None)) is not None:
            exports[settings.variable(name)] = str(value)
    if options.as_horovod:
        exports[as_horovod.WANTED] = "1"
    return exports


def make(options: argparse.Namespace) -> Plan:
    if not options.command:
        raise LaunchError("there is no command to run. For example: ringrun -np 4 python train.py", USAGE)
    if options.hosts is not None and options.hostfile is not None:
        raise LaunchError("-H and --hostfile both name hosts. Give one of them.", USAGE)
    script = options.host_discovery_script
    if script is not None and (not script or options.hosts is not None or options.hostfile is not None):
        raise LaunchError("--host-discovery-script takes a program, in place of -H or --hostfile.", USAGE)
    if options.ssh_identity_file and not os.access(os.path.expanduser(options.ssh_identity_file), os.R_OK):
        raise LaunchError(f"cannot read the ssh key {options.ssh_identity_file}.", USAGE)
    try:
        os.getcwd()
    except FileNotFoundError:
        raise LaunchError("the working directory has been deleted. Change to another.", USAGE) from None
    exports = _exports(options)
    try:
        chosen = settings.load({**os.environ, **exports})
    except ValueError as error:
        raise LaunchError(str(error), USAGE) from None

    allocated: list[Host] = []
    if options.hosts is not None:
        listed = hosts.from_list(options.hosts)
    elif options.hostfile is not None:
        listed = hosts.from_file(options.hostfile)
    else:
        listed = allocated = hosts.from_slurm(os.environ)
    if not listed and not script:
        if not options.num_proc:
            raise LaunchError("say how many ranks to start, with -np N.", USAGE)
        listed = [Host(socket.gethostname(), options.num_proc)]
    elastic, size = None, options.num_proc
    if flags.is_elastic(options):
        from ringreduce.launcher.elastic import terms  # Other jobs start sooner without it.

        elastic = terms.make(options, [] if script else listed, chosen)
        size = min(elastic.most, sum(host.slots for host in elastic.hosts))
    placed = [] if script else hosts.place(listed, size)

    def route(host: Host) -> list[str]:
        if host.is_local():
            return remote.COMMAND
        if allocated:
            return remote.srun_command(host)
        return remote.ssh_command(host, options.ssh_port, options.ssh_identity_file)

    return Plan(
        command=options.command,
        hosts=placed,
        routes={host: route(host) for host in placed if not host.is_local()},
        route=route,
        elastic=elastic,
        exports=exports,
        mpi_arguments=options.mpi_arguments,
        interfaces=[
            name.strip() for entry in options.interfaces for name in entry.split(",") if name.strip()
        ],
        sockets_only=options.tcp,
        start_timeout=chosen.start_timeout,
        silence=chosen.silence_seconds,
        verbose=options.verbose,
        timestamps=options.prefix_output_with_timestamp,
        output_folder=options.output_filename,
        call_folder=options.call_folder,
    )


def forwarded(plan: Plan, route: list[str]) -> dict[str, str]:
    """The variables that we take to a host. srun takes the environment itself, with each node's GPUs."""
    return plan.exports if route[0] == "srun" else environment.portable(os.environ) | plan.exports
