"""PowerSGD's arithmetic, and the demo. tests/training/check_powersgd.py has the training loops."""

import re
import textwrap

import pytest
import torch

from ringreduce.collectives.ops import ReduceOp
from ringreduce.torch import factors
from ringreduce.torch.gradient import Gradient, Policy
from ringreduce.torch.powersgd import Exchange, PowerSGD
from tests.support.launch import ringrun


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_basis_is_orthonormal_and_the_same_in_any_order(scale):
    vectors = noise(5, 3, 1000)
    vectors[1] = vectors[0] + 1e-2 * vectors[1]
    vectors[2], vectors[3] = 0, 2 * vectors[0]
    vectors *= scale
    order = torch.randperm(1000)
    shuffled = vectors[..., order]
    factors.orthonormalise_(vectors)
    factors.orthonormalise_(shuffled)
    assert torch.equal(vectors[..., order], shuffled)
    expected = torch.diag(torch.tensor([1.0, 1, 0, 0, 1])).expand(3, 5, 5)
    torch.testing.assert_close(torch.einsum("imn,jmn->mij", vectors, vectors), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rank", [1, 3, 4, 32])
def test_the_product_of_coarse_factors_is_exact(rank):
    both = noise(rank, 400) * torch.logspace(-30, 15, 400)
    coarse = both.clone()
    factors.coarsen_(coarse)
    assert ((coarse - both).abs() <= both.abs().amax(0).clamp_min(2**-50) * 2**-9).all()
    assert torch.equal((coarse.T @ coarse).double(), coarse.double().T @ coarse.double())


def test_no_value_is_read_on_the_host():
    """A tensor on the meta device has no values, so reading one raises."""
    policy = Policy(ReduceOp.Average, PowerSGD(rank=2, start_step=0), 1, 1, {})
    grads = [torch.empty(shape, device="meta") for shape in ((12, 40), (50, 12), (7,))]
    gradients = [Gradient(each, policy) for each in grads]
    for round_number in 1, 2:
        exchange = Exchange(policy.compression, gradients, grads)
        assert [each.shape for each in exchange.first_trip(round_number)] == [(7,), (2, 24)]
        assert [each.shape for each in exchange.second_trip()] == [(2, 90)]
        exchange.finish()


def test_the_demo_learns_from_compressed_gradients():
    source = """
        import runpy, torch
        model = runpy.run_path("examples/digits.py")["model"]
        print("ranks", [int(torch.linalg.matrix_rank(model[i].weight.grad.flatten(1))) for i in (2, 7)])
    """
    job = ringrun(2, "-c", textwrap.dedent(source), "--compression", "powersgd", timeout=180)
    assert job.returncode == 0, job.stdout
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", job.stdout)[0]) >= 98
    assert re.search(r"ranks \[[1-4], [1-4]\]", job.stdout), job.stdout
