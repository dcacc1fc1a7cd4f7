"""The transports that every check runs on, as the settings of each rank."""

import os

DEVICE = os.environ.get("CHECK_DEVICE", "cpu")

# So small that arrays of a few hundred elements reach every path.
TINY = {"RINGREDUCE_SLOT_BYTES": "512", "RINGREDUCE_SEGMENT_BYTES": "128", "RINGREDUCE_BUCKET_BYTES": "256"}


def uneven_hosts(rank):
    """Interleaved and unequal: at 7 ranks, hosts of 3, 2 and 2."""
    return {"RINGREDUCE_HOST_ID": "abacbac"[rank % 7]}


CPU_ROUTES = {
    "default": lambda rank: {},
    "shared_memory": lambda rank: {**TINY, "RINGREDUCE_TRANSPORT": "shared_memory"},
    "ring": lambda rank: {**TINY, "RINGREDUCE_TRANSPORT": "ring", "RINGREDUCE_CACHE_CAPACITY": "5"},
    "hierarchical": lambda rank: {**TINY, **uneven_hosts(rank), "RINGREDUCE_TRANSPORT": "hierarchical"},
}

GPU_ROUTES = {
    "default": lambda rank: {},
    "staged": lambda rank: {**TINY, "RINGREDUCE_GPU_TRANSPORT": "staged"},
    "nccl": lambda rank: {**TINY, "RINGREDUCE_GPU_TRANSPORT": "nccl"},
    "hierarchical": lambda rank: {**TINY, **uneven_hosts(rank), "RINGREDUCE_GPU_TRANSPORT": "hierarchical"},
}

ROUTES = CPU_ROUTES if DEVICE == "cpu" else GPU_ROUTES
