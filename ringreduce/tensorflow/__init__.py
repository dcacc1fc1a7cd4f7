"""TensorFlow: `import ringreduce.tensorflow as hvd`."""

from ringreduce.common import *  # noqa: F403
from ringreduce.tensorflow import elastic as elastic
from ringreduce.tensorflow.compression import Compression as Compression
from ringreduce.tensorflow.functions import BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook
from ringreduce.tensorflow.functions import allgather_object as allgather_object  # type: ignore[assignment]
from ringreduce.tensorflow.functions import broadcast_global_variables as broadcast_global_variables
from ringreduce.tensorflow.functions import broadcast_object as broadcast_object  # type: ignore[assignment]
from ringreduce.tensorflow.functions import broadcast_object_fn as broadcast_object_fn
from ringreduce.tensorflow.functions import broadcast_variables as broadcast_variables
from ringreduce.tensorflow.mpi_ops import allgather as allgather
from ringreduce.tensorflow.mpi_ops import allreduce as allreduce
from ringreduce.tensorflow.mpi_ops import alltoall as alltoall
from ringreduce.tensorflow.mpi_ops import broadcast as broadcast
from ringreduce.tensorflow.mpi_ops import broadcast_ as broadcast_
from ringreduce.tensorflow.mpi_ops import grouped_allgather as grouped_allgather
from ringreduce.tensorflow.mpi_ops import grouped_allreduce as grouped_allreduce
from ringreduce.tensorflow.mpi_ops import grouped_reducescatter as grouped_reducescatter
from ringreduce.tensorflow.mpi_ops import join as join
from ringreduce.tensorflow.mpi_ops import local_rank_op as local_rank_op
from ringreduce.tensorflow.mpi_ops import local_size_op as local_size_op
from ringreduce.tensorflow.mpi_ops import process_set_included_op as process_set_included_op
from ringreduce.tensorflow.mpi_ops import rank_op as rank_op
from ringreduce.tensorflow.mpi_ops import reducescatter as reducescatter
from ringreduce.tensorflow.mpi_ops import size_op as size_op
from ringreduce.tensorflow.optimizer import DistributedOptimizer as DistributedOptimizer
from ringreduce.tensorflow.sync_batch_norm import SyncBatchNormalization as SyncBatchNormalization
from ringreduce.tensorflow.tape import DistributedGradientTape as DistributedGradientTape
from ringreduce.tensorflow.tape import PartialDistributedGradientTape as PartialDistributedGradientTape
