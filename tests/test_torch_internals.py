"""Each private name of PyTorch's still does what ringreduce/torch/internals.py says."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ringreduce.torch import internals


def test_the_end_of_a_nested_backward_is_told_from_the_outermost():
    inner, outer = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    passes, nested = [], []

    def hook(_):
        passes.append(internals.current_backward())
        internals.at_end_of_backward(lambda: nested.append(internals.enclosing_node() is not None))

    inner.register_hook(hook)
    outer.register_hook(hook)
    checkpoint(lambda x: x * inner, outer * 2, use_reentrant=True).backward()
    assert len(set(passes)) == 2
    assert nested == [True, False]


def test_a_backward_that_raises_drops_its_callbacks_before_the_caller_goes_on():
    events = []

    class Callback:
        def __call__(self):
            events.append("called")

        def __del__(self):
            events.append("dropped")

    def hook(_):
        internals.at_end_of_backward(Callback())
        raise KeyError

    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(hook)
    with pytest.raises(KeyError):
        leaf.backward()
    assert events == ["dropped"]


def test_shared_memory_is_seen():
    tensor = torch.ones(4)
    assert internals.storage_users([tensor]) == [1]
    assert internals.storage_users([tensor, tensor[1:].detach()]) == [2, 2]


def test_likeness_overlooks_only_addresses_and_values():
    matrix, number = torch.ones(2, 2), torch.ones(1, dtype=torch.complex64)
    fits = internals.likeness([matrix, number.real])
    assert fits(torch.zeros(2, 2), number.imag)
    assert not fits(matrix, number.conj().imag)
    others = matrix.T, matrix.view(4), matrix.double(), matrix.to("meta"), matrix.to_sparse(), None
    assert not any(fits(other, number.real) for other in others)
    assert not fits(matrix.resize_(1, 2), number.real)


def test_changes_in_place_and_hooks_are_counted():
    tensor = torch.ones(1)
    assert internals.version(tensor) < internals.version(tensor.add_(1))
    tensor.requires_grad_().register_post_accumulate_grad_hook(print)
    assert internals.accumulation_hooks(tensor) == 1


def test_our_step_hook_runs_before_the_users():
    optimizer, order = torch.optim.SGD([torch.ones(1)], 0.1), []
    optimizer.register_step_post_hook(lambda *_: order.append("user"))
    with internals.first_after_step(optimizer, lambda *_: order.append("ours")):
        optimizer.step()
    optimizer.step()
    assert order == ["ours", "user", "user"]


def test_children_are_listed_as_often_as_they_occur():
    norm = torch.nn.BatchNorm2d(1)
    assert internals.children(torch.nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert isinstance(norm, internals.BatchNorm)


def test_sparse_entries_come_as_they_are():
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], check_invariants=True)
    assert [each.tolist() for each in internals.sparse_entries(tensor)] == [[[2, 0, 2]], [1, 2, 3]]


def test_a_hook_that_is_added_during_backward_runs_in_that_pass_and_first():
    parameter, order = torch.ones(1, requires_grad=True), []
    parameter.register_post_accumulate_grad_hook(lambda _: order.append("user"))

    def before(_):
        internals.first_after_accumulation(parameter, lambda _: order.append("ours"))

    parameter.register_hook(before)
    parameter.sum().backward()
    assert order == ["ours", "user"]
