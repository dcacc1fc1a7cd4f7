"""One model's training step: alone, under DDP or under ringreduce. tests/gpu uses it too."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import ringreduce.torch as hvd
from benchmarks.gpu.models import MODELS
from ringreduce.transports.cuda.communicator import allow_shared_gpu


@contextlib.contextmanager
def job(kind: str) -> Iterator[torch.device]:
    """Starts ringreduce and torch.distributed, on this host. NCCL reads its settings once, for both."""
    hvd.init()
    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if hvd.size() > torch.cuda.device_count():
            allow_shared_gpu(hvd.rank(), one_host=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(hvd.broadcast_object(f"{folder}/store"), hvd.size())
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=hvd.rank(), world_size=hvd.size())
        yield device
        dist.destroy_process_group()
        del store
        hvd.barrier()


class Trainer:
    """Ranks start from the same weights, with a batch each. `options` go to DistributedOptimizer."""

    def __init__(self, model: str, library: str, device: torch.device, **options: Any) -> None:
        torch.manual_seed(0)
        self.model = MODELS[model](toy=device.type == "cpu").to(device)
        self._batch = [
            each.to(device) for each in self.model.batch(torch.Generator().manual_seed(hvd.rank()))
        ]
        self._forward, self._kind = self.model, device.type
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        if library == "DDP":
            self._forward = DistributedDataParallel(self.model, broadcast_buffers=False)  # Nor do we.
        elif library == "ringreduce":
            hvd.DistributedOptimizer(self._optimizer, self.model.named_parameters(), **options)

    def step(self) -> torch.Tensor:
        inputs, labels = self._batch
        self._optimizer.zero_grad()
        with torch.autocast(self._kind, torch.bfloat16):
            loss = functional.cross_entropy(self._forward(inputs), labels)
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def weights(self) -> torch.Tensor:
        return torch.cat([each.detach().flatten() for each in self.model.parameters()])
