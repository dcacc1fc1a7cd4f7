"""A stand-in for the parts of CuPy that ringreduce and its tests use, on the CPU.

Queued work runs late and freed memory is overwritten, so that a missing wait gives wrong values.
Signatures and refusals follow CuPy 14, and addresses must lie inside an allocation.
"""

import ctypes
import os
from types import SimpleNamespace

import numpy as np

from cupy import cuda
from cupy.cuda import memory

IS_DOUBLE = True
__version__ = "14.2.0"


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, owner):
        self._values, self._owner = values, owner
        self.data = SimpleNamespace(ptr=values.ctypes.data if values.size else 0)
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

    def clip(self, lowest, highest):
        return clip(self, lowest, highest)

    def sum(self, axis):
        return _at_once(np.sum)(self, axis=axis)

    def tolist(self):
        return self.get().tolist()

    def astype(self, dtype):
        return asarray(self.get().astype(dtype))


def empty(shape, dtype):
    owner = memory.Pooled(np.dtype(dtype).itemsize * int(np.prod(shape)), cuda.get_current_stream())
    return ndarray(owner.bytes.view(dtype).reshape(shape), owner)


def asarray(values):
    values = np.array(values)
    array = empty(values.shape, values.dtype)
    array[...] = ndarray(values, None)
    return array


def _at_once(function):
    def on_host(value):
        if isinstance(value, (tuple, list)):
            return type(value)(map(on_host, value))
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return value.get() if isinstance(value, ndarray) else value

    def call(*arguments, **options):
        result = function(*on_host(arguments), **options)
        return tuple(map(asarray, result)) if isinstance(result, tuple) else asarray(result)

    return call


clip, divmod, stack, tile = map(_at_once, (np.clip, np.divmod, np.stack, np.tile))
concatenate, where = map(_at_once, (np.concatenate, np.where))  # Nothing that needs cuBLAS, such as einsum.


def _check_addresses(kernel, job):
    words = job.view("int64")
    (count, terms, stride), listed = words[-7:-4].tolist(), words[480:496].tolist()
    offsets = [index * stride for index in range(terms)] if stride else listed[:terms]
    to, origin = 1 + kernel.startswith("to_"), 1 + kernel.startswith("from_")
    for target, source, size in words[:360].reshape(3, -1).T[:count].tolist():
        memory.check(target // to, size // to)
        for offset in offsets:
            memory.check((source + offset) // origin, size // origin)


class RawModule:
    """The real kernels, compiled for the CPU by tests/gpu/conftest.py."""

    def __init__(self, *, code, options):
        self._library = ctypes.CDLL(os.environ["KERNELS_ON_CPU"])

    def get_function(self, name):
        library, kernel = self._library, getattr(self._library, name)

        def launch(grid, block, arguments):
            (job,) = arguments
            assert cuda.driver.ctxGetCurrent(), "this would use device 0"
            assert type(grid) is type(block) is type(arguments) is tuple and grid[0] > 0 < block[0] <= 1024
            assert type(job) is np.ndarray and job.size == 1 and job.nbytes == library.job_bytes() <= 4096
            by_value = job.tobytes()
            _check_addresses(name, job)
            cuda.get_current_stream().queue(lambda: library.launch(kernel, *grid, *block, by_value))

        return launch
