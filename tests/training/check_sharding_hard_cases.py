"""shard=True where users reach into the optimizer, or bring their own."""

import gc
import weakref

import pytest
import torch
from torch import nn, optim

import ringreduce.torch as hvd
from ringreduce.errors import MismatchError, RingreduceError
from tests.training.check_sharding import assert_alike, start, state_bytes, train

pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.parametrize("route", ["default"], indirect=True)]


def assert_as_unsharded(loop, kind=optim.AdamW, shard=True, **options):
    (model, optimizer), (plain, whole) = (start(each, kind, **options) for each in (shard, False))
    loop(model, optimizer)
    loop(plain, whole)
    assert_alike(model.state_dict(), plain.state_dict())
    optimizer.consolidate_state_dict(None)
    assert_alike(optimizer.state_dict(), whole.state_dict())
    return optimizer, whole


def replace(model, optimizer, layer, keep_state):
    old, listed = model[layer].weight, optimizer.param_groups[0]["params"]
    model[layer].weight = listed[layer] = nn.Parameter(old.detach().clone())
    if (values := optimizer.state.pop(old, None)) and keep_state:
        optimizer.state[listed[layer]] = values
    return weakref.ref(old)


def test_a_whole_state_may_be_assigned():
    def loop(model, optimizer):
        train(model, optimizer, range(1))
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            values = each.detach()
            optimizer.state[each] = {"step": torch.tensor(5.0), "exp_avg": -values, "exp_avg_sq": values**2}
        optimizer.consolidate_state_dict(None)
        assert_alike(optimizer.state_dict()["state"][6], optimizer.state[each])
        train(model, optimizer, range(1, 3))

    assert_as_unsharded(loop, fused=True)


def test_a_replaced_parameter_is_freed_and_its_successor_dealt_evenly():
    def loop(model, optimizer):
        for step in range(3):
            train(model, optimizer, [step])
            old = replace(model, optimizer, 2, keep_state=False)
        train(model, optimizer, [3])
        gc.collect()
        assert old() is None

    optimizer, whole = assert_as_unsharded(loop)
    assert state_bytes(optimizer) <= 1.25 * state_bytes(whole) / hvd.size()


def test_a_parameter_may_leave_and_come_back():
    def loop(model, optimizer):
        listed = optimizer.param_groups[0]["params"]
        train(model, optimizer, range(1))
        away = listed.pop(2)
        train(model, optimizer, range(1, 2))
        listed.insert(2, away)
        train(model, optimizer, range(2, 4))

    assert_as_unsharded(loop)


@pytest.mark.parametrize("layer", [0, 2])  # One is whole on its owner, and one is cut.
def test_a_share_of_the_state_cannot_move_to_another_parameter(layer):
    model, optimizer = start(True, fused=True)
    train(model, optimizer, range(1))
    replace(model, optimizer, layer, keep_state=True)
    with pytest.raises((MismatchError, ValueError), match=r"first make it whole"):
        train(model, optimizer, range(1))

    def loop(model, optimizer):
        train(model, optimizer, range(1))
        optimizer.consolidate_state_dict(to=None)
        optimizer.load_state_dict(optimizer.state_dict())
        replace(model, optimizer, layer, keep_state=True)
        train(model, optimizer, range(1, 3))

    assert_as_unsharded(loop)


class Listing(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            (total,) = self.state[each].setdefault("totals", [torch.zeros_like(each)])
            each.sub_(total.add_(each.grad), alpha=0.01)


def test_state_whose_rows_cannot_be_joined_is_never_saved():
    model, optimizer = start("elements", Listing)
    train(model, optimizer, range(1))
    with pytest.raises((MismatchError, ValueError), match="'totals' that is no tensor of its parameter's"):
        optimizer.consolidate_state_dict()
    assert_as_unsharded(lambda *both: train(*both, range(2)), Listing, "parameters")


def test_an_optimizer_that_steps_through_another_is_refused():
    outer = Listing([nn.Parameter(torch.ones(3))], lr=0.1)
    outer.inner = optim.Adam(outer.param_groups)
    with pytest.raises(ValueError, match="steps through another optimizer"):
        hvd.DistributedOptimizer(outer, shard="elements")


def test_a_transposed_alias_is_refused():
    first = nn.Parameter(torch.ones(3, 4))
    second = nn.Parameter(first.detach().t())
    optimizer = hvd.DistributedOptimizer(optim.SGD([first, second]), shard=True)
    (first @ second).sum().backward()
    with pytest.raises(ValueError, match="share their memory"):
        optimizer.step()


@pytest.mark.parametrize("shard", [False, True])
def test_an_elastic_state_follows_the_names_where_the_ranks_have_different_orders(shard):
    results = []
    for turn in (hvd.rank(), 0):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3))).double()
        listed = list(model.parameters())
        optimizer = optim.Adam(listed[turn:] + listed[:turn])
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=shard)
        state = hvd.elastic.TorchState(model, optimizer)
        for together in (state.sync, state.restore, state.commit):
            train(model, optimizer, range(2))
            together()
        results.append(model.state_dict())
    assert_alike(*results)


class Rebinding(Listing):
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.requires_grad:
                each.data, each.grad = each.data - 0.1 * each.grad, None


def test_an_optimizer_may_assign_to_data_and_clear_the_gradients():
    assert_as_unsharded(lambda *both: train(*both, range(2)), Rebinding, "elements")


def test_an_error_that_only_the_owner_meets_raises_on_every_rank():
    model, optimizer = start(True, optim.Adam)
    table = nn.Embedding(2, 2, sparse=True).double()
    hvd.broadcast_parameters(table.state_dict(), 0)
    optimizer.add_param_group({"params": table.parameters()})
    with pytest.raises((RuntimeError, RingreduceError), match="does not support sparse gradients") as caught:
        train(
            model,
            optimizer,
            range(1),
            lambda *_: model(torch.ones(5).double()).sum() + table(torch.tensor(0)).sum(),
        )
    assert hvd.allgather_object(caught.type).count(RuntimeError) == 1
    assert len(set(hvd.allgather_object(sum(each.sum().item() for each in model.parameters())))) == 1
    train(model, optimizer, range(1, 4))


class Interrupted(Listing):
    def step(self):
        super().step()
        raise KeyboardInterrupt


def test_weights_that_are_saved_after_ctrl_c_have_every_ranks_update():
    def loop(model, optimizer):
        with pytest.raises(KeyboardInterrupt):
            train(model, optimizer, range(1))

    assert_as_unsharded(loop, Interrupted, "parameters")


def test_a_parameter_that_outgrows_its_state_never_reaches_the_fused_kernel():
    parameter = nn.Parameter(torch.ones(3))
    optimizer = hvd.DistributedOptimizer(optim.Adam([parameter]), shard=True)
    train(None, optimizer, range(1), lambda *_: parameter.sum())
    parameter.data = torch.ones(5)
    with pytest.raises((RuntimeError, RingreduceError), match="must match the size"):
        train(None, optimizer, range(1), lambda *_: parameter.sum())
