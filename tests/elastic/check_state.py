"""The State classes inside the ranks of a job that is not elastic."""

import math
import random
import threading
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ringreduce.torch as hvd
from ringreduce.common.elastic import ObjectState, State
from ringreduce.torch.elastic.sampler import ElasticSampler
from ringreduce.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()


def test_sync_gives_every_rank_the_first_ones_values():
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, RANK)
    optimizer = torch.optim.SGD(model.parameters(), 1 + RANK)
    state = hvd.elastic.TorchState(model, optimizer, epoch=RANK, large=np.full(10**5, RANK), shard=RANK)
    state.register_per_rank("shard")
    state.sync()
    assert not model.weight.any() and not state.large.any() and optimizer.param_groups[0]["lr"] == 1
    assert (state.epoch, state.shard) == (0, RANK)


def test_a_commit_is_a_copy_of_each_ranks_own_values_and_generators():
    own, torchs = np.random.default_rng(RANK), torch.Generator()
    values = {"seen": [RANK], "tally": defaultdict(lambda: 5), "shard": np.full(10**5, RANK)}
    state = hvd.elastic.TorchState(own=own, torchs=torchs, **values)
    state.register_per_rank("shard")

    def draw():
        from_torch = [torch.rand(1, generator=each).item() for each in (None, torchs)]
        return random.random(), np.random.normal(), own.random(), from_torch

    state.commit()
    drawn = draw()
    for _ in range(2):
        state.seen.append("lost")
        state.shard += 1
        state.restore()
        assert (state.seen, state.tally[0], set(state.shard), draw()) == ([RANK], 5, {RANK}, drawn)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(True),
        torch.zeros(0, 3),
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
        torch.arange(12).view(3, 4)[1:, ::2],
        torch.arange(4)[1::9],
        torch.ones(1).expand(3, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.eye(3).to_sparse(),
        torch.arange(10**5).bfloat16(),
    ],
)
def test_tensors_come_back_as_they_were(tensor):
    state = ObjectState(value={"nested": tensor})
    state.commit()
    state.restore()
    assert state.value["nested"] is not tensor and state.value["nested"].requires_grad == tensor.requires_grad
    torch.testing.assert_close(state.value["nested"], tensor, rtol=0, atol=0)


def test_a_handler_written_for_horovod():
    class Box:
        content = 1

    class BoxHandler(StateHandler):
        def save(self):
            self.saved = self.value.content

        def restore(self):
            self.value.content = self.saved

    set_handler_registry([(Box, BoxHandler), *get_handler_registry()])
    state = hvd.elastic.TorchState(box=(box := Box()))
    state.commit()
    box.content = 2
    state.restore()
    assert state.box is box and box.content == 1


def test_what_cannot_work_says_so():
    class Forgetful(State):
        def save(self):
            self.saved = 1

    with pytest.raises(TypeError, match="Define state_dict"):
        Forgetful()
    with pytest.raises(TypeError, match=r"cannot commit state\.lock"):
        ObjectState(lock=threading.Lock()).commit()
    with pytest.raises(hvd.RingreduceError, match="no commit to restore"):
        ObjectState(step=0).restore()
    with pytest.raises(ValueError, match="another name"):
        ObjectState(commit=1)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("samples", [0, 1, 5, 8, 9, 10, 11])
def test_horovods_loop_uses_each_sample_once_without_join(samples, drop_last):
    model = torch.nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = ElasticSampler(range(samples), seed=7)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, schedules=[schedule], steps=0)
    state.sync()
    for epoch in range(2):
        seen = []
        for index, batch in enumerate(DataLoader(range(samples), 2, sampler=sampler, drop_last=drop_last)):
            optimizer.zero_grad()
            model(batch[:, None].float()).sum().backward()
            optimizer.step()
            schedule.step()
            seen += batch.tolist()
            state.steps += 1
            sampler.record_batch(index, 2)
            state.commit()
        sampler.set_epoch(epoch + 1)
        state.commit()
        order = list(range(samples))
        random.Random(7 + epoch).shuffle(order)
        steps = (math.floor if drop_last else math.ceil)(samples / (2 * SIZE))
        assert seen == order[RANK::SIZE][: 2 * steps]
        assert state.steps == schedule.last_epoch == (epoch + 1) * steps
    assert len(set(hvd.allgather_object(model.weight.item()))) == 1


def one_pass(sampler, **options):
    lengths = []
    for index, _ in enumerate(loader := DataLoader(sampler.dataset, 2, sampler=sampler, **options)):
        sampler.record_batch(index, 2)
        lengths.append(len(loader))
    return lengths


def test_a_loaders_length_holds_through_a_pass_and_the_next_pass_is_whole():
    """Warm-up schedules divide by the length, and not every script calls set_epoch()."""
    sampler = ElasticSampler(range(6 * SIZE))
    assert one_pass(sampler) == one_pass(sampler) == [3, 3, 3]
    sampler.load_state_dict(sampler.state_dict())
    assert one_pass(sampler) == [] and len(one_pass(sampler)) == 3


def test_a_sampler_goes_on_in_the_order_that_it_began_in():
    before = ElasticSampler(range(20), seed=1)
    order = list(before)
    before.record_batch(0, 2)
    after = ElasticSampler(range(20), seed=2)  # From the clock, say.
    after.load_state_dict(before.state_dict())
    assert list(after) == order[2:]
    with pytest.raises(hvd.RingreduceError, match="of 20 samples, and the dataset now has 21"):
        ElasticSampler(range(21)).load_state_dict(before.state_dict())


def test_after_sync_the_ranks_begin_an_epoch_alike():
    state = hvd.elastic.TorchState(sampler=ElasticSampler(range(6 * SIZE)))
    one_pass(state.sampler)
    state.sync()
    state.sampler.set_epoch(0)
    assert len(state.sampler) == 6


def test_large_values_that_differ_stay_each_ranks_own():
    state = ObjectState(memory=np.full(10**5, RANK), seen=list(range(10**5 * RANK)))
    state.commit()
    state.restore()
    assert set(state.memory) == {RANK} and len(state.seen) == 10**5 * RANK


def test_what_an_optimizer_trains_is_restored_in_place():
    scale, net = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Linear(1, 1)
    torch.nn.init.ones_(net.weight)
    state = hvd.elastic.TorchState(scale=scale, nets={"critics": [net], "best": 1})
    state.commit()
    scale.data += 1
    net.weight.data += 1
    state.nets["best"] = state.nets["later"] = 2
    state.restore()
    assert state.scale is scale and state.nets == {"critics": [net], "best": 1}
    assert scale.item() == net.weight.item() == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_all_ranks_drop_a_step_that_is_short_on_one(workers):
    sampler, how = ElasticSampler(range(6 * SIZE - 1)), {"drop_last": True, "num_workers": workers}
    assert one_pass(sampler, **how) == one_pass(sampler, **how) == [2, 2]
    sampler.load_state_dict({"epoch": 0, "processed_num": 4 * SIZE})
    assert one_pass(sampler, **how) == [] and one_pass(sampler, **how) == [2, 2]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: [model]])
def test_a_model_is_not_replaced_by_its_state_dict(wrap):
    state = hvd.elastic.TorchState(best=None, epoch=0)
    state.best = wrap(torch.nn.Linear(2, 2))
    state.commit()
    state.best = None  # As after a relaunch.
    with pytest.raises(RuntimeError, match=r"restores state\.best in place, but it is now None"):
        state.restore()
    assert state.best is None


def test_a_sampler_inside_a_dict_passes_over_the_commits_of_a_short_step():
    sampler = ElasticSampler(range(SIZE + 1))
    state = hvd.elastic.TorchState(samplers={"train": sampler}, steps=0)
    for index, _ in enumerate(sampler):
        hvd.allreduce(torch.ones(1))
        sampler.record_batch(index, 1)
        state.steps += 1
        state.commit()
    hvd.join()
    assert state.steps == 2
