"""The front end for NumPy and CuPy arrays, which `import ringreduce as hvd` gives."""

from typing import Any

from ringreduce import elastic as elastic
from ringreduce.collectives.api import Collectives
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.compression import Compression as Compression
from ringreduce.collectives.compression import Compressor as Compressor
from ringreduce.common import *  # noqa: F403

_collectives: Collectives[Any] = Collectives(ARRAYS)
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
allgather_ragged = _collectives.allgather_ragged
gather = _collectives.gather
reduce = _collectives.reduce
send = _collectives.send
send_async = _collectives.send_async
recv = _collectives.recv
recv_async = _collectives.recv_async
