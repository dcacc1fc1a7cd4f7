import re

import numpy as np
import pytest

import ringreduce as hvd
from tests.behaviour.check_coordination import need_ranks

ONES = np.ones((2, 3), "float32")

# What the last rank does differently, and what every rank must then be told.
DISAGREEMENTS = {
    "its shape": lambda api, t, odd, name: api.allreduce(t(ONES[: 2 - odd]), name=name),
    "its dtype": lambda api, t, odd, name: api.allreduce(t(ONES.astype("int32") if odd else ONES), name=name),
    "its op": lambda api, t, odd, name: api.allreduce(t(ONES), op=hvd.Sum if odd else hvd.Max, name=name),
    "its scale factors": lambda api, t, odd, name: api.allreduce(t(ONES), prescale_factor=1 + odd, name=name),
    "its root rank": lambda api, t, odd, name: api.broadcast(t(ONES), int(odd), name=name),
    "the number of tensors": lambda api, t, odd, name: api.grouped_allreduce(
        [t(ONES)] * (1 + odd), name=name
    ),
    "the shape of tensor 1": lambda api, t, odd, name: api.grouped_allgather(
        [t(ONES), t(ONES[:, : 3 - odd])], name=name
    ),
    "which collective": lambda api, t, odd, name: (api.allgather if odd else api.allreduce)(
        t(ONES), name=name
    ),
}


@pytest.mark.parametrize("name", [None, "x"])
@pytest.mark.parametrize("aspect", DISAGREEMENTS)
def test_ranks_that_disagree(lib, aspect, name):
    need_ranks(2)
    call = DISAGREEMENTS[aspect]
    for _ in range(2):  # The second time, the others' request is in the cache.
        with pytest.raises(hvd.HorovodInternalError, match=f"the ranks disagree on {aspect}") as raised:
            call(lib.hvd, lib.tensor, hvd.rank() == hvd.size() - 1, name)
        assert len(set(hvd.allgather_object(str(raised.value)))) == 1
        call(lib.hvd, lib.tensor, False, name)


def test_the_error_gives_each_ranks_values_and_call_site(route):
    need_ranks(4)
    with pytest.raises(RuntimeError) as raised:
        hvd.allreduce(np.ones((25, 15 if hvd.rank() == 1 else 17), "float32"), name="decoder.logits")
    site = f"check_bad_input.py:{raised.tb.tb_lineno}"
    assert re.sub(" +", " ", str(raised.value)).splitlines()[:3] == [
        "allreduce 'decoder.logits': the ranks disagree on its shape.",
        f" ranks 0, 2-{hvd.size() - 1} float32 (25, 17) {site}",
        f" rank 1 float32 (25, 15) {site}",
    ]


def test_a_mismatch_spares_the_requests_around_it(route):
    need_ranks(2)
    tensors = [np.ones(2), np.ones(2 + hvd.rank()), np.ones(2)]
    before, bad, after = (hvd.allreduce_async_(each, op=hvd.Sum) for each in tensors)
    with pytest.raises(hvd.MismatchError):
        hvd.synchronize(bad)
    assert (tensors[1] == 1).all()
    assert hvd.synchronize(before).tolist() == hvd.synchronize(after).tolist() == [hvd.size()] * 2


REFUSALS = {
    "op must be one of": lambda api, t: api.allreduce(t(ONES), op=17),
    "complex numbers have no Max": lambda api, t: api.allreduce(t(ONES.astype("complex64")), op=hvd.Max),
    "bool tensors cannot be scaled": lambda api, t: api.allreduce(t(ONES > 0), prescale_factor=2),
    "the scale factors must be finite": lambda api, t: api.allreduce(t(ONES), postscale_factor=np.nan),
    "root_rank must be one of": lambda api, t: api.broadcast(t(ONES), hvd.size()),
    "a 0-d tensor": lambda api, t: api.reducescatter(t(ONES[0, 0])),
    "splits must be": lambda api, t: api.alltoall(t(ONES), [0.5] * hvd.size()),
    "splits .* add up to": lambda api, t: api.alltoall(t(ONES), [3] * hvd.size()),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals_name_the_rank_and_the_cause(lib, cause):
    with pytest.raises(ValueError, match=f"on rank {hvd.rank()}: {cause}"):
        REFUSALS[cause](lib.hvd, lib.tensor)
    hvd.barrier()


def test_what_numpy_cannot_send(route):
    for array in np.array(["text"]), np.ones(2, ">f4"), np.ma.masked_array([1.0]), [object()]:
        with pytest.raises(TypeError, match=f"allreduce on rank {hvd.rank()}"):
            hvd.allreduce(array)
    with pytest.raises(ValueError, match="read-only"):
        hvd.allreduce_(np.broadcast_to(1.0, 3))
    with pytest.raises(TypeError, match="in place"):
        hvd.allreduce_([1.0])
    assert hvd.allreduce(2.5) == 2.5
