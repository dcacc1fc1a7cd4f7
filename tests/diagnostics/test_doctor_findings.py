"""The doctor's findings on hosts that are folders: sysfs trees, with a script for nvidia-smi."""

import os
import time
from dataclasses import replace

import pytest

from ringreduce.diagnostics.doctor import finding, host, software, trials
from ringreduce.diagnostics.doctor.finding import Level
from ringreduce.diagnostics.doctor.judge import judge
from ringreduce.mpi import devices

UP = "InfiniBand", "4: ACTIVE", "5: LinkUp", "200 Gb/sec (4X HDR)"
DOWN = "InfiniBand", "1: DOWN", "2: Polling", "10 Gb/sec (4X SDR)"
UNMANAGED = "InfiniBand", "2: INIT", "5: LinkUp", "200 Gb/sec (4X HDR)"
SLOW = *UP[:3], "50 Gb/sec (1X HDR)"
ROCE = "Ethernet", "4: ACTIVE", "5: LinkUp", "100 Gb/sec (4X EDR)"
VERBS = {"dev/infiniband/uverbs0": ""}


@pytest.fixture
def make(tmp_path):
    def make(name, ports=(), files=VERBS, seconds=20, **facts):
        files = {"dev/shm/file": "", **files}
        for number, port in enumerate(ports):
            for file, text in zip(("link_layer", "state", "phys_state", "rate"), port, strict=True):
                files[f"sys/class/infiniband/mlx5_{number}/ports/1/{file}"] = text
        for file, text in files.items():
            (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        facts = {"name": name, "locked_memory": -1, "interfaces": [], **facts}
        return replace(host.examine(seconds, tmp_path / name), **facts)

    return make


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def about(topic, *hosts):
    findings = judge(hosts)
    assert all(bool(each.cure) == (each.level is not Level.OK) for each in findings)
    return [each for each in findings if each.topic == topic]


def faults(topic, *hosts):
    return [f"{each.text} -> {each.cure}" for each in about(topic, *hosts) if each.level is not Level.OK]


def test_two_hosts_with_two_infiniband_ports_up_one_down_and_one_roce(make):
    found = about("RDMA", *(make(name, [UP, DOWN, UP, ROCE]) for name in "ab"))
    assert [(each.level, each.text, each.hosts) for each in found] == [
        ("ok", "mlx5_0:1 (InfiniBand) is ACTIVE at 200 Gb/sec (4X HDR)", ("a", "b")),
        ("warning", "mlx5_1:1 (InfiniBand) is DOWN/Polling", ("a", "b")),
        ("ok", "mlx5_2:1 (InfiniBand) is ACTIVE at 200 Gb/sec (4X HDR)", ("a", "b")),
        ("ok", "mlx5_3:1 (RoCE) is ACTIVE at 100 Gb/sec (4X EDR)", ("a", "b")),
        ("warning", "InfiniBand and RoCE are both active, and NCCL cannot mix them", ("a", "b")),
        ("ok", "InfiniBand is active on every host: mlx5_0:1, mlx5_2:1", ()),
    ]
    assert "cable" in found[1].cure and "NCCL_IB_HCA==mlx5_0:1,mlx5_2:1 " in found[4].cure


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([UP], [UP], []),
        ([], [], []),
        ([UP], [], ["no RDMA port is active on b"]),
        ([UP], [ROCE], ["link layers differ"]),
        ([UP], [UNMANAGED], ["opensm", "no RDMA port is active on b"]),
        ([UP], [SLOW], ["200 Gb/sec (4X HDR) on a; 50 Gb/sec (1X HDR) on b"]),
        ([UP, DOWN], [DOWN, UP], ["mlx5_1:1 (InfiniBand) is DOWN", "mlx5_0:1 (InfiniBand) is DOWN"]),
    ],
)
def test_ports_are_compared(make, first, second, expected):
    found = faults("RDMA", make("a", first), make("b", second))
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found


def test_a_container_that_sees_ports_but_cannot_use_them(make):
    devices_missing, memory = faults("RDMA", make("a", [UP], files={}, locked_memory=65536))
    assert "--device /dev/infiniband" in devices_missing and "only 64.0 KiB" in memory


OPEN_DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64"}


@pytest.mark.parametrize(
    ("files", "level", "words"),
    [
        ({"sys/module/nvidia_peermem/version": "580"}, "ok", "nvidia_peermem"),
        ({**OPEN_DRIVER, "proc/sys/kernel/osrelease": "6.8.0-45-generic"}, "ok", "DMA-BUF"),
        ({**OPEN_DRIVER, "proc/sys/kernel/osrelease": "5.4.0"}, "warning", "cannot reach GPU memory"),
        ({}, "warning", "cannot reach GPU memory"),
    ],
)
def test_gpudirect(make, nvidia_smi, files, level, words):
    nvidia_smi("echo '0, NVIDIA H100, 580.1, 81000, 81559'")
    (found,) = about("GPUDirect", make("a", [UP], VERBS | files))
    assert found.level == level and words in found.text


def test_gpus_and_their_free_memory(make, nvidia_smi):
    nvidia_smi(
        r"printf '0, H100, 580, 81000, 81920\n1, H100, 580, 1024, 81920\n2, GB10, 580, [N/A], [N/A]\n'"
    )
    crowded = make("a", ranks=[0, 1, 2, 3], nccl=0)
    assert [(each.level, each.text[:47]) for each in about("GPUs", crowded)] == [
        ("ok", "0: H100, driver 580, 79.1 GiB of 80.0 GiB free"),
        ("warning", "1: H100, driver 580, 1.0 GiB of 80.0 GiB free"),
        ("ok", "2: GB10, driver 580"),
        ("warning", "4 ranks share 3 of them, so they take turns, wi"),
    ]
    hidden = replace(crowded, visible_gpus="")
    assert "hides them all" in faults("GPUs", hidden)[-1]
    assert [sum(each.device == "cuda" for each in trials.plan([one])) for one in (crowded, hidden)] == [1, 0]
    assert "CuPy finds no NCCL" in faults("NCCL", crowded)[0]
    assert "2.28.9 on b; none on a" in faults("NCCL", replace(crowded, name="b", nccl=22809), crowded)[-1]


@pytest.mark.parametrize(
    ("script", "words"),
    [("exec sleep 60", "no answer in 1 s"), ("echo Driver/library version mismatch; exit 18", "mismatch")],
)
def test_a_broken_driver_is_a_finding(make, nvidia_smi, script, words):
    nvidia_smi(script)
    (found,) = about("GPUs", make("a", seconds=1))
    assert found.level == "error" and words in found.text


def test_a_probe_that_hangs_is_left_behind(make, monkeypatch):
    monkeypatch.setattr(devices, "rdma_ports", lambda sysfs: time.sleep(60))
    stuck = make("a", seconds=0.5)
    assert faults("RDMA", stuck)[0].startswith("no answer in 0.5 s") and stuck.shm


def test_versions_are_compared_and_only_the_odd_hosts_are_named(make):
    usual = make("a", versions={"torch": "2.9"})
    hosts = [usual, replace(usual, name="b"), replace(usual, name="c\x1b[2J", versions={"torch": "2.8"})]
    text = "\n".join(finding.lines(judge(hosts), 3))
    assert "a, b: torch 2.9" in text and r"differ in torch: 2.9 on a, b; 2.8 on c\x1b[2J" in text
    assert text.count("no InfiniBand") == 1 and "a, b, c" not in text


def test_the_short_form(monkeypatch):
    assert any(line.startswith("  [X] MPI: ") for line in software.short_form())
    monkeypatch.setenv("MPI4PY_LIBMPI", "/nowhere")
    assert any(line.startswith("  [ ] MPI: MPI4PY_LIBMPI is") for line in software.short_form())
