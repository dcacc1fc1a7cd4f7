"""Keras 3 on TensorFlow, PyTorch or JAX: `import ringreduce.keras as hvd`."""

from ringreduce.common import *  # noqa: F403
from ringreduce.keras import callbacks as callbacks
from ringreduce.keras import elastic as elastic
from ringreduce.keras import fit as _fit  # noqa: F401  It hooks itself into Keras.
from ringreduce.keras.compression import Compression as Compression
from ringreduce.keras.functions import DistributedOptimizer as DistributedOptimizer
from ringreduce.keras.functions import PartialDistributedOptimizer as PartialDistributedOptimizer
from ringreduce.keras.functions import allgather as allgather
from ringreduce.keras.functions import allreduce as allreduce
from ringreduce.keras.functions import broadcast as broadcast
from ringreduce.keras.functions import broadcast_global_variables as broadcast_global_variables
from ringreduce.keras.functions import load_model as load_model
from ringreduce.keras.functions import reducescatter as reducescatter
