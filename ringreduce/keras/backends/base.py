"""All that reducing gradients needs to know about a framework."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras

from ringreduce.collectives.allreduce import Allreduce
from ringreduce.collectives.framework import Framework
from ringreduce.process_sets import ProcessSet

F = TypeVar("F", bound=Callable[..., Any])


class Reduction(NamedTuple):
    process_set: ProcessSet
    op: int
    prescale: float = 1.0
    postscale: float = 1.0
    wire: str = ""

    def run(self, framework: Framework, tensors: Sequence[Any], name: str, purpose: str = "") -> list[Any]:
        """At once, on tensors that have values."""
        coordinator = self.process_set.coordinator()
        how = self.op, self.prescale, self.postscale
        request = Allreduce(framework, coordinator.group, tensors, *how, purpose=purpose, wire=self.wire)
        coordinator.run(request, name)
        return request.result


class Backend(abc.ABC):
    """The defaults suit a framework whose gradients come all at once, and are reduced as dense tensors."""

    bucket_bytes: int | None = None  # None for a single bucket.

    @property
    @abc.abstractmethod
    def collectives(self) -> Any:
        """The front end for its tensors."""

    @abc.abstractmethod
    def is_eager(self) -> bool:
        """Whether Python runs on every step, so that the ranks can compare what it sees."""

    @abc.abstractmethod
    def allreduce(self, tensors: Sequence[Any], how: Reduction, name: str, purpose: str = "") -> list[Any]:
        """Only gradients have a purpose."""

    @abc.abstractmethod
    def cond(
        self, conditions: Sequence[Any], if_any: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any: ...

    @abc.abstractmethod
    def dense(self, gradient: Any) -> Any: ...

    def as_written(self, function: F) -> F:
        return function

    def prepare_for(self, variables: Sequence[Any]) -> None:  # noqa: B027
        """Once, with all the variables that an optimizer trains."""

    def unwrap(self, variable: Any) -> Any:
        """The object that stands for a variable."""
        return variable

    def to_numpy(self, value: Any) -> Any:
        return keras.ops.convert_to_numpy(value)

    def size_in_bytes(self, variable: Any) -> int:
        return 0

    def share(self, gradient: Any, process_set: ProcessSet) -> Any:
        """Divided by the number of ranks."""
        return self.dense(gradient) / process_set.size()

    def zeros(self, variable: Any, sparse: bool) -> Any:
        return keras.ops.zeros(variable.shape, variable.dtype)

    def is_sparse(self, gradient: Any) -> bool:
        """Whether `allreduce_sparse` takes it."""
        return False

    def allreduce_sparse(self, gradient: Any, how: Reduction, name: str) -> Any:
        return self.allreduce([self.dense(gradient)], how, name)[0]

    def was_reduced(self, gradient: Any, variable: Any, process_set: ProcessSet) -> bool | None:
        """None if it may have been made from a gradient that was. Then `differ` decides."""
        return False

    def has_known_history(self, gradient: Any, variable: Any, process_set: ProcessSet) -> bool:
        """False if it may or may not have been made from a reduced gradient. Ask before `was_reduced`."""
        return True

    def differ(self, gradients: Sequence[Any], process_set: ProcessSet, must: bool) -> Any:
        """Collective. Whether the ranks have different values. If they `must`, and have not, it raises."""
        return True
