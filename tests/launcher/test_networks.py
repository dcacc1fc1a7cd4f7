"""Choosing among interfaces and RDMA ports, and the probe that tests them."""

import asyncio

import pytest

from ringreduce.launcher import networks, probe, rdma
from ringreduce.mpi import devices, tuning
from ringreduce.mpi.devices import Interface

FOUR_PORTS = {
    "mlx5_0": ("InfiniBand", "4: ACTIVE"),
    "mlx5_1": ("InfiniBand", "1: DOWN"),
    "mlx5_2": ("InfiniBand", "4: ACTIVE"),
    "mlx5_3": ("Ethernet", "4: ACTIVE"),
}


def titles(*hosts):
    return [
        networks.title(each)
        for each in networks.candidates([[Interface(*i) for i in host] for host in hosts])
    ]


def test_the_fastest_real_network_comes_first():
    def host(n):
        return [
            ("tun0", f"10.8.0.{n}/24", 10000),
            ("eno1", f"10.0.0.{n}/24", 1000),
            ("ib0", f"10.1.0.{n}/24", 2500),
        ]

    assert titles(host(1), host(2)) == ["ib0 (10.1.0.0/24)", "eno1 (10.0.0.0/24)", "tun0 (10.8.0.0/24)"]


def test_neither_names_nor_subnets_need_to_match():
    assert titles([("eno1", "10.0.0.1/24")], [("eth3", "10.0.0.2/24")]) == ["eno1/eth3 (10.0.0.0/24)"]
    assert titles([("ens4", "10.0.0.1/32")], [("ens4", "10.0.0.2/32")]) == ["ens4 (routed)"]
    assert titles([("eno1", "10.0.0.1/24")], [("eth3", "10.9.0.2/24")]) == ["eno1/eth3 (routed)"]
    assert titles([("eno1", "10.0.0.1/24")], []) == []


@pytest.mark.parametrize(
    ("value", "names"),
    [("eth", "eth1 eth10"), ("=eth1,ib", "eth1"), ("^eth", "ib0"), ("^=eth1", "eth10 ib0")],
)
def test_nccls_lists_mean_what_they_mean_to_nccl(value, names):
    allows = networks.nccl_syntax(value)
    assert [
        name for name in ("eth1", "eth10", "ib0") if allows(Interface(name, "10.0.0.1/8"))
    ] == names.split()


@pytest.fixture
def ports(tmp_path):
    for name, (layer, state) in FOUR_PORTS.items():
        (folder := tmp_path / f"infiniband/{name}/ports/1").mkdir(parents=True)
        (folder / "link_layer").write_text(layer + "\n")
        (folder / "state").write_text(state + "\n")
    return devices.rdma_ports(tmp_path)


@pytest.mark.parametrize(
    ("dead", "chosen", "message"),
    [
        ("", "mlx5_0:1,mlx5_2:1", None),
        ("mlx5_0:1", "mlx5_2:1", "left out"),
        ("mlx5_0:1 mlx5_2:1", "mlx5_3:1", "left out"),
        ("mlx5_0:1 mlx5_2:1 mlx5_3:1", None, "use sockets"),
    ],
)
def test_only_ports_that_carried_traffic_are_used(ports, dead, chosen, message):
    tried, said = [], []

    async def trial(rail):
        tried.append(rail[0].name)
        return "silence" if rail[0].name in dead else None

    proven = asyncio.run(rdma.prove(["a", "b"], [ports, ports], trial, said.append))
    assert tried == ["mlx5_0:1", "mlx5_2:1", "mlx5_3:1"]
    assert [tuning.over_rdma(each)["UCX_NET_DEVICES"] for each in proven] == ([chosen] * 2 if chosen else [])
    assert [message in line and "mlx5_0:1 (InfiniBand): silence" in line for line in said] == [True] * bool(
        message
    )


def test_a_host_without_rdma_is_named(ports):
    said = []
    assert asyncio.run(rdma.prove(["a", "b"], [ports, []], None, said.append)) == []
    assert said == ["the hosts use sockets and not RDMA: no RDMA port is active on b."]


def test_the_probe_answers_its_own_job_only():
    async def knock():
        async with await probe.listen("ours") as server:
            port = server.sockets[0].getsockname()[1]
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            junk = await reader.read()
            writer.close()
            attempts = [
                probe.attempt(secret, "127.0.0.1", "127.0.0.1", port, 10) for secret in ("theirs", "ours")
            ]
            return junk, *await asyncio.gather(*attempts)

    junk, stranger, member = asyncio.run(knock())
    assert junk == b"" and stranger is not None and member is None
