"""Hosts that die, freeze, are cut off, come and go."""

import pytest

from tests.elastic import stress
from tests.elastic.tools import Run, kill_host, signal_all
from tests.watchdog.test_hosts import await_connections

PAIR = "-H", "host1,host2"


def discovery(folder, text):
    """Flags for a script that prints `text`, whose name would trouble a shell."""
    (folder / "hosts.new").write_text(text)
    (folder / "hosts.new").replace(folder / "hosts")
    if not (script := folder / "list $hosts.sh").exists():
        script.write_text(f"#!/bin/sh\ncat {folder}/hosts\n")
        script.chmod(0o755)
    return "--host-discovery-script", script


@pytest.mark.parametrize("seed", [6, 17])
def test_seeded_kills(cluster, tmp_path, seed):
    assert stress.one_run(seed, cluster, tmp_path, {})


def test_discovery_adds_and_replaces_hosts_with_no_lost_step(cluster, tmp_path):
    with Run(tmp_path, *discovery(tmp_path, "host1\n"), "--max-np", 3, cluster=cluster) as run:
        run.until_step(1)
        discovery(tmp_path, "\ufeffhost2:1 \r\n\r\nhost1 # old\r\nhost2:1\r\n")
        run.until('"size": 2')
        discovery(tmp_path, "host3:five")
        run.until("'five' is not a number of slots")
        discovery(tmp_path, "host3:5")  # It has never had a commit.
        run.until('"size": 3')
        run.finish()
    assert [size for _, size in run.starts()] == [1, 2, 3]
    steps = [event["step"] for event in run.events if "step" in event and event["line"].startswith("[0]")]
    assert len(steps) == len(set(steps)) and run.starts()[2][0] >= run.starts()[1][0] > 0
    assert "exited" not in run.output


def test_too_few_hosts_end_the_job_after_the_timeout(cluster, tmp_path):
    with Run(tmp_path, *PAIR, "--min-np", 2, "--elastic-timeout", 0.5, cluster=cluster) as run:
        run.until_step(2)
        kill_host(cluster, "host2")
        assert run.end() == 1
    assert "the hosts have 1 without host2. No more came within 0.5 s (--elastic-timeout)" in run.output


def test_a_frozen_host_is_left_behind_and_ends_its_own_ranks_when_it_thaws(cluster, tmp_path):
    with Run(tmp_path, *PAIR, "--min-np", 1, "--silence-seconds", 2, cluster=cluster) as run:
        run.until_step(2)
        frozen = cluster.processes("host1")
        signal_all(frozen, "suspend")
        run.until('"size": 1')
        signal_all(frozen, "resume")
        run.finish()
    assert "host1: it has been frozen or unreachable for 2 s" in run.output and run.starts()[1][0] >= 2


def test_a_host_that_the_others_cannot_reach_is_left_out_until_they_can(cluster, tmp_path):
    flags = "-H", "host1,host2,host3", "--min-np", 2, "--silence-seconds", 2, "--start-timeout", 5
    with Run(tmp_path, *flags, "--blacklist-cooldown-range", 0.5, 0.5, cluster=cluster) as run:
        run.until_step(2)
        await_connections(cluster)  # An earlier cut is taken for a firewall.
        cluster.cut("host1")
        run.until("starting again on host2:1, host3:1")
        run.until("host1 is left out")  # Trying it again must not stop the others.
        cluster.reconnect("host1")
        run.until('"size": 3')
        run.finish()
    assert [size for _, size in run.starts()] == [3, 2, 3]


@pytest.mark.parametrize("on_disk", [False, True])
def test_losing_every_copy_never_starts_afresh(cluster, tmp_path, on_disk):
    flags = ["--state-dir", tmp_path / "state"] * on_disk
    with Run(tmp_path, "-H", "host1", "--blacklist-cooldown-range", 0.1, 1, *flags, cluster=cluster) as run:
        run.until_step(40)
        kill_host(cluster, "host1")
        if on_disk:
            run.finish()
            assert "resuming from commit" in run.output and len(run.starts()) == 2
        else:
            assert run.end() and "the commits were lost with the hosts that held them" in run.output
