"""A script that takes one step of training: `first_step.py LIBRARY FOLDER`.

Each rank leaves in the folder the time at which the step ended, and its weight. Any other name than a
library's trains alone.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch

library, folder = sys.argv[1:]
rank = 0
model = layer = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
if library == "gloo":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(model)
elif library in ("ringreduce", "horovod"):
    hvd = importlib.import_module(f"{library}.torch")
    hvd.init()
    rank = hvd.rank()
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
model(torch.tensor([[-1.0 - rank]])).sum().backward()
optimizer.step()
Path(folder, f"{os.getpid()}.json").write_text(json.dumps([time.monotonic(), layer.weight.item()]))
if library == "gloo":
    torch.distributed.destroy_process_group()
