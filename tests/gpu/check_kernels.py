"""Every kernel at every alignment, inside ranks. `make test-gpu` also runs these under compute-sanitizer."""

import os

import ml_dtypes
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


def on_our_stream(lib, tensors, work):
    """Calls work(gpu) as a launch would, once the tensors are ready."""
    lib.array(lib.hvd.allreduce(tensors[0]))
    gpu = Gpu.own
    with gpu.on_our_stream():
        work(gpu)
        gpu.wait(gpu.mark(gpu.stream))


@pytest.mark.parametrize("dtype", FLOATS)
def test_scaling_in_vectors_gives_the_cpus_bits(lib, dtype):
    arrays = [np.random.default_rng(n).standard_normal(n).astype(dtype) for n in LENGTHS[::-1]]
    tensors, packed = list(map(lib.tensor, arrays)), lib.tensor(np.zeros(sum(LENGTHS), dtype))
    how = Reduction(Element[dtype], Operation.sum, 1, 0.375)
    on_our_stream(lib, [packed], lambda gpu: gpu.memory.scale(buffer([packed]), buffer(tensors), how))
    wide = "float64" if dtype == "float64" else "float32"
    lib.assert_same(packed, (np.concatenate(arrays).astype(wide) * 0.375).astype(dtype))


def test_narrowing_and_widening(lib):
    arrays = [np.random.default_rng(n).standard_normal(n).astype("float32") for n in [16, *LENGTHS]]
    tensors, packed = list(map(lib.tensor, arrays)), lib.tensor(np.zeros(16 + sum(LENGTHS), "bfloat16"))

    def work(gpu):
        gpu.memory.narrow(buffer([packed]), buffer(tensors), 0.25)
        gpu.memory.widen(
            buffer(tensors), buffer([packed]), Reduction(Element.float32, Operation.sum, 2, 1), 4
        )

    on_our_stream(lib, [packed], work)
    for tensor, array in zip(tensors, arrays, strict=True):
        lib.assert_same(tensor, array.astype("bfloat16").astype("float32") / 2)


@pytest.mark.parametrize("wire", [Element.float16, Element.bfloat16])
def test_a_narrow_wire_does_not_overflow(lib, wire):
    size, transport = hvd.size(), lambda: hvd.global_process_set.coordinator().group.gpu.transport
    terms = np.abs(everyones((size, 101))) + 1
    terms[:, :, 7] = np.finfo("float32").max
    tensor, total, part = (lib.tensor(terms[hvd.rank()][:rows]) for rows in (size, size, 1))
    how = Reduction(Element.float32, Operation.sum, size, 1, wire)

    def work(gpu):
        transport().allreduce(buffer([tensor]), buffer([total]), how)
        transport().reducescatter(buffer([tensor]).split(size, 4), buffer([part]), how)

    on_our_stream(lib, [tensor], work)
    expected, tolerance = terms.astype("float64").mean(0), size * float(ml_dtypes.finfo("bfloat16").eps)
    np.testing.assert_allclose(lib.array(total), expected, tolerance)
    np.testing.assert_allclose(lib.array(part)[0], expected[hvd.rank()], tolerance)
    if type(transport()).__name__ == "Nccl":
        assert not np.allclose(lib.array(total), expected, 1e-5)
