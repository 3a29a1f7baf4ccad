"""Every hook is live, and asking for one that isn't is an error."""

import pytest
import torch
from interop.kit import close, tiny, tokens, with_every_hook
from transformer_lens import ActivationCache

import mechstat
from mechstat import MechstatError

pytestmark = pytest.mark.compat

MEAN_SHIFT = mechstat.tasks.MeanShift(dim=2, n_context=4)


def shake(activation, hook):
    return activation + torch.rand(activation.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_an_edit_to_any_hook_moves_the_output(placement):
    model, episodes = tiny(MEAN_SHIFT, norm_placement=placement), MEAN_SHIFT.sample(4)
    plain = model.predict(episodes)
    close(with_every_hook(model)(episodes)[:, -1:], plain)
    assert set(model.run_with_cache(episodes)[1]) == set(model.hook_dict)
    for name in model.hook_dict:
        with model.hooks([(name, shake)]):
            # `predict` takes short cuts round whatever nobody watches, and calling the model takes none.
            predicted, called = model.predict(episodes), model(episodes)[:, -1:]
        assert (predicted - plain).abs().max() > 1e-4, name
        close(predicted, called)
    assert not model.has_hooks()


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("use_attn_result", "blocks.0.attn.hook_result"),
        ("use_split_qkv_input", "blocks.0.hook_k_input"),
        ("use_split_qkv_input", "blocks.0.attn.hook_k_input"),
        ("use_attn_in", "blocks.0.hook_attn_in"),
        ("use_attn_in", "blocks.0.attn.hook_attn_in"),
        ("use_hook_mlp_in", "blocks.0.hook_mlp_in"),
    ],
)
def test_an_optional_hook_names_its_switch_and_works_under_either_versions_name(flag, name):
    model = tiny()
    with pytest.raises(MechstatError, match=f"set_{flag}"):
        model.run_with_hooks(tokens(), fwd_hooks=[(name, shake)])
    getattr(model, f"set_{flag}")(True)
    logits, cache = model.run_with_cache(tokens(), names_filter=name)
    assert len(cache) == 1
    assert cache[name].shape[-1] == model.cfg.d_model
    assert not torch.allclose(model.run_with_hooks(tokens(), fwd_hooks=[(name, shake)]), logits)


def test_an_attention_only_model_has_no_mlp_input_to_switch_on():
    with pytest.raises(MechstatError, match="attention-only"):
        tiny(attn_only=True).set_use_hook_mlp_in(True)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, name: model.run_with_cache(tokens(), names_filter=name),
        lambda model, name: model.run_with_cache(tokens(), names_filter=["hook_embed", name]),
        lambda model, name: model.run_with_cache(tokens(), names_filter=lambda other: other == name),
        lambda model, name: model.add_caching_hooks(name),
        lambda model, name: model.add_hook(name, shake),
        lambda model, name: model.add_perma_hook(name, shake),
        lambda model, name: model.run_with_hooks(tokens(), fwd_hooks=[("hook_embed", shake), (name, shake)]),
    ],
)
def test_a_mistyped_hook_is_an_error(use):
    model = tiny()
    with pytest.raises(MechstatError, match=r"Did you mean 'blocks.0.attn.hook_pattern'|matches no live hook"):
        use(model, "blocks.0.attn.hook_patern")
    assert not model.has_hooks()


def test_hooks_come_off_after_an_exception():
    model = tiny()
    with pytest.raises(ZeroDivisionError):
        model.run_with_hooks(tokens(), fwd_hooks=[("hook_embed", lambda activation, hook: 1 / 0)])
    assert not model.has_hooks()


def test_hooks_given_by_a_generator_fire():
    model, hooks = tiny(norm_placement="post"), [("hook_embed", shake)]
    close(model.run_with_hooks(tokens(), fwd_hooks=iter(hooks)), model.run_with_hooks(tokens(), fwd_hooks=hooks))


def test_a_later_edit_in_place_does_not_reach_the_cache():
    model, name = tiny(), "blocks.0.hook_resid_post"
    expected = model.run_with_cache(tokens())[1][name]
    model.add_hook("blocks.1.hook_resid_pre", lambda activation, hook: activation.zero_())
    close(model.run_with_cache(tokens())[1][name], expected)
    standing = model.add_caching_hooks(name)
    model(tokens())
    close(standing[name], expected)


def test_pos_slice_cuts_positions_at_every_hook():
    model = with_every_hook(tiny())
    whole, cut = (model.run_with_cache(tokens(), pos_slice=chosen)[1] for chosen in (None, (1, 4)))
    for name, activation in whole.items():
        close(cut[name], activation[:, :, 1:4] if name.endswith(("pattern", "scores")) else activation[:, 1:4])


def test_the_cache_takes_hooked_transformers_keys_and_options():
    model = with_every_hook(tiny())
    _, cache = model.run_with_cache(tokens())
    assert isinstance(cache, ActivationCache)
    assert cache["pattern", -1] is cache["pattern1"] is cache["blocks.1.attn.hook_pattern"]
    assert cache["q_input", 0] is cache["blocks.0.hook_q_input"]
    assert cache["scale"] is cache["ln_final.hook_scale"]
    assert cache["scale", 0, "ln2"] is cache["blocks.0.ln2.hook_scale"]
    close(model.run_with_cache(tokens()[:1], remove_batch_dim=True)[1]["z", 0], cache["z", 0][0])
    assert type(model.run_with_cache(tokens(), return_cache_object=False)[1]) is dict
    with pytest.raises(MechstatError, match="one episode"):
        model.run_with_cache(tokens(), remove_batch_dim=True)


def test_backward_hooks_cache_gradients():
    model = tiny()
    cache = model.add_caching_hooks("unembed.hook_in", incl_bwd=True)
    model(tokens())[..., 1].sum().backward()
    close(cache["unembed.hook_in_grad"], model.W_U[:, 1].expand(4, 6, -1))


def test_a_row_whose_sources_are_all_hidden_attends_to_nothing():
    def hide_first_token(scores, hook):
        scores[..., 0] = -torch.inf

    model = tiny()
    with model.hooks([("blocks.0.attn.hook_attn_scores", hide_first_token)]):
        logits, cache = model.run_with_cache(tokens())
    assert logits.isfinite().all()
    close(cache["pattern", 0].sum(-1), torch.tensor([0, 1, 1, 1, 1, 1]).expand(4, 2, 6))


def test_hooked_transformers_other_arguments_work_or_are_refused():
    model = tiny()
    whole = model.run_with_cache(tokens())[1]
    for layer in (1, -1):
        resid, cache = model.run_with_cache(tokens(), stop_at_layer=layer)
        close(resid, whole["resid_pre", 1])
        assert "blocks.1.hook_resid_pre" not in cache
    for arguments, message in (({"incl_bwd": True}, "add_caching_hooks"), ({"prepend_bos": True}, "prepend_bos")):
        with pytest.raises(MechstatError, match=message):
            model.run_with_cache(tokens(), **arguments)
    cache = model.add_caching_hooks(incl_bwd=True)
    model(tokens()).sum().backward()
    assert cache["blocks.0.attn.hook_z_grad"].any()


def test_a_flag_saved_as_text_means_what_it_says():
    model = tiny(attn_only="False", act_fn="relu", use_attn_result="false")
    assert (model.cfg.act_fn, model.cfg.attn_only, model.cfg.use_attn_result) == ("relu", False, False)
    with pytest.raises(MechstatError, match="true or false"):
        tiny(attn_only="maybe")
