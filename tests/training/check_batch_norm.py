import pytest
import torch
from torch import nn

import ringreduce.torch as hvd
from tests.training.worlds import Ranks, batch, sgd

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.parametrize("sizes", [(4, 4, 4), (1, 5, 2), (0, 1, 3)])
@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}])
def test_training_equals_batch_norm_on_the_combined_batch(sizes, options):
    def make():
        layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4)
        return nn.Sequential(*layers, nn.Sequential(nn.BatchNorm1d(4, **options), nn.Linear(4, 1)))

    alone, model = Ranks().model(make), Ranks().model(make)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Sum)
    model, plain = hvd.SyncBatchNorm.convert_sync_batchnorm(model), sgd(alone.parameters())
    for step in range(3):
        images = batch(step, shape=(sum(sizes), 2, 3, 3)) + 10
        for net, stepper, x in (alone, plain, images), (model, optimizer, images.split(sizes)[hvd.rank()]):
            stepper.zero_grad()
            net(x).sin().sum().backward()
            stepper.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    torch.testing.assert_close(model.eval()(images), alone.eval()(images))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_input_with_a_large_mean(dtype):
    everything = (batch(0, shape=(8 * hvd.size(), 3)) + (1000 if dtype == torch.float32 else 10)).to(dtype)
    result = hvd.SyncBatchNorm(3)(everything.chunk(hvd.size())[hvd.rank()])
    expected = nn.BatchNorm1d(3).double()(everything.double()).chunk(hvd.size())[hvd.rank()]
    torch.testing.assert_close(result, expected.to(dtype), atol=1e-3, rtol=1e-2)


def test_beside_a_joined_rank():
    everything = batch(0, shape=(hvd.size(), 4, 3))
    if hvd.rank():
        result = hvd.SyncBatchNorm(3).double()(everything[hvd.rank()])
        expected = nn.BatchNorm1d(3).double()(everything[1:].flatten(0, 1))
        torch.testing.assert_close(result, expected.split(4)[hvd.rank() - 1])
    hvd.join()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_second_derivatives(memory_format):
    everything, results = batch(0, shape=(2 * hvd.size(), 3, 2, 2)), []
    own = slice(2 * hvd.rank(), 2 * hvd.rank() + 2)
    for norm, rows, wanted in (hvd.SyncBatchNorm, own, ...), (nn.BatchNorm2d, ..., own):
        x = everything[rows].contiguous(memory_format=memory_format).requires_grad_()
        (first,) = torch.autograd.grad(norm(3).double()(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x)[0][wanted])
    torch.testing.assert_close(*results)
