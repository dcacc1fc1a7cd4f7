"""A real Slurm, with its controller on the launcher and three nodes."""

import os
import subprocess

import pytest

from tests.cluster.tools import assert_no_processes, with_ssh
from tests.launcher.tools import (
    CENSUS,
    LINGER,
    MPICH,
    assert_empties,
    await_lines,
    needs_mpich,
    python,
    reports,
    unlabelled_reports,
)
from tests.support import hosts, ssh

pytestmark = pytest.mark.slurm

CONFIGURATION = f"""
ClusterName=test
SlurmctldHost=launcher
SlurmUser=root
AuthInfo=socket=/run/munge/socket
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmctldPidFile=/run/slurm/controller.pid
SlurmdPidFile=/run/slurm/%n.pid
TmpFS={ssh.TMPDIR}
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
NodeName=host[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=yes
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The cluster, and an environment in which Slurm's commands work and ssh does not."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unlike v2, it is idle until used.
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    environ = {"SLURM_CONF": str(folder / "slurm.conf"), **with_ssh(folder, "exit 255")}
    with hosts.Cluster(3, shm_mb=64, docker0=True, firewalled=True) as cluster:
        cluster.shell(f"""
            mkdir -p /run/munge /run/slurm/state /run/slurm/host1 /run/slurm/host2 /run/slurm/host3
            munged --force --key-file={folder}/key --socket=/run/munge/socket --pid-file=/run/munge/pid \\
                --log-file=/run/munge/log --seed-file=/run/munge/seed
        """)
        for host, daemon in [(hosts.LAUNCHER, "slurmctld"), *((host, "slurmd") for host in cluster.hosts)]:
            with open(folder / f"{host}.log", "w") as log:
                cluster.popen([daemon, "-D"], host=host, env=environ, stdout=log, stderr=log)
        idle = ["sinfo", "--noheader", "--Node", "--states=idle", "--responding", "--format=%N"]
        assert_empties(lambda: set(cluster.hosts) - set(cluster.run(idle, env=environ).stdout.split()), 30)
        yield cluster, environ


@pytest.mark.parametrize(
    ("allocation", "flags", "homes"),
    [
        (["-N3", "-n6"], [], "112233"),
        (["-N3"], ["-np", "4"], "1123"),
    ],
)
def test_ringrun_takes_the_allocation_and_needs_no_ssh(slurm, allocation, flags, homes):
    cluster, environ = slurm
    done = cluster.run(["salloc", *allocation, "ringrun", *flags, *python(CENSUS)], env=environ)
    total = sum(range(len(homes) + 1))
    assert [(each["host"], each["sum"]) for each in reports(done)] == [(f"host{n}", total) for n in homes]


def test_a_batch_job(slurm, tmp_path):
    cluster, environ = slurm
    (tmp_path / "census.py").write_text(python(CENSUS)[-1])
    command = [
        "sbatch",
        "--wait",
        "-N2",
        "--ntasks-per-node=2",
        "-o",
        "log",
        "--wrap",
        "ringrun python census.py",
    ]
    done = cluster.run(command, env=environ, cwd=tmp_path, timeout=120)
    done.stdout = (tmp_path / "log").read_text()
    assert [each["host"] for each in reports(done)] == ["host1", "host1", "host2", "host2"]


def test_killing_ringrun_ends_its_steps_while_the_allocation_lasts(slurm):
    cluster, environ = slurm
    script = [
        "sh",
        "-c",
        'ringrun "$@" </dev/null & read -r line; kill -KILL $!; read -r line',
        "sh",
        *python(LINGER),
    ]
    job = cluster.popen(
        ["salloc", "-N2", *script], env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    await_lines(job.stdout, 2)
    print(file=job.stdin, flush=True)
    assert_no_processes(cluster, servers=["munged", "slurmctld", "slurmscriptd", "slurmd", "salloc", "sh"])
    job.communicate("\n", timeout=30)


@pytest.mark.parametrize(
    ("plugin", "variables", "vendor"),
    [
        ("pmix", {"OMPI_MCA_btl_tcp_if_include": "eth0"}, "Open MPI"),
        pytest.param(
            "pmi2", {"UCX_NET_DEVICES": "eth0", "LD_LIBRARY_PATH": f"{MPICH}/lib"}, "MPICH", marks=needs_mpich
        ),
    ],
)
def test_plain_srun(slurm, plugin, variables, vendor):
    cluster, environ = slurm
    done = cluster.run(["srun", f"--mpi={plugin}", "-N2", "-n3", *python(CENSUS)], env=environ | variables)
    assert [(each["sum"], each["mpi"]) for each in unlabelled_reports(done)] == [(6, vendor)] * 3


@pytest.mark.parametrize(
    ("plugin", "phrase"), [("none", "no way to connect them"), ("pmix", "could not finish a first exchange")]
)
def test_plain_srun_that_cannot_work_says_why(slurm, plugin, phrase):
    cluster, environ = slurm
    command = ["srun", f"--mpi={plugin}", "-N2", *python(CENSUS)]
    done = cluster.run(command, env=environ | {"RINGREDUCE_START_TIMEOUT": "2"})
    assert done.returncode and not done.stdout and phrase in done.stderr, done.stderr
