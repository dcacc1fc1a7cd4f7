"""Puts a blocking collective's results into the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringreduce.collectives.api import Collectives
from ringreduce.collectives.operands import TensorRequest
from ringreduce.process_sets import ProcessSet


def attach(
    api: Collectives[Tensor], inputs: Sequence[Tensor], request: TensorRequest, process_set: ProcessSet
) -> list[Tensor]:
    for tensor in inputs:
        if tensor.requires_grad:
            group = process_set.coordinator().group
            if torch.is_grad_enabled() and (rule := request.gradient_rule(group)):
                peers = _Peers(api, process_set, request.name and f"the gradient of {request.name}")
                return list(_apply(partial(rule, peers), request.result, *inputs))
            break
    return request.result


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rule: Callable[[Any], Any], results: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule = rule
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        grads = ctx.rule(upstream[: len(needed)])
        return None, None, *(grad if wanted else None for grad, wanted in zip(grads, needed, strict=True))


_apply: Callable[..., tuple[Tensor, ...]] = _Collective.apply


class _Peers:
    def __init__(self, api: Collectives[Tensor], process_set: ProcessSet, name: str | None) -> None:
        self._api = api
        self._where: dict[str, Any] = {"name": name, "process_set": process_set}
        self.size = process_set.size()

    def allreduce(
        self, tensors: Sequence[Tensor], op: int, prescale: float, postscale: float
    ) -> list[Tensor]:
        return self._api.grouped_allreduce(
            tensors, op=op, prescale_factor=prescale, postscale_factor=postscale, **self._where
        )

    def allgather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._api.grouped_allgather(tensors, **self._where)

    def alltoall(self, tensor: Tensor, splits: Any) -> Any:
        return self._api.alltoall(tensor, splits, **self._where)[0]

    def keep_if(self, condition: bool, tensor: Tensor) -> Tensor:
        return tensor.where(tensor.new_full((), condition, dtype=torch.bool), 0)  # It stays in the graph.
