"""The facts about one host. Nothing here judges them, and nothing makes a CUDA context."""

from __future__ import annotations

import csv
import os
import re
import resource
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ringreduce.common.util import cuda_built, nccl_built
from ringreduce.diagnostics.doctor import software
from ringreduce.errors import RingreduceError
from ringreduce.mpi import devices


@dataclass(frozen=True)
class Card:
    index: str
    name: str
    driver: str
    free: int | None  # In bytes. A GPU that shares the host's memory does not say.
    total: int | None


@dataclass
class Host:
    """A fact that is None could not be had, and `problems` says why."""

    name: str
    ranks: list[int] = field(default_factory=list)
    versions: dict[str, str] | None = None
    mpi: str | None = None
    gpus: list[Card] | None = None
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES, which nvidia-smi ignores; None if unset.
    nccl: int | None = None  # Its version; 0 without it, and -1 without CuPy.
    interfaces: list[devices.Interface] | None = None
    ports: list[devices.Port] | None = None
    verbs: bool | None = None  # Whether this user can open the RDMA devices.
    locked_memory: int | None = None  # The limit in bytes, or -1.
    gpudirect: str | None = None  # The means by which adapters reach GPU memory, if any.
    shm: tuple[int, int] | None = None  # Free and total bytes.
    clock_skew: float | None = None  # Seconds ahead of rank 0's host.
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def usable_gpus(self) -> int:
        present = len(self.gpus or ())
        if self.visible_gpus is None:
            return present
        return min(present, sum(entry not in ("", "-1") for entry in self.visible_gpus.split(",")))


def examine(seconds: float, root: Path = Path("/")) -> Host:
    """All probes run at once, in threads that are left behind if a driver or a mount holds them."""
    probes: dict[str, Callable[[], object]] = {
        "versions": software.versions,
        "mpi": software.mpi,
        "gpus": lambda: _gpus(seconds),
        "nccl": lambda: nccl_built() if cuda_built() else -1,
        "interfaces": devices.interfaces,
        "ports": lambda: devices.rdma_ports(root / "sys/class"),
        "verbs": lambda: any(os.access(each, os.W_OK) for each in root.glob("dev/infiniband/uverbs*")),
        "locked_memory": lambda: resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "gpudirect": lambda: _gpudirect(root),
        "shm": lambda: shutil.disk_usage(root / "dev/shm")[::-2],
    }
    outcomes: dict[str, object] = {}

    def probe(name: str) -> None:
        try:
            outcomes[name] = probes[name]()
        except Exception as error:
            outcomes[name] = error

    threads = [threading.Thread(target=probe, args=(name,), daemon=True) for name in probes]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds + 0.5  # nvidia-smi is killed first.
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))

    host = Host(socket.gethostname(), visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    for name in probes:
        outcome = outcomes.get(name, RingreduceError(f"no answer in {seconds:g} s."))
        if isinstance(outcome, Exception):
            host.problems[name] = str(outcome) if isinstance(outcome, RingreduceError) else f"{outcome!r}."
        else:
            setattr(host, name, outcome)
    return host


def _gpus(seconds: float) -> list[Card]:
    if not shutil.which("nvidia-smi"):
        return []
    query = [
        "--query-gpu=index,name,driver_version,memory.free,memory.total",
        "--format=csv,noheader,nounits",
    ]
    try:
        done = subprocess.run(
            ["nvidia-smi", *query], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise RingreduceError(f"nvidia-smi gave no answer in {seconds:g} s.") from None
    if done.returncode:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        if said.startswith("No devices were found"):
            return []
        raise RingreduceError(f"nvidia-smi failed: {said}")
    return [
        Card(index, name, driver, *(int(mib) << 20 if mib.isdigit() else None for mib in (free, total)))
        for index, name, driver, free, total in csv.reader(done.stdout.splitlines(), skipinitialspace=True)
    ]


def _gpudirect(root: Path) -> str:
    for module in ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"):
        if (root / "sys/module" / module).is_dir():
            return module
    kernel = [int(part) for part in re.findall(r"\d+", devices.read(root / "proc/sys/kernel/osrelease"))[:2]]
    is_open = "Open Kernel Module" in devices.read(root / "proc/driver/nvidia/version")
    return "DMA-BUF" if is_open and kernel >= [5, 12] else ""
