"""ringreduce.run: call a function on every rank of a new job.

The function and its results travel over ringrun's channels to its agents, so no port is opened for them and
the hosts need no shared folder.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ringreduce.errors import RingreduceError
from ringreduce.launcher import flags, plan
from ringreduce.launcher.failure import LaunchError

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    state_dir: str | None = None,
) -> list[T]:
    """Call `func(*args, **kwargs)` on `num_proc` new ranks, and return their results in rank order.

    The other parameters are ringrun's flags. A bad one raises ValueError, and a job that fails raises
    RingreduceError with the traceback of the rank that failed first.
    """
    interfaces = network_interfaces or network_interface
    valued = {
        "--num-proc": num_proc if np is None else np,
        "--min-np": min_np or min_num_proc,
        "--max-np": max_np or max_num_proc,
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--state-dir": state_dir,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interfaces": interfaces if isinstance(interfaces, str | None) else ",".join(interfaces),
    }
    switches = {"--disable-cache": disable_cache, "--verbose": verbose, "--gloo": use_gloo, "--mpi": use_mpi}
    arguments = [f"{flag}={value}" for flag, value in valued.items() if value is not None]
    arguments += [flag for flag, wanted in switches.items() if wanted]
    arguments += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    arguments += [executable or sys.executable, "-m", "ringreduce.launcher.call"]
    try:
        size = plan.make(flags.parse(arguments)).size
    except LaunchError as error:
        raise ValueError(str(error)) from None

    with tempfile.TemporaryDirectory(prefix="ringreduce-run.") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps((func, args, kwargs or {})))
        status = _ringrun([f"--call-folder={folder}", *arguments])
        # In the order in which the ranks ended, so that the cause comes before what it caused.
        ended = sorted(folder.glob("outcome.*"), key=lambda file: int(file.suffixes[0][1:]))
        outcomes = {int(file.suffix[1:]): pickle.loads(file.read_bytes()) for file in ended}
        if (folder / "size").exists():  # An elastic job ends with as many ranks as it then has.
            size = int((folder / "size").read_text())
        if status:
            failure = folder / "failure"
            reason = (
                failure.read_text(errors="replace") if failure.exists() else f"ringrun exited with {status}."
            )
            trace = next((trace for _, trace in outcomes.values() if trace), "")
            raise RingreduceError(f"{reason}\n{trace}".rstrip())
    if missing := set(range(size)) - outcomes.keys():
        raise RingreduceError(f"rank {min(missing)} exited without returning from the function.")
    return [outcomes[rank][0] for rank in range(size)]


def _ringrun(arguments: list[str]) -> int:
    # ringrun ends the job when its standard input closes: if we are interrupted, and even if we are killed.
    command = [sys.executable, "-m", "ringreduce.launcher", *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE)
    assert process.stdin
    try:
        return process.wait()
    finally:
        process.stdin.close()
        process.wait()
