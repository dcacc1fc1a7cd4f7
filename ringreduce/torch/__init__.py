"""PyTorch: `import ringreduce.torch as hvd`."""

import torch

from ringreduce.collectives.api import Collectives
from ringreduce.common import *  # noqa: F403
from ringreduce.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from ringreduce.torch.functions import broadcast_optimizer_state as broadcast_optimizer_state
from ringreduce.torch.functions import broadcast_parameters as broadcast_parameters
from ringreduce.torch.tensors import TENSORS

_collectives: Collectives[torch.Tensor] = Collectives(TENSORS)
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
