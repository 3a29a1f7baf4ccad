"""Whatever a user has done to a model acts in every run, and threads leave each other alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from small import TASKS, small_model, values
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import mechstat
from mechstat import MechstatError
from mechstat.subject.sites import Site
from mechstat.transformer.layers import MLP

TASK = TASKS["mean-shift"]

pytestmark = pytest.mark.usefixtures("no_grad")


class Squashed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs).tanh()


def override(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs).tanh()


def subclass(module):
    class Changed(type(module)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).tanh()

    module.__class__ = Changed


def change(model, path, how):
    module = model.get_submodule(path)
    if how == "replace":
        model.set_submodule(path, Squashed(module))
    elif how == "hook":
        module.register_forward_hook(lambda module, inputs, output: output.tanh())
    else:
        {"override": override, "subclass": subclass}[how](module)


def recovered_by_hooks(model, base, source, layer, head):
    """With torch's own hooks, since `model.hook_dict` doesn't follow a replaced module."""
    point, seen = model.hook_dict[f"blocks.{layer}.attn.hook_z"], []
    with point.register_forward_hook(lambda module, inputs, z: seen.append(z)):
        s = model(source)[:, -1]
    chosen = (torch.arange(2) == head)[:, None]
    with point.register_forward_hook(lambda module, inputs, z: seen[0].where(chosen, z)):
        p = model(base)[:, -1]
    b = model(base)[:, -1]
    return float(((p - b) * (s - b)).sum() / (s - b).square().sum())


PATHS = ["embed", "pos_embed", "blocks.0", "blocks.0.ln1", "blocks.0.attn", "blocks.1", "blocks.1.attn"]
PATHS += ["blocks.1.attn.hook_v", "blocks.1.mlp", "blocks.1.ln2", "ln_final", "unembed"]
CHANGES = [(path, how) for path in PATHS for how in ("replace", "override", "subclass", "hook")]


@pytest.mark.parametrize("norm_placement", ["pre", "post"])
@pytest.mark.parametrize(("path", "how"), [*CHANGES, ("", "override"), ("", "subclass"), ("", "hook")])
def test_a_changed_module_acts_in_predictions_and_patches(path, how, norm_placement):
    model, base, source = small_model(TASK, norm_placement), TASK.sample(6), TASK.sample(6, seed=1)
    before = model.predict(base)
    change(model, path, how)
    assert (model.predict(base) - before).abs().max() > 1e-3
    torch.testing.assert_close(model.predict(base), model(base)[:, -1:])
    result = mechstat.patch(model, TASK, source, episodes=base)
    expected = [recovered_by_hooks(model, base, source, layer, head) for layer in range(2) for head in range(2)]
    assert values(result, "recovered") == pytest.approx(expected, abs=1e-4)
    assert ("hooks attached" if how == "hook" else f"modules: {path or 'the model itself'}.") in repr(result)


def test_a_method_patched_on_the_class_acts(monkeypatch):
    model, episodes = small_model(TASK), TASK.sample(4)
    monkeypatch.setattr(MLP, "forward", lambda self, x: 0 * x)
    torch.testing.assert_close(model.predict(episodes), model(episodes)[:, -1:])


def test_a_block_can_be_taken_out():
    model, episodes = small_model(TASK), TASK.sample(4)
    model.blocks[0] = nn.Identity()
    torch.testing.assert_close(model.predict(episodes), model(episodes)[:, -1:])
    with pytest.raises(MechstatError, match="never fired"):
        mechstat.patch(model, TASK, n=4)


@pytest.mark.parametrize("other", [{"norm_placement": "pre"}, {"attention_dir": "bidirectional"}], ids=str)
def test_one_of_our_blocks_from_another_architecture_counts_as_replaced(other):
    task = TASKS["regression"]
    model, episodes = small_model(task, "post"), task.sample(4)
    model.blocks[0] = small_model(task, **{"norm_placement": "post"} | other).blocks[0]
    torch.testing.assert_close(model.predict(episodes), model(episodes)[:, ::2])
    options = {"site": "resid_pre", "positions": [3, 5], "queries": 1, "n": 8}
    result = mechstat.patch(model, task, **options)
    model.add_hook("hook_embed", lambda embedding, hook: embedding)
    assert values(result, "recovered") == pytest.approx(
        values(mechstat.patch(model, task, **options), "recovered"), abs=1e-5
    )
    assert "modules: blocks.0." in repr(result)


def test_an_appended_block_is_probed_with_no_untrained_control():
    model = small_model(TASK)
    model.blocks.append(small_model(TASK, seed=1).blocks[0])
    result = mechstat.probe(model, TASK, "mu", n=16)
    assert len(values(result, "r2")) == 7
    assert "no untrained control" in repr(result)


def test_a_site_that_is_passed_twice_is_refused():
    model = small_model(TASK)
    model.blocks[0] = nn.Sequential(model.blocks[0], model.blocks[0])
    with pytest.raises(MechstatError, match="more than once"):
        mechstat.patch(model, TASK, n=4)


@pytest.mark.compat
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_global_torch_hook_acts(wrapped):
    task = TASKS["markov"]
    ours, episodes = small_model(task), task.sample(4)
    module = mechstat.to_transformer_lens(ours) if wrapped else ours
    model = mechstat.wrap(module, task) if wrapped else ours
    before, watched = model.predict(episodes), (module.blocks[1].mlp, module.unembed)
    with register_module_forward_hook(lambda part, inputs, output: output.tanh() if part in watched else None):
        torch.testing.assert_close(model.predict(episodes), module(episodes.inputs["tokens"]))
        assert not torch.allclose(model.predict(episodes), before)
        assert mechstat.evaluate(model, task, n=4).meta["hooked"]


@pytest.mark.compat
def test_a_wrapped_model_follows_a_module_overridden_after_wrapping():
    task = TASKS["markov"]
    stock, episodes = mechstat.to_transformer_lens(small_model(task)), task.sample(4)
    model = mechstat.wrap(stock, task)
    before = model.predict(episodes)
    override(getattr(stock.unembed, "original_component", stock.unembed))
    torch.testing.assert_close(model.predict(episodes), before.tanh())


def test_torchs_own_layer_norm_is_decomposed_and_an_unknown_module_is_refused():
    model = small_model(TASK, "post")
    expected = mechstat.direct_attribution(model, TASK, n=8).table
    ours, theirs = model.blocks[0].ln1, nn.LayerNorm(8)
    theirs.weight.data, theirs.bias.data = ours.w.data, ours.b.data
    model.blocks[0].ln1 = theirs
    pd.testing.assert_frame_equal(mechstat.direct_attribution(model, TASK, n=8).table, expected, atol=1e-4)
    override(model.blocks[1].attn)
    for analysis in (mechstat.direct_attribution, mechstat.ov_alignment, mechstat.qk_circuit):
        with pytest.raises(MechstatError, match=r"blocks\.1\.attn, which has been replaced"):
            analysis(model, TASK)


def test_a_replaced_module_is_not_lost_in_an_export():
    model = small_model(TASKS["markov"])
    override(model.blocks[0].mlp)
    with pytest.raises(MechstatError, match=r"a replaced module \(blocks\.0\.mlp\)"):
        mechstat.to_transformer_lens(model)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_run_that_is_halfway_through_its_edits_does_not_touch_another_threads(hooked):
    model, episodes = small_model(TASK), TASK.sample(4)
    if hooked:
        model.add_hook("blocks.0.attn.hook_z", lambda z, hook: 2 * z)
    expected, seen = model.predict(episodes), []

    def zero_while_another_thread_runs(z):
        other = threading.Thread(target=lambda: seen.extend([model.predict(episodes), model(episodes)[:, -1:]]))
        other.start()
        other.join()
        return 0 * z

    assert not torch.allclose(model.run(episodes, {Site("z", 0): zero_while_another_thread_runs}), expected)
    torch.testing.assert_close(seen, [expected, expected])


@pytest.mark.compat
@pytest.mark.parametrize("kind", ["ours", "wrapped twice"])
def test_analyses_in_threads_give_the_serial_results(kind):
    task = TASKS["markov"]
    first = second = small_model(task)
    if kind != "ours":
        stock = mechstat.to_transformer_lens(first)
        first, second = mechstat.wrap(stock, task), mechstat.wrap(stock, task)
    jobs = [
        lambda: mechstat.ablate(first, task, "zero", by_position=True, n=16),
        lambda: mechstat.patch(second, task, site="attn_out", n=16),
        lambda: mechstat.logit_lens(second, task, n=16),
    ]
    serial = [job() for job in jobs]
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda job: job(), jobs))
    for found, expected in zip(threaded, serial, strict=True):
        pd.testing.assert_frame_equal(found.table, expected.table, atol=1e-4)
        assert found.meta["notes"] == expected.meta["notes"]
