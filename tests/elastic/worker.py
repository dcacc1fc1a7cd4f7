"""An elastic training script that counts every sample, and commits after every step.

    worker.py numpy|torch|sharded FOLDER

It does not end until FOLDER has a file `finish`. The first rank that sees a file `trap` there while it
writes a commit spoils half of it, says so, and waits to be killed.
"""

import hashlib
import json
import os
import random
import socket
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import ringreduce as hvd
from ringreduce.elastic.layout import Body

SAMPLES, BATCH, EPOCHS, WIDTH = 61, 3, 3, 20_000  # With 2 to 5 ranks, the last step is one rank's alone.
STEP_SECONDS = 0.01


def say(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def set_trap(folder):
    write = Body.write

    def trapped(body, target):
        try:
            (folder / "trap").unlink()
        except FileNotFoundError:
            return write(body, target)
        target[: len(target) // 2] = bytes(len(target) // 2)
        say(trapped=socket.gethostname(), rank=hvd.rank())
        time.sleep(300)

    Body.write = trapped


class NumpyModel:
    def __init__(self, **values):
        self.sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
        weights = np.random.standard_normal(WIDTH)
        self.state = hvd.elastic.ObjectState(weights=weights, sampler=self.sampler, **values)

    def batches(self):
        own = list(self.sampler)
        return [own[start : start + BATCH] for start in range(0, len(own), BATCH)]

    def step(self, batch):
        gradient = np.sin(self.state.weights * sum(batch)) + np.random.random(WIDTH) * random.random()
        self.state.weights -= 0.1 * hvd.allreduce(gradient)

    def catch_up(self, last):
        hvd.broadcast_(self.state.weights, last)

    def weights(self):
        return self.state.weights


class TorchModel:
    def __init__(self, shard=False, **values):
        import torch

        import ringreduce.torch as front

        self.torch, nn = torch, torch.nn
        torch.manual_seed(hvd.rank())
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.3), nn.Linear(64, 300))
        self.optimizer = front.DistributedOptimizer(
            torch.optim.Adam(self.net.parameters(), 0.01, foreach=False), shard=shard
        )
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.sampler = front.elastic.ElasticSampler(range(SAMPLES))
        self.state = front.elastic.TorchState(
            self.net, self.optimizer, schedule=self.schedule, sampler=self.sampler, **values
        )

    def batches(self):
        return self.torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=self.sampler)

    def step(self, batch):
        self.optimizer.zero_grad()
        (self.net(batch[:, None] / SAMPLES) - 1).square().mean().backward()
        self.optimizer.step()
        self.schedule.step()

    def catch_up(self, last):
        pass

    def weights(self):
        return self.torch.nn.utils.parameters_to_vector(self.net.parameters()).detach().numpy()


@hvd.elastic.run
def train(state, model, folder):
    say(began=state.steps, size=hvd.size())
    while state.epoch < EPOCHS:
        model.sampler.set_epoch(state.epoch)
        for index, batch in enumerate(model.batches()):
            model.step(batch)
            state.counts[state.epoch] += hvd.allreduce(np.bincount(batch, minlength=SAMPLES), op=hvd.Sum)
            state.steps += 1
            model.sampler.record_batch(index, BATCH)
            state.commit()
            say(step=state.steps, committed=not model.sampler.uneven)
            time.sleep(STEP_SECONDS)
        last = hvd.join()
        hvd.broadcast_(state.counts, last)
        model.catch_up(last)
        state.epoch += 1
        state.commit()
    while not hvd.broadcast_object((folder / "finish").exists()):
        time.sleep(0.05)
        state.commit()


def main(framework, folder):
    hvd.init()
    random.seed(hvd.rank())
    np.random.seed(hvd.rank())
    set_trap(folder)
    kind = {"numpy": NumpyModel, "torch": TorchModel, "sharded": partial(TorchModel, True)}[framework]
    model = kind(epoch=0, steps=0, counts=np.zeros((EPOCHS, SAMPLES), np.int64))
    train(model.state, model, folder)
    digests = hvd.allgather_object(hashlib.sha256(model.weights()).hexdigest())
    say(digests=digests, counts=model.state.counts.tolist(), steps=model.state.steps)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
