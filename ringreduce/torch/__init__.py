"""PyTorch: `import ringreduce.torch as hvd`."""

from ringreduce.torch import elastic as elastic
from ringreduce.torch.compression import Compression as Compression
from ringreduce.torch.functions import broadcast_optimizer_state as broadcast_optimizer_state
from ringreduce.torch.functions import broadcast_parameters as broadcast_parameters
from ringreduce.torch.mpi_ops import *  # noqa: F403
from ringreduce.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from ringreduce.torch.sampler import UnpaddedSampler as UnpaddedSampler
from ringreduce.torch.sparse import sparse_allreduce_async as sparse_allreduce_async
from ringreduce.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm
