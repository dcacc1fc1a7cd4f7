"""Reducing sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ringreduce.collectives.allgather import Allgather
from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch.internals import sparse_entries
from ringreduce.torch.tensors import TENSORS


def sparse_allreduce_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
) -> Callable[[], torch.Tensor]:
    """Start to reduce a sparse COO tensor. Call what this returns to get the result, not coalesced."""
    coordinator = process_set.coordinator()
    subject = f"sparse_allreduce_async on rank {coordinator.group.job_rank}"
    if not tensor.is_sparse:
        raise TypeError(f"{subject}: the tensor's layout is {tensor.layout}. Pass tensor.to_sparse().")
    if op not in (ReduceOp.Average, ReduceOp.Sum):
        raise ValueError(f"{subject}: op must be Average or Sum. For others, reduce tensor.to_dense().")
    own_indices, own_values = sparse_entries(tensor)
    purpose = f"{ReduceOp(op).name} of a sparse {tuple(tensor.shape)}"
    request = Allgather(TENSORS, coordinator.group, [own_indices.T, own_values], purpose)
    coordinator.submit(request, name)

    def result() -> torch.Tensor:
        coordinator.wait(request)
        indices, values = request.result
        if op == ReduceOp.Average:
            values = (values.div_ if values.is_floating_point() else values.div)(coordinator.group.size)
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return result


def reduce_gradient(
    own: torch.Tensor | None, parameter: torch.Tensor, sparse_dims: int, op: int, coordinator: Coordinator
) -> torch.Tensor:
    """Reduce the rows that any rank has. Unlike an allgather, that works beside joined ranks."""

    def allreduce(tensor: torch.Tensor, op: int) -> None:
        request = Allreduce(TENSORS, coordinator.group, (tensor,), op, in_place=True)
        coordinator.run(request, "a sparse gradient")

    sparse_shape, row_shape = parameter.shape[:sparse_dims], parameter.shape[sparse_dims:]
    touched = torch.zeros(math.prod(sparse_shape), dtype=torch.bool, device=parameter.device)
    if own is not None:
        # On a GPU, repeated rows would be added in any order.
        own_indices, own_values = sparse_entries(own if own.is_cpu else own.coalesce())
        own_rows = own_indices[0]
        for axis in range(1, sparse_dims):
            own_rows = own_rows * sparse_shape[axis] + own_indices[axis]
        touched.index_fill_(0, own_rows, True)
    allreduce(touched, ReduceOp.Max)
    # NumPy is several times faster at this.
    rows = torch.from_numpy(touched.numpy().nonzero()[0]) if touched.is_cpu else touched.nonzero()[:, 0]
    values = parameter.new_zeros((len(rows), *row_shape))
    if own is not None:
        values.index_add_(0, torch.searchsorted(rows, own_rows.contiguous()), own_values)
    allreduce(values, op)
    indices = rows[None] if sparse_dims == 1 else torch.stack(torch.unravel_index(rows, sparse_shape))
    return torch.sparse_coo_tensor(
        indices, values, parameter.shape, check_invariants=False, is_coalesced=True
    )
