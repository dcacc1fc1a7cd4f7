"""Whatever loop is right in one process is right on the ranks."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import ringreduce.torch as hvd
from tests.training.worlds import Ranks, batch, compare, error_of, network, sgd

pytestmark = pytest.mark.usefixtures("route")
either_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])


def training(body, make=None, steps=4, **options):
    """A loop that calls body(world, model, optimizer, step) between zero_grad() and step()."""

    def loop(world):
        model = world.model(make)
        optimizer = world.wrap(sgd(model.parameters()), **options)
        for step in range(steps):
            optimizer.zero_grad()
            body(world, model, optimizer, step)
            optimizer.step()
        return model

    return loop


def clip(model):
    clip_grad_norm_(model.parameters(), 0.05)


@either_op
@pytest.mark.parametrize("clear", ["none", "zeros", "model", "never"])
def test_several_passes_then_clipping(op, clear):
    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()))
        for step in range(4):
            if clear != "never":
                (model if clear == "model" else optimizer).zero_grad(set_to_none=clear == "none")
            for index in range(step % 3 + 1):
                world.backward(error_of(model, step, index))
            clip(model)
            optimizer.step()
        return model

    compare(loop, op)


@either_op
@pytest.mark.parametrize("passes", [1, 2, 3, 4, 6])
def test_backward_passes_per_step_with_any_number_of_passes(op, passes):
    def body(world, model, optimizer, step):
        for index in range(passes):
            world.backward(error_of(model, step, index))
        if passes >= 3:
            clip(model)

    compare(training(body, backward_passes_per_step=3), op)


@either_op
def test_no_sync_and_synchronize(op):
    def body(world, model, optimizer, step):
        with world.no_sync(optimizer):
            world.backward(error_of(model, step, 0))
        if step % 2:
            world.backward(error_of(model, step, 1))
        world.synchronize(optimizer)
        clip(model)

    compare(training(body), op)


def test_passes_inside_no_sync_stay_local():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    if hvd.rank() == 0:
        with optimizer.no_sync():
            error_of(model, 0)(0).backward()
    assert hvd.allgather_object(model[0].weight.grad is None) == [False] + [True] * (hvd.size() - 1)


def test_changing_gradients_that_are_still_local_raises():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), backward_passes_per_step=2)
    error_of(model, 0)(hvd.rank()).backward()
    if hvd.rank() == 1:
        clip(model)
    with pytest.raises(RuntimeError, match=r"rank 1 changed its gradients.*synchronize\(\)"):
        optimizer.step()


@either_op
def test_ranks_that_run_fewer_passes_or_none(op):
    def body(world, model, optimizer, step):
        for index in range(2):
            loss_of = error_of(model, step, index)
            world.backward(lambda rank: loss_of(rank) if index < (rank + step) % 3 else None)  # noqa: B023
        clip(model)

    compare(training(body), op)


@either_op
def test_parameters_that_some_ranks_use_or_none(op):
    def body(world, model, optimizer, step):
        world.backward(lambda rank: error_of(model[(rank * step) % 3], step)(rank))
        assert model[3][0].weight.grad is None

    compare(training(body, lambda: nn.ModuleList(network() for _ in range(4)), steps=5), op)


@either_op
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_shared_weights(op, reentrant):
    def body(world, model, optimizer, step):
        def forward(x):
            x = model[0](x)
            for block in model[1], model[0], model[1]:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

        world.backward(error_of(forward, step))
        clip(model)

    compare(training(body, lambda: nn.ModuleList([network(), network()])), op)


@either_op
def test_gradients_that_the_user_assigns(op):
    def body(world, model, optimizer, step):
        grads = torch.autograd.grad(world.loss(error_of(model, step)), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        if step % 2:
            world.backward(error_of(model, step, 1))

    compare(training(body), op)


@either_op
def test_a_gan_with_two_optimizers(op):
    def loop(world):
        both = generator, critic = world.model(lambda: nn.ModuleList([network(), network()]))
        for_generator, for_critic = (world.wrap(sgd(each.parameters())) for each in both)
        for step in range(3):
            for_critic.zero_grad()
            world.backward(error_of(critic, step))
            world.backward(error_of(lambda x: -critic(generator(x).detach()), step, 1))
            for_critic.step()
            for_generator.zero_grad()
            world.backward(error_of(lambda x: critic(generator(x)), step, 2))
            for_generator.step()
        return both

    compare(loop, op)


@either_op
def test_optimizers_that_share_parameters(op):
    def loop(world):
        model = world.model()
        optimizers = [world.wrap(sgd(part.parameters())) for part in (model[:3], model[2:])]
        for step in range(3):
            model.zero_grad()
            world.backward(error_of(model, step))
            for optimizer in optimizers:
                optimizer.step()
        return model

    compare(loop, op)


@either_op
def test_a_line_search_through_a_closure(op):
    def loop(world):
        model = world.model()
        optimizer = world.wrap(
            torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        )

        def closure():
            optimizer.zero_grad()
            return world.backward(error_of(model, 0))

        model.register_buffer("losses", torch.stack([optimizer.step(closure).detach() for _ in range(2)]))
        return model

    compare(loop, op, tolerance=1e-7)


def test_freezing_thawing_and_adding_parameters():
    def loop(world):
        model = world.model()
        model[0].requires_grad_(False)
        optimizer = world.wrap(sgd(model[:3].parameters()))
        for step in range(6):
            model[0].requires_grad_(step >= 2)
            model[2].requires_grad_(step != 4)
            if step == 3:
                optimizer.add_param_group({"params": model[4].parameters()})
            model.zero_grad()
            world.backward(error_of(model, step))
            clip(model[:3])
            optimizer.step()
        return model

    compare(loop)


@pytest.mark.filterwarnings("error")
def test_state_and_a_scheduler_from_before_wrapping():
    def loop(world):
        model = world.model()
        optimizer = sgd(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        error_of(model, 0)(0).backward()
        optimizer.step()
        optimizer = world.wrap(optimizer, backward_passes_per_step=2)
        for step in range(3):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            optimizer.step()
            schedule.step()
        return model

    compare(loop)


def test_channels_last():
    def make():
        return nn.Sequential(nn.Conv2d(3, 3, 3), nn.Tanh(), nn.Conv2d(3, 2, 2)).to(
            memory_format=torch.channels_last
        )

    def body(world, model, optimizer, step):
        world.backward(lambda rank: model(batch(rank, step, shape=(2, 3, 5, 5))).square().mean())

    compare(training(body, make))


def test_hooks_die_with_their_optimizer():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    error_of(model, 0)(hvd.rank()).backward()
    del optimizer
    gc.collect()
    model.zero_grad()
    if hvd.rank() == 0:
        error_of(model, 0)(0).backward()
    assert hvd.allgather_object(model[0].weight.grad is None) == [False] + [True] * (hvd.size() - 1)
