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


def keep_room_for(gradients: Iterable[torch.Tensor]) -> None:
    """Or for tensors of their sizes."""
    global _kept
    size = sum(each.nbytes for each in gradients if each.is_cpu)
    wanted = min(max(2 * size, _LEAST_KEPT), _MOST_KEPT)  # Activations lie among them.
    if size > _NEGLIGIBLE and wanted > _kept and not _tuned_by_user():
        _kept, mallopt = wanted, ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        mallopt(_TRIM_THRESHOLD, wanted)


def _tuned_by_user() -> bool:
    by_variable = "MALLOC_TRIM_THRESHOLD_" in os.environ or "MALLOC_MMAP_THRESHOLD_" in os.environ
    return by_variable or "_threshold" in os.environ.get("GLIBC_TUNABLES", "")
