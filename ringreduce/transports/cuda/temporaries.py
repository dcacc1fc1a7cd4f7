"""How much GPU memory a request's temporary arrays take.

It is reserved before the ranks agree to launch. A rank that ran out later could no longer tell its peers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringreduce.dtypes import DTYPES

if TYPE_CHECKING:
    from ringreduce.coordinator.signature import Signature

_SLACK = 1 << 20  # The pool rounds every array up.
_INTEGER_AVERAGE = 8 << 20  # It works on a bounded number of elements at a time.
_ADASUM_PER_ELEMENT = 40  # The terms as they came and in float64, and one level of products and sums.


def needed(signature: Signature, stands_in: bool) -> int:
    """An upper bound, which is 0 for the usual requests. A rank that has joined `stands_in`."""
    size = 0
    for (dtype, device), indices in signature.kinds.items():
        if device != "cuda":
            continue
        if stands_in or (signature.prescale != 1 and signature.collective != "allreduce"):
            size += sum(signature.sizes[index] for index in indices)
        if signature.op == "Adasum":
            size += (
                _ADASUM_PER_ELEMENT * max(signature.sizes[index] for index in indices) // DTYPES[dtype].size
            )
        elif signature.op == "Average" and dtype.startswith(("int", "uint", "bool")):
            size += _INTEGER_AVERAGE
    return size and size + _SLACK
