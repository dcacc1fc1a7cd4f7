"""Jobs that cannot start say why, and choices of network are tested."""

import shlex
import sys

import pytest

from ringreduce import version
from tests.cluster.tools import assert_refused, with_ssh
from tests.launcher.tools import CENSUS, python, reports
from tests.support import hosts, ssh

JOB = ["-H", "host1,host2", *python(CENSUS)]


def launch(cluster, *flags, **options):
    return cluster.run(["ringrun", *flags, *JOB], timeout=30, **options)


def test_every_unknown_host_is_named(cluster):
    done = cluster.run(["ringrun", "-H", "host1,hots2,hots3", "true"], timeout=30)
    assert_refused(done, "hots2: the host name is unknown", "hots3: the host name is unknown")
    assert "host1" not in done.stderr


def test_an_ssh_that_never_answers(cluster, tmp_path):
    environ = with_ssh(tmp_path, f'case "$*" in *" host2 "*) exec sleep 300;; esac; exec {ssh.BIN}/ssh "$@"')
    assert_refused(
        launch(cluster, "--start-timeout", "2", env=environ), "host2: no answer through ssh within 2 s"
    )


def test_a_missing_interpreter(own_cluster):
    own_cluster.shell(f"mount -t tmpfs tmpfs {shlex.quote(sys.executable.rpartition('/')[0])}", "host2")
    assert_refused(launch(own_cluster), f"host2: it has no interpreter at {sys.executable}")


def test_another_version(own_cluster):
    line = shlex.quote('__version__ = "0.0.0.dev1"')
    own_cluster.shell(f"echo {line} > /run/old.py; mount --bind /run/old.py {version.__file__}", "host2")
    done = launch(own_cluster, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert_refused(done, f"host2: it has ringreduce 0.0.0.dev1, but ringrun is {version.__version__}")


def test_a_missing_directory(cluster):
    cluster.shell("mkdir -p /dev/shm/work")
    assert_refused(launch(cluster, cwd="/dev/shm/work"), "host1: it has no directory /dev/shm/work")


def test_no_common_network():
    with hosts.Cluster(2, docker0=True, firewalled=True) as cluster:
        cluster.cut("host2")
        assert_refused(
            launch(cluster, "--start-timeout", "4"),
            "no network on which all hosts reach each other",
            "eth0 (10.77.0.0/24): host1 to host2 at 10.77.0.2",
            "several hosts have the address 172.17.0.1",
            "host2 has docker0 172.17.0.1/16, eno1 10.76.0.2/24, eth0 10.77.0.2/24",
        )


def test_a_link_that_loses_full_size_packets(own_cluster):
    own_cluster.shell("tc qdisc add dev to-host2 root tbf rate 1gbit burst 1000 limit 100000")
    assert_refused(launch(own_cluster, "--start-timeout", "4"), "full-size packets are lost")


@pytest.mark.parametrize(
    ("flags", "environ", "phrase"),
    [
        (["--network-interface", "eth9"], {}, "with --network-interface eth9"),
        (["--mpi-args", "--mca btl_tcp_if_include eth0,docker0"], {}, "with btl_tcp_if_include=eth0,docker0"),
        ([], {"OMPI_MCA_btl_tcp_if_exclude": "lo,eno1"}, "with btl_tcp_if_exclude=lo,eno1"),
        ([], {"NCCL_SOCKET_IFNAME": "docker"}, "with NCCL_SOCKET_IFNAME=docker"),
        ([], {"OMPI_MCA_btl": "self,sm"}, "MPI carries no traffic with btl=self,sm"),
        (["--tcp"], {"OMPI_MCA_btl": "self,sm"}, "MPI carries no traffic with btl=self,sm"),
        ([], {"OMPI_MCA_btl": "^tcp"}, "MPI carries no traffic with btl=^tcp"),
        (["--mpi-args", "--mca pml ob1 --no-such-flag"], {}, "ringrun: the job was cut short: mpiexec"),
    ],
)
def test_a_users_choice_that_cannot_work_is_refused(cluster, flags, environ, phrase):
    done = launch(cluster, *flags, env=environ)
    assert_refused(done, phrase)


def test_a_users_choice_that_works_is_kept(cluster):
    environ = {
        "OMPI_MCA_btl_tcp_if_include": hosts.NETWORK,
        "NCCL_SOCKET_IFNAME": "eth",
        "OMPI_MCA_pml": "ob1",
    }
    code = f"start().barrier(); report({{name: os.environ[name] for name in {list(environ)}}}); finish()"
    assert reports(cluster.run(["ringrun", "-H", "host1,host2", *python(code)], env=environ)) == [environ] * 2


def test_a_choice_of_ucx_is_kept_off_the_firewalled_interface(cluster):
    environ = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    assert [each["sum"] for each in reports(launch(cluster, env=environ))] == [3, 3]


def test_rdma_ports_that_are_up_but_carry_nothing_give_way_to_sockets(own_cluster):
    pretend = """
        mkdir /run/tmp/net; mount --bind /sys/class/net /run/tmp/net; mount -t tmpfs tmpfs /sys/class
        mkdir /sys/class/net; mount --move /run/tmp/net /sys/class/net
        port() {
            at=/sys/class/infiniband/$1/ports/1; mkdir -p $at; echo $2 > $at/link_layer; echo $3 > $at/state
        }
        port mlx5_0 InfiniBand '4: ACTIVE'; port mlx5_1 InfiniBand '1: DOWN'; port mlx5_2 Ethernet '4: ACTIVE'
    """
    for host in own_cluster.hosts:
        own_cluster.shell(pretend, host)
    code = "world = start(); report([world.allreduce(1), os.environ['NCCL_IB_DISABLE']]); finish()"
    done = own_cluster.run(["ringrun", "-H", "host1,host2", *python(code)])
    assert reports(done) == [[2, "1"]] * 2
    assert (
        "use sockets" in done.stderr
        and "mlx5_0:1 (InfiniBand)" in done.stderr
        and "mlx5_2:1 (Ethernet)" in done.stderr
    )
    assert "mlx5_1:1" not in done.stderr


def test_an_exclusion_that_forgets_loopback(own_cluster):
    done = launch(own_cluster, "--start-timeout", "8", env={"OMPI_MCA_btl_tcp_if_exclude": "docker0"})
    assert_refused(done, "write btl_tcp_if_exclude=lo,docker0")


def readdress(cluster, script):
    for number, host in enumerate(cluster.hosts, 1):
        cluster.shell(f"n={number}; ip address flush dev eth0; {script}", host)


@pytest.mark.parametrize(
    "script",
    [
        "ip address add 10.77.0.$n/32 dev eth0; ip route add 10.77.0.0/24 dev eth0",
        "ip address add 10.$n.0.5/24 dev eth0; ip route add 10.0.0.0/8 dev eth0",
        "ip address add 10.77.0.$n/24 dev eth0 label eth0:1",
        "ip link set eth0 down name net$n; ip link set net$n up; ip address add 10.77.0.$n/24 dev net$n",
    ],
    ids=["slash 32", "routed", "labelled", "unequal names"],
)
def test_unusual_addresses(own_cluster, script):
    readdress(own_cluster, script)
    done = launch(own_cluster)
    assert ([each["sum"] for each in reports(done)], done.stderr) == ([3, 3], "")


def test_an_interface_whose_first_address_is_filtered(own_cluster):
    readdress(
        own_cluster,
        "ip address add 10.60.0.$n/24 dev eth0; ip address add 10.77.0.$n/24 dev eth0; "
        "ip neighbour add 10.60.0.$((3 - n)) lladdr 02:00:00:00:00:01 dev eth0",
    )
    assert_refused(launch(own_cluster, "--start-timeout", "4"), "only the first address of an interface")
