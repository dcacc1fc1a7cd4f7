"""This host's network interfaces and RDMA ports."""

from __future__ import annotations

import ipaddress
import socket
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


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def interfaces() -> list[Interface]:
    """The IPv4 interfaces that are up, without loopback."""
    import psutil  # Slow to import, and a job on one host never gets here.

    states = psutil.net_if_stats()
    return [
        Interface(name, str(ipaddress.ip_interface(f"{entry.address}/{entry.netmask}")), states[name].speed)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
        and name in states
        and states[name].isup
        and not entry.address.startswith("127.")
    ]


def summary() -> str:
    return f"{socket.gethostname()}: {', '.join(map(str, interfaces())) or 'no interface is up'}"


def rdma_ports(sysfs: Path = SYSFS) -> list[Port]:
    slingshot = [Port(card.name, "Slingshot", True, "cxi") for card in sorted(sysfs.glob("cxi/*"))]
    return slingshot + [
        Port(
            name=f"{port.parent.parent.name}:{port.name}",
            link_layer=_read(port / "link_layer"),
            active=_read(port / "state").endswith(" ACTIVE"),
            driver=(port.parent.parent / "device/driver").resolve().name,
        )
        for port in sorted(sysfs.glob("infiniband/*/ports/*"))
    ]
