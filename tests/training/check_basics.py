import copy

import pytest
import torch
from torch import nn

import ringreduce.torch as hvd
from tests.training.worlds import Ranks, batch, compare, error_of, network, sgd

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.parametrize("make_optimizer", [sgd, torch.optim.AdamW])
def test_ranks_end_on_the_weights_of_one_process_with_the_combined_batches(make_optimizer):
    torch.manual_seed(0)
    alone = network().double()
    model = Ranks().model()
    plain = make_optimizer(alone.parameters())
    optimizer = hvd.DistributedOptimizer(make_optimizer(model.parameters()), model.named_parameters())
    for step in range(8):
        inputs, targets = batch(step, 0, shape=(4 * hvd.size(), 5)), batch(step, 1, shape=(4 * hvd.size(), 5))
        for net, stepper, rows in (
            (alone, plain, slice(None)),
            (model, optimizer, slice(hvd.rank(), None, hvd.size())),
        ):
            stepper.zero_grad()
            nn.functional.mse_loss(net(inputs[rows]), targets[rows]).backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)  # Final before step().
        plain.step()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-10, atol=1e-10)


def test_buckets_are_reduced_while_backward_runs(route):
    if route == "default":
        pytest.skip("the model fits one bucket")
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    error_of(model, 0)(hvd.rank()).backward()
    optimizer.zero_grad()
    midway = []

    def look(_):
        hvd.barrier()  # It follows whatever has been submitted.
        midway.append(model[4].weight.grad.clone())

    hidden = model[:2](batch(hvd.rank()))
    hidden.register_hook(look)
    model[2:](hidden).sum().backward()
    assert torch.equal(midway[0], model[4].weight.grad)


def test_gradients_that_autograd_hands_out_as_views_of_live_tensors():
    class Offsets(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(5, 20), nn.Linear(20, 5)
            self.a, self.b = nn.Parameter(torch.randn(80)), nn.Parameter(torch.randn(80))

        def forward(self, x):
            return self.last((self.first(x) + self.a.view(4, 20) + self.b.view(4, 20)).tanh())

    def loop(world):
        model = world.model(Offsets)
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
        for step in range(4):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            optimizer.step()
        return model

    compare(loop, hvd.Sum)


def test_broadcast_parameters_takes_every_form():
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(2, 2), nn.Linear(2, 2))
        model[3].weight = model[2].weight
        model[1].num_batches_tracked += seed
        return model.to(memory_format=torch.channels_last)

    root = hvd.size() - 1
    for form in "state_dict", "named_parameters", "parameters":
        model = make(hvd.rank())
        hvd.broadcast_parameters(getattr(model, form)(), root)
        read = nn.Module.state_dict if form == "state_dict" else lambda module: list(module.parameters())
        torch.testing.assert_close(read(model), read(make(root)), rtol=0, atol=0)


def test_broadcast_parameters_names_the_tensor_that_differs():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 if hvd.rank() == 1 else 2))
    with pytest.raises(RuntimeError, match=r"(?s)disagree on '1.bias'.*rank 1 +torch.float32 \(3,\)"):
        hvd.broadcast_parameters(model.state_dict(), 0)


@pytest.mark.parametrize("steps_on_root", [0, 2])
def test_broadcast_optimizer_state_carries_everything_and_takes_no_step(steps_on_root):
    model = Ranks().model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + hvd.rank(), betas=(0.5, 0.9 - hvd.rank() / 10))
    for step in range(steps_on_root if hvd.rank() == 1 else hvd.rank()):
        error_of(model, step)(hvd.rank()).backward()
        optimizer.step()
    weights = copy.deepcopy(model.state_dict())
    roots = copy.deepcopy(hvd.broadcast_object(optimizer.state_dict(), 1))
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    torch.testing.assert_close(optimizer.state_dict()["state"], roots["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == roots["param_groups"]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtypes_differ", [False, True])
def test_broadcast_optimizer_state_over_a_state_of_the_same_build(dtypes_differ):
    def stepped(rank):
        parameter = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.Adam([parameter], torch.tensor(0.5 + rank), eps=1 + rank)
        for _ in range(1 + rank):
            parameter.grad = torch.full((3,), 1.0 + rank)
            optimizer.step()
        if dtypes_differ and rank == 0:
            optimizer.state[parameter]["exp_avg"] = torch.zeros(3, dtype=torch.float64)
        return optimizer

    hvd.broadcast_optimizer_state(optimizer := stepped(hvd.rank()), root_rank=1)
    actual, expected = optimizer.state_dict(), stepped(1).state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)


def test_bad_arguments():
    model = network()
    named = list(model.named_parameters())
    for cause, options in {
        "repeats 0.weight": {"named_parameters": named + named[:1]},
        "lacks 1 of": {"named_parameters": named[1:]},
        "pairs": {"named_parameters": model.parameters()},
        "backward_passes_per_step": {"backward_passes_per_step": 0},
        "needs op=Average": {"op": hvd.Sum, "gradient_predivide_factor": 2},
    }.items():
        with pytest.raises(ValueError, match=f"rank {hvd.rank()}: .*{cause}"):
            hvd.DistributedOptimizer(sgd(model.parameters()), **options)


def test_broadcast_optimizer_state_parts_groups_that_share_a_tensor():
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(2)]
    optimizer = torch.optim.Adam(groups, lr=(lr := torch.tensor(1.0 + hvd.rank())))
    optimizer.param_groups[1].update({"initial_lr": 9} if hvd.rank() else {"lr": torch.tensor(0.25)})
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [1, 0.25]
    assert optimizer.param_groups[0]["lr"] is lr
    assert "initial_lr" not in optimizer.param_groups[1]


def test_gradients_under_vmap_between_steps():
    alone = hvd.add_process_set([0])  # With hooks that have seen only plain passes.
    try:
        if hvd.rank() == 0:
            model = torch.nn.Linear(2, 2)
            sgd = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters(), process_set=alone)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            output = model(torch.ones(2))
            (jacobian,) = torch.vmap(lambda row: torch.autograd.grad(output, model.bias, row))(torch.eye(2))
            assert jacobian.equal(torch.eye(2))
    finally:
        hvd.remove_process_set(alone)
