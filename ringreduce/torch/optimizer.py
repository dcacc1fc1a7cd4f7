"""DistributedOptimizer: the user's own optimizer, made to step on all ranks' gradients."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from ringreduce import runtime
from ringreduce.collectives import ops
from ringreduce.collectives.broadcast import check_root
from ringreduce.collectives.compression import Compressor
from ringreduce.collectives.ops import ReduceOp
from ringreduce.process_sets import ProcessSet, global_process_set
from ringreduce.torch.distribution import Distribution, parameters_of
from ringreduce.torch.gradient import Policy
from ringreduce.torch.sharding.optimizers import grain_of
from ringreduce.torch.sharding.shards import Shards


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
    *,
    shard: bool | Literal["elements", "parameters"] = False,
) -> Distributed:
    """Return `optimizer` itself, with its state, hooks and schedulers, now stepping on reduced gradients.

    Gradients are reduced while backward() runs, and are final when it returns. With
    `backward_passes_per_step=k`, that holds for every k-th pass, and the earlier ones stay local.
    With `named_parameters`, the ranks match parameters by name and not by position.
    `num_groups`, `groups` and `sparse_as_dense` change nothing: gradients always travel in fixed
    buckets, and sparse ones as their rows.
    With `shard`, each rank keeps the state of 1/N of the parameters and updates only those. Call
    consolidate_state_dict() on every rank before state_dict().
    """
    rank = runtime.rank()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"rank {rank}: expected a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    ops.check(op, 1, 1, ())
    if gradient_predivide_factor <= 0 or (gradient_predivide_factor != 1 and op != ReduceOp.Average):
        raise ValueError(f"rank {rank}: gradient_predivide_factor must be above 0, and needs op=Average.")
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups >= 0)):
        raise ValueError(f"rank {rank}: groups must be a count or a list of lists, not {groups!r}.")
    if shard and op == ReduceOp.Adasum:
        raise ValueError(
            f"rank {rank}: under Adasum each rank needs all of its own state. Leave shard=False."
        )
    original = type(optimizer).__bases__[1] if isinstance(optimizer, Distributed) else type(optimizer)
    grain = grain_of(original, shard, rank) if shard else None
    if shard and any(isinstance(each, Optimizer) for each in vars(optimizer).values()):
        raise ValueError(
            f"rank {rank}: {original.__name__} cannot be sharded: it steps through another optimizer, "
            "which has a state of its own. Wrap that one instead, or leave shard=False."
        )
    names = _names(named_parameters, parameters_of(optimizer))
    policy = Policy(op, compression, gradient_predivide_factor, _passes(backward_passes_per_step), names)
    distributed = _distribute(optimizer, policy, process_set, grain)
    distributed._distribution.refresh()
    return distributed


def restore(original: type[Optimizer], state: dict[str, Any], options: dict[str, Any]) -> Distributed:
    """Makes copies. Pickles refer to it, so its name and its arguments are a stored format."""
    optimizer = original.__new__(original)
    optimizer.__setstate__(state)
    names = {
        id(each): name for each, name in zip(parameters_of(optimizer), options["names"], strict=True) if name
    }
    policy = Policy(options["op"], options["compression"], options["predivide"], options["passes"], names)
    distributed = _distribute(optimizer, policy, options["process_set"], options["shard"])
    if options["process_set"].included():
        distributed._distribution.refresh(dormant=True)  # One rank may have made it alone, as a snapshot.
    return distributed


class Distributed(Optimizer):
    """What DistributedOptimizer adds to an optimizer's class."""

    _distribution: Distribution

    def synchronize(self) -> None:
        """Make the gradients final. Needed only after passes that stayed local, before you change them."""
        self._distribution.synchronize(at_step=False)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For step() after synchronize(), as in Horovod. Without it, nothing is reduced twice either."""
        self._distribution.user_synchronized = True
        try:
            yield
        finally:
            self._distribution.user_synchronized = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here stay local, until a later pass, synchronize() or step()."""
        policy = self._distribution.policy
        before, policy.no_sync = policy.no_sync, True
        try:
            yield
        finally:
            policy.no_sync = before

    @property
    def backward_passes_per_step(self) -> int:
        return self._distribution.policy.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._distribution.policy.passes_per_step = _passes(passes)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._distribution.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._distribution.refresh()

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Collective. Until the next step, rank `to` (None: every rank) can save or copy a sharded optimizer.

        It gets a copy of the whole state in the CPU's memory. Without shard=True, nothing happens.
        """
        distribution = self._distribution
        if distribution.shards and distribution.process_set.included():
            group = distribution.process_set.coordinator().group
            distribution.consolidate(wanted=to is None or check_root(to, group, "to") == group.job_rank)

    def state_dict(self) -> dict[str, Any]:
        own = self.state
        if shards := self._distribution.shards:
            self.state = shards.whole_state(self, on_devices=False)  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        before = self.state
        try:
            super().load_state_dict(*args, **kwargs)
        finally:
            if self._distribution.shards and self.state is not before:
                self._distribution.shards.became_whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        policy, shards = self._distribution.policy, self._distribution.shards
        options = {
            "op": int(policy.op),
            "compression": policy.compression,
            "predivide": policy.predivide,
            "passes": policy.passes_per_step,
            "names": [policy.names.get(id(each)) for each in parameters_of(self)],
            "process_set": self._distribution.process_set,
            "shard": shards and shards.grain,
        }
        state = {key: value for key, value in self.__getstate__().items() if key != "_distribution"}
        if shards:
            state["state"] = shards.whole_state(self, on_devices=True)
        return restore, (type(self).__bases__[1], state, options)


def _distribute(optimizer: Any, policy: Policy, process_set: ProcessSet, grain: str | None) -> Distributed:
    if isinstance(optimizer, Distributed):
        if shards := optimizer._distribution.shards:
            shards.make_whole(optimizer)
    else:
        optimizer.__class__ = _distributed_class(optimizer.__class__)
        if bound := vars(optimizer).get("step"):  # A scheduler has bound the original step() already.
            step, reference = (
                _stepping(lambda _, *args, **kwargs: bound(*args, **kwargs)),
                weakref.ref(optimizer),
            )
            optimizer.step = functools.wraps(bound)(
                lambda *args, **kwargs: step(reference(), *args, **kwargs)
            )
    optimizer._distribution = Distribution(optimizer, policy, process_set, Shards(grain) if grain else None)
    distributed: Distributed = optimizer
    return distributed


@functools.cache
def _distributed_class(original: Any) -> type:
    members = {"__module__": original.__module__, "step": _stepping(original.step)}
    return type(original.__name__, (Distributed, original), members)


def _stepping(original_step: Callable[..., Any]) -> Callable[..., Any]:
    before = torch.compiler.disable(Distribution.before_step)
    after = torch.compiler.disable(Distribution.after_step)
    on_shards = torch.compiler.disable(Distribution.step_on_shards)

    @functools.wraps(original_step)
    def step(optimizer: Distributed, *args: Any, **kwargs: Any) -> Any:
        distribution = optimizer._distribution
        if args and callable(args[0]):
            args = before(distribution, args[0]), *args[1:]
        elif closure := before(distribution, kwargs.get("closure")):
            kwargs["closure"] = closure
        if distribution.shards:
            result = on_shards(distribution, functools.partial(original_step, optimizer, *args, **kwargs))
        else:
            result = original_step(optimizer, *args, **kwargs)
        after(distribution)
        return result

    return step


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
    names = {id(parameter): str(name) for name, parameter in pairs}
    if missing := sum(id(parameter) not in names for parameter in parameters):
        raise ValueError(
            f"{subject} lacks {missing} of the optimizer's parameters. Name them all, or pass None."
        )
    return names
