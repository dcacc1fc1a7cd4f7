"""OpenSSH's real client and server."""

import os
import signal
import subprocess

import pytest

from tests.cluster.tools import assert_no_processes, assert_refused, start_lingering, with_ssh
from tests.launcher.tools import CENSUS, python, read_until, reports
from tests.support import hosts, ssh

SSHD = "/usr/sbin/sshd"
pytestmark = pytest.mark.skipif(not os.path.exists(SSHD), reason="needs openssh-server")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh keys")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known").write_text(f"[host1]:2222,[host2]:2222 {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f'UserKnownHostsFile "{folder}/known"\nIdentitiesOnly yes\nIdentityFile none\n'
        "KexAlgorithms curve25519-sha256\nHost nickname\n  HostName host2\n"
    )
    return folder


@pytest.fixture(scope="module")
def served(keys):
    options = [
        "UsePAM=no",
        "StrictModes=no",
        "PermitRootLogin=yes",
        "PasswordAuthentication=yes",
        "PidFile=none",
    ]
    options += [f'AuthorizedKeysFile="{keys}/user.pub"', f"SetEnv=TMPDIR={ssh.TMPDIR}"]
    with hosts.Cluster(2, docker0=True) as cluster:
        cluster.shell("mkdir /run/sshd")
        for host in cluster.hosts:
            command = [
                SSHD,
                "-De",
                "-f",
                "/dev/null",
                "-p",
                "2222",
                "-h",
                keys / "host",
                *(f"-o{o}" for o in options),
            ]
            read_until(
                cluster.popen(command, host=host, stderr=subprocess.PIPE).stderr, lambda t: "listening" in t
            )
        yield cluster


@pytest.fixture
def environ(keys):
    return with_ssh(keys, f'exec /usr/bin/ssh -F "{keys}/config" "$@"')


def test_config_port_and_key_are_honoured(served, keys, environ):
    command = ["ringrun", "-H", "host1:2,root@nickname", "-p", "2222", "-i", keys / "user", *python(CENSUS)]
    found = reports(served.run(command, env=environ))
    assert [(each["host"], each["sum"]) for each in found] == [("host1", 6), ("host1", 6), ("host2", 6)]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["-H", "host2", "-p", "2222"], "host2: ssh wants a password"),
        (["-H", "host2"], "host2: nothing listens on its ssh port"),
        (["-H", "10.77.0.2", "-p", "2222"], "10.77.0.2: ssh does not trust its key"),
        (["-H", "hots2"], "hots2: the host name is unknown"),
    ],
)
def test_refusals(served, environ, flags, phrase):
    assert_refused(served.run(["ringrun", *flags, "true"], env=environ, timeout=30), phrase)


def test_killing_ringrun_leaves_only_the_servers(served, keys, environ):
    job = start_lingering(served, "-p", "2222", "-i", keys / "user", env=environ)
    job.send_signal(signal.SIGKILL)
    assert_no_processes(served, servers=["sshd", "sshd-session"])
