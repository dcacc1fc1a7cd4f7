"""This host's network interfaces and RDMA ports."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys/class")
CONTAINER_BRIDGES = ("docker", "virbr", "podman", "lxcbr", "lxdbr")


@dataclass(frozen=True)
class Interface:
    name: str
    cidr: str  # Its own address with the prefix length: 10.0.0.7/24.
    megabits: int = 0  # 0 where the driver does not say.

    def __str__(self) -> str:
        return f"{self.name} {self.cidr}"

    @property
    def device(self) -> str:
        return _device(self.name)

    @property
    def address(self) -> str:
        return self.cidr.partition("/")[0]

    @property
    def subnet(self) -> str:
        return str(ipaddress.ip_interface(self.cidr).network)


@dataclass(frozen=True)
class Port:
    name: str  # As UCX and NCCL write it: mlx5_0:1.
    link_layer: str  # InfiniBand, or Ethernet for RoCE.
    active: bool
    driver: str = ""
    state: str = ""  # DOWN, INIT, ARMED or ACTIVE.
    physical_state: str = ""  # Polling, Disabled, LinkUp, ...
    rate: str = ""  # 200 Gb/sec (4X HDR).


Rail = tuple[Port, ...]  # One port on each host, in the hosts' order.


def _device(name: str) -> str:
    """An address with a label, such as eth0:1, is listed under that and not under its device."""
    return name.partition(":")[0]


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def interfaces() -> list[Interface]:
    """The IPv4 interfaces that are up, without loopback."""
    import psutil  # Slow to import, and a job on one host never gets here.

    states = psutil.net_if_stats()
    return [
        Interface(name, str(ipaddress.ip_interface(f"{entry.address}/{entry.netmask}")), state.speed)
        for name, entries in psutil.net_if_addrs().items()
        if (state := states.get(_device(name))) and state.isup
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    ]


def summary() -> str:
    return f"{socket.gethostname()}: {', '.join(map(str, interfaces())) or 'no interface is up'}"


def rdma_ports(sysfs: Path = SYSFS) -> list[Port]:
    slingshot = [Port(card.name, "Slingshot", True, "cxi") for card in sorted(sysfs.glob("cxi/*"))]
    return slingshot + [
        Port(
            name=f"{port.parent.parent.name}:{port.name}",
            link_layer=read(port / "link_layer"),
            active=read(port / "state").endswith(" ACTIVE"),
            driver=(port.parent.parent / "device/driver").resolve().name,
            state=read(port / "state").rpartition(": ")[2],
            physical_state=read(port / "phys_state").rpartition(": ")[2],
            rate=read(port / "rate"),
        )
        for port in sorted(sysfs.glob("infiniband/*/ports/*"))
    ]


def rails(hosts: Sequence[Sequence[Port]]) -> list[Rail]:
    """Active ports that may be wired together, InfiniBand first: paired by name, or else in order."""
    found: list[Rail] = []
    layers = {port.link_layer for port in hosts[0]}
    for layer in sorted(layers, key=lambda layer: (layer != "InfiniBand", layer)):
        active = [
            {port.name: port for port in ports if port.active and port.link_layer == layer} for ports in hosts
        ]
        for name in [name for name in active[0] if all(name in ports for ports in active)]:
            found.append(tuple(ports.pop(name) for ports in active))
        found += zip(*(ports.values() for ports in active), strict=False)
    return found


def alike(candidates: Sequence[Rail]) -> list[Rail]:
    """Those with the first one's link layer. NCCL cannot mix InfiniBand and RoCE."""
    return [rail for rail in candidates if rail[0].link_layer == candidates[0][0].link_layer]


def rail_name(rail: Rail) -> str:
    return "/".join(dict.fromkeys(port.name for port in rail))


def why_no_rail(names: Sequence[str], hosts: Sequence[Sequence[Port]]) -> str | None:
    """None if there is a rail, or if no host has an active port that would make one expect it."""
    without = [name for name, ports in zip(names, hosts, strict=True) if not any(p.active for p in ports)]
    if rails(hosts) or len(without) == len(hosts):
        return None
    return f"no RDMA port is active on {', '.join(without)}" if without else "their link layers differ"
