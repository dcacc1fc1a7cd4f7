"""TorchState, and the handlers with which it restores PyTorch's objects in place."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ringreduce.elastic.commits import SMALL_BYTES
from ringreduce.elastic.handlers import StateDictHandler
from ringreduce.elastic.handlers import StateHandler as StateHandler
from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.sampler import ElasticSampler
from ringreduce.torch.elastic import stored
from ringreduce.torch.optimizer import Distributed
from ringreduce.torch.order import in_own_order, names_by_group

Registry = list[tuple[type, type[StateHandler]]]

_NAMES = "names of the parameters"  # A key in commits, so a stored format.

stored.register()


class ModelStateHandler(StateDictHandler):
    replicated = True

    def own_state(self) -> dict[str, torch.Tensor]:
        """Buffers, such as batch norm's statistics, follow each rank's own data."""
        buffers = {name: each for name, each in self.value.named_buffers() if not is_lazy(each)}
        return (
            buffers
            if sum(each.numel() * each.element_size() for each in buffers.values()) <= SMALL_BYTES
            else {}
        )

    @torch.no_grad()
    def load_own_state(self, stored: dict[str, torch.Tensor]) -> None:
        for name, buffer in self.value.named_buffers():
            if name in stored and stored[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(stored[name])


class OptimizerStateHandler(StateDictHandler):
    replicated = True

    def gather(self, wanted: bool) -> None:
        if isinstance(self.value, Distributed):
            self.value._distribution.consolidate(wanted)

    def state_dict(self) -> Any:
        """An optimizer built from a set has another order on each rank, and in each launch."""
        return {**self.value.state_dict(), _NAMES: names_by_group(self.value)}

    def load_state_dict(self, stored: Any) -> None:
        stored = dict(stored)
        self.value.load_state_dict(in_own_order(stored, stored.pop(_NAMES, ()), self.value))


class SamplerStateHandler(StateDictHandler):
    """Every rank has the same position, so nothing needs merging."""


class _ParameterHandler(StateHandler):
    """One outside any model, such as a temperature. The optimizer holds on to it."""

    def state_dict(self) -> Any:
        return self.value.detach()

    def load_state_dict(self, stored: Any) -> None:
        self.value.detach().copy_(stored)


class _GeneratorHandler(StateHandler):
    def state_dict(self) -> Any:
        return self.value.get_state()

    def load_state_dict(self, stored: Any) -> None:
        self.value.set_state(stored)


_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (torch.nn.Parameter, _ParameterHandler),
    (torch.Generator, _GeneratorHandler),
]


def get_handler_registry() -> Registry:
    return _registry


def set_handler_registry(registry: Registry) -> None:
    """The first entry whose type fits a value gives its handler."""
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """Models, optimizers, samplers and anything with a state_dict() are restored in place."""

    def __init__(
        self, model: torch.nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def _handler_for(self, value: Any) -> StateHandler | None:
        kind = next((handler for fits, handler in _registry if isinstance(value, fits)), None)
        return kind(value) if kind else super()._handler_for(value)
