"""Keeps the memory of CPU gradients in the process from one step to the next.

zero_grad() frees all of them at once, glibc hands the pages back, and backward() faults each in again.
With a small batch that takes longer than reducing them.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
# Setting one threshold stops glibc from raising them by itself, so both get at least its own limits.
_LARGEST_ON_HEAP = 32 << 20
_LEAST_KEPT, _MOST_KEPT = 2 * _LARGEST_ON_HEAP, 1 << 30
_NEGLIGIBLE = 1 << 20

_kept = 0


def keep_room_for_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Unless the user has tuned malloc."""
    global _kept
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    tuned = (
        "_threshold" in tunables or {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    )
    size = sum(each.nbytes for each in parameters if each.is_cpu and each.requires_grad)
    wanted = min(max(2 * size, _LEAST_KEPT), _MOST_KEPT)  # Activations lie among them.
    if size > _NEGLIGIBLE and wanted > _kept and not tuned:
        _kept, mallopt = wanted, ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        mallopt(_TRIM_THRESHOLD, wanted)
