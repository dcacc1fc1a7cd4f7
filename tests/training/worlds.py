"""Runs one training loop twice, on the ranks and in one process on all their data, and compares."""

import contextlib

import torch
from torch import nn

import ringreduce.torch as hvd


class Ranks:
    """A loss is given as a function of the rank. It returns None for a rank that runs no pass."""

    distributed = True

    def __init__(self, op=hvd.Average):
        self.op = op

    def model(self, make=None):
        torch.manual_seed(hvd.rank())
        model = (make or network)().double()
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model

    def wrap(self, optimizer, **options):
        return hvd.DistributedOptimizer(optimizer, op=self.op, **options)

    def loss(self, loss_of):
        return loss_of(hvd.rank())

    def backward(self, loss_of, **options):
        loss = self.loss(loss_of)
        if loss is not None:
            loss.backward(**options)
        return loss

    def no_sync(self, optimizer):
        return optimizer.no_sync()

    def synchronize(self, optimizer):
        optimizer.synchronize()


class OneProcess(Ranks):
    distributed = False

    def model(self, make=None):
        torch.manual_seed(0)
        return (make or network)().double()

    def wrap(self, optimizer, **options):
        return optimizer

    def loss(self, loss_of):
        losses = [loss for rank in range(hvd.size()) if (loss := loss_of(rank)) is not None]
        return sum(losses) / (hvd.size() if self.op == hvd.Average else 1) if losses else None

    def no_sync(self, optimizer):
        return contextlib.nullcontext()

    def synchronize(self, optimizer):
        pass


def network():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 5))


def sgd(parameters):
    """Momentum and decay tell a gradient of zeros from none, and unlike Adam it feels their scale."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


def batch(*seed, shape=(4, 5)):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(hash(seed) % 2**31)
    )


def error_of(model, *seed):
    return lambda rank: (model(batch(rank, *seed)) - batch(rank, -7, *seed)).square().mean()


def compare(loop, op=hvd.Average, tolerance=1e-10):
    """`loop(world)` returns a module."""
    actual, expected = loop(Ranks(op)).state_dict(), loop(OneProcess(op)).state_dict()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    bits = [tensor.numpy().tobytes() for tensor in actual.values()]
    assert hvd.allgather_object(bits) == [bits] * hvd.size()
