"""The gradient of each collective, as Horovod scales it. Rank r's upstream is r + 1 times a ramp."""

import pytest
import torch

import ringreduce.torch as hvd

pytestmark = pytest.mark.usefixtures("route")


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape) + 1


def gradient(collective, rows):
    x = torch.ones(rows, 2, dtype=torch.float64, requires_grad=True)
    y = collective(x)
    y.backward(ramp(*y.shape) * (hvd.rank() + 1))
    return x.grad


def mean_weight():
    return (hvd.size() + 1) / 2


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum, hvd.Max])
def test_allreduce(op):
    weight = {hvd.Average: mean_weight(), hvd.Sum: mean_weight() * hvd.size(), hvd.Max: hvd.size()}[op]
    grad = gradient(lambda x: hvd.allreduce(x, op=op, prescale_factor=2, postscale_factor=3), 4)
    torch.testing.assert_close(grad, ramp(4, 2) * weight * 6)


def test_allgather():
    rows = [rank + 1 for rank in range(hvd.size())]
    expected = ramp(sum(rows), 2).split(rows)[hvd.rank()] * mean_weight()
    torch.testing.assert_close(gradient(hvd.allgather, rows[hvd.rank()]), expected)
    torch.testing.assert_close(
        gradient(lambda x: torch.cat(hvd.allgather_ragged(x)), len(expected)), expected
    )


def test_broadcast():
    expected = ramp(3, 2) * mean_weight() * (hvd.rank() == 1)
    torch.testing.assert_close(gradient(lambda x: hvd.broadcast(x, 1), 3), expected)


def test_alltoall():
    rank, size = hvd.rank(), hvd.size()
    grad = gradient(lambda x: hvd.alltoall(x, [rank + 1] * size)[0], (rank + 1) * size)
    rows = ramp(size * (size + 1) // 2, 2).split([each + 1 for each in range(size)])[rank]
    torch.testing.assert_close(grad, torch.cat([rows * (each + 1) for each in range(size)]))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_reducescatter(op):
    rows = [2] + [1] * (hvd.size() - 1)
    expected = torch.cat([ramp(count, 2) * (rank + 1) for rank, count in enumerate(rows)])
    grad = gradient(lambda x: hvd.reducescatter(x, op=op, prescale_factor=2), sum(rows))
    torch.testing.assert_close(grad, expected * 2 * (hvd.size() if op == hvd.Sum else 1))


@pytest.mark.parametrize("grouped", [hvd.grouped_allreduce, hvd.grouped_allgather, hvd.grouped_reducescatter])
def test_a_group_of_which_each_rank_uses_another_part(grouped):
    tensors = [torch.ones(hvd.size(), requires_grad=True) for _ in range(2)]
    *results, counts = grouped([*tensors, torch.ones(hvd.size(), dtype=torch.int64)])
    assert not counts.requires_grad
    results[hvd.rank() == 0].sum().backward()
    assert (tensors[0].grad + tensors[1].grad).tolist() == pytest.approx([1] * hvd.size())


def test_second_derivatives_and_changing_the_result_in_place():
    x = torch.tensor([hvd.rank() + 1.0], requires_grad=True)
    (slope,) = torch.autograd.grad(hvd.allreduce(x**2, op=hvd.Sum).mul_(2) ** 2, x, create_graph=True)
    squares = sum((rank + 1) ** 2 for rank in range(hvd.size()))
    assert slope.item() == 16 * hvd.size() * squares * x.item()
    slope.backward()
    assert x.grad.item() == 16 * hvd.size() * (squares + 2 * x.item() * mean_weight() * hvd.size())


def test_no_graph_where_none_is_wanted():
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        assert not hvd.allreduce(x).requires_grad
    assert hvd.allreduce_(x) is x and x.is_leaf


def test_sparse_allreduce():
    dense = torch.zeros(hvd.size(), 1000, 2)
    for rank in range(1, hvd.size()):
        dense[rank, [rank, 999]] = rank * 3.0
    result = hvd.sparse_allreduce_async(dense[hvd.rank()].to_sparse(1), "rows", hvd.Average)()
    torch.testing.assert_close(result.to_dense(), dense.mean(0))


@pytest.mark.parametrize("length", [0, 1, 10])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_score_does_not_depend_on_the_number_of_ranks(length, shuffle):
    scores = ramp(length) ** 2
    sampler = hvd.UnpaddedSampler(scores, shuffle)
    own = list(sampler)
    assert len(own) == len(sampler)
    assert sorted(index for part in hvd.allgather_object(own) for index in part) == list(range(length))
    assert hvd.average_metric(scores[own].mean(), len(own)) == pytest.approx(
        scores.mean().item(), nan_ok=True
    )


def test_a_sparse_result_may_be_asked_for_twice():
    result = hvd.sparse_allreduce_async(torch.ones(2).to_sparse(), "twice", hvd.Average)
    for each in result(), result():
        torch.testing.assert_close(each.to_dense(), torch.ones(2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused_under_a_name_that_has_been_used():
    hvd.synchronize(hvd.allreduce_async(torch.ones(2, 2), name="recurring"))
    with pytest.raises(TypeError, match="nested tensor"):
        hvd.allreduce_async(torch.nested.nested_tensor([torch.ones(2)] * 2), name="recurring")
