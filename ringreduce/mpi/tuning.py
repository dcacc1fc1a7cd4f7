"""The variables that steer MPI and NCCL. All are defaults: what the user or the site has set stays."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ringreduce.mpi import devices
from ringreduce.mpi.library import Library, Vendor

MCA = "OMPI_MCA_"
TCP_INCLUDE, TCP_EXCLUDE = MCA + "btl_tcp_if_include", MCA + "btl_tcp_if_exclude"
UCX_DEVICES = "UCX_NET_DEVICES"
NCCL_INTERFACES = "NCCL_SOCKET_IFNAME"
TRANSPORT_CHOICES = (MCA + "pml", MCA + "btl", MCA + "mtl", "UCX_TLS", UCX_DEVICES, "FI_PROVIDER")

# Open MPI refuses to start when both of a pair are set.
_RIVALS = {TCP_INCLUDE: TCP_EXCLUDE, TCP_EXCLUDE: TCP_INCLUDE}
# Adapters that MPI reaches through libfabric, by kernel driver. The others go through UCX.
_PROVIDERS = {"efa": "efa", "hfi1": "psm2", "cxi": "cxi"}
_NO_FABRIC = {MCA + "btl": "^ofi,uct,openib", MCA + "mtl": "^ofi"}


def configured(library: Library, environ: Mapping[str, str]) -> dict[str, str]:
    """What Open MPI's parameter files set, spelled as variables. A variable of ours would override them."""
    if library.vendor is not Vendor.OPEN_MPI:
        return {}
    files = [
        library.prefix / "etc/openmpi-mca-params.conf",
        library.prefix / "etc/openmpi/openmpi-mca-params.conf",
        *([Path("/etc/openmpi/openmpi-mca-params.conf")] if library.prefix == Path("/usr") else []),
        Path(environ.get("HOME", "/"), ".openmpi/mca-params.conf"),
    ]
    texts = (file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    pairs = (line.partition("#")[0].partition("=") for text in texts for line in text.splitlines())
    return {MCA + name.strip(): value.strip().strip('"') for name, equals, value in pairs if equals}


def from_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """What mpiexec's arguments set, spelled as variables."""
    triples = zip(arguments, arguments[1:], arguments[2:], strict=False)
    return {MCA + name: value for flag, name, value in triples if flag.lstrip("-") in ("mca", "gmca", "omca")}


def _spelled(names: Sequence[str], variables: Mapping[str, str]) -> str:
    return " ".join(f"{name.removeprefix(MCA)}={variables[name]}" for name in names)


def transport_choice(variables: Mapping[str, str]) -> str:
    """The user's own choice of MPI's transport, if any. Ruling some out, as distributions do, is none."""
    names = [name for name in TRANSPORT_CHOICES if not variables.get(name, "^").startswith("^")]
    return _spelled(names, variables)


def forbids_rdma(variables: Mapping[str, str]) -> str:
    """The exclusion under which a trial would pass over sockets and prove nothing, if any."""
    names = [
        name for name in (MCA + "pml", "UCX_TLS", UCX_DEVICES) if variables.get(name, "").startswith("^")
    ]
    return _spelled(names, variables)


def forbids_sockets(variables: Mapping[str, str]) -> str:
    """The exclusions that leave MPI no way between hosts unless it has RDMA."""
    needed = {MCA + "btl": "tcp", MCA + "pml": "ob1", "UCX_TLS": "tcp"}
    excluded = {name: variables[name][1:] for name in needed if variables.get(name, "").startswith("^")}
    return _spelled([name for name in excluded if needed[name] in excluded[name].split(",")], variables)


def unset(defaults: Mapping[str, str], library: Library, environ: Mapping[str, str]) -> dict[str, str]:
    """Those of `defaults` on which neither `environ` nor a parameter file has a say."""
    taken = {*environ, *configured(library, environ)}
    return {name: value for name, value in defaults.items() if not {name, _RIVALS.get(name)} & taken}


def safe_defaults(library: Library, one_host: bool) -> dict[str, str]:
    if library.vendor is not Vendor.OPEN_MPI:
        return {}
    defaults = {
        # Two ranks that share a core otherwise take a whole time slice for each message.
        MCA + "mpi_yield_when_idle": "1",
        # Emulated one-sided puts stop TCP from sending both ways at once.
        MCA + "btl_tcp_flags": "send,inplace,need-ack,need-csum",
        # Open MPI's hierarchical collectives are slow to set up and, over TCP, slower than the flat ones.
        MCA + "coll": "^han",
    }
    if one_host or not devices.rdma_ports():
        # libfabric takes a second to find out that it has nothing to offer.
        defaults |= _NO_FABRIC
    if (library.prefix / "share/openmpi").is_dir():
        defaults["OPAL_PREFIX"] = str(library.prefix)  # A relocated copy finds its help texts through this.
    return defaults


def scratch_defaults(folder: str) -> dict[str, str]:
    """Put MPI's shared-memory files into a folder that the caller removes, even after SIGKILL."""
    return {MCA + "btl_sm_backing_directory": folder, MCA + "btl_vader_backing_directory": folder}


def on_interface(name: str) -> dict[str, str]:
    """Keep all sockets on one interface."""
    return {
        TCP_INCLUDE: name,
        NCCL_INTERFACES: f"={name}",
        "FI_TCP_IFACE": name,
        "FI_SOCKETS_IFACE": name,
        "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE": name,
    }


def over_sockets(interface: str) -> dict[str, str]:
    """Rule RDMA out."""
    return {
        MCA + "pml": "ob1",
        **_NO_FABRIC,
        UCX_DEVICES: interface,
        "FI_PROVIDER": "tcp",
        "NCCL_IB_DISABLE": "1",
    }


def over_rdma(ports: Sequence[devices.Port]) -> dict[str, str]:
    """Leave MPI no way between hosts but these ports, so that traffic which arrives has crossed them."""
    if provider := _PROVIDERS.get(ports[0].driver):
        return {MCA + "pml": "cm", MCA + "mtl": "ofi", "FI_PROVIDER": provider}
    names = ",".join(port.name for port in ports)
    return {
        MCA + "pml": "ucx",
        MCA + "pml_ucx_tls": "any",
        MCA + "pml_ucx_devices": "any",
        **_NO_FABRIC,
        UCX_DEVICES: names,
        "FI_PROVIDER": "verbs",
        "NCCL_IB_HCA": f"={names}",
    }


def without_container_bridges() -> dict[str, str]:
    """For plain mpirun. Open MPI aborts when it dials an address, such as docker0's, that it has itself."""
    names = [interface.name for interface in devices.interfaces()]
    bridges = [name for name in names if name.startswith(devices.CONTAINER_BRIDGES)]
    return {TCP_EXCLUDE: ",".join(["lo", *bridges])} if 0 < len(bridges) < len(names) else {}


def interface_advice(vendor: Vendor) -> str:
    """What a user of plain mpiexec or srun can do to stay on one network."""
    flag, variable = "--mca btl_tcp_if_include", TCP_INCLUDE
    if vendor is Vendor.MPICH:
        flag, variable = f"-genv {UCX_DEVICES}", UCX_DEVICES
    return (
        "MPI may be using an interface on which the hosts cannot reach each other. Start with ringrun, "
        f"which finds one that works, or name it: `mpiexec {flag} NAME`, or {variable}=NAME for srun."
    )
