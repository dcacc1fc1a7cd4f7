"""ringrun's command line, which takes all of horovodrun's."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ringreduce import settings
from ringreduce.launcher.failure import USAGE, LaunchError
from ringreduce.mpi import mpiexec
from ringreduce.version import __version__

_MPI_ONLY = "ringreduce always starts its ranks through MPI"
_AUTOMATIC = "ringreduce decides this by itself"

# horovodrun's flags that change nothing here: spellings -> (number of values, why, Horovod's variable).
NO_EFFECT: dict[str, tuple[int, str, str | None]] = {
    "--gloo": (0, _MPI_ONLY, None),
    "--jsrun": (0, _MPI_ONLY, None),
    "--gloo-timeout-seconds": (1, _MPI_ONLY, "GLOO_TIMEOUT_SECONDS"),
    "--disable-cache": (0, "the checks before a start are never cached", None),
    "--cycle-time-ms": (1, "work starts when it is submitted, without a cycle", "CYCLE_TIME"),
    "--hierarchical-allgather --no-hierarchical-allgather": (0, _AUTOMATIC, "HIERARCHICAL_ALLGATHER"),
    "--torus-allreduce --no-torus-allreduce": (0, _AUTOMATIC, "TORUS_ALLREDUCE"),
    "--mpi-threads-disable --no-mpi-threads-disable": (0, "MPI's threads are needed", "MPI_THREADS_DISABLE"),
    "--num-nccl-streams": (1, _AUTOMATIC, "NUM_NCCL_STREAMS"),
    "--thread-affinity": (1, "the background thread is not pinned", "THREAD_AFFINITY"),
    "--autotune-gaussian-process-noise": (
        1,
        "the autotuner measures the noise",
        "AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
    ),
}

# The same for Horovod's variables that have no flag.
_UNUSED_VARIABLES = {
    **dict.fromkeys(("CONTROLLER", "CPU_OPERATIONS", "CCL_CACHE"), _MPI_ONLY),
    **dict.fromkeys(("DISABLE_GROUP_FUSION", "BATCH_D2D_MEMCOPIES", "ENABLE_ASYNC_COMPLETION"), _AUTOMATIC),
    **dict.fromkeys(("ENABLE_XLA_OPS", "DISABLE_NVTX_RANGES", "ADASUM_MPI_CHUNK_SIZE"), _AUTOMATIC),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See `ringrun --help`.", USAGE)

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if arg_strings == ["--"]:  # argparse would drop it, and store a list.
            self.error(f"{action.option_strings[-1]} needs a value, and `--` is none")
        return super()._get_values(action, arg_strings)


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.notes = {**namespace.notes, option_string: self.const}


def _typed(flag: str, kind: settings.Kind) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind.parse(flag, text)
        except ValueError as error:
            raise LaunchError(str(error), USAGE) from None

    return parse


def build() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ringrun",
        usage="ringrun -np N [-H HOST:SLOTS,...] [options] COMMAND...",
        description="Run a command as N ranks, on this host or on many.",
        epilog="horovodrun's other flags are accepted, each with a line that says why it has no effect.",
        allow_abbrev=False,
    )
    parser.set_defaults(notes={})
    add = parser.add_argument
    add(
        "-np", "-n", "--num-proc", metavar="N", type=_typed("-np", settings.integer(1)), help="ranks to start"
    )
    add(
        "-x",
        dest="exports",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="give the ranks a variable",
    )
    add("--as-horovod", action="store_true", help="make `import horovod` mean ringreduce in this job")
    add("--config-file", metavar="FILE", help="take flags from YAML; the command line wins")
    add("--dry-run", action="store_true", help="print the plan; contact no host and start nothing")
    add("--verbose", action="store_true", help="say which MPI and which network are used")
    add("-cb", "--check-build", action="store_true", help="list the MPI, frameworks and GPU libraries found")
    add("-v", "--version", action="version", version=__version__)
    add("--call-folder", type=Path, help=argparse.SUPPRESS)  # How ringreduce.run passes its function.
    add("--mpi", action="store_true", help=argparse.SUPPRESS)  # What happens anyway.

    add = parser.add_argument_group("hosts (default: the Slurm allocation, or this host)").add_argument
    add("-H", "--hosts", metavar="HOST:SLOTS,...")
    add("-hostfile", "--hostfile", metavar="FILE", help="one `host slots=N` a line")
    add("-p", "--ssh-port", metavar="PORT", type=_typed("--ssh-port", settings.integer(1, 65535)))
    add("-i", "--ssh-identity-file", metavar="FILE")
    add(
        "--network-interface",
        "--network-interfaces",
        dest="interfaces",
        metavar="NAME,...",
        action="append",
        default=[],
        help="choose among these interfaces or subnets only",
    )
    add("--tcp", action="store_true", help="use sockets, never RDMA")
    add("--mpi-args", metavar="'ARGS'", default="", help="further arguments for mpiexec")
    add(
        "--binding-args", metavar="'ARGS'", default="", help="mpiexec's arguments for pinning (default: none)"
    )

    add = parser.add_argument_group("elastic training (each of these turns it on)").add_argument
    for names, least, text in [
        (("--min-np", "--min-num-proc"), 1, "go on with as few ranks as this (default: -np)"),
        (("--max-np", "--max-num-proc"), 1, "grow to as many ranks as this (default: -np)"),
        (("--slots-per-host", "--slots"), 1, "for discovered hosts that have no count (default: 1)"),
        (("--reset-limit",), 0, "start the ranks again at most this often"),
    ]:
        add(*names, metavar="N", type=_typed(names[0], settings.integer(least)), help=text)
    add("--host-discovery-script", metavar="PROGRAM", help="prints the hosts, one `host:slots` a line")
    add(
        "--blacklist-cooldown-range",
        nargs=2,
        metavar=("FIRST", "LONGEST"),
        type=_typed("--blacklist-cooldown-range", settings.SECONDS),
        help="seconds for which a failed host is left out (default: 10 600)",
    )
    add("--state-dir", metavar="DIR", help="also save commits there, and resume from them")

    add = parser.add_argument_group("output").add_argument
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="put the time on each line",
    )

    add = parser.add_argument_group("settings").add_argument
    for name, about in settings.DECLARATIONS.items():
        if about.flag:
            kind = about.flag_kind or about.kind
            add(
                *about.other_flags,
                about.flag,
                dest=name,
                metavar="X",
                type=_typed(about.flag, kind),
                help=f"{about.help}: {kind.allowed}",
            )
        for flag, value in about.switches.items():
            add(flag, dest=name, action="store_const", const=value, help=f"{settings.variable(name)}={value}")
    for spellings, (count, why, _) in NO_EFFECT.items():
        add(*spellings.split(), action=_Ignore, nargs=count, const=why, help=argparse.SUPPRESS)
    return parser


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise LaunchError(f"{flag} {text!r}: {error}.", USAGE) from None


def _read_mpi_arguments(options: argparse.Namespace) -> None:
    """Variables among them count as our own -x, since the ranks are not mpiexec's children."""
    words = _words("--binding-args", options.binding_args) + _words("--mpi-args", options.mpi_args)
    entries, options.mpi_arguments = mpiexec.split_variables(words)
    if counts := {"-n", "--n", "-np", "--np"}.intersection(options.mpi_arguments):
        raise LaunchError(f"give {min(counts)} to ringrun itself, and not in --mpi-args.", USAGE)
    # mpiexec passes over a name that is not set, and Horovod's usual line relies on that.
    options.exports = [each for each in entries if "=" in each or each in os.environ] + options.exports


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = build()
    own, command = _split(arguments, parser)
    options = parser.parse_args(own)
    if options.config_file:
        from ringreduce.launcher import config_file  # YAML is slow to import.

        from_file = config_file.read(options.config_file, parser)
        if options.hosts or options.hostfile or options.host_discovery_script:
            from_file.hosts = from_file.hostfile = from_file.host_discovery_script = None
        if options.interfaces:
            from_file.interfaces = []
        _read_mpi_arguments(options)
        exported = {entry.partition("=")[0] for entry in options.exports}
        for name, about in settings.DECLARATIONS.items():
            spellings = name.upper(), *about.aliases
            if any(prefix + each in exported for prefix in settings.PREFIXES for each in spellings):
                setattr(from_file, name, None)
        options = parser.parse_args(own, from_file)
    _read_mpi_arguments(options)
    options.command = command
    return options


def is_elastic(options: argparse.Namespace) -> bool:
    names = (
        "min_np max_np slots_per_host reset_limit host_discovery_script blacklist_cooldown_range state_dir"
    )
    return any(getattr(options, name) is not None for name in names.split())


def actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {flag: action for action in parser._actions for flag in action.option_strings}


def _split(arguments: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """Our flags, and the command. argparse must not see that, nor take --mpi-args' value for a flag."""
    known, own, rest = actions(parser), [], list(arguments)
    while rest and rest[0].startswith("-") and (flag := rest.pop(0)) != "--":
        count = known[flag].nargs if flag in known else 0
        if count is None and rest:
            own.append(f"{known[flag].option_strings[-1]}={rest.pop(0)}")
        else:
            own += [flag, *rest[: int(count or 0)]]
            del rest[: int(count or 0)]
    return own, rest


def notes(options: argparse.Namespace, environ: Mapping[str, str]) -> Iterator[str]:
    """One line for each flag and variable that has no effect."""
    unused = dict(options.notes)
    environ = {**environ, **dict(entry.split("=", 1) for entry in options.exports if "=" in entry)}
    variables = {name: why for _, why, name in NO_EFFECT.values() if name} | _UNUSED_VARIABLES
    for name, why in variables.items():
        unused |= {prefix + name: why for prefix in settings.PREFIXES if environ.get(prefix + name)}
    return (f"{what} has no effect: {why}." for what, why in unused.items())
