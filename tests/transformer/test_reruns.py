"""Batched, incremental patches against TransformerLens's plain hooks."""

import weakref
from itertools import product

import pytest
import torch
from small import small_model

from mechstat import tasks
from mechstat.subject.edits import Region, constants
from mechstat.subject.sites import Site
from mechstat.transformer.shortcuts.one_source import OneSource

TASKS = {
    "one query": tasks.MeanShift(dim=2, n_context=9, shift_std=1.0),
    "every position": tasks.Markov(orders=(1,), length=10),
    "every other": tasks.Regression(dim=2, n_points=5),
}
PLACES = [None, *((p,) for p in range(10)), (1, 2), (7, 0), (3, 4, 5, 6, 8, 9)]

pytestmark = pytest.mark.usefixtures("no_grad")


def by_hooks(model, episodes, cache, site, heads, queries):
    """For each of the places, which has a copy of the episodes to itself."""

    def hook(activation, hook):
        copies = activation.unflatten(0, (len(PLACES), -1)).clone()
        for copy, positions in zip(copies, PLACES, strict=True):
            for position, head in product(positions or range(10), heads or [slice(None)]):
                index = (slice(None), head, position) if "pattern" in hook.name else (slice(None), position, head)
                copy[index] = cache[hook.name][index]
        return copies.flatten(0, 1)

    repeated = episodes[torch.arange(len(episodes)).repeat(len(PLACES))]
    logits = model.run_with_hooks(repeated, fwd_hooks=[(str(site), hook)])
    return logits[:, model.layout(episodes).queries][:, queries].unflatten(0, (len(PLACES), -1))


def check_every_patch(model, task, sites, queries=slice(None)):
    base, source = task.sample(3), task.sample(3, seed=1)
    cache = model.run_with_cache(source)[1]
    parts = [(site, heads) for site in sites for heads in ([(1,), (0, 2)] if site.head_axis else [None])]
    regions = [Region(site, heads, positions) for site, heads in parts for positions in PLACES]
    donated = model.capture(source, sites, queries=queries, trim=True).activations
    found = {}
    for indices, predictions in model.reruns(base, queries=queries, trim=True).patched(
        [[region] for region in regions], constants(donated)
    ):
        assert found.keys().isdisjoint(indices)
        found |= dict(zip(indices, predictions, strict=True))
    expected = torch.cat([by_hooks(model, base, cache, site, heads, queries) for site, heads in parts])
    for index, region in enumerate(regions):
        assert found[index].shape == expected[index].shape
        assert torch.allclose(found[index], expected[index], atol=1e-5, rtol=1e-5), region


def deep(task, norm_placement="pre", **fields):
    return small_model(task, norm_placement, **{"n_layers": 3, "n_heads": 3, "relative_positions": 2} | fields)


@pytest.mark.parametrize("norm_placement", ["pre", "post"])
@pytest.mark.parametrize("name", TASKS)
def test_every_site_head_and_position(name, norm_placement):
    model = deep(TASKS[name], norm_placement)
    check_every_patch(model, TASKS[name], model.shape.sites(*model.shape.site_kinds()))


@pytest.mark.parametrize(("name", "norm_placement"), [("one query", "post"), ("every position", "pre")])
def test_every_site_under_linear_attention(name, norm_placement):
    model = deep(TASKS[name], norm_placement, attention_type="linear").double()
    sites = model.shape.sites(*model.shape.site_kinds())
    check_every_patch(model, TASKS[name], [site for site in sites if site.layer == 0 or site.kind in ("v", "pattern")])


@pytest.mark.parametrize("queries", [[7, 2, 4], [5], slice(0, 1)], ids=str)
@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_some_queries_in_any_order(queries, direction):
    model = deep(TASKS["every position"], attention_dir=direction, attn_only=True, relative_positions=0)
    check_every_patch(model, TASKS["every position"], model.shape.sites("resid_pre", "k", "z"), queries)


def test_batches_smaller_than_an_episode(monkeypatch):
    monkeypatch.setattr("mechstat.transformer.shortcuts.reruns._BATCH_ELEMENTS", {"cpu": 700})
    monkeypatch.setattr("mechstat.transformer.shortcuts.kernels._TILE_ELEMENTS", 100)
    model = deep(TASKS["one query"], "post")
    check_every_patch(model, TASKS["one query"], model.shape.sites("resid_pre", "v", "mlp_out"))


@pytest.mark.parametrize(("sharpness", "corrected"), [(0.3, True), (20, False)])
def test_a_correction_for_one_source_is_used_only_where_it_is_precise(sharpness, corrected, monkeypatch):
    task, attn_out, used = TASKS["one query"], OneSource.attn_out, []
    monkeypatch.setattr(OneSource, "attn_out", lambda *args: used.append(attn_out(*args)) or used[-1])
    model = deep(task).double()
    model.blocks[0].attn.W_Q *= sharpness
    check_every_patch(model, task, [Site("resid_pre", 0)])
    assert used
    assert all(each is not None for each in used) == corrected


@pytest.mark.parametrize("queries", [slice(None), [140, 3, 70]], ids=str)
@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_long_sequences_take_the_fused_kernel_in_stripes(direction, queries):
    task = tasks.Markov(orders=(1,), length=150)
    model, episodes = deep(task, attention_dir=direction), task.sample(2)
    torch.testing.assert_close(model.run(episodes, queries=queries), model(episodes)[:, queries], atol=1e-5, rtol=0)


def test_reruns_are_freed_as_soon_as_they_are_dropped():
    task = TASKS["one query"]
    reruns, site = deep(task).reruns(task.sample(2)), Site("z", 0)
    list(reruns.patched([[Region(site, (0,), (1,))]], constants({site: torch.zeros(())})))
    alive = weakref.ref(reruns)
    del reruns
    assert alive() is None
