"""Each rank trains on its share of fixed batches, and compares that with training alone on all of them."""

import torch

import ringreduce.torch as hvd


def train(together):
    rank, size = (hvd.rank(), hvd.size()) if together else (0, 1)
    torch.manual_seed(rank)  # Only the broadcast makes the replicas equal.
    model = torch.nn.Sequential(torch.nn.Linear(200, 1001), torch.nn.Tanh(), torch.nn.Linear(1001, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    if together:  # The reference uses none of ours.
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
    return model.state_dict(), losses


hvd.init()
torch.set_default_dtype(torch.float64)
(alone, losses), (ours, _) = train(together=False), train(together=True)
assert losses[-1] < losses[0] / 2
torch.testing.assert_close(ours, alone, rtol=1e-9, atol=1e-11)
for theirs in hvd.allgather_object(ours):
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
print(hvd.size())
