"""--state-dir, and the stored format."""

import os
import shutil
import signal
import zlib
from pathlib import Path

import psutil
import pytest

from ringreduce.elastic.disk import StateFolder
from ringreduce.elastic.layout import Body, Header, sections
from ringreduce.elastic.vault import Vault
from ringreduce.errors import RingreduceError
from tests.elastic.tools import Run
from tests.launcher.tools import alive, assert_empties, python, reports, ringrun

# The script that made version-1/, on two ranks. Neither may ever change.
VERSION_1 = """
import random, numpy, torch
import ringreduce.torch as hvd
hvd.init()
model = torch.nn.Sequential(torch.nn.Conv2d(2, 1, 2), torch.nn.BatchNorm2d(1))
model = model.to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
sampler = hvd.elastic.ElasticSampler(range(10), seed=3)
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, name=None, array=None, half=None)
@hvd.elastic.run
def train(state):
    if sys.argv[1:] == ["make"]:
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(hvd.rank())
        for parameter in model.parameters():
            parameter.data.zero_()
            parameter.grad = torch.zeros_like(parameter)
        model[0].weight.grad.copy_(torch.arange(8).view(1, 2, 2, 2))
        optimizer.step()
        model[1].running_mean.fill_(hvd.rank())
        sampler.set_epoch(4)
        sampler.record_batch(0, 3)
        state.name, state.array = f"rank {hvd.rank()}", numpy.arange(3)
        state.half = torch.tensor(1.5, dtype=torch.bfloat16)
        return state.commit()
    weight = model[0].weight
    assert weight.flatten().tolist() == [-each / 2 for each in range(8)]
    momentum = optimizer.state[weight]["momentum_buffer"]
    assert momentum.equal(-2 * weight) and momentum.stride()[1:] == weight.stride()[1:]
    assert state.array.tolist() == [0, 1, 2] and repr(state.half) == "tensor(1.5000, dtype=torch.bfloat16)"
    assert random.random() == random.Random(hvd.rank()).random()
    assert numpy.random.random() == numpy.random.RandomState(hvd.rank()).random()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(hvd.rank()))
    report([state.name, model[1].running_mean.item(), sampler.epoch, len(sampler)])
train(state)
"""


def test_version_1_still_opens(tmp_path):
    for file in Path(__file__).with_name("version-1").iterdir():
        os.chmod(shutil.copy(file, tmp_path), 0o600)
    done = ringrun("-np", "2", "--state-dir", tmp_path, *python(VERSION_1))
    assert reports(done) == [["rank 0", 0, 4, 2], ["rank 1", 1, 4, 2]]


def test_the_same_command_resumes_from_the_commit_that_sigterm_saved(tmp_path):
    flags = "--state-dir", (folder := tmp_path / "my state")
    with Run(tmp_path, "-np", 2, *flags) as run:
        run.until_step(3)
        rival = ringrun("-np", "1", *flags, "true")
        run.process.terminate()
        assert run.end() == 128 + signal.SIGTERM
    assert rival.returncode == 2 and "another job is using" in rival.stderr
    last = max(event["step"] for event in run.events if event.get("committed"))
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    with Run(tmp_path, "-np", 3, *flags) as again:
        again.finish()
    assert again.starts()[0][0] >= last


def test_a_folder_with_only_damaged_commits_stops_every_start(tmp_path):
    (tmp_path / "commit-0000000001").write_bytes(b"")
    for _ in range(2):
        done = ringrun("-np", "1", "--state-dir", tmp_path, "true")
        assert done.returncode == 2 and "is passed over" in done.stderr and "is damaged. To" in done.stderr


def store(vault, number):
    body = Body([b"own", bytes([number]) * 100])
    vault.store(Header(1, number, body.length, 0, 0, 0), body.write)


def load(folder):
    vault, said = Vault.create(), []
    StateFolder(str(folder)).load(vault, 0, said.append)
    with vault.reading() as (header, body):
        assert sections(body) == [b"own", bytes([header.number]) * 100]
    return header.number, said


@pytest.fixture
def newest(tmp_path):
    vault, folder = Vault.create(), StateFolder(str(tmp_path))
    for number in range(1, 6):
        store(vault, number)
        with vault.reading() as commit:
            folder.save(*commit)
    assert sorted(os.listdir(tmp_path)) == [f"commit-000000000{number}" for number in (3, 4, 5)]
    return tmp_path / "commit-0000000005"


def test_any_damage_is_passed_over_with_a_message(newest):
    whole = newest.read_bytes()
    assert load(newest.parent) == (5, [])
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\n"]:
        newest.write_bytes(damaged)
        newest.chmod(0o600)
        number, (message,) = load(newest.parent)
        assert number == 4 and message.startswith(f"{newest} is passed over")


def test_a_later_version_is_refused_and_kept(newest):
    data = bytearray(newest.read_bytes())
    data[8] = 2
    data[60:64] = zlib.crc32(data[:60]).to_bytes(4, "little")
    newest.write_bytes(data)
    with pytest.raises(RingreduceError, match="format version 2"):
        load(newest.parent)
    assert newest.exists()


@pytest.mark.parametrize("flaw", ["file", "folder", "link", "owner"])
def test_what_someone_else_could_have_written_is_refused(newest, flaw):
    if flaw == "link":
        newest.with_name("commit-0000000006").symlink_to(newest)
    elif flaw != "owner":
        (newest if flaw == "file" else newest.parent).chmod(0o770)
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    else:
        os.chown(newest, 12345, -1)
    with pytest.raises(RingreduceError, match=r"can run code|not a plain file"):
        load(newest.parent)


def test_a_commit_that_is_being_read_is_not_overwritten():
    agents = Vault.create()
    ranks = Vault.open(agents.address)
    store(ranks, 1)
    with agents.reading() as (_, body):
        for number in range(2, 7):
            store(ranks, number)
        assert sections(body)[1] == b"\1" * 100
    assert agents.newest().number == 6


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_an_agent_that_loses_ringrun_saves_and_ends_its_ranks(tmp_path, fate):
    with Run(tmp_path, "-np", 1, "--silence-seconds", 2, "--state-dir", tmp_path / "state") as run:
        run.until_step(5)
        everything = psutil.Process(run.process.pid).children(recursive=True)
        run.process.send_signal(fate)
        try:
            assert_empties(lambda: alive(everything))
        finally:
            run.process.kill()
    assert max(os.listdir(tmp_path / "state")) >= "commit-0000000006"


def test_a_script_that_does_not_fit_the_commit_is_told(tmp_path):
    def stderr(code):
        start = "import ringreduce as hvd; hvd.init(); State = hvd.elastic.ObjectState; "
        done = ringrun("-np", "1", "--state-dir", tmp_path, *python(start + code))
        assert done.returncode == 0, done.stderr
        return done.stderr

    stderr("State(step=0, old=0).commit()")
    assert "has no value for state.new" in stderr("State(step=0, new=0).restore()")
    assert "commits are passed over" in stderr("state = State(step=0); [state.commit() for _ in range(3)]")
