import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.libraries import everyones, reduced
from tests.behaviour.routes import DEVICE

ROUNDING = {"fp16": 2**-11, "bf16": 2**-8}
either = pytest.mark.parametrize("name", ROUNDING)


def assert_near(actual, terms, op, name, rows=slice(None)):
    """A term is rounded at each hop, and the result once more."""
    bound = (hvd.size() + 1) * ROUNDING[name] * reduced(abs(terms), op)[rows]
    assert actual.dtype == terms.dtype
    assert (abs(actual - reduced(terms, op)[rows]) <= bound).all()


def crosses_hosts(route):
    return hvd.size() > 1 and route in ("ring", "hierarchical")


@either
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e-30), ("float32", 1e25), ("float64", 1e200)])
def test_sums_of_any_magnitude_are_rounded_alike_on_every_rank(lib, route, name, dtype, scale):
    compression = getattr(lib.hvd.Compression, name)
    terms = everyones((7 * 43,), dtype) * np.dtype(dtype).type(scale)
    for op in hvd.Sum, hvd.Average:
        pieces = [lib.tensor(each) for each in np.split(terms[hvd.rank()], [5, 5, 100])]
        results = lib.hvd.grouped_allreduce(pieces, op=op, compression=compression)
        result = np.concatenate(list(map(lib.array, results)))
        assert_near(result, terms, op, name)
        assert len(set(hvd.allgather_object(result.tobytes()))) == 1
        if DEVICE == "cpu":
            plain = np.concatenate(list(map(lib.array, lib.hvd.grouped_allreduce(pieces, op=op))))
            assert np.array_equal(result, plain) != crosses_hosts(route)

        share = lib.hvd.reducescatter(lib.tensor(terms[hvd.rank()]), op=op, compression=compression)
        rows = np.array_split(np.arange(terms.shape[1]), hvd.size())[hvd.rank()]
        assert_near(lib.array(share), terms, op, name, rows)


@either
def test_infinity_and_nan_arrive_and_spare_their_neighbours(lib, name):
    own = np.full(300, 2.0**20, "float32")
    if hvd.rank() == hvd.size() - 1:
        own[[3, 150, 299]] = np.inf, np.nan, -np.inf
    expected = np.full(300, 2.0**20 * hvd.size(), "float32")
    expected[[3, 150, 299]] = np.inf, np.nan, -np.inf
    compression = getattr(lib.hvd.Compression, name)
    lib.assert_same(lib.hvd.allreduce(lib.tensor(own), op=hvd.Sum, compression=compression), expected)


@pytest.mark.parametrize(
    ("dtype", "op", "length"),
    [
        ("int32", hvd.Sum, 300),
        ("complex64", hvd.Sum, 300),
        ("float32", hvd.Max, 300),
        ("float32", hvd.Sum, 9),
    ],
)
def test_what_gains_nothing_from_rounding_is_exact(lib, dtype, op, length):
    terms = everyones((length,), dtype)
    result = lib.hvd.allreduce(lib.tensor(terms[hvd.rank()]), op=op, compression=lib.hvd.Compression.bf16)
    lib.assert_same(result, reduced(terms, op))


def test_a_rank_that_has_joined_speaks_16_bits_too(lib):
    if hvd.rank() > 0:
        ones = lib.tensor(np.ones(300, "float32"))
        total = lib.hvd.allreduce(ones, op=hvd.Sum, compression=lib.hvd.Compression.fp16)
        lib.assert_same(total, np.full(300, hvd.size() - 1, "float32"))
    hvd.join()


def test_the_ranks_must_agree(lib):
    tensor, options = lib.tensor(np.ones(3, "float32")), lib.hvd.Compression
    with pytest.raises(TypeError, match=r"rank \d: compression must be one of"):
        lib.hvd.allreduce(tensor, compression="fp16")
    with pytest.raises(ValueError, match=r"PowerSGD .* only in .*DistributedOptimizer"):
        lib.hvd.allreduce(tensor, compression=options.powersgd(rank=2))
    if hvd.size() > 1:
        with pytest.raises(RuntimeError, match=r"(?s)its compression.*no compression.*to float16"):
            lib.hvd.allreduce(tensor, compression=options.fp16 if hvd.rank() else options.none)


def test_a_subclass_that_changes_a_method_has_its_methods_called(lib):
    class Clipping(lib.hvd.Compression.fp16):
        @classmethod
        def compress(cls, tensor):
            return super().compress(tensor.clip(0, 2))

    result = lib.hvd.allreduce(lib.tensor(np.array([1 + 2**-12, 9], "float32")), compression=Clipping)
    lib.assert_same(result, np.array([1, 2], "float32"))
