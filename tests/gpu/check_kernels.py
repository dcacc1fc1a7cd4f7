"""Every kernel at every alignment, inside ranks. `make test-gpu` also runs these under compute-sanitizer."""

import os

import numpy as np
import pytest

import ringreduce as hvd
from ringreduce._native import Buffer, Element, Operation, Reduction
from ringreduce.transports.cuda.gpu import Gpu
from tests.behaviour.libraries import COMPLEX, DTYPES, FLOATS, everyones, reduced

LENGTHS = [1, 4099, 3, 8, 17000, 2]  # Packed together, they start at odd places and span several tiles.


@pytest.fixture(autouse=True)
def exact_allocations(lib):
    """Inside a pool's block, the sanitizer would not see an access beyond an array."""
    if os.environ.get("CHECK_UNPOOLED"):
        lib.cupy.cuda.set_allocator(None)


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_and_reducing(lib, route, dtype):
    lengths = LENGTHS if route == "default" else LENGTHS[::2][:2]
    groups = [everyones((n + 1,), dtype, n, largest=2) for n in lengths]
    op = hvd.Product if dtype in COMPLEX else hvd.Average if dtype in FLOATS else hvd.Sum
    whole = [lib.tensor(each[hvd.rank()]) for each in groups]
    lib.hvd.grouped_allreduce_([tensor[index % 2 :] for index, tensor in enumerate(whole)], op=op)
    for index, (tensor, terms) in enumerate(zip(whole, groups, strict=True)):
        expected = reduced(terms, op)
        expected[: index % 2] = terms[hvd.rank(), : index % 2]
        lib.assert_same(tensor, expected)


def buffer(tensors):
    return Buffer(
        [each.data_ptr() if hasattr(each, "data_ptr") else each.data.ptr for each in tensors],
        [each.nbytes for each in tensors],
    )


def on_our_stream(lib, work):
    """Calls work(gpu) as a launch would, once the current stream's work is done."""
    lib.array(lib.hvd.allreduce(lib.tensor(np.ones(1))))
    gpu = Gpu.own
    with gpu.on_our_stream():
        work(gpu)
        gpu.wait(gpu.mark(gpu.stream))


@pytest.mark.parametrize("dtype", FLOATS)
def test_scaling_in_vectors_gives_the_cpus_bits(lib, dtype):
    arrays = [np.random.default_rng(n).standard_normal(n).astype(dtype) for n in LENGTHS[::-1]]
    tensors, packed = list(map(lib.tensor, arrays)), lib.tensor(np.zeros(sum(LENGTHS), dtype))
    how = Reduction(Element[dtype], Operation.sum, 1, 0.375)
    on_our_stream(lib, lambda gpu: gpu.memory.scale(buffer([packed]), buffer(tensors), how))
    wide = "float64" if dtype == "float64" else "float32"
    lib.assert_same(packed, (np.concatenate(arrays).astype(wide) * 0.375).astype(dtype))


@pytest.mark.parametrize("wire", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale", [2.0**-100, 1, 2.0**124])
def test_narrowing_and_widening(lib, wire, scale):
    arrays = [np.random.default_rng(n).uniform(1, 8, n).astype("float32") for n in [16, *LENGTHS]]
    arrays[2][[5, 6]] = -np.inf, np.nan
    tensors = [lib.tensor(array * np.float32(scale)) for array in arrays]
    packed, peak = lib.tensor(np.zeros(16 + sum(LENGTHS), wire)), lib.tensor(np.full(1, 1e38, "float32"))
    how, place = Reduction(Element.float32, Operation.sum, 2, 1, Element[wire]), buffer([peak]).runs()[0][0]

    def work(gpu):
        gpu.memory.find_peak(place, buffer(tensors))
        gpu.memory.narrow(buffer([packed]), buffer(tensors), how.wire, 0.25, place)
        gpu.memory.widen(buffer(tensors), buffer([packed]), how, 4, place)

    on_our_stream(lib, work)
    assert lib.array(peak)[0] == np.nanmax(np.concatenate(arrays)) * np.float32(scale)
    for tensor, array in zip(tensors, arrays, strict=True):
        lib.assert_same(tensor, array.astype(wire).astype("float32") * np.float32(scale / 2))


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_a_narrow_wire_rounds_and_does_not_overflow(lib, route, name):
    compression, length = getattr(lib.hvd.Compression, name), 9000 if route == "default" else 300
    terms = np.random.default_rng(0).uniform(0.5, 1, (hvd.size(), length)) * np.finfo("float32").max
    terms[:, 7] = np.finfo("float32").max
    average = lib.array(
        lib.hvd.allreduce(lib.tensor(terms[hvd.rank()].astype("float32")), compression=compression)
    )
    np.testing.assert_allclose(
        average, terms.mean(0), (hvd.size() + 1) * {"fp16": 2**-11, "bf16": 2**-8}[name]
    )
    if route == "nccl":
        assert not np.allclose(average, terms.mean(0), 1e-5)
