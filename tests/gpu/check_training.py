"""Training beside DDP, inside ranks. With CHECK_DEVICE=cpu the models are toys, and DDP uses gloo."""

import os

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ringreduce.torch as hvd
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.training import Trainer, job
from tests.behaviour.libraries import DELAY_CYCLES
from tests.behaviour.routes import DEVICE

STEPS = 4  # The first plans the buckets, and the third compares the replicas.


@pytest.fixture(scope="session")
def device():
    """Training under autocast magnifies any difference, so each computation has to repeat exactly."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    with job(DEVICE) as device, sdpa_kernel(SDPBackend.MATH):
        yield device


def change(trainer, steps=STEPS):
    """What training adds to the weights."""
    before = trainer.weights()
    for _ in range(steps):
        trainer.step()
    after = trainer.weights()
    assert torch.equal(hvd.broadcast(after, 0), after), "the ranks have drifted apart"
    return after - before


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("model", MODELS)
def test_the_weights_are_ddps(device, model):
    ddp = change(Trainer(model, "DDP", device))
    assert distance(change(Trainer(model, "ringreduce", device)), ddp) < 1e-3


@pytest.mark.parametrize("model", MODELS)
def test_a_sharded_optimizer_gives_ddps_weights(device, model):
    ddp = change(Trainer(model, "DDP", device))
    assert distance(change(Trainer(model, "ringreduce", device, shard=True)), ddp) < 1e-3


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_16_bit_compression_only_rounds(device, name):
    exact = change(Trainer("ResNet-50", "ringreduce", device), 1)
    compressed = Trainer("ResNet-50", "ringreduce", device, compression=getattr(hvd.Compression, name))
    assert distance(change(compressed, 1), exact) < 2**-7


def test_powersgd_is_exact_for_gradients_of_low_rank(device):
    torch.manual_seed(0)
    layer, batches = nn.Linear(96, 128, device=device), torch.randn(STEPS, hvd.size(), 96).to(device)
    compression = hvd.Compression.powersgd(rank=2 * hvd.size(), start_step=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 0.01), compression=compression)
    for samples in batches:  # One for each rank.
        (expected,) = torch.autograd.grad(layer(samples).square().mean(), layer.weight)
        optimizer.zero_grad()
        layer(samples[hvd.rank()]).square().mean().backward()
        assert distance(layer.weight.grad, expected) < 1e-2
        optimizer.step()


def test_powersgd_trains_under_autocast(device):
    trainer = Trainer(
        "ResNet-50", "ringreduce", device, compression=hvd.Compression.powersgd(1, start_step=0)
    )
    compressed, exact = change(trainer, 1), change(Trainer("ResNet-50", "ringreduce", device), 1)
    assert 0.01 < distance(compressed, exact) < 1  # It is a projection of the gradient.


class Mixed(nn.Module):
    """CPU and device parameters, in four dtypes."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Linear(33, 33).to(place, dtype)
            for place in ("cpu", device)
            for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float16)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x.to(layer.weight)
            x = x + layer(x).tanh()
        return x.float().square().mean()


def test_devices_and_dtypes_in_one_model(device):
    ours, reference = Mixed(device), Mixed(device)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(ours.parameters(), 0.01), ours.named_parameters())
    for _ in range(STEPS):
        reference.load_state_dict(ours.state_dict())
        batches = torch.randn(hvd.size(), 5, 33)
        each_ranks = [
            torch.autograd.grad(reference(batch), list(reference.parameters())) for batch in batches
        ]
        optimizer.zero_grad()
        ours(batches[hvd.rank()]).backward()
        for parameter, *terms in zip(ours.parameters(), *each_ranks, strict=True):
            torch.testing.assert_close(
                parameter.grad, torch.stack(terms).double().mean(0).to(parameter.dtype)
            )
        optimizer.step()


@pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has no stream to run ahead of")
def test_a_step_does_not_wait_for_the_gpu(device):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device=device) for _ in range(3)))  # A bucket each.
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))
    batch, delay_ended = torch.ones(4, 2048, device=device), torch.cuda.Event()
    for step in range(STEPS + 1):
        if step == STEPS:
            torch.cuda._sleep(10 * DELAY_CYCLES)
            delay_ended.record()
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    assert not delay_ended.query()
    torch.cuda.synchronize()
