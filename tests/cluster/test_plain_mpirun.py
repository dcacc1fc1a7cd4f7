"""Without ringrun there is no preflight, and init() must not hang in its place."""

from tests.launcher.tools import CENSUS, python, unlabelled_reports
from tests.support import hosts

MPIRUN = ["mpirun", "--allow-run-as-root", "--prtemca", "oob_tcp_if_include", "eth0", "-H", "host1,host2"]


def test_a_firewalled_interface_is_explained_and_the_cure_works(cluster):
    done = cluster.run([*MPIRUN, "-x", "RINGREDUCE_START_TIMEOUT=1", *python(CENSUS)], host="host1")
    assert done.returncode and not done.stdout
    for number in (1, 2):
        assert f"on host{number}: docker0 172.17.0.1/16, eno1 10.76.0.{number}/24, eth0" in done.stderr
    assert "--mca btl_tcp_if_include NAME" in done.stderr

    cured = cluster.run([*MPIRUN, "--mca", "btl_tcp_if_include", "eth0", *python(CENSUS)], host="host1")
    assert [each["sum"] for each in unlabelled_reports(cured)] == [3, 3]


def test_docker0_alone_needs_no_flag_and_a_late_rank_is_not_killed():
    late = """
from mpi4py import MPI
time.sleep(1.5 * MPI.COMM_WORLD.rank)
"""
    with hosts.Cluster(2, docker0=True) as cluster:
        done = cluster.run([*MPIRUN, *python(CENSUS)], host="host1")
        assert [each["host"] for each in unlabelled_reports(done)] == ["host1", "host2"]

        flags = [
            "--mca",
            "btl_tcp_if_include",
            "eth0",
            "--mca",
            "mtl",
            "^ofi",
            "-x",
            "RINGREDUCE_START_TIMEOUT=0.3",
        ]
        done = cluster.run([*MPIRUN, *flags, *python(late + CENSUS)], host="host1")
        assert len(unlabelled_reports(done)) == 2 and "may only be late" in done.stderr
