"""Train, validate, save a checkpoint after each epoch, and resume from it. docs/walkthrough.md explains it.

    ringrun -np 2 python examples/checkpoints.py run.pt [--shard]

Stop it at any moment and start it again, with as many ranks or with another number.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringreduce.torch as hvd

TOTAL_BATCH = 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--shard", action="store_true", help="divide the optimizer's state among the ranks")
options = parser.parse_args()


def save(checkpoint, path):
    """Whenever the job is killed, `path` is a whole checkpoint: this one or the one before."""
    unfinished = f"{path}.unfinished"
    with open(unfinished, "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(unfinished, path)


hvd.init()
if TOTAL_BATCH % hvd.size():
    parser.error(f"the number of ranks must divide {TOTAL_BATCH}")

torch.manual_seed(0)  # Every rank makes the same data.
points = torch.randn(1261, 8)
labels = (points @ torch.randn(8, 3)).argmax(1)
dataset, validation = TensorDataset(points[:960], labels[:960]), TensorDataset(points[960:], labels[960:])
sampler = DistributedSampler(dataset, hvd.size(), hvd.rank())
loader = DataLoader(dataset, TOTAL_BATCH // hvd.size(), sampler=sampler)
validation_loader = DataLoader(validation, 64, sampler=hvd.UnpaddedSampler(validation))

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(options.dropout), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=options.shard)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

# Only rank 0 looks, so the ranks cannot disagree, and the hosts need no common folder.
found = hvd.rank() == 0 and options.checkpoint.exists()
checkpoint = hvd.broadcast_object(torch.load(options.checkpoint, map_location="cpu") if found else None)
done = 0
if checkpoint:
    for name, part in parts.items():
        part.load_state_dict(checkpoint.pop(name))
    done = checkpoint["epochs"]

for epoch in range(done, options.epochs):
    sampler.set_epoch(epoch)
    torch.manual_seed(epoch * hvd.size() + hvd.rank())  # A resumed run draws the same dropout masks.
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    schedule.step()

    model.eval()
    with torch.no_grad():
        correct = torch.cat([model(x).argmax(1) == y for x, y in validation_loader])
    accuracy = hvd.average_metric(correct.float().mean(), len(correct))

    optimizer.consolidate_state_dict()  # On every rank. Without --shard it does nothing.
    if hvd.rank() == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        save({"epochs": epoch + 1, **states}, options.checkpoint)
        print(f"epoch {epoch + 1:2}  validation accuracy {accuracy:.2%}")
