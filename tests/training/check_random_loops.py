"""Seeded random models and loops, each against one process on the combined data."""

import contextlib
import os
import random
from functools import partial

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringreduce.torch as hvd
from tests.training.check_loops import clip
from tests.training.worlds import compare, error_of, sgd

pytestmark = pytest.mark.usefixtures("route")


def random_model(choose):
    widths = [choose.randint(1, 12) for _ in range(choose.randint(2, 5))]
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(5, width, bias=choose.random() < 0.7), nn.Tanh(), nn.Linear(width, 5))
        for width in widths
    )
    if choose.random() < 0.3:
        blocks[-1][2].bias = blocks[0][2].bias
    return blocks


def random_pass(model, seed, idle_share, varied):
    """Each rank takes its own way through the blocks, or sits this pass out."""

    def loss_of(rank):
        if random.Random(f"{seed} {rank} idle").random() < idle_share:
            return None
        choose = random.Random(f"{seed} {rank * varied}")

        def forward(x):
            x = x.requires_grad_()
            for block in choose.choices(model, k=choose.randint(1, 4)):
                reentrant = choose.choice([None, None, True, False])
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            return x

        return error_of(forward, seed)(rank)

    return loss_of


def random_loop(seed, world):
    choose = random.Random(seed)
    model = world.model(partial(random_model, choose))
    passes_per_step, cut = choose.choice([1, 1, 2, 3]), choose.randint(1, len(model))
    first = list(model[:cut].parameters())
    parts = [first, [each for each in model.parameters() if all(each is not other for other in first)]]
    optimizers = [world.wrap(sgd(part), backward_passes_per_step=passes_per_step) for part in parts if part]
    idle_share, varied, clearer = (
        choose.choice([0, 0, 0.3]),
        choose.random() < 0.6,
        choose.choice(["model", "own"]),
    )

    for _ in range(5):
        to_none = choose.random() < 0.7
        for each in [model] if clearer == "model" else optimizers:
            each.zero_grad(set_to_none=to_none)
        for block in model:
            block.requires_grad_(choose.random() < 0.85)
        stayed_local = passes_per_step > 1
        for _ in range(choose.randint(1, 4)):
            with contextlib.ExitStack() as contexts:
                if choose.random() < 0.25:
                    stayed_local = True
                    for each in optimizers:
                        contexts.enter_context(world.no_sync(each))
                world.backward(random_pass(model, choose.getrandbits(30), idle_share, varied))
        if choose.random() < 0.5:
            for each in optimizers if stayed_local else ():
                world.synchronize(each)
            clip(model)
        for each in optimizers:
            each.step()
    return model


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHECK_SEEDS", 25))))
def test_a_random_loop(seed, route):
    compare(partial(random_loop, f"{seed} {route}"), op=hvd.Sum if seed % 2 else hvd.Average)
