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
    tensor = tensor.detach().coalesce()
    purpose = f"{ReduceOp(op).name} of a sparse {tuple(tensor.shape)}"
    request = Allgather(TENSORS, coordinator.group, [tensor.indices().T, tensor.values()], purpose)
    coordinator.submit(request, name)

    def result() -> torch.Tensor:
        coordinator.wait(request)
        indices, values = request.result
        values = values / coordinator.group.size if op == ReduceOp.Average else values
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
        own = own.detach().coalesce()
        steps = own.indices().new_tensor(touched.view(sparse_shape).stride())
        own_rows = (own.indices() * steps[:, None]).sum(0)
        touched[own_rows] = True
    allreduce(touched, ReduceOp.Max)
    rows = touched.nonzero()[:, 0]
    values = parameter.new_zeros((len(rows), *row_shape))
    if own is not None:
        values[torch.searchsorted(rows, own_rows)] = own.values()
    allreduce(values, op)
    indices = touched.view(sparse_shape).nonzero().T
    return torch.sparse_coo_tensor(
        indices, values, parameter.shape, check_invariants=False, is_coalesced=True
    )
