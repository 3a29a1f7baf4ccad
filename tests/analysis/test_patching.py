"""Patching and ablation against plain TransformerLens hooks and brute force."""

from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
from small import TASKS, small_model, values

import mechstat
from mechstat import Component
from mechstat.subject.decomposition import decompose

HOOKS = {"head": "attn.hook_z", **{k: f"attn.hook_{k}" for k in ("q", "k", "v", "pattern")}}
HOOKS |= {k: f"hook_{k}" for k in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")}
QUERIES = {"mean-shift": slice(-1, None), "markov": slice(None), "regression": slice(0, None, 2)}

pytestmark = pytest.mark.usefixtures("no_grad")


class Case:
    def __init__(self, name, norm_placement):
        self.task, self.queries = TASKS[name], QUERIES[name]
        self.model = small_model(self.task, norm_placement)
        self.base, self.source = self.task.sample(12, seed=0), self.task.sample(12, seed=1)
        self.b, self.base_cache = self.model.run_with_cache(self.base)
        self.s, self.cache = self.model.run_with_cache(self.source)

    def run(self, hooks):
        return self.model.run_with_hooks(self.base, fwd_hooks=hooks)

    def run_each(self, hooks):
        """Each hook has a copy of the episodes to itself."""
        n = len(self.base)

        def on_copy(start, function, activation, hook):
            return activation.slice_scatter(function(activation[start : start + n], hook), 0, start, start + n)

        confined = [(name, partial(on_copy, n * copy, function)) for copy, (name, function) in enumerate(hooks)]
        return self.model.run_with_hooks(self.base[torch.arange(n).repeat(len(hooks))], fwd_hooks=confined).split(n)

    def recovered(self, p):
        p, b, s = (self.task.output.centre(logits[:, self.queries].double()) for logits in (p, self.b, self.s))
        return float(((p - b) * (s - b)).sum() / ((s - b) ** 2).sum())

    def loss(self, logits):
        return float(self.task.output.loss(logits[:, self.queries].double(), self.base.targets).mean())

    def call(self, analysis, *args, **options):
        return analysis(self.model, self.task, self.source, *args, episodes=self.base, **options)


@pytest.fixture(params=[(name, norm) for name in QUERIES for norm in ("pre", "post")], ids="-".join)
def case(request):
    return Case(*request.param)


def copying(cache, site, layer, head=slice(None), position=slice(None)):
    index = (slice(None), head, position) if site == "pattern" else (slice(None), position, head)

    def hook(activation, hook):
        activation = activation.clone()
        activation[index] = cache[hook.name][index]
        return activation

    return f"blocks.{layer}.{HOOKS[site]}", hook


@pytest.mark.parametrize("by_position", [True, False])
@pytest.mark.parametrize("site", HOOKS)
def test_the_fast_path_equals_plain_hooks(case, site, by_position):
    table = case.call(mechstat.patch, site, by_position=by_position).table
    rows = table[table["metric"] == "recovered"]
    places = rows.drop(columns=["metric", "value", "low", "high"]).to_dict("records")
    expected = [case.recovered(p) for p in case.run_each([copying(case.cache, site, **place) for place in places])]
    assert np.abs(expected).max() > 1e-3
    assert rows["value"].tolist() == pytest.approx(expected, abs=1e-4)


def test_several_components_at_once_and_named_groups(case):
    last = range(case.b.shape[1])[case.queries][-1]
    together = [Component("head", 0, 1, "context"), Component("mlp_out", 1, positions="query")]
    hooks = [copying(case.cache, "head", 0, 1, slice(last)), copying(case.cache, "mlp_out", 1, position=last)]
    assert case.call(mechstat.patch, together=together).value("recovered") == pytest.approx(
        case.recovered(case.run(hooks)), abs=1e-4
    )
    grouped = case.call(mechstat.patch, "attn_out", positions=["context", "query"])
    expected = case.recovered(case.run([copying(case.cache, "attn_out", 0, position=slice(last))]))
    assert grouped.value("recovered", layer=0, position="context") == pytest.approx(expected, abs=1e-4)


def test_denoising_swaps_the_roles(case):
    swapped = mechstat.patch(case.model, case.task, case.base, episodes=case.source)
    assert values(case.call(mechstat.patch, direction="denoising"), "recovered") == pytest.approx(
        values(swapped, "recovered")
    )


def test_a_whole_stream_recovers_one(case):
    result = case.call(mechstat.patch, ["resid_pre", "resid_mid", "resid_post"], by_position=False)
    assert values(result, "recovered") == pytest.approx(1, abs=1e-5)


def test_an_identical_pair_changes_nothing_and_is_not_divided_by(case):
    result = mechstat.patch(case.model, case.task, case.base, episodes=case.base)
    assert values(result, "rms_change").max() < 1e-5
    assert np.isnan(values(result, "recovered")).all()
    assert result.meta["unmoved"]
    assert "unmoved" in repr(result)


def test_the_models_change_stands_beside_that_of_bayes(case):
    effect = case.call(mechstat.patch).data["effect"].set_index(["predictor", "metric"])["value"]
    change = case.task.output.centre(case.task.bayes(case.source) - case.task.bayes(case.base))
    assert effect["bayes", "rms_change"] == pytest.approx(float(change.square().mean().sqrt()))


def test_a_users_hook_takes_part_in_the_patched_runs(case):
    case.model.add_hook("blocks.0.hook_mlp_out", lambda activation, hook: 2 * activation)
    hooked = case.call(mechstat.patch, "attn_out")
    case.model.reset_hooks()
    case.model.blocks[0].mlp.W_out *= 2
    case.model.blocks[0].mlp.b_out *= 2
    assert values(hooked, "recovered") == pytest.approx(
        values(case.call(mechstat.patch, "attn_out"), "recovered"), abs=1e-4
    )


def test_a_direct_path_is_the_sender_written_into_frozen_layers(case):
    """The oracle here is the residual arithmetic itself, with the norms applied by hand."""
    model, base = case.model, case.base_cache
    change = (case.cache["z", 0] - base["z", 0])[:, :, 1] @ model.W_O[0, 1]
    resid, streams = base["resid_pre", 0] + change, []
    for layer, block in enumerate(model.blocks):
        for kind, norm in (("attn_out", block.ln1), ("mlp_out", block.ln2)):
            resid = resid + base[kind, layer]
            resid = norm(resid) if block.post_norm else resid
            streams.append(resid)
    direct = case.recovered(model.read_out(resid))
    assert case.call(mechstat.path_patch).value("recovered", layer=0, head=1) == pytest.approx(direct, abs=1e-4)

    block = model.blocks[1]
    keys = (streams[1] if block.post_norm else block.ln1(streams[1])) @ model.W_K[1, 0] + model.b_K[1, 0]
    through_keys = case.run([copying({"blocks.1.attn.hook_k": keys[:, :, None].expand(-1, -1, 2, -1)}, "k", 1, 0)])
    result = case.call(mechstat.path_patch, receiver=Component("k", 1, 0))
    assert result.value("recovered", layer=0, head=1) == pytest.approx(case.recovered(through_keys), abs=1e-4)


def test_attribution_is_the_derivative_of_a_partial_patch(case):
    step, name = 1e-2, "blocks.0.attn.hook_z"
    change = (case.cache[name] - case.base_cache[name]) * torch.tensor([0.0, 1.0])[:, None]
    ahead, behind = (case.run([(name, lambda z, hook, h=h: z + h * change)]) for h in (step, -step))
    result = case.call(mechstat.attribution_patch)
    slope = (case.recovered(ahead) - case.recovered(behind)) / (2 * step)
    assert result.value("recovered", layer=0, head=1) == pytest.approx(slope, abs=2e-3)
    exact = values(case.call(mechstat.patch), "recovered")
    assert values(result, "exact") == pytest.approx(exact, abs=1e-6)
    assert values(result, "error") == pytest.approx(values(result, "recovered") - exact, abs=1e-6)


def test_zero_ablation_and_shapley_values_equal_brute_force():
    task = TASKS["mean-shift"]
    case = Case("mean-shift", "post")
    case.model = small_model(task, "post", n_heads=3)

    def loss(heads):
        keep = torch.tensor([float(head not in heads) for head in range(3)])[:, None]
        return case.loss(case.run([("blocks.0.attn.hook_z", lambda z, hook: z * keep)]))

    alone = mechstat.ablate(case.model, task, "zero", episodes=case.base)
    assert values(alone, "loss_change", layer=0) == pytest.approx([loss([h]) - loss([]) for h in range(3)], abs=1e-5)
    marginal = [
        np.mean([loss(order[: order.index(h) + 1]) - loss(order[: order.index(h)]) for order in permutations(range(3))])
        for h in range(3)
    ]
    shared = mechstat.shapley(case.model, task, 0, "zero", episodes=case.base)
    assert values(shared, "shapley") == pytest.approx(marginal, abs=1e-5)


def test_heads_are_additive_only_where_nothing_nonlinear_follows():
    task = TASKS["mean-shift"]
    model = small_model(task, attn_only=True, normalization_type=None)
    assert mechstat.shapley(model, task, 1, n=32).value("additivity") == pytest.approx(1, abs=1e-6)
    assert mechstat.shapley(model, task, 0, n=32).value("additivity") < 0.999


def test_the_mean_comes_from_other_episodes():
    """From the episode itself, the mean of one episode would ablate nothing."""
    task = TASKS["mean-shift"]
    model, episode = small_model(task), task.sample(1)
    mean = model.run_with_cache(task.sample(8192, seed=5))[1]["attn_out", 1].mean(0, keepdim=True)
    ablated = model.run_with_hooks(episode, fwd_hooks=[("blocks.1.hook_attn_out", lambda _, hook: mean)])
    expected = task.output.loss(ablated[:, -1:], episode.targets) - task.output.loss(
        model.predict(episode), episode.targets
    )
    result = mechstat.ablate(model, task, "mean", "attn_out", by_position=False, episodes=episode)
    assert abs(float(expected)) > 0.03
    assert result.value("loss_change", layer=1) == pytest.approx(float(expected), abs=0.015)


def test_the_decomposition_sums_and_each_term_is_its_own_direct_effect(case):
    assert values(mechstat.direct_attribution(case.model, case.task, n=16), "share").sum() == pytest.approx(1, abs=1e-5)
    terms = decompose(case.model, case.base)[1]
    torch.testing.assert_close(sum(terms.values()), case.model.predict(case.base), atol=1e-5, rtol=0)
    held = [name for name in case.base_cache if name.endswith(("hook_scale", "hook_mlp_out", "hook_z"))]
    frozen = {name: case.base_cache[name].clone() for name in held}
    frozen["blocks.0.attn.hook_z"][:, :, 1] = 0
    without = case.run([(name, lambda _, hook: frozen[hook.name]) for name in held])
    torch.testing.assert_close((case.b - without)[:, case.queries], terms["L0H1"], atol=1e-5, rtol=0)
