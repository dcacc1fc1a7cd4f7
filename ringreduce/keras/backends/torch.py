"""Keras on PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ringreduce.torch
from ringreduce.keras.backends.base import Backend, Reduction
from ringreduce.torch import heap
from ringreduce.torch.tensors import TENSORS


class Torch(Backend):
    collectives: Any = ringreduce.torch

    def is_eager(self) -> bool:
        return True

    def allreduce(self, tensors: Sequence[Any], how: Reduction, name: str, purpose: str = "") -> list[Any]:
        return how.run(TENSORS, tensors, name, purpose)

    def prepare_for(self, variables: Sequence[Any]) -> None:
        heap.keep_room_for(getattr(each, "value", each) for each in variables)

    def cond(self, conditions: Sequence[Any], if_any: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return if_any() if any(conditions) else otherwise()

    def dense(self, gradient: Any) -> Any:
        return gradient.to_dense() if gradient.is_sparse else gradient


TORCH = Torch()
