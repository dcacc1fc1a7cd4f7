"""Checks that run inside three ranks. A rigged verdict makes the last candidate win, whatever the times."""

import csv
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import ringreduce as hvd
import ringreduce.torch as hvd_torch
from ringreduce import settings
from ringreduce.coordinator.autotune.search import Search, Verdict
from ringreduce.errors import RingreduceError
from ringreduce.launcher import flags, plan
from ringreduce.torch.autotune import tuners

RANK = int(os.environ["RINGREDUCE_RANK"])
PATTERN = (np.arange(50_003) % 251).astype("float32")
QUICK = {"autotune": 1, "autotune_warmup_samples": 1, "autotune_steps_per_sample": 2, "autotune_samples": 1}


@pytest.fixture
def start(monkeypatch):
    def start(**chosen):
        hvd.shutdown()
        with monkeypatch.context() as patch:
            for name, value in chosen.items():
                patch.setenv(name if name.isupper() else settings.variable(name), str(value))
            hvd.init()
        return hvd.global_process_set.coordinator().group

    yield start
    hvd.shutdown()


@pytest.fixture
def rig(monkeypatch):
    def rig(keeping_two=False):
        def verdict(self):
            return Verdict(0 if keeping_two and self._candidates == 2 else self._candidates - 1, 0.5)

        monkeypatch.setattr(Search, "verdict", verdict)

    return rig


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("memfd:ringreduce")


def work(steps, process_set=hvd.global_process_set):
    ranks = process_set.ranks
    for step in range(steps):
        how = {"op": hvd.Sum, "process_set": process_set}
        names = [f"part {part}" for part in range(3)][:: 1 if RANK else -1]
        handles = [hvd.allreduce_async(PATTERN[:999] + RANK, name=name, **how) for name in names]
        total = hvd.allreduce(PATTERN * step + RANK, **how)
        np.testing.assert_array_equal(total, PATTERN * step * len(ranks) + sum(ranks))
        for handle in handles:
            np.testing.assert_array_equal(hvd.synchronize(handle), PATTERN[:999] * len(ranks) + sum(ranks))
        assert hvd.allgather_object(RANK, process_set=process_set) == ranks


def printed_pins(capsys):
    """As variables, after a check that the flags say the same."""
    said = hvd.broadcast_object(capsys.readouterr().err, 0)
    words, variables = re.findall(r"pass `(.*)` or set `(.*)`", said)[-1]
    pins = dict(each.split("=") for each in variables.split())
    exports = plan.make(flags.parse(["-np", "1", *shlex.split(words), "true"])).exports
    assert settings.load(exports) == settings.load(pins)
    return pins


def test_real_times_are_logged_and_all_ranks_end_alike(start, tmp_path, capsys):
    group = start(**QUICK, HOROVOD_AUTOTUNE_LOG=tmp_path / "log.csv")
    work(36)
    assert len(set(hvd.allgather_object(group.way.choice))) == 1
    assert ("transfers are tuned" in capsys.readouterr().err) == (RANK == 0)
    if RANK == 0:
        with open(tmp_path / "log.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["work"] == "allreduce of 196608 bytes"]
        assert [row["warmup"] for row in rows] == ["1"] + ["0"] * 16
        assert len({row["value"] for row in rows}) == 4 and all(float(row["seconds"]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("hosts", "keeps_transport", "changed"),
    [
        ("aaa", True, "slot_bytes"),
        ("aba", True, "slot_bytes segment_bytes"),
        ("aba", False, "transport segment_bytes"),
    ],
)
def test_the_printed_pins_reproduce_the_winners(start, rig, capsys, hosts, keeps_transport, changed):
    rig(keeps_transport)
    before = mapped_segments()
    group = start(**QUICK, host_id=hosts[RANK])
    assert hosts != "aaa" or mapped_segments() == before + 4
    work(86)
    assert mapped_segments() <= before + (group.way.choice.transport != "ring")
    tuned, pins = group.way.choice, printed_pins(capsys)
    assert set(pins) == set(map(settings.variable, changed.split()))
    assert start(**pins, host_id=hosts[RANK]).way.choice == tuned


def test_pinned_settings_are_left_alone(start, rig):
    rig()
    group = start(**QUICK, host_id="aba"[RANK], transport="hierarchical", slot_bytes=8192)
    work(36)
    assert group.way.choice == ("hierarchical", 8192, 1 << 20)


def test_a_rank_that_has_joined_switches_too_and_a_process_set_by_itself(start, rig):
    rig()
    group = start(**QUICK)
    two = hvd.add_process_set([1, 2])
    usual = group.way.choice
    if RANK:
        own = two.coordinator().group.way.choice
        work(36, two)
        assert two.coordinator().group.way.choice.slot_bytes == 4 * own.slot_bytes
        assert group.way.choice == usual
        for _ in range(36):
            np.testing.assert_array_equal(hvd.allreduce(PATTERN, op=hvd.Sum), 2 * PATTERN)
    hvd.join()
    assert group.way.choice.slot_bytes == 4 * usual.slot_bytes
    work(1)


def test_a_job_that_ends_early_says_so(start, capsys):
    start(**QUICK)
    work(5)
    hvd.shutdown()
    assert RANK or "ended before slot_bytes was tuned, with 2 of 17 samples" in capsys.readouterr().err


def test_a_job_of_small_tensors_is_not_told_to_run_for_longer(start, capsys):
    start(**QUICK)
    hvd.allreduce(PATTERN[:9])
    hvd.shutdown()
    assert RANK or "not tuned: that takes CPU tensors of 64KiB or more." in capsys.readouterr().err


def test_every_rank_hears_of_an_unwritable_log(start, tmp_path):
    with pytest.raises(RingreduceError, match=r"rank 0 cannot write the autotune log .*No such file"):
        start(**QUICK, autotune_log=tmp_path / "absent/log.csv")


def train(steps, shard=False):
    """Rank 0 runs out of data for a while."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(300, 300) for _ in range(6)])
    optimizer = hvd_torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), shard=shard)
    sizes = set()
    for epoch in (7 if RANK else 4, steps):
        for step in range(epoch):
            optimizer.zero_grad()
            model(torch.full((1, 300), RANK + step / 50)).square().mean().backward()
            optimizer.step()
            sizes |= {reducer.bucket_bytes for reducer in tuners}
        hvd_torch.join()
    return torch.nn.utils.parameters_to_vector(model.parameters()), sizes


def test_buckets_are_tuned_after_the_transport_and_the_weights_keep_their_bits(start, rig, capsys):
    start()
    expected, sizes = train(80)
    assert not sizes
    rig()
    start(**QUICK)
    weights, sizes = train(80, shard=True)
    assert torch.equal(weights, expected)
    assert sizes == {0, 1 << 20, 4 << 20} and not tuners
    pins = printed_pins(capsys)
    assert pins.keys() == {"RINGREDUCE_SLOT_BYTES", "RINGREDUCE_BUCKET_BYTES"}
    assert pins["RINGREDUCE_BUCKET_BYTES"] == "4MiB"
    start(**QUICK, **pins)
    assert not train(1)[1]
