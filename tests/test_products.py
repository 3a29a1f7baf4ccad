"""The fast product against the plain one, and whole runs that are large enough to take it."""

import pytest
import torch
from small import TASKS, small_model
from variants import VARIANTS

from mechstat.core import products


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "_CONVOLVES_FASTER", True)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_product_and_its_gradients_keep_float32s_precision(has_bias):
    generator = torch.Generator().manual_seed(0)
    x, W, b, weights = (torch.randn(shape, generator=generator) for shape in ((30, 40, 128), (96, 64), (96,), (96,)))
    found = []
    for dtype in (torch.float32, torch.float64):
        leaves = [each.to(dtype).requires_grad_() for each in (x.clone(), W.clone(), b.clone())[: 2 + has_bias]]
        strided = leaves[0].transpose(0, 1)[..., ::2], leaves[1].T
        assert products._is_worth_it(*strided) == (dtype == torch.float32)
        product = products.affine(*strided, *leaves[2:])
        found.append([product, *torch.autograd.grad((product.square() @ weights.to(dtype)).sum(), leaves)])
    for fast, exact in zip(*found, strict=True):
        assert (fast - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_by_such_products_is_the_plain_run(variant, monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    model, episodes = small_model(TASKS["markov"], **VARIANTS[variant]), TASKS["markov"].sample(4)
    torch.testing.assert_close(model.predict(episodes), model(model.to_tokens(episodes)), atol=1e-4, rtol=1e-4)
