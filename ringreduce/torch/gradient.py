"""What is known about one parameter's gradient: which part is this rank's own, and which is reduced.

Only a rank's own contributions are ever reduced. What is already reduced is set aside meanwhile and
added back, so each contribution counts once under any op, whichever ranks take part.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from ringreduce.collectives.compression import misplaced_powersgd, this_rank, wire_of
from ringreduce.collectives.ops import ReduceOp
from ringreduce.torch import internals
from ringreduce.torch.feedback import Feedback
from ringreduce.torch.powersgd import PowerSGD

if TYPE_CHECKING:
    from ringreduce.torch.buckets import Bucket


@dataclass(eq=False)
class Policy:
    """One optimizer's wishes and progress. It has no reference to the optimizer, which can so be freed."""

    op: int
    compression: Any
    predivide: float
    passes_per_step: int
    names: dict[int, str]  # By id() of the parameter.
    number: int = 0
    parameters: list[torch.Tensor] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    no_sync: bool = False
    passes: int = 0  # Since the last reduction.
    due: bool | None = None  # Whether to reduce now. None between backward passes.
    partners: set[Policy] = field(default_factory=set)  # Those that share parameters with it.
    accumulated: bool = False  # In the current backward pass.
    cleared_at: int = 0  # How many rounds had run at the last step() or zero_grad().
    stepped_after: int = 0  # The same for step() alone.
    stake: int = 0  # The last round since then to which this rank contributed.
    feedback: Feedback = field(default_factory=Feedback)

    def __post_init__(self) -> None:
        wire_of(self.compression)  # It raises for what is no compressor.
        if self.compression is PowerSGD:
            raise TypeError(f"{this_rank()}pass Compression.powersgd(), with its parentheses.")
        if self.low_rank and self.op not in (ReduceOp.Average, ReduceOp.Sum):
            raise misplaced_powersgd()

    @property
    def low_rank(self) -> bool:
        return isinstance(self.compression, PowerSGD)

    def wants_reduction(self, passes: int) -> bool:
        return not self.no_sync and passes >= self.passes_per_step


class Gradient:
    def __init__(self, parameter: torch.Tensor, policy: Policy) -> None:
        self.parameter: Any = weakref.ref(parameter)
        self.number = -1  # The same on every rank, once it is given one.
        self.token = 0
        self.policy = policy  # Of the newest owner.
        self.owners: list[Policy] = []
        self.hooks: list[RemovableHandle] = []
        self.bucket: Bucket | None = None
        self.users_own: Any = _nothing  # Refers to the last .grad that the user set.
        self.sealed = False  # It is local, and remembered as the last backward pass left it.
        self.set_aside: torch.Tensor | None = None
        self.in_flight: torch.Tensor | None = None
        self.reduced_at = 0
        self._seen: Any = _nothing
        self._seen_version = 0
        self._seen_values: torch.Tensor | None = None

    @property
    def name(self) -> str:
        return self.policy.names.get(
            id(self.parameter()), f"parameter {self.number}" if self.number >= 0 else "a parameter"
        )

    def remember(self, grad: torch.Tensor, with_values: bool = False) -> None:
        """Only values reveal what GradScaler does, and changes through `.data`."""
        self._seen, self._seen_version = weakref.ref(grad), internals.version(grad)
        self._seen_values = _checksum(grad) if with_values and not grad.is_sparse else None

    def tampered_with(self, by_values: bool) -> bool:
        """Whether the user has changed a local gradient, other than by clearing it."""
        grad = self.parameter().grad
        return (
            self.sealed
            and grad is not None
            and self._changed(grad, by_values)
            and bool(grad.to_dense().any())
        )

    def _changed(self, grad: torch.Tensor, by_values: bool = True) -> bool:
        if self._seen() is not grad or internals.version(grad) != self._seen_version:
            return True
        values = self._seen_values if by_values else None
        return values is not None and not values.allclose(_checksum(grad), rtol=0, atol=0, equal_nan=True)

    def set_by_user(self, grad: torch.Tensor, policy: Policy, may_reduce_twice: bool) -> bool:
        """Whether `grad`, which no backward pass has added to, is this rank's own contribution."""
        # Where it might be either kind, averaging it again is harmless.
        harmless = may_reduce_twice and policy.op == ReduceOp.Average
        if self.reduced_at > policy.cleared_at:
            own = harmless and self._seen() is not grad  # Clipping in place leaves it reduced.
        else:
            own = harmless or self._changed(grad)
        if own:
            self.users_own = weakref.ref(grad)
        return own

    def after_step(self, grad: torch.Tensor) -> None:
        """Clipped or not, it is now the same on every rank."""
        if self._seen() is grad and self.users_own() is not grad:
            self._seen_version, self._seen_values = internals.version(grad), None
        else:
            self.remember(grad, with_values=self.policy.op != ReduceOp.Average)

    def put_aside(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not self.in_flight:
            self.keep(parameter.grad)
        parameter.grad = None

    def keep(self, reduced: Any) -> None:
        if self.set_aside is None:
            self.set_aside = reduced
        elif self.set_aside.is_sparse:  # Only a dense tensor takes either kind.
            self.set_aside = reduced + self.set_aside
        elif reduced.requires_grad or self.set_aside.requires_grad:  # backward(create_graph=True)
            self.set_aside = self.set_aside + reduced
        else:
            self.set_aside.add_(reduced)

    def restore(self) -> None:
        if self.set_aside is not None:
            self.parameter().grad = self.set_aside
            self.remember(self.set_aside)
            self.set_aside = None


# These two run for every gradient on every step, where a call each would show.


def accept(gradients: Iterable[Gradient], round_number: int, local: Container[Gradient]) -> None:
    """Their `in_flight` is now reduced. Those that are `local` have had another contribution since."""
    for gradient in gradients:
        reduced, gradient.in_flight, gradient.reduced_at = gradient.in_flight, None, round_number
        if gradient.set_aside is None and gradient.parameter().grad is reduced:  # As a rule.
            gradient._seen, gradient._seen_version = weakref.ref(reduced), -1
        else:
            gradient.keep(reduced)
            if gradient not in local:
                gradient.restore()


def in_doubt(policy: Policy) -> list[tuple[Any, Gradient]]:
    """At a step, the parameters whose gradient is not simply the one that was last reduced for them."""
    doubtful, cleared_at = [], policy.cleared_at
    for parameter, gradient in zip(policy.parameters, policy.gradients, strict=True):
        if (grad := parameter.grad) is None:
            continue
        if gradient.reduced_at > cleared_at and gradient._seen() is grad:
            gradient._seen_version = internals.version(
                grad
            )  # What changes it from here on is the user's own.
        else:
            doubtful.append((parameter, gradient))
    return doubtful


def _checksum(grad: torch.Tensor) -> torch.Tensor:
    return grad.detach().sum(dtype=torch.promote_types(grad.dtype, torch.float32))


def _nothing() -> None:
    return None
