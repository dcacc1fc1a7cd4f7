"""Adasum (Maleki et al., 2021): adds gradients that are orthogonal, and averages those that are parallel.

    adasum(a, b) = (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b

Ranks are combined in pairs, (0, 1), (2, 3) and so on, then the pairs likewise; one that is left over
moves up a level as it is. Each rank does this for one slice of everyone's tensor, so only the dot
products travel between levels, and the bytes sent are those of one allreduce.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ringreduce._native import Buffer, Element, Operation, Reduction
from ringreduce.dtypes import DType
from ringreduce.transports.protocol import Transport

_SUM = Reduction(Element.float64, Operation.sum, 1, 1)


def allreduce(
    transport: Transport, source: Buffer, target: Buffer, dtype: DType, rank: int, ranks: int
) -> None:
    """`source` is one contiguous tensor."""
    memory, xp = transport.memory, transport.memory.arrays
    results = target.split(ranks, dtype.size)
    stored = xp.empty(
        (ranks, results[rank].size // dtype.size), "uint16" if dtype.name == "bfloat16" else dtype.name
    )
    transport.alltoall(source.split(ranks, dtype.size), memory.buffer(stored).split(ranks, dtype.size))

    terms = ((stored.astype("uint32") << 16).view("float32") if dtype.name == "bfloat16" else stored).astype(
        "float64"
    )
    while len(terms) > 1:
        a, b = terms[:-1:2], terms[1::2]
        products = xp.stack([_dot_rows(x, y) for x, y in ((a, b), (a, a), (b, b))])
        transport.allreduce(memory.buffer(products), memory.buffer(products), _SUM)
        squares = products[1:]
        of_a, of_b = (1 - products[0] / (2 * xp.where(squares > 0, squares, 1)))[:, :, None]
        terms = xp.concatenate([of_a * a + of_b * b, terms[2 * len(a) :]])

    own = _to_bfloat16(terms) if dtype.name == "bfloat16" else terms.astype(dtype.name)
    transport.allgather(memory.buffer(own), results)


def _dot_rows(x: Any, y: Any) -> Any:
    """NumPy's einsum needs no temporary array. CuPy's needs cuBLAS, which may not be installed."""
    return np.einsum("ij,ij->i", x, y) if isinstance(x, np.ndarray) else (x * y).sum(axis=1)


def _to_bfloat16(values: Any) -> Any:
    bits = values.astype("float32").view("uint32")
    return ((bits + (0x7FFF + (bits >> 16 & 1)) * (values == values)) >> 16).astype("uint16")
