"""Reducing sparse tensors."""

from __future__ import annotations

import functools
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

    @functools.cache  # It divides in place.
    def result() -> torch.Tensor:
        coordinator.wait(request)
        indices, values = request.result
        if op == ReduceOp.Average:
            values = (values.div_ if values.is_floating_point() else values.div)(coordinator.group.size)
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return result


class Rows:
    """One parameter's sparse gradient, of which this rank may have no rows."""

    def __init__(self, own: torch.Tensor | None, parameter: torch.Tensor, sparse_dims: int) -> None:
        self._parameter, self._sparse_shape = parameter, parameter.shape[:sparse_dims]
        self.touched = torch.zeros(math.prod(self._sparse_shape), dtype=torch.bool, device=parameter.device)
        self._own: tuple[torch.Tensor, torch.Tensor] | None = None
        if own is not None:
            # On a GPU, repeated rows would be added in any order.
            indices, values = sparse_entries(own if own.is_cpu else own.coalesce())
            rows = indices[0].contiguous()
            for axis in range(1, sparse_dims):
                rows = rows * self._sparse_shape[axis] + indices[axis]
            self.touched.index_fill_(0, rows, True)
            self._own = rows, values

    def spread(self) -> torch.Tensor:
        """This rank's values in the rows that any rank has touched."""
        touched = self.touched  # NumPy is several times faster at this.
        self._rows = (
            torch.from_numpy(touched.numpy().nonzero()[0]) if touched.is_cpu else touched.nonzero()[:, 0]
        )
        values = self._parameter.new_zeros(
            (len(self._rows), *self._parameter.shape[len(self._sparse_shape) :])
        )
        if self._own is not None:
            values.index_add_(0, torch.searchsorted(self._rows, self._own[0]), self._own[1])
        return values

    def gradient(self, values: torch.Tensor) -> torch.Tensor:
        rows, shape = self._rows, self._sparse_shape
        indices = rows[None] if len(shape) == 1 else torch.stack(torch.unravel_index(rows, shape))
        return torch.sparse_coo_tensor(
            indices, values, self._parameter.shape, check_invariants=False, is_coalesced=True
        )


def reduce_gradients(gradients: list[Rows], op: int, coordinator: Coordinator) -> list[torch.Tensor]:
    """Reduce the rows that any rank has. Unlike an allgather, that works beside joined ranks."""
    touched = [each.touched for each in gradients]
    request = Allreduce(TENSORS, coordinator.group, touched, ReduceOp.Max, in_place=True)
    coordinator.run(request, "the rows of sparse gradients")
    values = [each.spread() for each in gradients]
    coordinator.run(Allreduce(TENSORS, coordinator.group, values, op, in_place=True), "sparse gradients")
    return list(map(Rows.gradient, gradients, values))
