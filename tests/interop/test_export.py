"""mechstat.to_transformer_lens."""

import pytest
import torch
from interop.kit import close, tiny, tokens

import mechstat
from mechstat import MechstatError
from mechstat.transformer.hooked_config import HAS_HOOKED_TRANSFORMER

pytestmark = pytest.mark.compat


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"act_fn": "relu", "normalization_type": "LNPre"},
        {"act_fn": "gelu_new", "normalization_type": None},
        {"attn_only": True},
        {"attention_dir": "bidirectional", "positions": "none"},
        {"eps": 0.1, "d_head": 3, "d_mlp": 5},
        {"norm_placement": "post", "normalization_type": None},
    ],
    ids=str,
)
def test_the_stock_model_gives_the_same_logits(fields):
    model = tiny(**fields)
    stock = mechstat.to_transformer_lens(model)
    assert type(stock).__name__ == ("HookedTransformer" if HAS_HOOKED_TRANSFORMER else "TransformerBridge")
    close(stock(tokens()), model(tokens()))


def test_the_export_shares_no_weights_or_hooks_and_draws_no_global_randomness():
    model = tiny()
    expected, state = model(tokens()), torch.get_rng_state()
    with model.hooks([("hook_embed", lambda activation, hook: 2 * activation)]):
        stock = mechstat.to_transformer_lens(model)
        assert model.has_hooks()
    assert torch.equal(state, torch.get_rng_state())
    close(stock(tokens()), expected)
    with torch.no_grad():
        for weight in stock.parameters():
            weight.zero_()
    assert torch.equal(model(tokens()), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny(norm_placement="post"), "norm_placement='post'"),
        (lambda: tiny(relative_positions=2), "relative_positions=2"),
        (lambda: tiny(mechstat.tasks.MeanShift()), "continuous inputs"),
        (lambda: torch.nn.Identity(), "Expected a mechstat.Model"),
    ],
)
def test_what_a_stock_model_cannot_express_is_refused_by_name(build, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.to_transformer_lens(build())
