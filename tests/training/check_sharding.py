"""shard=True gives the weights of the unsharded optimizer, with a share of its state."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import ringreduce.torch as hvd
from ringreduce.errors import MismatchError, RingreduceError
from tests.training.worlds import batch, compare, error_of

pytestmark = [
    pytest.mark.usefixtures("route"),
    pytest.mark.parametrize("route", ["default", "hierarchical"], indirect=True),
]


def wide():
    return nn.Sequential(nn.Linear(5, 70), nn.Tanh(), nn.Linear(70, 130), nn.Tanh(), nn.Linear(130, 5))


def start(shard, kind=optim.AdamW, make=wide, **options):
    torch.manual_seed(0)
    model = make().double()
    return model, hvd.DistributedOptimizer(kind(model.parameters(), lr=0.01, **options), shard=shard)


def train(model, optimizer, steps, loss=None):
    for step in steps:
        optimizer.zero_grad()
        (loss(model, step) if loss else error_of(model, step)(hvd.rank())).backward()
        optimizer.step()


def assert_alike(actual, expected, tolerance=1e-12):
    groups = [each.pop("param_groups", None) for each in (actual, expected)]
    assert groups[0] == groups[1]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def state_bytes(optimizer):
    return sum(value.nbytes for values in optimizer.state.values() for value in values.values())


OPTIMIZERS = [
    *((name, {}) for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop")),
    ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"foreach": False}),
    ("AdamW", {"fused": True}),
    *([("Adafactor", {})] if hasattr(optim, "Adafactor") else []),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_weights_and_gathered_state_are_those_of_the_unsharded_optimizer(name, options):
    (model, optimizer), (plain, whole) = (
        start(each, getattr(optim, name), **options) for each in (True, False)
    )
    train(model, optimizer, range(4))
    train(plain, whole, range(4))
    assert_alike(model.state_dict(), plain.state_dict(), 0 if "foreach" in options else 1e-12)
    assert name == "Adafactor" or state_bytes(optimizer) <= 1.25 * state_bytes(whole) / hvd.size()
    optimizer.consolidate_state_dict(to=None)
    assert_alike(optimizer.state_dict(), whole.state_dict())


def test_the_state_of_a_large_model_is_spread_evenly_whatever_is_frozen():
    def make():
        frozen = nn.Linear(900, 900).requires_grad_(False)
        return nn.Sequential(nn.Linear(5, 900), frozen, nn.Linear(900, 700), nn.Linear(700, 5))

    model, optimizer = start(True, make=make)
    train(model, optimizer, range(1))
    trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert state_bytes(optimizer) <= 1.02 * 2 * trained / hvd.size()


@pytest.mark.parametrize("closure", [False, True])
def test_clipping_schedules_hooks_thawing_and_uneven_passes(closure):
    def loop(world):
        model, average = world.model(wide), nn.Linear(70, 130).double().requires_grad_(False)
        nn.init.zeros_(average.weight), nn.init.zeros_(average.bias)
        groups = [{"params": model[2].parameters()}, {"params": model[0].parameters(), "lr": 0.03}]
        optimizer = optim.SGD(groups, 0.1, momentum=0.9, weight_decay=0.1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.register_step_post_hook(lambda *_: average.weight.add_(model[2].weight.detach()))
        optimizer = world.wrap(optimizer, shard=True)
        model[4].requires_grad_(False)

        def passes(step):
            optimizer.zero_grad()
            loss = world.backward(error_of(model, step))
            world.backward(lambda rank: error_of(model, step, 1)(rank) if rank or closure else None)
            clip_grad_norm_(model.parameters(), 0.05)
            return loss

        for step in range(6):
            model[0].requires_grad_(step not in (0, 3))
            if step == 2:
                optimizer.add_param_group({"params": model[4].requires_grad_().parameters()})
                schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            if closure:
                average.bias += optimizer.step(lambda step=step: passes(step)).item()
            else:
                passes(step)
                optimizer.step()
            schedule.step()
        return nn.ModuleList([model, average])

    compare(loop)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_alike(fused):
    results = []
    for shard in (True, False):
        model, optimizer = start(shard, fused=fused)
        model.float()
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(batch(hvd.rank(), step).float()).square().mean()
            scaler.scale(loss * (torch.inf if (step, hvd.rank()) == (1, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        results.append(model.state_dict())
    assert_alike(*results, tolerance=1e-6)


class Odd(nn.Module):
    """Each of these layouts, in turn, is large enough to be cut."""

    def __init__(self, large):
        super().__init__()
        size = {
            name: 40 if name == large else 2 for name in ("last", "transposed", "gaps", "complex", "one row")
        }
        self.all = nn.ParameterList(
            [
                torch.randn(size["last"], 8, 3, 3).contiguous(memory_format=torch.channels_last),
                torch.randn(9, 8 * size["transposed"]).t(),
                torch.randn(4 * size["gaps"], 36)[:, ::2],
                torch.randn(size["complex"], 72, dtype=torch.complex64),
                torch.randn(1, 72 * size["one row"]),
                torch.randn(()),
                torch.randn(0, 3),
            ]
        )

    def double(self):
        return self


@pytest.mark.parametrize("large", ["last", "transposed", "gaps", "complex", "one row"])
def test_parameters_of_any_layout(large):
    def loss(model, step):
        return sum((each - hvd.rank() - step).abs().square().sum() for each in model.all)

    (model, optimizer), (plain, whole) = (start(each, make=lambda: Odd(large)) for each in (True, False))
    train(model, optimizer, range(3), loss)
    train(plain, whole, range(3), loss)
    assert_alike(model.state_dict(), plain.state_dict(), 1e-6)
    optimizer.consolidate_state_dict(None)
    gathered, expected = optimizer.state_dict(), whole.state_dict()
    assert gathered["state"][0]["exp_avg"].stride() == model.all[0].stride()
    assert_alike(gathered, expected, 1e-5)


@pytest.mark.parametrize(("kind", "options"), [(optim.SparseAdam, {}), (optim.SGD, {"momentum": 0.9})])
def test_sparse_gradients(kind, options):
    def loss(model, step):
        return model(torch.tensor([hvd.rank(), 299 - step, 150])).square().sum()

    results = []
    for shard in (True, False):
        model, optimizer = start(shard, kind, lambda: nn.Embedding(300, 8, sparse=True), **options)
        train(model, optimizer, range(2), loss)
        optimizer.consolidate_state_dict(None)
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, range(2, 4), loss)
        results.append(model.state_dict())
    assert_alike(*results)


def test_a_part_is_never_saved():
    model, optimizer = start(True)
    assert optimizer.state_dict()["state"] == {}
    train(model, optimizer, range(1))
    savers = (
        optimizer.state_dict,
        lambda: copy.deepcopy(optimizer),
        lambda: hvd.DistributedOptimizer(optimizer),
    )
    for save in savers if hvd.rank() == 0 else ():
        with pytest.raises(RingreduceError, match=r"rank 0 has only its share.*consolidate_state_dict"):
            save()
    optimizer.consolidate_state_dict(to=1)
    if hvd.rank() == 1:
        assert len(optimizer.state_dict()["state"]) == 6
        train(model, optimizer, range(1))
    else:
        with pytest.raises(RingreduceError, match="only its share"):
            optimizer.state_dict()
        train(model, optimizer, range(1))
    with pytest.raises(RingreduceError, match="only its share"):
        optimizer.state_dict()
    with pytest.raises(ValueError, match="to must be one of"):
        optimizer.consolidate_state_dict(to=hvd.size())


@pytest.mark.parametrize("into", ["plain", "fewer ranks", "rank 0 alone", "a pickle"])
def test_a_checkpoint_loads(into):
    def loss(model, step):  # The same on any number of ranks.
        return error_of(model, step)(0)

    model, optimizer = start(True)
    train(model, optimizer, range(2), loss)
    optimizer.consolidate_state_dict(to=None)
    pickled = pickle.dumps((model, optimizer))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(model, optimizer, range(2, 4), loss)

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = wide().double()
    resumed.load_state_dict(weights)
    loader = optim.AdamW(resumed.parameters())
    ranks = hvd.add_process_set([0, 1]) if into == "fewer ranks" else hvd.global_process_set
    if into != "plain":
        loader = hvd.DistributedOptimizer(loader, shard=True, process_set=ranks)
    if into != "rank 0 alone" or hvd.rank() == 0:
        loader.load_state_dict(state)
    if into == "rank 0 alone":
        with pytest.raises(MismatchError, match=r"(?s)different states.*rank 0 .*of 6 .*broadcast_optimizer"):
            train(resumed, loader, range(2, 3), loss)
        hvd.broadcast_optimizer_state(loader, 0)
    if into == "a pickle":
        resumed, loader = pickle.loads(pickled)
    train(resumed, loader, range(2, 4), loss)
    assert_alike(resumed.state_dict(), model.state_dict(), 1e-9)
    if into == "fewer ranks":
        hvd.remove_process_set(ranks)


def test_broadcasting_in_the_middle_of_training_keeps_the_shares():
    (model, optimizer), (plain, whole) = start(True), start(False)
    for each in (model, optimizer), (plain, whole):
        train(*each, range(1))
        each[1].param_groups[0]["lr"] = 0.02 + hvd.rank()
        hvd.broadcast_optimizer_state(each[1], 0)
        train(*each, range(1, 3))
    assert_alike(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("steps", [(2, 2, 2), (1, 4, 2), (3, 0, 1)])
def test_ranks_may_join(steps):
    (model, optimizer), (plain, whole) = start(True), start(False)
    for each in (model, optimizer), (plain, whole):
        for _ in range(2):
            train(*each, range(steps[hvd.rank() % 3]))
            hvd.join()
        train(*each, range(1))
    assert_alike(model.state_dict(), plain.state_dict())
    assert state_bytes(optimizer) <= 1.25 * state_bytes(whole) / hvd.size()


def test_an_elastic_commit_holds_the_whole_state():
    model, optimizer = start(True)
    state = hvd.elastic.TorchState(model, optimizers=[optimizer])
    train(model, optimizer, range(2))
    state.sync()
    train(model, optimizer, range(2, 4))
    state.commit()
    train(model, optimizer, range(4, 6))
    expected = copy.deepcopy(model.state_dict())
    state.restore()
    train(model, optimizer, range(4, 6))
    assert_alike(model.state_dict(), expected, 0)


def test_a_local_term_in_a_gradient_is_noticed_although_the_weights_stay_alike():
    model, optimizer = start(True)
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    error_of(model, 2)(hvd.rank()).backward()
    model[0].bias.grad += hvd.rank()
    with pytest.raises(MismatchError, match="step 3: the ranks' copies of the gradient of 1 differ"):
        optimizer.step()


class Signs(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.sign_()
        return super().step(closure)


def test_an_unknown_optimizer_is_sharded_on_the_users_word():
    (model, optimizer), (plain, whole) = (start(each, Signs, momentum=0.5) for each in ("elements", False))
    train(model, optimizer, range(3))
    train(plain, whole, range(3))
    assert_alike(model.state_dict(), plain.state_dict())


def test_what_cannot_be_sharded_is_refused():
    for kind, shard, cause in [
        (optim.LBFGS, "parameters", "depends on all parameters"),
        (Signs, True, "pass shard='parameters'"),
        (optim.SGD, "yes", "shard must be"),
    ]:
        with pytest.raises(ValueError, match=f"rank {hvd.rank()}: .*{cause}"):
            start(shard, kind)
    with pytest.raises(ValueError, match="Adasum"):
        hvd.DistributedOptimizer(optim.SGD(wide().parameters()), op=hvd.Adasum, shard=True)

    first = nn.Parameter(torch.ones(3))
    aliases = first, nn.Parameter(first.detach())
    optimizer = hvd.DistributedOptimizer(optim.SGD(aliases), shard=True)
    sum(aliases).sum().backward()
    with pytest.raises(ValueError, match="share their memory"):
        optimizer.step()
    assert first.tolist() == [1, 1, 1]

    model, optimizer = start(True, optim.SGD)
    train(model, optimizer, range(1))
    model[2].weight.data = torch.ones(131, 70)
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="changes its shape"):
        optimizer.step()
