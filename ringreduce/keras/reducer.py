"""Turns one rank's gradients into those of all the ranks, for tapes and optimizers alike."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from ringreduce import runtime
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.compression import compressed
from ringreduce.collectives.ops import ReduceOp
from ringreduce.keras.backends.base import Backend, Reduction
from ringreduce.process_sets import ProcessSet

_ABSENT, _SPARSE, _DENSE = range(3)


class Reducer:
    """Its lists are parallel, and a gradient may be None."""

    def __init__(
        self,
        backend: Backend,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        predivide: float,
        process_set: ProcessSet,
        scale_local_gradients: bool,
        local_layers: Any = None,
    ) -> None:
        if op not in (ReduceOp.Average, ReduceOp.Sum, ReduceOp.Adasum):
            raise ValueError(f"Gradients are reduced with op=Average, Sum or Adasum, not {op!r}.")
        if not 0 < predivide < math.inf or (predivide != 1 and op != ReduceOp.Average):
            raise ValueError(
                f"gradient_predivide_factor must be above 0, and 1 unless op is Average; not {predivide}."
            )
        self._local_layers = [] if local_layers is None else keras.tree.flatten(local_layers)
        if not all(isinstance(each, keras.Layer) for each in self._local_layers):
            raise ValueError(f"local_layers must be a Keras layer or a list of them, not {local_layers!r}.")
        self.backend, self.process_set = backend, process_set
        self.how = Reduction(process_set, op, 1 / predivide, predivide)
        self._compression, self.sparse_as_dense = compression, sparse_as_dense
        self.scale_local_gradients = scale_local_gradients
        self._local: list[Any] = []

    def keep_local(self, variable: Any) -> None:
        self._local.append(variable)

    def takes_part(self) -> bool:
        """A rank outside the process set trains alone."""
        return self.process_set.included() is not False

    def shared(self, variables: Sequence[Any]) -> list[Any]:
        return [variables[index] for index in self._shared_places(variables)]

    def align(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Collective. Zeros for a gradient that only other ranks have, and dense where any has it so."""
        backend, gradients = self.backend, list(gradients)
        if not backend.is_eager() or not self.takes_part():
            return gradients  # In a graph, such ranks disagree on a bucket's purpose, and raise.
        places = self._shared_places(variables)
        own = np.array(
            [
                _ABSENT if (g := gradients[i]) is None else _SPARSE if backend.is_sparse(g) else _DENSE
                for i in places
            ],
            np.int8,
        )
        (most,) = Reduction(self.process_set, ReduceOp.Max).run(ARRAYS, [own], "which gradients exist")
        for at in np.flatnonzero(own != most).tolist():
            index = places[at]
            if own[at] == _ABSENT:
                gradients[index] = backend.zeros(variables[index], most[at] == _SPARSE)
            else:
                gradients[index] = backend.dense(gradients[index])
        return gradients

    def reduce_once(
        self, gradients: Sequence[Any], variables: Sequence[Any], origins: Sequence[Any] | None = None
    ) -> list[Any]:
        """Collective. Like `reduce`, but leaves alone what a distributed tape has reduced.

        `origins` are the gradients as the user gave them, if these were made from them.
        """
        if not self.takes_part():
            return list(gradients)
        # Equal on all ranks, a gradient is its own average, but its own sum only if it has been summed.
        doubtful = self.how.op == ReduceOp.Sum and not all(
            origin is None or self.backend.has_known_history(origin, variable, self.process_set)
            for origin, variable in zip(origins or gradients, variables, strict=True)
        )
        verdicts = [
            True if gradient is None else self.backend.was_reduced(gradient, variable, self.process_set)
            for gradient, variable in zip(gradients, variables, strict=True)
        ]
        fresh = self.reduce(
            [g if v is False else None for g, v in zip(gradients, verdicts, strict=True)], variables
        )
        results = [own if new is None else new for own, new in zip(gradients, fresh, strict=True)]
        if places := [index for index, verdict in enumerate(verdicts) if verdict is None]:
            unsure, theirs = [gradients[i] for i in places], [variables[i] for i in places]
            if self.sparse_as_dense:
                unsure = list(map(self.backend.dense, unsure))
            differ = self.backend.differ(unsure, self.process_set, must=doubtful)
            settled = self.backend.cond([differ], lambda: self.reduce(unsure, theirs), lambda: unsure)
            for index, gradient in zip(places, settled, strict=True):
                results[index] = gradient
        return results

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Collective."""
        backend, results = self.backend, list(gradients)
        if not self.takes_part():
            return results
        shared, dense = set(self._shared_places(variables)), []
        # Backpropagation yields the last variables' gradients first.
        for index, gradient in reversed(list(enumerate(gradients))):
            if gradient is None:
                continue
            if index not in shared:
                if self.scale_local_gradients:
                    results[index] = backend.share(gradient, self.process_set)
            elif backend.is_sparse(gradient) and not self.sparse_as_dense:
                results[index] = backend.allreduce_sparse(gradient, self.how, f"sparse gradient {index}")
            else:
                dense.append(index)
        for number, bucket in enumerate(self._buckets(dense, variables)):
            name = f"gradient bucket {number}"
            purpose = f"{len(bucket)} gradients, whose places hash to {zlib.crc32(str(bucket).encode()):08x}"
            allreduce = partial(self._allreduce, name=name, purpose=purpose)
            tensors = [backend.dense(gradients[index]) for index in bucket]
            for index, result in zip(bucket, compressed(allreduce, tensors, self._compression), strict=True):
                results[index] = result
        return results

    def _allreduce(self, tensors: Sequence[Any], wire: str, name: str, purpose: str) -> list[Any]:
        return self.backend.allreduce(tensors, self.how._replace(wire=wire), name, purpose)

    def _shared_places(self, variables: Sequence[Any]) -> Sequence[int]:
        own = self._local + [weight for layer in self._local_layers for weight in layer.trainable_weights]
        if not own:
            return range(len(variables))
        local = {id(self.backend.unwrap(variable)) for variable in own}
        return [index for index, each in enumerate(variables) if id(self.backend.unwrap(each)) not in local]

    def _buckets(self, places: list[int], variables: Sequence[Any]) -> Iterator[list[int]]:
        limit = self.backend.bucket_bytes or math.inf
        if runtime.is_initialized():
            job = runtime.current_job()
            # On one host nothing overlaps, and each bucket is another wait for the slowest rank.
            limit = job.settings.bucket_bytes or (limit if len(job.topology.hosts) > 1 else 8 * limit)
        bucket: list[int] = []
        size = 0
        for index in places:
            bucket.append(index)
            size += self.backend.size_in_bytes(variables[index])
            if size >= limit:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket
