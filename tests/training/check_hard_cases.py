"""Loops that use more of PyTorch: mixed precision, sparse gradients, copies, failures and join()."""

import contextlib
import copy
import gc
import pickle
import time

import pytest
import torch
from torch import nn

import ringreduce.torch as hvd
from tests.training.check_loops import clip, either_op, training
from tests.training.worlds import Ranks, batch, compare, error_of, network, sgd

pytestmark = pytest.mark.usefixtures("route")


def overflowing(model, step):
    return lambda rank: error_of(model, step)(rank) * (float("inf") if (rank, step) == (1, 1) else 1)


def test_grad_scaler_with_an_overflow_on_one_rank():
    def loop(world):
        model = world.model()
        optimizer, scaler = world.wrap(sgd(model.parameters())), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(world.loss(overflowing(model, step))).backward()
            scaler.unscale_(optimizer)
            clip(model)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return model

    compare(loop)


@pytest.mark.parametrize("fused", [False, True])
def test_unscaling_gradients_that_are_still_local_raises(fused):
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), fused=fused), backward_passes_per_step=2
    )
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(error_of(model, 0)(hvd.rank())).backward()
    with pytest.raises(RuntimeError, match=r"synchronize\(\)"):
        scaler.step(optimizer)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
def test_a_step_skipped_on_one_rank_raises(passes, cleared_by):
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), backward_passes_per_step=passes)
    with pytest.raises(RuntimeError, match="some ranks skipped"):
        for step in range(2):
            (optimizer if cleared_by == "optimizer" else model).zero_grad()
            error_of(model, step)(hvd.rank()).backward()
            if (hvd.rank(), step) != (1, 0):
                optimizer.step()


def test_horovods_idiom_reduces_once():
    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            world.synchronize(optimizer)
            clip(model)
            with optimizer.skip_synchronize() if world.distributed else contextlib.nullcontext():
                optimizer.step()
        return model

    compare(loop, hvd.Sum)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"compression": hvd.Compression.fp16}, 1e-3),
        ({"compression": hvd.Compression.bf16}, 1e-2),
        ({"gradient_predivide_factor": 8}, 1e-10),
        ({"groups": 2, "sparse_as_dense": True}, 1e-10),
    ],
)
def test_options(options, tolerance):
    def body(world, model, optimizer, step):
        world.backward(error_of(model, step))

    compare(training(body, **options), tolerance=tolerance)


def test_fp16_compression_of_large_gradients():
    def body(world, model, optimizer, step):
        world.backward(lambda rank: error_of(model, step)(rank) * (1e9 if rank == step else 1))
        clip(model)

    compare(training(body, compression=hvd.Compression.fp16), tolerance=1e-3)
    large = torch.tensor([1e6, 1.0])
    assert hvd.allreduce(large, compression=hvd.Compression.fp16).tolist() == [1e6, 1]
    own = hvd.reducescatter(large.repeat(hvd.size())[: hvd.size()], compression=hvd.Compression.fp16)
    assert own.tolist() == [large[hvd.rank() % 2]]


def test_a_users_own_compressor():
    class Halving:
        compress = staticmethod(lambda tensor: (tensor.flatten() / 2, tensor.shape))
        decompress = staticmethod(lambda tensor, shape: tensor.view(shape) * 2)

    compare(
        training(lambda world, model, _, step: world.backward(error_of(model, step)), compression=Halving)
    )


@either_op
@pytest.mark.parametrize("also_dense", [False, True])
def test_sparse_gradients(op, also_dense):
    def loop(world):
        model = table, head = world.model(
            lambda: nn.ModuleList([nn.Embedding(30, 5, sparse=True), network()])
        )
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), lr=0.1))

        def loss_of(rank):
            rows = table(torch.tensor([rank, 2 * step, rank, 29])) if rank != step else batch(rank)
            return head(rows).square().mean() + (table.weight.sum() if also_dense and rank == step - 1 else 0)

        for step in range(5):  # noqa: B007
            optimizer.zero_grad()
            world.backward(loss_of)
            world.backward(loss_of)
            assert also_dense or table.weight.grad.is_sparse
            optimizer.step()
        return model

    compare(loop, op)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_double_backward():
    def body(world, model, optimizer, step):
        def with_penalty(rank):
            x = batch(rank, step).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return error_of(model, step)(rank) + slope.square().mean()

        world.backward(with_penalty)
        if step % 2:
            world.backward(error_of(model, step, 1), create_graph=True)

    compare(training(body))


def test_a_users_own_gradient_hooks():
    def mask(parameter):
        parameter.grad.view(-1)[::2] = 0

    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()))
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: grad * 3)
            parameter.register_post_accumulate_grad_hook(mask)
        for step in range(3):
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            optimizer.step()
        return model

    compare(loop)


def test_torch_compile(route):
    if route != "shared_memory":
        pytest.skip("compiling once is enough")

    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()))
        forward, step_of = (torch.compile(each, backend="aot_eager") for each in (model, optimizer.step))
        for step in range(4):
            optimizer.zero_grad()
            world.backward(error_of(forward, step))
            step_of()
        return model

    compare(loop)


class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.9
        return super().step(closure)


def test_an_optimizer_that_calls_its_base_class():
    def loop(world):
        model = world.model()
        optimizer = world.wrap(Decaying(model.parameters(), lr=0.1))
        losses = [optimizer.step(lambda: world.backward(error_of(model, 0))).detach() for _ in range(3)]
        model.register_buffer("losses", torch.stack(losses))
        return model

    compare(loop, hvd.Sum)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_the_optimizer_is_distributed_too(duplicate):
    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()))
        snapshots = []
        for step in range(4):
            if hvd.rank() == 0:
                snapshots.append(duplicate((model, optimizer)))
            if step == 2:
                model, optimizer = duplicate((model, optimizer))
            world.backward(error_of(model, step))
            clip(model)
            optimizer.step()
            optimizer.zero_grad()
        return model

    compare(loop, hvd.Sum)


def test_state_loaded_after_wrapping():
    def loop(world):
        model = world.model()
        optimizer = world.wrap(torch.optim.Adam(model.parameters()))
        saved = []
        for step in range(5):
            saved.append(copy.deepcopy(optimizer.state_dict()))
            if step == 3:
                optimizer.load_state_dict(saved[1])
            optimizer.zero_grad()
            world.backward(error_of(model, step))
            optimizer.step()
        return model

    compare(loop)


def failing(model, step, on_ranks):
    def loss_of(rank):
        hidden = model[:2](batch(rank, step))
        if rank in on_ranks:
            hidden.register_hook(lambda _: 1 / 0)
        return model[2:](hidden).square().mean()

    return loss_of


@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("patience", [0, 3])
def test_a_backward_that_raises_everywhere(cleared_by, to_none, patience, monkeypatch):
    monkeypatch.setattr("ringreduce.torch.hooks._PATIENCE_AFTER_FAILURE", patience)

    def body(world, model, optimizer, step):
        if step % 2:
            world.backward(error_of(model, step, 1))
            time.sleep(0.02 * (hvd.rank() == 2))
            with pytest.raises(ZeroDivisionError):
                world.backward(failing(model, step, range(hvd.size())))
            (optimizer if cleared_by == "optimizer" else model).zero_grad(set_to_none=to_none)
        world.backward(error_of(model, step))

    compare(training(body))


def test_a_backward_that_raises_on_one_rank_leaves_the_replicas_alike():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    for step in range(3):
        optimizer.zero_grad()
        try:
            failing(model, step, [1] if step == 1 else [])(hvd.rank()).backward()
        except ZeroDivisionError:
            optimizer.zero_grad()
        optimizer.step()
    weights = [each.tolist() for each in model.parameters()]
    assert hvd.allgather_object(weights) == [weights] * hvd.size()


@either_op
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("declared", [False, True])
def test_unequal_numbers_of_batches_under_join(op, passes, declared):
    def loop(world):
        model = world.model()
        optimizer = world.wrap(sgd(model.parameters()), backward_passes_per_step=passes if declared else 1)
        for epoch in range(2):
            batches = [(3, 6, 0)[(rank + epoch) % 3] for rank in range(hvd.size())]
            for index in range(batches[hvd.rank()] if world.distributed else max(batches)):
                world.backward(lambda r: error_of(model, epoch, index)(r) if index < batches[r] else None)  # noqa: B023
                if (index + 1) % passes == 0:
                    clip(model)
                    optimizer.step()
                    optimizer.zero_grad()
            if world.distributed:
                assert batches[hvd.join()] == 6
        return model

    compare(loop, op)


def test_the_garbage_collector_may_run_during_join():
    class Collecting(torch.optim.SGD):
        def state_dict(self):
            gc.collect(0)
            return super().state_dict()

    gc.disable()
    try:
        models = [Ranks().model() for _ in range(2)]
        kept, dropped = (hvd.DistributedOptimizer(Collecting(each.parameters(), 0.1)) for each in models)
        dropped.cycle = dropped
        del dropped
        kept.param_groups[0]["lr"] = 1 + hvd.rank()
        last = hvd.join()
    finally:
        gc.enable()
    assert kept.param_groups[0]["lr"] == 1 + last


def test_an_optimizer_on_a_process_set():
    pair = hvd.add_process_set([0, 2])
    model, alone = Ranks().model(), Ranks().model()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), process_set=pair)
    plain, sources = sgd(alone.parameters()), pair.ranks if pair.included() else [hvd.rank()]
    for step in range(3):
        error_of(model, step)(hvd.rank()).backward()
        (sum(map(error_of(alone, step), sources)) / len(sources)).backward()
        for each in optimizer, plain:
            each.step()
            each.zero_grad()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert hvd.remove_process_set(pair)


def test_adasum_combines_each_ranks_update():
    model = Ranks().model()
    alone = copy.deepcopy(model)
    before = [each.detach().clone() for each in model.parameters()]
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), op=hvd.Adasum)
    for net, stepper in (model, optimizer), (alone, torch.optim.Adam(alone.parameters())):
        error_of(net, 0)(hvd.rank()).backward()
        stepper.step()
    for ours, own, start in zip(model.parameters(), alone.parameters(), before, strict=True):
        torch.testing.assert_close(ours, start + hvd.allreduce(own.detach() - start, op=hvd.Adasum))


def train_three_steps(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        error_of(model, step)(hvd.rank()).backward()
        optimizer.step()


def test_a_forgotten_broadcast_is_noticed():
    model = Ranks().model()
    if hvd.rank() == 1:
        nn.init.normal_(model[2].weight)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    expected = r"(?s)parameter '2.weight' differ.*rank 1 .*broadcast_parameters.*RINGREDUCE_CHECK_REPLICAS=0"
    with pytest.raises(RuntimeError, match=expected):
        train_three_steps(model, optimizer)


def test_a_learning_rate_that_differs_is_noticed():
    model = Ranks().model()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1 if hvd.rank() else 0.01))
    with pytest.raises(
        RuntimeError, match=r"(?s)'lr' of parameter group 0 differ.\n  rank 0 +0.01\n.*scheduler"
    ):
        train_three_steps(model, optimizer)


def test_rounding_and_buffers_are_no_difference():
    model = Ranks().model()
    model.register_buffer("own", torch.tensor(hvd.rank()))
    model[0].weight.data *= 1 + 1e-6 * hvd.rank()
    train_three_steps(model, hvd.DistributedOptimizer(sgd(model.parameters())))
    assert len(set(hvd.allgather_object(model[0].weight.sum().item()))) == hvd.size()
