"""Keras on JAX. Compiled code calls back into Python, in program order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

import ringreduce
from ringreduce.collectives.arrays import ARRAYS
from ringreduce.collectives.compression import Compressor, compressed
from ringreduce.keras.backends.base import Backend, Reduction


class _Collectives:
    """NumPy's, on JAX arrays. Only allreduce, whose result has a known shape, can be traced."""

    def allreduce(self, tensor: Any, **options: Any) -> Any:
        compression = options.pop("compression")

        def reduce(tensors: Sequence[Any], wire: str) -> list[Any]:
            options["compression"] = compression if wire else Compressor
            return _on_host(lambda arrays: [ringreduce.allreduce(arrays[0], **options)], tensors)

        if isinstance(tensor, jax.core.Tracer):
            return compressed(reduce, [tensor], compression)[0]
        return self.__getattr__("allreduce")(tensor, compression=compression, **options)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        collective = getattr(ringreduce, name)
        return lambda tensor, **options: jax.numpy.asarray(collective(np.asarray(tensor), **options))


class Jax(Backend):
    collectives: Any = _Collectives()

    def is_eager(self) -> bool:
        return False

    def allreduce(self, tensors: Sequence[Any], how: Reduction, name: str, purpose: str = "") -> list[Any]:
        return _on_host(lambda arrays: how.run(ARRAYS, arrays, name, purpose), tensors)

    def cond(self, conditions: Sequence[Any], if_any: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.lax.cond(jax.numpy.array(conditions).any(), if_any, otherwise)

    def dense(self, gradient: Any) -> Any:
        return gradient.todense() if hasattr(gradient, "todense") else gradient


def _on_host(work: Callable[[list[Any]], list[Any]], tensors: Sequence[Any]) -> list[Any]:
    like = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in tensors]
    return list(io_callback(lambda *own: work(list(map(np.asarray, own))), like, *tensors, ordered=True))


JAX = Jax()
