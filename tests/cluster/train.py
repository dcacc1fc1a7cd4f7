"""Train on a share of fixed batches, and save the weights into the given folder."""

import sys

import torch

import ringreduce.torch as hvd

hvd.init()
rank, size = hvd.rank(), hvd.size()
torch.set_default_dtype(torch.float64)
torch.manual_seed(rank)  # Only the broadcast makes the replicas equal.
model = torch.nn.Sequential(torch.nn.Linear(200, 1001), torch.nn.Tanh(), torch.nn.Linear(1001, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
if size > 1:  # One process is the reference, and uses none of ours.
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

torch.manual_seed(100)
inputs, targets, losses = torch.randn(32, 200), torch.randn(32, 3), []
for _ in range(12):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs[rank::size]), targets[rank::size])
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
torch.save({"weights": model.state_dict(), "losses": losses}, f"{sys.argv[1]}/{rank}-of-{size}")
