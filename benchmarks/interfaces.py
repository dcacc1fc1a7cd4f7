"""The kinds of tensor that collectives take. Inputs are made, and results checked, as PyTorch's."""

from __future__ import annotations

from typing import Any, Callable

import torch

Call = Callable[[list[Any]], list[Any]]  # From inputs to results.

OF_TENSORFLOW = ("tf_eager", "tf_function", "tf_xla")


class Interface:
    """PyTorch's tensors. Peers have no interface for NumPy, so they get this one there, at no cost."""

    def __init__(self, api: Any = None) -> None:
        self.api = api

    def give(self, tensor: torch.Tensor) -> Any:
        return tensor

    def take(self, result: Any) -> torch.Tensor:
        return result

    def prepare(self, call: Call) -> Call:
        return call


class NumPy(Interface):
    def give(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy()

    def take(self, result: Any) -> torch.Tensor:
        return torch.from_numpy(result)


class CuPy(Interface):
    """Without an `api`, the same memory as PyTorch's tensors, for gloo."""

    def __init__(self, api: Any, rank: int) -> None:
        import cupy

        super().__init__(api)
        self._cupy = cupy
        self._device = cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount())
        self._device.use()

    def give(self, tensor: torch.Tensor) -> Any:
        array = self._cupy.asarray(tensor.numpy())
        self._device.synchronize()
        return array if self.api else torch.from_dlpack(array)

    def take(self, result: Any) -> torch.Tensor:
        return torch.from_numpy(result.get()) if self.api else result.cpu()

    def prepare(self, call: Call) -> Call:
        def to_the_end(inputs: list[Any]) -> list[Any]:
            results = call(inputs)
            self._device.synchronize()
            return results

        return to_the_end


class TensorFlow(Interface):
    def __init__(self, api: Any, name: str) -> None:
        import tensorflow

        super().__init__(api)
        self._tf, self._name = tensorflow, name

    def give(self, tensor: torch.Tensor) -> Any:
        return self._tf.constant(tensor.numpy())

    def take(self, result: Any) -> torch.Tensor:
        return torch.from_numpy(result.numpy())

    def prepare(self, call: Call) -> Call:
        if self._name == "tf_eager":
            return call
        return self._tf.function(call, autograph=False, jit_compile=self._name == "tf_xla")
