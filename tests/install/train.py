"""Trains on the ranks, compares with one process on all their data, and says what it ran on."""

import json
import os
import sys
from pathlib import Path

import torch

import ringreduce
import ringreduce.torch as hvd


def train(seed, rows, distributed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for _ in range(20):
        optimizer.zero_grad()
        (model(rows).squeeze() - rows.sum(1)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


hvd.init()
data = torch.randn(64, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
torch.testing.assert_close(train(hvd.rank(), data.chunk(hvd.size())[hvd.rank()], True), train(0, data, False))

if hvd.rank() == 0:
    name, version = sys.modules["mpi4py.MPI"].get_vendor()
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    facts = {
        "size": hvd.size(),
        "user": os.geteuid(),
        "package": ringreduce.__file__,
        "torch": torch.__version__,
        "mpi": f"{name} {'.'.join(map(str, version))}",
        "libraries": [str(path) for path in mapped if path.name.startswith(("libmpi.so", "libmpich.so"))],
    }
    print("trained", json.dumps(facts))
