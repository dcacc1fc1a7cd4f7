"""A stand-in for the parts of CuPy that ringreduce and its tests use, on the CPU.

Queued work runs late and freed memory is overwritten, so that a missing wait gives wrong values.
"""

import ctypes
import os
import weakref
from types import SimpleNamespace

import numpy as np

from cupy import cuda

IS_DOUBLE = True


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, owner):
        self._values, self._owner = values, owner
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        self.device = cuda.Device(cuda.runtime.getDevice())
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        self.flags = values.flags

    @property
    def T(self):
        return ndarray(self._values.T, self._owner)

    def __len__(self):
        return len(self._values)

    def view(self, dtype):
        return ndarray(self._values.view(dtype), self._owner)

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous else self.copy()
        return ndarray(source._values.reshape(*shape), source._owner)

    def __getitem__(self, key):
        return ndarray(self._values[key], self._owner)

    def __setitem__(self, key, source):
        target, values = self._values, source._values
        cuda.get_current_stream().queue(lambda: target.__setitem__(key, values))

    def __array_ufunc__(self, ufunc, method, *inputs, out=()):
        return _at_once(ufunc)(*inputs, *out)

    def copy(self):
        twin = empty(self.shape, self.dtype)
        twin[...] = self
        return twin

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._values.copy()

    def tolist(self):
        return self.get().tolist()

    def astype(self, dtype):
        return asarray(self.get().astype(dtype))


class _Allocation:
    """As in CuPy's pool, the stream that it was made on may use its memory again as soon as it is freed."""

    def __init__(self, values):
        raw = values.reshape(-1).view("uint8")
        raw.fill(0x55)
        weakref.finalize(self, cuda.get_current_stream().queue, lambda: raw.fill(0x55)).atexit = False


def empty(shape, dtype):
    values = np.empty(shape, dtype)
    cuda.reserve(values.nbytes)
    return ndarray(values, _Allocation(values))


def asarray(values):
    values = np.array(values)
    array = empty(values.shape, values.dtype)
    array[...] = ndarray(values, None)
    return array


def _at_once(function):
    def on_host(value):
        if isinstance(value, (tuple, list)):
            return type(value)(map(on_host, value))
        return value.get() if isinstance(value, ndarray) else value

    def call(*arguments, **options):
        result = function(*on_host(arguments), **options)
        return tuple(map(asarray, result)) if isinstance(result, tuple) else asarray(result)

    return call


clip, divmod, stack, tile = map(_at_once, (np.clip, np.divmod, np.stack, np.tile))
concatenate, einsum, where = map(_at_once, (np.concatenate, np.einsum, np.where))


class RawModule:
    """The real kernels, compiled for the CPU by tests/gpu/conftest.py."""

    def __init__(self, *, code, options):
        self._library = ctypes.CDLL(os.environ["KERNELS_ON_CPU"])

    def get_function(self, name):
        library, kernel = self._library, getattr(self._library, name)

        def launch(grid, block, arguments):
            (job,) = arguments
            assert grid[0] > 0 and job.size == 1 and job.nbytes == library.job_bytes() <= 4096
            by_value = job.tobytes()
            cuda.get_current_stream().queue(lambda: library.launch(kernel, *grid, *block, by_value))

        return launch
