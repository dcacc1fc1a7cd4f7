import ml_dtypes
import numpy as np
import pytest

from ringreduce._native import (
    Buffer,
    Element,
    Operation,
    Reduction,
    combine,
    combine_packed,
    instruction_sets,
    pack,
    packed_size,
    unpack,
    use_instruction_set,
)
from ringreduce.transports.host_memory import HOST
from tests.behaviour.libraries import FLOATS, INTEGERS

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}


@pytest.fixture(autouse=True, params=instruction_sets())
def instruction_set(request):
    use_instruction_set(request.param)
    with np.errstate(all="ignore"):
        yield
    use_instruction_set(instruction_sets()[0])


def combined(terms, operation="sum", divisor=1, scale=1):
    target = np.empty_like(terms[0])
    how = Reduction(Element[target.dtype.name], Operation[operation], divisor, scale)
    combine(HOST.buffer(target), [(HOST.buffer(term), 1) for term in terms], how)
    return target


def assert_equal(actual, expected):
    wide = "float64" if actual.dtype.name in FLOATS else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(actual.dtype).astype(wide))


@pytest.mark.parametrize("operation", UFUNCS)
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_random_bits_give_what_numpy_gives(dtype, operation):
    terms = np.frombuffer(
        np.random.default_rng(0).bytes(3 * 70_001 * np.dtype(dtype).itemsize), dtype
    ).reshape(3, -1)
    wide = terms.astype("float32") if dtype in ("float16", "bfloat16") else terms
    ufunc = UFUNCS[operation]
    assert_equal(combined(terms, operation), ufunc(ufunc(wide[0], wide[1]), wide[2]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale", [0.5, 1.0004883, 1 / 3, 1000])
def test_every_16_bit_value_is_rounded_to_nearest_even(dtype, scale):
    values = np.arange(1 << 16, dtype="uint16").view(dtype)
    assert_equal(combined([values], scale=scale), values.astype("float32") * np.float32(scale))


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_average_keeps_the_largest_and_the_smallest_values_side_by_side(dtype):
    info = ml_dtypes.finfo(dtype)
    values = np.resize(np.array([info.max, info.smallest_subnormal, -info.max, np.inf, np.nan], dtype), 333)
    assert_equal(combined([values] * 4, divisor=4), values)


def there_and_back(values, wire):
    how = Reduction(Element[values.dtype.name], Operation.sum, 1, 1, Element[wire])
    packed, result = np.empty(packed_size(values.nbytes, how), "uint8"), np.empty_like(values)
    pack(HOST.buffer(packed), HOST.buffer(values), how)
    unpack(HOST.buffer(result), HOST.buffer(packed), how)
    return result, packed, how


@pytest.mark.parametrize("wire", ["float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_packing_rounds_to_nearest_at_any_magnitude(dtype, wire):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    plain = random.uniform(-4, 4, (4, 512)).astype("float32")
    plain[:, 7:10] = np.inf, np.nan, 0
    scales = np.ldexp(np.ones((4, 1), dtype), [[0], [info.maxexp - 4], [info.minexp + 30], [17]])
    result, _, _ = there_and_back((plain * scales).ravel()[:-3], wire)
    assert_equal(result, ((plain * 4096).astype(wire).astype(dtype) / 4096 * scales).ravel()[:-3])
    for extremes in [info.max, -info.max, np.inf], [info.smallest_normal, 0]:
        assert there_and_back(np.array(extremes, dtype), wire)[0].tolist() == extremes


def test_a_result_that_is_passed_on_is_what_the_others_unpack():
    first, second = np.random.default_rng(0).normal(size=(2, 1300)).astype("float32")
    rounded, arrived, how = there_and_back(first, "float16")
    terms = (HOST.buffer(arrived), 2), (Buffer.join(HOST.buffer(second).split(7, 4)[::-1]), 1)
    total = 2 * rounded + np.concatenate(np.array_split(second, 7)[::-1])
    result, packed = np.empty_like(first), np.empty_like(arrived)
    combine_packed(Buffer.at(0, 0), HOST.buffer(result), *terms, how)
    assert_equal(result, total)
    combine_packed(HOST.buffer(packed), HOST.buffer(result), *terms, how)
    for actual, expected in zip((result, packed), there_and_back(total, "float16"), strict=False):
        assert_equal(actual, expected)


def test_scaled_integers_saturate():
    assert combined([np.array([100, -100, 7], "int8")], scale=1.5).tolist() == [127, -128, 10]
    assert combined([np.array([2**62 + 2], "int64")], scale=0.5).tolist() == [2**61 + 1]


def test_buffers_that_are_scattered_differently():
    first, second, target = np.arange(100.0), np.arange(100.0) ** 2, np.zeros(100)

    def reversed_halves(array, at):
        return Buffer.join([HOST.buffer(array[at:]), HOST.buffer(array[:0]), HOST.buffer(array[:at])])

    terms = [(reversed_halves(first, 10), 1), (reversed_halves(second, 77), 2)]
    combine(reversed_halves(target, 40), terms, Reduction(Element.float64, Operation.sum, 1, 1))
    assert_equal(np.roll(target, -40), np.roll(first, -10) + 2 * np.roll(second, -77))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("ranks", [2, 7])
def test_an_average_of_integers_is_exact_at_every_magnitude(dtype, ranks):
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    terms = generator.integers(limits.min, limits.max, (ranks, limits.bits, 300), dtype, endpoint=True)
    terms >>= np.arange(limits.bits, dtype=dtype)[:, None]
    result, how = np.empty_like(terms[0]), Reduction(Element[dtype], Operation.sum, ranks, 1)
    combine(HOST.buffer(result), [(HOST.buffer(each), 1) for each in terms], how)
    sums = terms.astype(object).sum(0)
    assert (result == np.sign(sums) * (abs(sums) // ranks)).all()
