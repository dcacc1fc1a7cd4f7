"""The factors' bits must not depend on the order in which a processor adds."""

import pytest
import torch

from ringreduce.torch import factors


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
