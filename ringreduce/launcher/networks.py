"""The networks that a job's hosts might share, best first, and which of them a user's choice means."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Sequence

from ringreduce.mpi.devices import CONTAINER_BRIDGES, Interface

Network = tuple[Interface, ...]  # One interface on each host, in the hosts' order.
Filter = Callable[[Interface], bool]

# Containers' and VPNs' interfaces: slow if they work at all, and some claim 10 Gbit/s.
_VIRTUAL = (*CONTAINER_BRIDGES, "br-", "veth", "cni", "flannel", "cali", "tun", "tap", "wg", "tailscale")


def candidates(hosts: Sequence[Sequence[Interface]]) -> list[Network]:
    """Interfaces in one subnet; or of one name, for routed networks; or else each host's best."""

    def merit(interface: Interface) -> tuple[bool, int, str]:
        return interface.name.startswith(_VIRTUAL), -interface.megabits, interface.name

    ranked = [sorted(interfaces, key=merit) for interfaces in hosts]
    relations: list[Callable[[Interface, Interface], bool]] = [
        lambda one, other: one.subnet == other.subnet,
        lambda one, other: one.name == other.name,
    ]
    found: dict[Network, None] = {}
    for related in relations:
        for first in ranked[0]:
            matches = ([each for each in interfaces if related(first, each)] for interfaces in ranked[1:])
            others = [min(match, key=lambda each: each.name != first.name) for match in matches if match]
            if len(others) == len(ranked) - 1:
                found[(first, *others)] = None
    if all(ranked):
        found[tuple(interfaces[0] for interfaces in ranked)] = None
    return sorted(found, key=lambda network: max(merit(each)[:2] for each in network))


def usable(interfaces: Sequence[Interface], allowed: Filter) -> list[Interface]:
    """The first address of each allowed device. MPI and NCCL use that one, whichever they are told."""
    first: dict[str, Interface] = {}
    for each in interfaces:
        first.setdefault(each.device, each)
    return list(dict.fromkeys(first[each.device] for each in interfaces if allowed(each)))


def repeated_address(network: Network) -> str | None:
    """An address that several hosts have, as with Docker's bridge. Traffic to it never leaves the host."""
    addresses = [each.address for each in network]
    return next((address for address in addresses if addresses.count(address) > 1), None)


def title(network: Network) -> str:
    names, subnets = (dict.fromkeys(getattr(each, key) for each in network) for key in ("name", "subnet"))
    return f"{'/'.join(names)} ({next(iter(subnets)) if len(subnets) == 1 else 'routed'})"


def among(entries: Sequence[str]) -> Filter:
    """Interface names or subnets, as in --network-interface and Open MPI's lists."""

    def matches(interface: Interface, entry: str) -> bool:
        try:
            return ipaddress.ip_address(interface.address) in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return entry in (interface.name, interface.device)

    return lambda interface: any(matches(interface, entry.strip()) for entry in entries)


def nccl_syntax(value: str) -> Filter:
    """NCCL_SOCKET_IFNAME: prefixes of names; whole names after `=`; those to leave out after `^`."""
    names = tuple(value.lstrip("^=").split(","))
    exact, inverted = "=" in value[:2], value.startswith("^")
    return lambda each: (each.name in names if exact else each.name.startswith(names)) != inverted
