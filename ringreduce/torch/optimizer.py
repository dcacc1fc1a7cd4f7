"""DistributedOptimizer: the user's own optimizer, made to step on all ranks' gradients."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ringreduce import runtime
from ringreduce.collectives import control, ops
from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.coordinator.coordinator import Coordinator
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch.gradient import Policy
from ringreduce.torch.hooks import Hooks
from ringreduce.torch.reducer import Reducer
from ringreduce.torch.tensors import TENSORS

_hooks: dict[Coordinator, Hooks] = {}


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compressor,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Distributed:
    """Return `optimizer` itself, with its state, hooks and schedulers, now stepping on reduced gradients.

    Gradients are reduced while backward() runs, and are final when it returns. With
    `backward_passes_per_step=k`, that holds for every k-th pass, and the earlier ones stay local.
    `named_parameters` only serves error messages. Buckets make `num_groups` and `groups` unnecessary.
    """
    rank = runtime.rank()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"rank {rank}: expected a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    ops.check(op, 1, 1, ())
    if gradient_predivide_factor <= 0 or (gradient_predivide_factor != 1 and op != ReduceOp.Average):
        raise ValueError(f"rank {rank}: gradient_predivide_factor must be above 0, and needs op=Average.")
    names = _names(named_parameters, _parameters(optimizer))
    policy = Policy(op, compression, gradient_predivide_factor, _passes(backward_passes_per_step), names)

    if not isinstance(optimizer, Distributed):
        # Hooks, because a scheduler that was made earlier has bound the original step().
        optimizer.register_step_pre_hook(torch.compiler.disable(Distributed._before_step))
        optimizer.register_step_post_hook(torch.compiler.disable(Distributed._after_step))
        optimizer.__class__ = _distributed_class(type(optimizer))  # type: ignore[arg-type]
    assert isinstance(optimizer, Distributed)
    optimizer._distribute(policy, process_set)
    return optimizer


class Distributed(Optimizer):
    """What DistributedOptimizer adds to an optimizer's class."""

    _policy: Policy
    _hooks: Hooks | None = None  # None where this rank trains alone.
    _release: Callable[[], object] | None = None
    _user_synchronized = False

    def synchronize(self) -> None:
        """Make the gradients final. Needed only after passes that stayed local, before you change them."""
        self._synchronize(stepping=False)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For step() after synchronize(), as in Horovod. Without it, nothing is reduced twice either."""
        self._user_synchronized = True
        try:
            yield
        finally:
            self._user_synchronized = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here stay local, until a later pass, synchronize() or step()."""
        before, self._policy.no_sync = self._policy.no_sync, True
        try:
            yield
        finally:
            self._policy.no_sync = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._policy.passes_per_step = _passes(passes)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if hooks := self._refresh():
            hooks.reducer.clear(self._policy, stepped=False)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._refresh()

    def _distribute(self, policy: Policy, process_set: ProcessSet) -> None:
        if self._release:
            self._release()
        self._policy, self._process_set, self._hooks = policy, process_set, None
        self._refresh()

    def _refresh(self) -> Hooks | None:
        """Look afresh at the parameters, and at the job, which may have been started again."""
        if self._process_set.included() is False or self._process_set.size() == 1:
            return None
        coordinator, parameters = self._process_set.coordinator(), _parameters(self)
        if self._hooks is None or self._hooks.reducer.coordinator is not coordinator:
            if self._release:
                self._release()
            self._hooks = _hooks_of(coordinator)
            self._release = weakref.finalize(self, self._hooks.release, self._policy)
        known = self._policy.parameters
        if len(known) != len(parameters) or any(map(operator.is_not, known, parameters)):
            self._hooks.watch(self._policy, parameters)
        self._hooks.check_usable()
        return self._hooks

    def _synchronize(self, stepping: bool) -> None:
        if hooks := self._refresh():
            hooks.reducer.synchronize(self._policy, stepping, self._user_synchronized)

    def _before_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._synchronize(stepping=True)
        if isinstance(closure, _Closure):  # step() has called its base class's.
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": _Closure(closure, self)}
        return (args[0], _Closure(closure, self), *args[2:]), kwargs

    def _after_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._hooks:
            self._hooks.reducer.clear(self._policy, stepped=True)


class _Closure:
    """Reduces the loss too, so that a line search decides alike on every rank."""

    def __init__(self, closure: Callable[[], Any], optimizer: Distributed) -> None:
        self._closure = closure
        self._optimizer = optimizer

    def __call__(self) -> Any:
        loss = self._closure()
        self._optimizer._synchronize(stepping=True)
        hooks = self._optimizer._hooks
        if hooks is None or not isinstance(loss, torch.Tensor | float | int):
            return loss
        coordinator = hooks.reducer.coordinator
        own = loss if isinstance(loss, torch.Tensor) else torch.tensor(loss, dtype=torch.float64)
        request = Allreduce(TENSORS, coordinator.group, (own,), self._optimizer._policy.op)
        coordinator.run(request, "the closure's loss")
        return request.result[0] if own is loss else request.result[0].item()


@functools.cache
def _distributed_class(original: type) -> type:
    # A class's own zero_grad() must come after ours, and its step() before Optimizer's.
    return type(original.__name__, (Distributed, original), {"__module__": original.__module__})


def _hooks_of(coordinator: Coordinator) -> Hooks:
    for closed in [each for each in _hooks if not each.open]:
        del _hooks[closed]
    if coordinator not in _hooks:
        _hooks[coordinator] = Hooks(Reducer(coordinator, runtime.current_job().settings.bucket_bytes))
    return _hooks[coordinator]


@control.after_join.append
def _forget_plans(last_rank: int) -> None:
    """The ranks that had joined have missed whatever was planned meanwhile."""
    for hooks in _hooks.values():
        hooks.reducer.start_afresh()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(
            f"rank {runtime.rank()}: backward_passes_per_step must be 1 or more, not {passes!r}."
        )
    return passes


def _names(
    named: Iterable[tuple[str, torch.Tensor]] | None, parameters: list[torch.Tensor]
) -> dict[int, str]:
    if named is None:
        return {}
    pairs = list(named)
    subject = f"rank {runtime.rank()}: named_parameters"
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{subject} must hold (name, parameter) pairs. Pass model.named_parameters().")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{subject} repeats {', '.join(repeated[:5])}. Give each model's names a prefix.")
    names = {id(parameter): name for name, parameter in pairs}
    if missing := sum(id(parameter) not in names for parameter in parameters):
        raise ValueError(
            f"{subject} lacks {missing} of the optimizer's parameters. Name them all, or pass None."
        )
    return names
