"""PowerSGD is lossy, so these check what must hold exactly: the ranks agree, and nothing is lost for good."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ringreduce.torch as hvd
from tests.training.check_loops import either_op
from tests.training.worlds import batch, compare, sgd

SHAPES = (12, 40), (40, 12), (8, 4, 3, 3), (7,), (2, 3)
RANK_2 = hvd.Compression.powersgd(rank=2, start_step=0)


@pytest.fixture(autouse=True)
def one_route(route):
    if route != "default":
        pytest.skip("PowerSGD only makes allreduces, which are checked on every route")


class Probe:
    """Parameters that start at zero and subtract each gradient, which the check dictates."""

    def __init__(self, dtype=torch.float64, compression=RANK_2, fused=None, **options):
        self.weights = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in SHAPES]
        self.weights[2].data = self.weights[2].data.to(memory_format=torch.channels_last)
        plain = torch.optim.SGD(self.weights, lr=1, fused=fused)
        self.optimizer = hvd.DistributedOptimizer(plain, compression=compression, **options)

    def loss(self, seed, used=slice(None)):
        pairs = list(zip(self.weights, gradients(hvd.rank(), seed), strict=True))[used]
        return sum((weight * grad.to(weight.dtype)).sum() for weight, grad in pairs)

    def step(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def assert_delivers(self, contributions, divisor, tolerance=1e-5):
        """Once gradients of zero have drained the errors. `contributions` has (rank, seed)."""
        for _ in range(12):
            self.step(0 * self.loss(0))
        terms = zip(*(gradients(*each) for each in contributions), strict=True)
        for weight, each in zip(self.weights, terms, strict=True):
            torch.testing.assert_close(-weight.double(), sum(each) / divisor, rtol=0, atol=tolerance)
        assert_alike(self.weights)


def gradients(rank, seed):
    return [batch(rank, seed, index, shape=shape) for index, shape in enumerate(SHAPES)]


def by_everyone(seeds):
    return [(rank, seed) for rank in range(hvd.size()) for seed in seeds]


def divisor(op):
    return hvd.size() if op == hvd.Average else 1


def assert_alike(tensors, **where):
    bits = [each.detach().double().numpy().tobytes() for each in tensors]
    assert all(each == bits for each in hvd.allgather_object(bits, **where))


def matrix_ranks(probe):
    return [int(torch.linalg.matrix_rank(each.grad.flatten(1))) for each in probe.weights[:3]]


def test_matrices_are_compressed_after_the_warm_up_and_the_rest_never():
    probe = Probe(compression=hvd.Compression.powersgd(rank=2, start_step=2))
    state = torch.get_rng_state()
    for step in range(4):
        probe.optimizer.zero_grad()
        probe.loss(step).backward()
        assert matrix_ranks(probe) == ([12, 12, 8] if step < 2 else [2, 2, 2])
        for index in 3, 4:
            exact = sum(gradients(rank, step)[index] for rank in range(hvd.size())) / hvd.size()
            torch.testing.assert_close(probe.weights[index].grad, exact)
        probe.optimizer.step()
    assert torch.equal(state, torch.get_rng_state())


def test_gradients_of_low_rank_train_as_one_process():
    def loop(world):
        model = world.model(lambda: nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 30)))
        compression = hvd.Compression.powersgd(rank=hvd.size() + 1, start_step=0)
        optimizer = world.wrap(sgd(model.parameters()), compression=compression)
        for step in range(4):
            optimizer.zero_grad()
            world.backward(lambda rank: model(batch(rank, step, shape=(1, 30))).square().mean())  # noqa: B023
            optimizer.step()
        return model

    compare(loop, tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.1)])
def test_narrower_parameters(dtype, tolerance):
    probe = Probe(dtype, hvd.Compression.powersgd(rank=1 if dtype.itemsize == 2 else 2, start_step=0))
    probe.step(probe.loss(0))
    assert torch.linalg.matrix_rank(probe.weights[0].double(), rtol=0.02) <= 2
    probe.assert_delivers(by_everyone([0]), hvd.size(), tolerance)


@either_op
@pytest.mark.parametrize("declared", [1, 2])
def test_each_pass_counts_once_whichever_ranks_run_it(op, declared):
    probe = Probe(op=op, backward_passes_per_step=declared)
    for step in range(2):
        probe.loss(step).backward()
        if hvd.rank() > 0:
            probe.loss(10 + step, slice(1)).backward()  # Parameters that no rank uses.
            probe.loss(10 + step, slice(1, None)).backward()
        probe.optimizer.step()
        probe.optimizer.zero_grad()
    probe.optimizer.set_backward_passes_per_step(1)
    extra = [each for each in by_everyone([10, 11]) if each[0] > 0]
    probe.assert_delivers(by_everyone([0, 1]) + extra, divisor(op))


def test_a_parameter_that_only_some_ranks_use():
    probe = Probe()
    probe.step(probe.loss(0))
    probe.step(probe.loss(1) if hvd.rank() else 0 * probe.loss(1, slice(1)))
    probe.assert_delivers(by_everyone([0]) + by_everyone([1])[1:], hvd.size())


@either_op
def test_ranks_that_join_during_the_warm_up_and_after_it(op):
    probe = Probe(op=op, compression=hvd.Compression.powersgd(rank=2, start_step=2))
    for step in range(2 * hvd.rank() + 1):
        probe.step(probe.loss(step))
    hvd.join()
    made = [(rank, step) for rank in range(hvd.size()) for step in range(2 * rank + 1)]
    probe.assert_delivers(made, divisor(op))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflowing", [0, 3], ids=["matrix", "vector"])
def test_a_step_that_overflows_leaves_no_trace(fused, overflowing):
    probe, scaler = Probe(torch.float32, fused=fused), torch.amp.GradScaler("cpu")
    if fused:  # It wants one layout.
        probe.weights[2].data = probe.weights[2].data.contiguous()
    for step in range(26):
        loss = probe.loss(step) * (step < 2)
        if (hvd.rank(), step) == (1, 0):
            loss = loss + probe.weights[overflowing].sum() * 1e38
        scaler.scale(loss).backward()
        scaler.step(probe.optimizer)
        scaler.update()
        probe.optimizer.zero_grad()
    assert scaler.get_scale() == 2**15
    probe.assert_delivers(by_everyone([1]), hvd.size(), 5e-3)


@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
def test_gradients_that_are_thrown_away_never_reach_a_step(cleared_by):
    """As those of a GAN's discriminator are, after the generator's pass."""
    probe = Probe()
    for step in range(3):
        probe.loss(10 + step).backward()
        (probe.optimizer if cleared_by == "optimizer" else nn.ParameterList(probe.weights)).zero_grad()
        probe.step(probe.loss(step))
    probe.assert_delivers(by_everyone(range(3)), hvd.size())


def test_gradients_that_are_replaced_after_backward():
    probe = Probe()
    probe.loss(0).backward()
    for weight in probe.weights:
        weight.grad = weight.grad.clone()
    probe.optimizer.step()
    probe.optimizer.zero_grad()
    probe.assert_delivers(by_everyone([0]), hvd.size())


def test_two_optimizers_share_a_compressor_and_a_pass():
    first, second = Probe(), Probe()
    for step in range(2):
        first.step(first.loss(step) + second.loss(10 + step))
        second.optimizer.step()
        second.optimizer.zero_grad()
    first.assert_delivers(by_everyone([0, 1]), hvd.size())
    second.assert_delivers(by_everyone([10, 11]), hvd.size())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_compresses_too_and_starts_without_errors(duplicate):
    probe = Probe()
    probe.step(probe.loss(0))
    other = duplicate(probe)
    for weight in other.weights:
        weight.data.zero_()
    other.loss(1).backward()
    assert matrix_ranks(other) == [2, 2, 2]
    other.step(0 * other.loss(1))
    other.assert_delivers(by_everyone([1]), hvd.size())
    probe.assert_delivers(by_everyone([0]), hvd.size())


def test_on_a_process_set():
    pair = hvd.add_process_set([0, 2])
    probe = Probe(process_set=pair)
    probe.loss(0).backward()
    assert matrix_ranks(probe) == ([2, 2, 2] if pair.included() else [12, 12, 8])
    if pair.included():
        assert_alike([each.grad for each in probe.weights], process_set=pair)
    hvd.remove_process_set(pair)


def test_what_has_no_meaning_is_refused():
    for op in hvd.Adasum, hvd.Max:
        with pytest.raises(ValueError, match=r"rank \d: PowerSGD .* with op=Average or op=Sum"):
            Probe(op=op)
    with pytest.raises(TypeError, match=r"Compression\.powersgd\(\)"):
        Probe(compression=hvd.Compression.powersgd)
    with pytest.raises(ValueError, match="rank must be a whole number, 1 or more, not 0"):
        hvd.Compression.powersgd(rank=0)
