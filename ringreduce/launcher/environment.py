"""The variables that follow the user to each host, and those that a rank gets on top."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from ringreduce import as_horovod, settings
from ringreduce.mpi import launchers, library, tuning

# These describe one host or one login, so each host keeps its own. -x forwards them all the same.
HOST_BOUND = (
    *("HOME", "USER", "LOGNAME", "SHELL", "MAIL", "HOST", "HOSTNAME", "TMPDIR", "OLDPWD", "SHLVL", "_"),
    *("DISPLAY", "XAUTHORITY", "KRB5CCNAME", "SSH_*", "XDG_RUNTIME_DIR", "XDG_SESSION_*", "DBUS_*"),
    *("SLURMD_NODENAME", "SLURM_NODEID", "NCCL_HOSTID", "RINGREDUCE_HOST_ID"),
)


def with_own_python(path: str) -> str:
    """PATH as if ringrun's environment were activated, so that `python` is the one that has ringreduce."""
    folder = os.path.dirname(sys.executable)
    return path if folder in path.split(":") else f"{folder}:{path}"


def portable(environ: Mapping[str, str]) -> dict[str, str]:
    kept = launchers.without_identity(environ)
    return {name: kept[name] for name in kept if not any(fnmatchcase(name, bound) for bound in HOST_BOUND)}


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""

    def read(path: str, otherwise: str) -> str:
        return Path(path).read_text() if os.access(path, os.R_OK) else otherwise

    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({read(siblings.format(cpu), str(cpu)) for cpu in os.sched_getaffinity(0)})
    quota, period = read("/sys/fs/cgroup/cpu.max", "max 0").split()
    return cores if quota == "max" else min(cores, int(quota) // int(period))


def of_rank(
    from_mpiexec: Mapping[str, str],
    exports: Mapping[str, str],
    defaults: Mapping[str, str],
    mpi: library.Library,
) -> dict[str, str]:
    """A rank's environment, made on its host. `exports` win over everything, `defaults` over nothing."""
    environ = {**launchers.without_identity(os.environ), **from_mpiexec, **exports}
    launcher = launchers.detect(environ)
    assert launcher and launcher.local_size
    for name in ("rank", "size", "local_rank", "local_size"):
        environ |= {prefix + name.upper(): str(getattr(launcher, name)) for prefix in settings.PREFIXES}
    environ[library.VARIABLE] = str(mpi.path)
    if environ.pop(as_horovod.WANTED, None):
        environ["PYTHONPATH"] = as_horovod.python_path(environ)

    # What sits in a buffer is lost when a rank is killed, and comes late until then.
    wanted = {"PYTHONUNBUFFERED": "1"}
    if launcher.local_size > 1:
        threads = environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // launcher.local_size))
        wanted |= {"OMP_NUM_THREADS": threads, "TF_NUM_INTRAOP_THREADS": threads}
    wanted |= {**tuning.safe_defaults(mpi, launcher.one_host), **defaults}
    return environ | tuning.unset(wanted, mpi, environ)
