"""Trains ResNet-101's parameter shapes while parameters and gradients move on every step."""

import torch

import ringreduce.torch as hvd
from benchmarks.models import resnet_shapes

hvd.init()
shapes = resnet_shapes((3, 4, 23, 3))
assert len(shapes) == 314
parameters = [torch.nn.Parameter(torch.full(shape, float(hvd.rank()))) for shape in shapes]
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(parameters, lr=1))
hvd.broadcast_parameters(parameters, root_rank=0)
# Small whole numbers, so that the result is exact.
numbers = torch.arange(max(map(torch.numel, parameters)) + len(shapes)).remainder_(251).float()


def pattern(index):
    return numbers[index:][: parameters[index].numel()].view(shapes[index])


steps = range(1, 4)
for step in steps:
    # The old gradients stay alive through backward, so that no new one can take an old address.
    old_gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    optimizer.zero_grad()
    for parameter in parameters:
        address, parameter.data = parameter.data_ptr(), parameter.data.clone()
        assert parameter.data_ptr() != address
    loss = sum((parameter * pattern(index)).sum() for index, parameter in enumerate(parameters))
    (loss * (step + 2 * hvd.rank())).backward()
    assert not {grad.data_ptr() for grad in old_gradients} & {each.grad.data_ptr() for each in parameters}
    optimizer.step()

total = sum(step + hvd.size() - 1 for step in steps)
for index, parameter in enumerate(parameters):
    assert torch.equal(parameter, pattern(index) * -total), index
print("weights are exact")
