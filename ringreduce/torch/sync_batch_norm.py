"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ringreduce.collectives.ops import ReduceOp
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch.internals import BatchNorm, children
from ringreduce.torch.mpi_ops import allreduce

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(BatchNorm):
    """Takes input of any shape (N, C, ...). Ranks count by the size of their batch, which may be 0."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
        **placement: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **placement)
        self.process_set = process_set

    @classmethod
    def convert_sync_batchnorm(
        cls, module: M, process_set: ProcessSet = global_process_set
    ) -> M | SyncBatchNorm:
        """Replace every batch norm in `module`. The parameters stay the same objects."""
        if not isinstance(module, BatchNorm):
            for name, child in list(children(module).items()):
                if child is not None:
                    setattr(module, name, cls.convert_sync_batchnorm(child, process_set))
            return module
        if type(module).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward, cls.forward):
            raise TypeError(
                f"convert_sync_batchnorm: {type(module).__name__} has a forward() of its own, which "
                "would be lost. Make it a subclass of ringreduce.torch.SyncBatchNorm instead."
            )
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        converted = cls(module.num_features, *options, process_set)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(converted, name, getattr(module, name))
        return converted.train(module.training)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expects (N, {self.num_features}, ...), not {tuple(input.shape)}."
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or self.process_set.included() is False or self.process_set.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = self._statistics(wide)
        self._track(mean.detach(), (variance * count / (count - 1)).detach())
        scale = torch.rsqrt(variance + self.eps) * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        return _scale_and_shift(wide, scale, shift).to(input.dtype)

    def _statistics(self, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """By allreduce, so that it works beside joined ranks; in float64, where the squares can cancel."""
        dims, count = [0, *range(2, input.dim())], input.numel() // self.num_features
        # An empty batch must stay in the graph, so that this rank takes part in backward.
        mean, variance = _moments(input) if count else (input.sum(dims),) * 2
        mean = mean.double()
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * count
        total, first, second = allreduce(sums, op=ReduceOp.Sum, process_set=self.process_set)
        if count < 2 and total[0] < 2:
            raise ValueError("SyncBatchNorm needs more than one value per channel over all ranks to train.")
        mean = first / total
        return total, mean, (second / total - mean.square()).clamp(min=0)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), weight)
        self.running_var.lerp_(variance.to(self.running_var), weight)


def _scale_and_shift(input: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """By channel. A batch norm with statistics of 0 and 1 does it in one pass, backward too."""
    if not input.numel():  # That kernel would leave the factors out of the graph.
        return input + (scale + shift).sum().to(input)
    unit = input.new_zeros(len(scale)), input.new_ones(len(scale))
    return torch.batch_norm(input, scale.to(input), shift.to(input), *unit, False, 0.0, 0.0, False)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by batch norm's kernel. var_mean() is many times slower."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = torch.batch_norm_update_stats(input, None, None, 0.0)
        ctx.save_for_backward(input, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: torch.Tensor, of_variance: torch.Tensor) -> torch.Tensor:
        input, mean = ctx.saved_tensors
        count = input.numel() // len(mean)
        slope = 2 * of_variance / count
        return _scale_and_shift(input, slope, of_mean / count - slope * mean)


_moments: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] = _Moments.apply
