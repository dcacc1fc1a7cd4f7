"""Lets one check speak for every array library. Values are made and compared in NumPy."""

import time

import ml_dtypes
import numpy as np

import ringreduce
from ringreduce.transports.cuda.gpu import using

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = [*INTEGERS, *FLOATS, *COMPLEX, "bool"]
DELAY_CYCLES = 200_000_000  # About 0.1 s.


class NumPy:
    hvd = ringreduce

    def tensor(self, array):
        return np.array(array)

    def array(self, tensor):
        assert isinstance(tensor, np.ndarray)
        return tensor

    def assert_same(self, tensor, expected):
        actual = self.array(tensor)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.dtype == ml_dtypes.bfloat16:
            actual, expected = actual.astype("float32"), expected.astype("float32")
        if not np.array_equal(actual, expected):
            np.testing.assert_array_equal(actual, expected)


class Torch(NumPy):
    device = "cpu"

    def __init__(self):
        import torch

        import ringreduce.torch

        self.torch, self.hvd = torch, ringreduce.torch

    def tensor(self, array):
        array = np.array(array)
        if array.dtype == ml_dtypes.bfloat16:
            return self.torch.from_numpy(array.view("int16")).view(self.torch.bfloat16).to(self.device)
        return self.torch.from_numpy(array).to(self.device)

    def array(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return tensor.cpu().view(self.torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.detach().cpu().numpy()


class TorchOnCuda(Torch):
    device = "cuda"

    def __init__(self):
        super().__init__()
        cuda = self.torch.cuda
        cuda.set_device(ringreduce.rank() % cuda.device_count())
        self.stream, self.on, self.on_cpu = cuda.Stream, cuda.stream, self.torch.from_numpy

    def array(self, tensor):
        assert tensor.is_cuda
        return super().array(tensor)

    def delay(self):
        """Keeps the current stream busy."""
        self.torch.cuda._sleep(DELAY_CYCLES)


class CuPy(NumPy):
    on_cpu = staticmethod(np.array)

    def __init__(self):
        import cupy

        self.cupy = cupy
        cupy.cuda.Device(ringreduce.rank() % cupy.cuda.runtime.getDeviceCount()).use()

    def tensor(self, array):
        return self.cupy.asarray(np.array(array))

    def array(self, tensor):
        return tensor.get()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return using(self.cupy, stream)

    def delay(self):
        """Keeps the current stream busy."""
        if hasattr(self.cupy, "IS_DOUBLE"):
            return self.cupy.cuda.get_current_stream().queue(lambda: time.sleep(0.1))
        loop = f"for (long long start = clock64(); clock64() - start < {DELAY_CYCLES};) {{}}"
        self.cupy.RawKernel(f'extern "C" __global__ void spin() {{ {loop} }}', "spin")((1,), (1,), ())


LIBRARIES = {
    "cpu": {"numpy": NumPy, "torch": Torch},
    "cuda": {"cupy": CuPy, "torch": TorchOnCuda},
    "double": {"cupy": CuPy},  # tests/gpu/double is on the path.
}


def values(rank, shape, dtype="float32", seed=0, largest=None):
    """Differs from element to element and rank to rank. Whole numbers, so that float sums are exact."""
    random = np.random.default_rng([seed, rank])
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.7)
    if dtype in INTEGERS and largest is None:
        return np.asarray(
            random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        )
    largest = largest or {"float16": 250, "bfloat16": 30}.get(dtype, 1_000_000)
    real, imaginary = random.integers(0 if dtype[0] == "u" else -largest, largest + 1, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype in COMPLEX else real).astype(dtype)


def everyones(shape, dtype="float32", seed=0, largest=None):
    return np.stack([values(rank, shape, dtype, seed, largest) for rank in range(ringreduce.size())])


def reduced(terms, op):
    """What reducing along the first axis must give."""
    dtype, ranks = terms.dtype, len(terms)
    if op == ringreduce.Average and dtype.kind in "iub":
        totals = terms.reshape(ranks, -1 if terms.size else 0).astype(object).sum(0)
        return np.array([abs(t) // ranks * (1 if t > 0 else -1) for t in totals], dtype).reshape(
            terms.shape[1:]
        )
    if op == ringreduce.Average and dtype.kind == "c":
        return np.asarray(reduced(terms.real, op) + 1j * reduced(terms.imag, op)).astype(dtype)
    wide = terms.astype("float32") if dtype.name in ("float16", "bfloat16") else terms
    ufunc = {ringreduce.Min: np.minimum, ringreduce.Max: np.maximum, ringreduce.Product: np.multiply}
    result = ufunc.get(op, np.add).reduce(wide, dtype=wide.dtype)
    return np.asarray(result / wide.dtype.type(ranks) if op == ringreduce.Average else result).astype(dtype)
