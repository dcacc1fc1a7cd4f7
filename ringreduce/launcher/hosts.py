"""Which hosts a job has, and how many ranks go on each."""

from __future__ import annotations

import getpass
import math
import re
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ringreduce.launcher.failure import USAGE, LaunchError

# A name never starts with a dash, which ssh would take for an option.
_ENTRY = re.compile(r"(?:(?P<user>\w[\w.@\\$-]*)@)?(?P<name>\w[\w.-]*)(?::(?P<slots>\S*))?", re.ASCII)
_KEYS = {"slots": "slots", "cpu": "slots", "count": "slots", "max_slots": "limit", "max-slots": "limit"}
_FORMS = "Write `host`, `host:4` or `host slots=4 max_slots=8`, with `user@` in front if needed."


@dataclass(frozen=True)
class Host:
    name: str
    slots: int = 1
    limit: float = math.inf  # The most ranks that it takes once every host's slots are full.
    user: str | None = None

    @property
    def target(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name

    def is_local(self) -> bool:
        if self.user and self.user != getpass.getuser():
            return False
        name, own = self.name.lower(), socket.gethostname().lower()
        if name in ("localhost", own, own.partition(".")[0]) or re.fullmatch(r"127(\.\d+){3}", name):
            return True
        if re.fullmatch(r"[\d.]+", name):
            from ringreduce.mpi import devices

            return any(interface.address == name for interface in devices.interfaces())
        return name.startswith(f"{own}.") and name == socket.getfqdn().lower()


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"{text!r} is not a number of slots")
    return int(text)


def _parse_entry(text: str, bare: int = 1) -> Host:
    first, *words = re.sub(r"\s*([=:])\s*", r"\1", text).split()
    if not (match := _ENTRY.fullmatch(first)):
        raise ValueError(f"{first!r} is not a host name")
    counts = {} if match["slots"] is None else {"slots": _count(match["slots"])}
    for word in words:
        key, equals, value = word.rpartition("=")
        field = _KEYS.get(key.lower()) if equals else "slots" if word.isdigit() else None
        if field is None:
            raise ValueError(f"{word!r} is neither slots=N nor max_slots=N")
        if field in counts:
            raise ValueError("the slots are given twice")
        counts[field] = _count(value)
    slots = counts.get("slots", counts.get("limit", bare))
    limit = counts.get("limit", counts.get("slots", math.inf))
    if limit < slots:
        raise ValueError("max_slots is less than slots")
    return Host(match["name"], slots, limit, match["user"])


def _parse(entries: Iterable[tuple[str, str]], source: str, bare: int = 1) -> list[Host]:
    """`entries` are (where, text). A name that comes again adds its slots."""
    hosts: dict[str, Host] = {}
    for where, text in entries:
        if not text.strip():
            continue
        try:
            host = _parse_entry(text, bare)
            if earlier := hosts.get(host.name.lower()):
                if host.user not in (None, earlier.user):
                    raise ValueError(f"{host.name} was listed before with another user")
                host = replace(earlier, slots=earlier.slots + host.slots, limit=earlier.limit + host.limit)
        except ValueError as error:
            raise LaunchError(f"{where}: {error}, in {text.strip()!r}. {_FORMS}", USAGE) from None
        hosts[host.name.lower()] = host
    if not hosts:
        raise LaunchError(f"{source} names no host. {_FORMS}", USAGE)
    return list(hosts.values())


def from_list(text: str) -> list[Host]:
    return _parse((("-H", entry) for entry in text.split(",")), "-H")


def from_file(path: str) -> list[Host]:
    try:
        lines = Path(path).read_bytes().decode("utf-8-sig").splitlines()
    except OSError as error:
        raise LaunchError(f"cannot read the hostfile {path}: {error.strerror}.", USAGE) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LaunchError(
            f"{path}, line {line}: this is not UTF-8 text. Save the hostfile as UTF-8, or convert it with "
            "`iconv -f ITS_ENCODING -t UTF-8`.",
            USAGE,
        ) from None
    return _parse(_numbered(lines, path), path)


def _numbered(lines: Iterable[str], source: str) -> list[tuple[str, str]]:
    return [(f"{source}, line {n}", line.partition("#")[0]) for n, line in enumerate(lines, 1)]


def from_discovery(output: str, source: str, slots: int) -> list[Host]:
    """There may be none. A line that is repeated counts once, as in Horovod."""
    lines = {text.strip(): where for where, text in _numbered(output.splitlines(), source) if text.strip()}
    return _parse(((where, text) for text, where in lines.items()), source, slots) if lines else []


def from_slurm(environ: Mapping[str, str]) -> list[Host]:
    """The nodes of the allocation that we are in, each with one slot for each of its tasks."""
    nodes = environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return []
    names = nodes.split(",")
    if "[" in nodes:
        try:
            names = subprocess.check_output(
                ["scontrol", "show", "hostnames", nodes], text=True, timeout=20
            ).split()
        except (OSError, subprocess.SubprocessError) as error:
            raise LaunchError(
                f"scontrol could not list the nodes {nodes} ({error}). Name them with -H."
            ) from None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_TASKS_PER_NODE", ""))  # 2(x3),1
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if len(tasks) != len(names):  # Inside a step, the variable describes the step.
        tasks = [1] * len(names)
    return [Host(name, slots) for name, slots in zip(names, tasks, strict=True)]


def place(hosts: Sequence[Host], size: int | None) -> list[Host]:
    """The hosts that get ranks, with `slots` set to how many. Slots fill in order, then ranks go round."""
    left = sum(host.slots for host in hosts) if size is None else size
    room = sum(host.limit for host in hosts)
    if not 0 < left <= room:
        listed = ", ".join(f"{host.name}:{host.limit}" for host in hosts)
        raise LaunchError(f"{left or 1} ranks do not fit on {listed}. Lower -np, or give more slots.", USAGE)
    counts = []
    for host in hosts:
        counts.append(min(host.slots, left))
        left -= counts[-1]
    for _ in range(left):
        emptiest = min((i for i, host in enumerate(hosts) if counts[i] < host.limit), key=counts.__getitem__)
        counts[emptiest] += 1
    return [replace(host, slots=count) for host, count in zip(hosts, counts, strict=True) if count]
