"""Loops that manage gradients, optimizers or backward passes by hand."""

import copy

import pytest
import torch
from torch import nn

import ringreduce.torch as hvd
from tests.training.check_loops import clip, either_op, training
from tests.training.worlds import Ranks, batch, compare, error_of, network, sgd

pytestmark = pytest.mark.usefixtures("route")


def two_networks():
    return nn.ModuleList([network(), network()])


def rotated(items):
    items = list(items)
    return items[hvd.rank() :] + items[: hvd.rank()]


def test_parameters_in_another_order_on_each_rank_match_by_name():
    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(rotated(model.parameters())), named_parameters=model.named_parameters())
        for step in range(4):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            optimizer.step()
            if world.distributed:
                hvd.broadcast_parameters(rotated(model.named_parameters()), 1)
                hvd.broadcast_optimizer_state(optimizer, 1)
        return model

    compare(loop)


def test_without_names_another_order_raises():
    pair = hvd.add_process_set([0, 1])
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(rotated(model.parameters())), process_set=pair)
    if pair.included():
        with pytest.raises(RuntimeError, match=r"differ in name, shape or order.*pass named_parameters"):
            optimizer.step()
    hvd.remove_process_set(pair)


def test_clipping_between_local_passes_raises():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), backward_passes_per_step=2)
    error_of(model, 0)(hvd.rank()).backward()
    clip(model)
    with pytest.raises(RuntimeError, match=r"call optimizer.synchronize\(\)"):
        error_of(model, 1)(hvd.rank()).backward()
    optimizer.zero_grad()


@pytest.mark.parametrize("second", ["deleted", "idle"])
def test_a_second_optimizer_that_is_not_in_use(second):
    def loop(world):
        model = world.model()
        optimizer, other = world.wrap(sgd(model.parameters())), sgd(model.parameters())
        if world.distributed:
            op = hvd.Sum if second == "deleted" else hvd.Average
            hvd.DistributedOptimizer(other, op=op, backward_passes_per_step=4)
        if second == "deleted":
            del other
        for step in range(3):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            clip(model[:2])
            optimizer.step()
        return model

    compare(loop)


def test_one_gradient_cannot_have_two_ops():
    model = Ranks().model()
    optimizers = [hvd.DistributedOptimizer(sgd(model.parameters()), op=op) for op in (hvd.Average, hvd.Sum)]
    error_of(model, 0)(hvd.rank()).backward()
    with pytest.raises(ValueError, match="op=Average and Sum"):
        optimizers[0].step()


@either_op
def test_gradients_in_one_flat_buffer(op):
    def loop(world):
        model = world.model(two_networks)
        optimizer = world.wrap(sgd(model.parameters()))
        sizes = [each.numel() for each in model.parameters()]
        flat = torch.zeros(sum(sizes), dtype=torch.float64)
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        for step in range(4):
            flat.zero_()
            world.backward(error_of(model[step % 2], step))
            optimizer.step()
        return model

    compare(loop, op)


@either_op
def test_a_gradient_assigned_on_a_rank_whose_pass_does_not_use_it(op):
    def body(world, model, optimizer, step):
        own = world.loss(lambda rank: model[1][0].bias.sum() * (rank + 1))
        (model[1][0].bias.grad,) = torch.autograd.grad(own, model[1][0].bias)
        model[1][0].bias.grad = model[1][0].bias.grad.clone()
        world.backward(lambda rank: error_of(model[rank % 2], step)(rank))

    compare(training(body, two_networks), op)


@either_op
def test_master_weights_whose_gradients_are_copied_through_data(op):
    def loop(world):
        master = world.model()
        optimizer = world.wrap(sgd(master.parameters()))
        for parameter in master.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for step in range(4):
            working = copy.deepcopy(master)
            working.zero_grad()
            world.backward(error_of(working, step))
            for parameter, source in zip(master.parameters(), working.parameters(), strict=True):
                parameter.grad.data.copy_(source.grad)
            optimizer.step()
        return master

    compare(loop, op)


def test_backward_inside_a_hook():
    def body(world, model, optimizer, step):
        def loss_of(rank):
            cached = model(batch(rank, step)).detach().requires_grad_()

            @cached.register_hook
            @torch.enable_grad()
            def go_on(grad):
                model(batch(rank, step)).backward(grad)

            return cached.square().mean()

        world.backward(loss_of)
        clip(model)

    compare(training(body))


def test_stepping_each_parameter_during_backward():
    def loop(world):
        model = world.model()
        optimizers = {each: world.wrap(sgd([each])) for each in model.parameters()}

        def step_now(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step_now)
        for step in range(4):
            world.backward(error_of(model, step))
        optimizers.clear()
        return model

    compare(loop)


def test_a_rank_without_data_while_the_others_probe_and_start_again():
    def body(world, model, optimizer, step):
        for attempt in range(2):
            optimizer.zero_grad()
            world.backward(lambda rank: error_of(model, step, attempt)(rank) if rank != step else None)  # noqa: B023

    compare(training(body))


def test_a_closure_on_a_rank_without_data():
    def loop(world):
        model = world.model()
        optimizer = world.wrap(
            torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        )

        def closure():
            optimizer.zero_grad()
            return world.backward(lambda rank: error_of(model, 0)(rank) if rank else None)

        optimizer.step(closure)
        return model

    compare(loop, tolerance=1e-7)


def test_join_covers_process_sets():
    pair = hvd.add_process_set([0, 2])
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), process_set=pair)
    for step in range(1 + hvd.rank()):
        optimizer.zero_grad()
        error_of(model, step)(hvd.rank()).backward()
        optimizer.step()
    hvd.join()
    weights = hvd.allgather_object(model[0].weight.tolist())
    assert weights[0] == weights[2] != weights[1]
    hvd.remove_process_set(pair)


def test_autograd_notices_a_collective_in_place():
    factor = torch.ones(1)
    loss = torch.ones(1, requires_grad=True) * factor
    hvd.allreduce_(factor, op=hvd.Sum)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
