"""How each vendor's mpiexec is told to place ranks, and to leave everything else to ringrun."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ringreduce.mpi.library import Library, Vendor

# With these in sight, mpiexec would take its hosts and its way of starting daemons from the scheduler.
_SCHEDULERS = ("SLURM", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER")


def command(
    library: Library, placement: Sequence[tuple[str, int]], remote_shell: str, extra: Sequence[str]
) -> list[str]:
    """mpiexec and its flags. `placement` is (address, ranks) for each host, this one first."""
    hosts = ",".join(f"{address}:{ranks}" for address, ranks in placement)
    size = str(sum(ranks for _, ranks in placement))
    if library.vendor is Vendor.OPEN_MPI:
        flags = ["--allow-run-as-root", "--host", hosts]
        # Horovod's manual writes -bind-to, which Open MPI 5 rejects. Every version takes two dashes.
        extra = [f"-{word}" if re.fullmatch(r"-[a-z][a-z-]{2,}", word) else word for word in extra]
        if not any(word.lstrip("-").startswith("bind-to") for word in extra):
            flags += ["--bind-to", "none"]
    else:
        # Without -genvnone, Hydra sends this host's whole environment over the network in the clear.
        flags = ["-genvnone", "-hosts", hosts, "-localhost", placement[0][0]]
        flags += ["-launcher", "rsh", "-launcher-exec", remote_shell]
    return [library.mpiexec(), *flags, "-n", size, *extra]


def split_variables(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The NAME or NAME=VALUE entries that mpiexec's arguments give the ranks, and the other arguments."""
    entries, others, rest = [], [], list(arguments)
    while rest:
        word = rest.pop(0)
        if word in ("-x", "-genv", "-env") and rest:
            entry = rest.pop(0)
            entries.append(entry if word == "-x" or "=" in entry or not rest else f"{entry}={rest.pop(0)}")
        else:
            others.append(word)
    return entries, others


def daemon_command(script: str, mpiexecs_interface: str, own_interface: str) -> list[str]:
    """Runs what mpiexec asked its remote shell to run, but in the foreground, where its end is seen.

    mpiexec copies its own parameters into the script, among them an interface that only its host may have.
    """
    copied = rf"""(oob_tcp_if_include[\s="']+){re.escape(mpiexecs_interface)}(?=[\s"';]|$)"""
    script = re.sub(copied, lambda match: match[1] + own_interface, script)
    return ["/bin/sh", "-c", script.replace(" --daemonize", " --leave-session-attached", 1)]


def without_noise(output: str) -> str:
    """Open MPI reports each time that it loses a harmless race with the remote shell that it has forked."""
    return re.sub(r".*Warning: setpgid\(.*\n", "", output)


def environment(
    library: Library, environ: Mapping[str, str], scratch: str, remote_shell: str, interface: str
) -> dict[str, str]:
    """The environment of mpiexec and its daemons."""
    result = {name: value for name, value in environ.items() if not name.startswith(_SCHEDULERS)}
    result["TMPDIR"] = scratch
    if library.vendor is Vendor.OPEN_MPI and interface:
        version_4 = {
            # Daemons insist on finding one of the list, though only mpiexec runs it.
            "plm_rsh_agent": f"{remote_shell}:/bin/false",
            "plm_rsh_no_tree_spawn": "1",
            "orte_leave_session_attached": "1",
            # By name: a subnet that a host lacks draws a warning, and a /32 one can crash the daemon.
            "oob_tcp_if_include": interface,
        }
        for name, value in version_4.items():
            result[f"OMPI_MCA_{name}"] = value
            result[f"PRTE_MCA_{name.replace('_rsh_', '_ssh_').replace('orte_', 'prte_')}"] = value
        result.pop("OMPI_MCA_oob_tcp_if_exclude", None)
        result["PATH"] = f"{library.prefix}/bin:{result.get('PATH', '')}"  # Daemons are started by name.
    return result
