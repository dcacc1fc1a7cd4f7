"""Judges the hosts' RDMA ports: InfiniBand, RoCE and their kin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ringreduce.diagnostics.doctor.finding import Finding, error, fine, warning
from ringreduce.diagnostics.doctor.host import Host
from ringreduce.diagnostics.words import amount
from ringreduce.errors import by_value, name_hosts
from ringreduce.mpi import devices
from ringreduce.mpi.devices import Port

TOPIC = "RDMA"
_ENOUGH_LOCKED = 1 << 30


def of_host(host: Host) -> Iterator[Finding]:
    if host.ports is None:
        return
    if not host.ports:
        yield fine(TOPIC, "no InfiniBand or RoCE port, so traffic between hosts uses sockets")
    for port in host.ports:
        if port.active:
            yield fine(TOPIC, f"{port.name} ({_kind(port)}) is ACTIVE{port.rate and f' at {port.rate}'}")
        else:
            state = "/".join(filter(None, (port.state or "not active", port.physical_state)))
            yield warning(TOPIC, f"{port.name} ({_kind(port)}) is {state}", _revival(port))
    active = [port for port in host.ports if port.active]
    if not active:
        return
    if host.verbs is False and any(port.driver != "cxi" for port in active):
        yield error(
            TOPIC,
            "a port is active, but this user can open no /dev/infiniband/uverbs*",
            "Run `modprobe ib_uverbs`, or start the container with --device /dev/infiniband.",
        )
    if host.locked_memory is not None and 0 <= host.locked_memory < _ENOUGH_LOCKED:
        yield warning(
            TOPIC,
            f"only {amount(host.locked_memory)} of memory may be locked, so registering buffers can fail",
            "Set memlock to unlimited in /etc/security/limits.conf, or give Docker --ulimit memlock=-1.",
        )
    if len(kinds := sorted({_kind(port) for port in active})) > 1:
        names = ",".join(port.name for (port,) in devices.alike(devices.rails([active])))
        yield warning(
            TOPIC,
            f"{' and '.join(kinds)} are both active, and NCCL cannot mix them",
            f"Start with ringrun, which keeps to one kind, or set NCCL_IB_HCA=={names} and "
            f"UCX_NET_DEVICES={names}.",
        )


def gpudirect(host: Host) -> Iterator[Finding]:
    if host.gpudirect is None or not host.gpus:
        return
    if not any(port.active for port in host.ports or ()):
        yield fine("GPUDirect", "of no use without an active RDMA port")
    elif host.gpudirect:
        yield fine("GPUDirect", f"the kernel offers it through {host.gpudirect}")
    else:
        yield warning(
            "GPUDirect",
            "the adapters cannot reach GPU memory, so NCCL copies through the host's",
            "Run `modprobe nvidia-peermem`, or use NVIDIA's open kernel module on Linux 5.12 or later.",
        )


def between_hosts(hosts: Sequence[Host]) -> Iterator[Finding]:
    ports = [host.ports for host in hosts if host.ports is not None]
    if len(ports) < len(hosts):
        return
    if reason := devices.why_no_rail([host.name for host in hosts], ports):
        yield warning(
            TOPIC,
            f"the hosts cannot use RDMA: {reason}",
            "Bring up a port of the same link layer on every host, or leave the odd hosts out of the job.",
        )
    rails = devices.alike(devices.rails(ports))
    if rails:
        names = ", ".join(map(devices.rail_name, rails))
        yield fine(TOPIC, f"{_kind(rails[0][0])} is active on every host: {names}")
    for rail in rails:
        by_rate = by_value((host.name, port.rate) for host, port in zip(hosts, rail, strict=True))
        if len(by_rate) > 1:
            rates = "; ".join(f"{rate} on {name_hosts(names)}" for rate, names in by_rate.items())
            yield warning(
                TOPIC,
                f"{devices.rail_name(rail)} runs at different rates, and the slowest sets the pace: {rates}",
                "Reseat or replace the slower port's cable; `iblinkinfo` shows each link's width and speed.",
            )


def _kind(port: Port) -> str:
    return "RoCE" if port.link_layer == "Ethernet" else port.link_layer


def _revival(port: Port) -> str:
    if port.link_layer == "Ethernet":
        return "If it should be in use, check its cable and bring its interface up (`rdma link` names it)."
    if port.state in ("INIT", "ARMED"):
        return "The link is up, but no subnet manager has set it up. Start opensm on one host or switch."
    if port.physical_state == "Disabled":
        return "If it should be in use, enable it with `ibportstate`, and check that it has a cable."
    return "If it should be in use, check its cable and its port on the switch."
