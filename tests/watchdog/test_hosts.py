"""The watchdog across hosts, which are network namespaces."""

import json
import re
import sys

import psutil
import pytest

from tests.support import hosts
from tests.watchdog.tools import Job, seconds

TRAIN = """
    say("up")
    while True:
        hvd.allreduce(np.ones(1000), name="loss")
        time.sleep(0.01)
    """
MISMATCH = "hvd.allreduce(1.0, name=f'layer {rank // 2}')"

# Runs on the judge's host. It sends to the warden's port and to its local socket.
JUNK = """
import json, os, pickle, socket, sys
address, port, name = json.loads(sys.argv[1])
orders = [{"kind": "status", "rank": 1, "code": 1}, {"kind": "end", "cause": "died", "ranks": [1]}]
lines = b'{"host": 1}\\n' + b"".join(json.dumps(each).encode() + b"\\n" for each in orders)
idle = []
for family, target in (socket.AF_INET, (address, port)), (socket.AF_UNIX, "\\0" + name):
    for junk in b"", lines, bytes(32) + lines, bytes(64) + lines, pickle.dumps(print), os.urandom(1 << 22):
        with socket.socket(family) as line:
            line.connect(target)
            try:
                line.sendall(junk)
            except OSError:
                pass
    for _ in range(400):
        idle.append(socket.socket(family))
        idle[-1].connect(target)
print(len(idle))
"""


@pytest.fixture
def cluster():
    if not hosts.available():
        pytest.skip("network namespaces cannot be made here")
    with hosts.Cluster(3, docker0=True) as cluster:
        yield cluster


def start(cluster, source, env, launcher="ringrun"):
    layout = ["-H", "host1:2,host2:1,host3:1"]
    if launcher == "ringrun":
        return Job(["ringrun", *layout], source, env, cluster.popen)
    forwarded = [word for name in [*env, "RINGRUN_VERDICT", "JOB_TAG"] for word in ("-x", name)]
    mpirun = ["mpirun", "--allow-run-as-root", "--prtemca", "oob_tcp_if_include", "eth0", "--bind-to", "none"]
    return Job(
        [*mpirun, *layout, *forwarded], source, env, lambda *a, **k: cluster.popen(*a, host="host1", **k)
    )


@pytest.mark.parametrize(("host", "culprits"), [("host2", [2]), ("host1", [0, 1])])
def test_a_cut_link_ends_the_job(cluster, host, culprits):
    with start(cluster, TRAIN, seconds(silence=2)) as job:
        job.expect(r"(?s)(up\n.*){4}")
        await_connections(cluster)
        cluster.cut(host)
        assert job.wait(12) != 0
        assert re.match(r"ranks? \S+ on host2.* been unreachable for 2 s", job.reports()[0]), job.output
        assert "allreduce 'loss'" in job.reports()[0]
        assert job.verdict() == {"cause": "frozen", "ranks": culprits}


def test_mpi_hangs_while_the_hosts_still_answer(cluster):
    ports = {"OMPI_MCA_btl_tcp_port_min_v4": "20000"}
    with start(cluster, TRAIN, {**seconds(warning=1.5, shutdown=2.5, silence=2), **ports}) as job:
        job.expect(r"(?s)(up\n.*){4}")
        rule = "ip rule add ipproto tcp {} 20000-20999 blackhole"
        cluster.shell(f"{rule.format('sport')}; {rule.format('dport')}", "host2")
        assert job.wait(15) != 0 and job.verdict()["cause"] == "stall", job.output
        assert "the data has not arrived. Check the network" in job.reports()[-1], job.output


def await_connections(cluster):
    script = "until [ $(ss -Htnp state established | grep -c 'pid={},') = 2 ]; do sleep 0.05; done; sleep 0.2"
    cluster.shell(script.format(inner_pid(warden_on(cluster, "host1"))), "host1")


def warden_on(cluster, host):
    (warden,) = (each for each in cluster.processes(host) if "watchdog.warden" in " ".join(each.cmdline()))
    return warden


def inner_pid(process: psutil.Process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(line for line in status if line.startswith("NSpid")).split()[-1]


def test_one_report_for_all_hosts_under_plain_mpirun(cluster):
    with start(cluster, MISMATCH, seconds(warning=3), "mpirun") as job:
        assert job.wait() != 0
        (report,) = job.reports()
        assert re.search(r"ranks 2-3  allreduce 'layer 1'  train.py:\d+  waits for ranks 0-1", report), report


def test_junk_changes_nothing(cluster):
    with start(cluster, "say('up'); time.sleep(2.5); " + MISMATCH, seconds(warning=3, silence=3)) as job:
        job.expect(r"(?s)(up\n.*){4}")
        mine = f"grep 'pid={inner_pid(warden_on(cluster, 'host1'))},'"
        address, port = cluster.shell(f"ss -Hltnp | {mine}", "host1").split()[3].split(":")
        name = re.search(r"@(ringreduce\S+)", cluster.shell(f"ss -Hlxp | {mine}", "host1"))[1]
        assert address == cluster.address("host1")
        sent = cluster.run([sys.executable, "-c", JUNK, json.dumps([address, int(port), name])], host="host1")
        assert sent.stdout == "800\n", sent.stderr
        assert job.wait() != 0
        (report,) = job.reports()
        assert report.startswith("deadlock: ranks 0-3") and "Traceback" not in job.output, job.output


def test_behind_a_firewall_the_job_goes_on_with_one_warning(cluster):
    # Once MPI is connected, host1's new sockets get ports to which host3 cannot send.
    cluster.shell("ip rule add ipproto tcp dport 62000-63000 blackhole", "host3")
    source = """
        hvd.shutdown()
        rank == 0 and os.system("echo 62000 63000 > /proc/sys/net/ipv4/ip_local_port_range")
        os.environ.update(RINGREDUCE_START_TIMEOUT="1", RINGREDUCE_SILENCE_SECONDS="1")
        hvd.init()
        time.sleep(2.5)
        say("sum", hvd.allreduce(1, op=hvd.Sum))
        """
    with start(cluster, source, {}) as job:
        assert job.wait() == 0 and job.output.count("sum 4") == 4, job.output
        (report,) = job.reports()
        assert report.startswith("host3 (rank 3) could not connect to host1") and "goes on" in report
