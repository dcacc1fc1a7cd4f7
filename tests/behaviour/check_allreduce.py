import ml_dtypes
import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.libraries import COMPLEX, DTYPES, FLOATS, INTEGERS, everyones, reduced

OPS = [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op(lib, dtype):
    for op in OPS:
        if dtype in COMPLEX and op in (hvd.Min, hvd.Max):
            continue
        for shape in [(3,), (11, 29)]:
            terms = everyones(
                shape, dtype, largest=2 if op == hvd.Product and dtype not in INTEGERS else None
            )
            tensor = lib.tensor(terms[hvd.rank()])
            lib.assert_same(lib.hvd.allreduce(tensor, op=op), reduced(terms, op))
            lib.assert_same(tensor, terms[hvd.rank()])


@pytest.mark.parametrize("shape", [(), (0,), (4, 0, 2), (1,), (6,), (33,), (129,), (2, 3, 257)])
def test_every_form(lib, shape):
    terms = everyones(shape)
    expected, api = reduced(terms, hvd.Average), lib.hvd
    forms = {
        False: [api.allreduce, lambda t: hvd.synchronize(api.allreduce_async(t))],
        True: [api.allreduce_, lambda t: hvd.synchronize(api.allreduce_async_(t))],
    }
    forms[False].append(lambda t: api.grouped_allreduce([t])[0])
    forms[False].append(lambda t: hvd.synchronize(api.grouped_allreduce_async([t]))[0])
    forms[True].append(lambda t: api.grouped_allreduce_([t])[0])
    forms[True].append(lambda t: hvd.synchronize(api.grouped_allreduce_async_([t]))[0])
    for in_place, calls in forms.items():
        for call in calls:
            tensor = lib.tensor(terms[hvd.rank()])
            result = call(tensor)
            lib.assert_same(result, expected)
            assert (result is tensor) == in_place


def test_many_slots_and_segments(lib, route):
    terms = everyones((1_500_007 if route == "default" else 5_003,))
    lib.assert_same(lib.hvd.allreduce_(lib.tensor(terms[hvd.rank()]), op=hvd.Sum), reduced(terms, hvd.Sum))


def test_strided_tensors(lib):
    terms = everyones((12, 10))
    total = reduced(terms, hvd.Sum)
    tensor = lib.tensor(terms[hvd.rank()])
    lib.assert_same(lib.hvd.allreduce(tensor.T, op=hvd.Sum), total.T)
    lib.hvd.allreduce_(tensor[1::2, ::3], op=hvd.Sum)
    expected = terms[hvd.rank()].copy()
    expected[1::2, ::3] = total[1::2, ::3]
    lib.assert_same(tensor, expected)


def test_ranks_with_different_strides(lib):
    terms = everyones((5, 5))
    own = terms[hvd.rank()]
    tensor = lib.tensor(own.T.copy()).T if hvd.rank() % 2 else lib.tensor(own)
    lib.assert_same(lib.hvd.allreduce_(tensor, op=hvd.Sum), reduced(terms, hvd.Sum))


def test_group_of_mixed_dtypes(lib):
    dtypes = ["float32", "int64", "float16", "float32", "bool", "int64", "complex64"]
    groups = [everyones((37 * seed,), dtype, seed) for seed, dtype in enumerate(dtypes)]
    results = lib.hvd.grouped_allreduce([lib.tensor(terms[hvd.rank()]) for terms in groups])
    for result, terms in zip(results, groups, strict=True):
        lib.assert_same(result, reduced(terms, hvd.Average))
    assert lib.hvd.grouped_allreduce([]) == []


def test_memory_that_a_group_holds_twice_is_reduced_once(lib):
    terms = everyones((400,))
    tensor = lib.tensor(terms[hvd.rank()])
    lib.hvd.grouped_allreduce_([tensor, tensor[100:], tensor], op=hvd.Sum)
    lib.assert_same(tensor, reduced(terms, hvd.Sum))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [4, 300])
def test_an_average_that_fits_does_not_overflow(lib, dtype, length):
    info = ml_dtypes.finfo(dtype)
    own = np.resize(np.array([info.max, -info.max, info.max / 2, 1], dtype), length)
    result = lib.array(lib.hvd.allreduce(lib.tensor(own))).astype("float64")
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result, own.astype("float64"), rtol=2 * float(info.eps))


def test_small_float16_values_survive_an_average(lib):
    own = np.full(300, 2**-24, "float16")
    lib.assert_same(lib.hvd.allreduce(lib.tensor(own)), own)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_average_is_exact_at_the_limits(lib, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    terms = np.array(
        [[low, high, low + r, high - r, low if r % 2 else high] for r in range(hvd.size())], dtype
    )
    lib.assert_same(lib.hvd.allreduce(lib.tensor(terms[hvd.rank()])), reduced(terms, hvd.Average))


@pytest.mark.parametrize("op", OPS)
def test_nan_and_infinity_reach_every_rank(lib, op):
    terms = np.ones((hvd.size(), 200), "float32")
    terms[-1, 7], terms[0, 150] = np.nan, np.inf
    lib.assert_same(lib.hvd.allreduce(lib.tensor(terms[hvd.rank()]), op=op), reduced(terms, op))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_scale_factors(lib, dtype):
    terms = everyones((150,), dtype)
    for op in [hvd.Sum, hvd.Average] + ([] if dtype in COMPLEX else [hvd.Max]):
        tensor = lib.tensor(terms[hvd.rank()])
        result = lib.hvd.allreduce(tensor, op=op, prescale_factor=-0.5, postscale_factor=4)
        lib.assert_same(result, reduced(terms * -0.5, op) * 4)
        lib.assert_same(tensor, terms[hvd.rank()])


def test_scaled_integers_are_truncated_at_each_stage(lib):
    own, size = lib.tensor(np.array([3, -3], "int32")), hvd.size()
    result = lib.hvd.allreduce(own, op=hvd.Sum, prescale_factor=0.5, postscale_factor=2.5)
    lib.assert_same(result, np.array([1, -1], "int32") * int(size * 2.5))
    result = lib.hvd.allreduce(lib.tensor(np.array([hvd.rank()], "int32")), postscale_factor=2)
    lib.assert_same(result, np.array([size - 1], "int32"))


@pytest.mark.parametrize("length", [5, 1000])
def test_all_ranks_get_the_same_bits_every_time(lib, length):
    own = np.random.default_rng(hvd.rank()).standard_normal(length).astype("float32")
    results = set()
    for others in range(3):
        handles = [lib.hvd.allreduce_async(lib.tensor(own[:3])) for _ in range(others)]
        results.add(lib.array(lib.hvd.allreduce(lib.tensor(own))).tobytes())
        list(map(hvd.synchronize, handles))
    assert len(set().union(*hvd.allgather_object(results))) == 1


def test_the_average_argument_is_deprecated(lib):
    one = lib.tensor(np.ones(1))
    with pytest.deprecated_call():
        lib.assert_same(lib.hvd.allreduce(one, average=False), np.full(1, float(hvd.size())))
    with pytest.raises(ValueError, match="not both"):
        lib.hvd.allreduce(one, average=True, op=hvd.Sum)
