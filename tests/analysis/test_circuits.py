"""`find_circuit` against planted circuits, path patching and TransformerLens."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from interop.guests import bridge, gpt2_as_ours, hugging_face
from interop.kit import MARKOV, only_version_4
from small import TASKS, small_model

import mechstat
from mechstat import Component, MechstatError
from mechstat.analysis.circuits import judging
from mechstat.analysis.circuits.learned_mask import drawn_gates
from mechstat.analysis.circuits.pruning import first
from mechstat.analysis.circuits.search import METHODS, Search
from mechstat.analysis.engine.sample import Sample, independent
from mechstat.subject.graph import Graph

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PLANTED = {
    "induction": {
        ("embedding", "L0H1.v"),
        ("embedding", "L1H2.q"),
        ("L0H1", "L1H2.k"),
        ("embedding", "L1H2.v"),
        ("L1H2", "output"),
    },
    "kernel-smoother": {*(("embedding", f"L0H1.{port}") for port in "qkv"), ("L0H1", "output")},
}
TASK = TASKS["markov"]
BASE, SOURCE = TASK.sample(16), TASK.sample(16, seed=1)


@cache
def found(name):
    model = mechstat.load(name)
    return model, mechstat.find_circuit(model, model.task, n=64)


def edges_of(result):
    return set(map(tuple, result.data["circuit"][["source", "target"]].to_numpy()))


def scores_of(result):
    return result.table.query("metric == 'score'").set_index(["source", "target"])["value"]


@pytest.mark.parametrize("name", PLANTED)
def test_exactly_the_planted_edges_are_found(name):
    _, result = found(name)
    assert edges_of(result) == PLANTED[name]
    assert (result.value("faithfulness"), result.value("completeness")) == pytest.approx((1, 1), abs=1e-5)
    assert result.value("faithfulness_random") < 0.3
    assert result.value("distance_from_bayes") == pytest.approx(result.value("model_distance_from_bayes"), rel=1e-4)


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_the_smoothers_head(method):
    model = mechstat.load("kernel-smoother")
    result = mechstat.find_circuit(model, model.task, method=method, n=16)
    assert edges_of(result) >= PLANTED["kernel-smoother"]
    assert set(scores_of(result).abs().nlargest(4).index) == PLANTED["kernel-smoother"]


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_drawn_circuit_is_judged_as_the_definitions_say(norm):
    model, distance = small_model(TASK, norm).double(), TASK.output.distance
    every = Graph(model.shape).names
    drawn = [edge for edge in every if edge[0] != "L0H1"]
    result, rest = (
        mechstat.find_circuit(model, TASK, SOURCE, edges=edges, episodes=BASE)
        for edges in (drawn, pd.DataFrame([edge for edge in every if edge not in drawn], columns=["source", "target"]))
    )
    # To cut all of a head's edges is to patch it.
    z = model.run_with_cache(SOURCE)[1]["z", 0]
    with model.hooks([("blocks.0.attn.hook_z", lambda own, hook: torch.stack([own[:, :, 0], z[:, :, 1]], 2))]):
        patched = model.predict(BASE)
    whole, empty = model.predict(BASE), model.predict(SOURCE)
    torch.testing.assert_close(result.fitted.predict(BASE, SOURCE), patched)
    assert result.value("faithfulness") == pytest.approx(
        1 - distance(whole, patched).sum() / distance(whole, empty).sum()
    )
    assert result.value("distance_from_bayes") == pytest.approx(distance(TASK.bayes(BASE), patched).mean())
    assert rest.value("completeness") == pytest.approx(1 - result.value("faithfulness"))
    assert "dense" in repr(result)
    assert "misses" not in repr(rest)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_attribution_is_path_patching_where_the_change_is_small(norm):
    task = TASKS["sequential"]
    model, base = small_model(task, norm).double(), task.sample(8)
    source = base.replace(x=base.inputs["x"] + 3e-2 * task.sample(8, seed=1).inputs["x"])
    result = mechstat.find_circuit(model, task, source, method="attribution", edges=[], episodes=base)
    path = mechstat.path_patch(model, task, source, [Component("head", 0, 1)], Component("v", 1, 0), episodes=base)
    assert result.value("score", source="L0H1", target="L1H0.v") == pytest.approx(path.value("recovered"), rel=0.1)


def test_an_exact_score_is_what_the_model_loses_without_that_edge_and_integrated_scores_add_up():
    model, edge = small_model(TASK), ("L0 MLP", "L1H1.v")
    others = [each for each in Graph(model.shape).names if each != edge]
    exact, integrated = (
        mechstat.find_circuit(model, TASK, SOURCE, method=method, edges=others, episodes=BASE)
        for method in ("exact", "integrated")
    )
    assert scores_of(exact)[edge] == pytest.approx(1 - exact.value("faithfulness"), rel=1e-3)
    assert scores_of(integrated).sum() == pytest.approx(1, abs=0.1)


@only_version_4
def test_attribution_agrees_with_transformer_lens():
    from transformer_lens.tools.analysis import attribution_patching as theirs

    module = hugging_face("gpt2")
    ours, guest = gpt2_as_ours(module), bridge(module).eval()
    base, source = MARKOV.sample(1), MARKOV.sample(1, seed=1)
    change = MARKOV.output.centre(ours.predict(source) - ours.predict(base))
    expected = theirs.attribution_patch(
        guest,
        source.inputs["tokens"],
        base.inputs["tokens"],
        lambda logits: (logits * change).sum() / change.square().sum(),
        theirs.EdgeAttributionConfig(granularity="edge"),
    )

    def name(node):
        head = f"L{node.layer}H{node.head}"
        names = {"embed": "embedding", "logits": "output", "attn_head_out": head}
        return names.get(node.kind, f"L{node.layer} MLP" if "mlp" in node.kind else f"{head}.{node.kind[0]}")

    rows = pd.DataFrame((name(a), name(b), score) for (a, b), score in expected.edge_scores.items())
    summed = rows.groupby([0, 1])[2].sum().to_dict()
    for model in (ours, mechstat.wrap(guest, MARKOV)):
        result = mechstat.find_circuit(model, MARKOV, source, method="attribution", edges=[], episodes=base)
        assert scores_of(result).to_dict() == pytest.approx(summed, abs=1e-4)


@pytest.mark.compat
@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("gpt_neox", {"use_parallel_residual": True})])
def test_other_wrapped_architectures(family, fields):
    model = mechstat.wrap(bridge(hugging_face(family, intermediate_size=16, **fields)), MARKOV)
    base, source = MARKOV.sample(8), MARKOV.sample(8, seed=1)
    drawn = [edge for edge in Graph(model.shape).names if edge[0] != "L0H1"]
    circuit = mechstat.find_circuit(model, MARKOV, source, method="attribution", edges=drawn, episodes=base).fitted
    b, s, p = map(MARKOV.output.centre, (model.predict(base), model.predict(source), circuit.predict(base, source)))
    expected = mechstat.patch(model, MARKOV, source, episodes=base).value("recovered", layer=0, head=1)
    assert float(((p - b) * (s - b)).sum() / (s - b).square().sum()) == pytest.approx(expected, abs=1e-3)


def test_edges_that_lead_nowhere_change_nothing():
    model, rng = small_model(TASK, "post").double(), np.random.default_rng(0)
    graph, circuit = Graph(model.shape), type(found("induction")[1].fitted)
    for _ in range(5):
        kept = torch.from_numpy(rng.random(len(graph.names)) < 0.3)
        fewer = graph.connected(kept)
        assert fewer.sum() < kept.sum()
        circuits = (circuit(model, [graph.names[i] for i in mask.nonzero()[:, 0]]) for mask in (kept, fewer))
        torch.testing.assert_close(*(each.predict(BASE, SOURCE) for each in circuits))


MIB_SHARES = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]


def test_the_areas_of_a_planted_circuit_are_mibs():
    """Of 81 edges, 2% is one edge, 5% is four and 10% holds all five that matter."""
    _, result = found("induction")
    with_four = result.data["curve"].query("0 < edges <= 4")["value"].iloc[-1]
    area = 0.03 * with_four / 2 + 0.05 * (with_four + 1) / 2 + 0.9
    assert [result.value("cpr"), result.value("cmd")] == pytest.approx([area, 0.999 - area], abs=2e-4)


def test_the_areas_follow_mibs_recipe_from_circuits_judged_one_by_one(monkeypatch):
    model, orders = small_model(TASK), []
    monkeypatch.setattr(judging, "first", lambda graph, order, size: orders.append(order) or first(graph, order, size))
    result = mechstat.find_circuit(model, TASK, method="attribution", n=8)
    ranked = [Graph(model.shape).names[edge] for edge in orders[0]]
    circuit, pairs = type(result.fitted), next(iter(Sample(TASK, 8, 0).paired(independent(TASK))))
    base, source = pairs.episodes, pairs.partners

    def missed(edges):
        return float(TASK.output.distance(model.predict(base), circuit(model, edges).predict(base, source)).mean())

    curve = np.array([1 - missed(ranked[: int(share * len(ranked))]) / missed([]) for share in MIB_SHARES])
    assert result.value("cpr") == pytest.approx(np.trapezoid(curve, MIB_SHARES), abs=1e-4)
    assert result.value("cmd") == pytest.approx(np.trapezoid(abs(1 - curve), MIB_SHARES), abs=1e-4)


def test_the_masks_score_is_how_often_its_gate_is_open(monkeypatch):
    model = small_model(TASK)
    log_odds = torch.linspace(-5, 3, len(Graph(model.shape).names), dtype=torch.float64)
    monkeypatch.setattr(Search, "_learned", lambda self, steps: log_odds)
    scores = scores_of(mechstat.find_circuit(model, TASK, method="mask", n=8))
    opened = (drawn_gates(log_odds, 20_000, np.random.default_rng(0)) > 0).double().mean(0)
    np.testing.assert_allclose(scores, opened, atol=0.015)


def test_a_counterfactual_that_changes_nothing_gives_nan_and_a_note():
    result = mechstat.find_circuit(small_model(TASK), TASK, lambda episodes, rng: episodes, n=8)
    assert np.isnan(result.value("faithfulness"))
    assert scores_of(result).isna().all()
    assert not edges_of(result)
    assert "too little to divide by" in repr(result)
    assert result.plot().data


@pytest.mark.usefixtures("quick_fits")
def test_given_pairs_are_split_so_that_the_judged_ones_are_unseen():
    result = mechstat.find_circuit(small_model(TASK), TASK, SOURCE, episodes=BASE)
    assert result.meta["n"] == 8
    assert "judged on the other half" in repr(result)


@pytest.mark.slow
def test_heads_carry_their_descriptions():
    model, _ = found("induction")
    explanation = mechstat.explain(model, model.task, 1, n=8)
    result = mechstat.find_circuit(model, model.task, edges=PLANTED["induction"], explanation=explanation, n=8)
    assert "L0H1 attends to the previous token" in repr(result)
    assert any("previous" in str(trace.text) for trace in result.plot().data)
    assert {"query", "key", "value"} <= {trace.name for trace in result.plot().data}
    with pytest.raises(MechstatError, match="of another model"):
        mechstat.find_circuit(small_model(TASK), TASK, explanation=explanation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": [("L0H9", "output")]}, "Unknown source 'L0H9'"),
        ({"edges": [("L1H0", "L0H0.q")]}, "doesn't come after"),
        ({"edges": ("embedding", "output")}, "takes pairs"),
        ({"faithfulness": 95}, "isn't in"),
        ({"method": "acdc"}, "Unknown method"),
        ({"counterfactual": SOURCE[:4], "episodes": BASE[:4]}, "at least 8 pairs"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.find_circuit(small_model(TASK), TASK, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "norm"), [(0, "pre"), (1, "post")])
def test_a_random_planted_circuit_is_told_from_its_decoys(seed, norm, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert runpy.run_path(str(BENCHMARKS / "circuit_methods.py"))["measured"](seed, norm, "auto")["AUROC"] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "counterfactual", "most"),
    [("mean-shift", {}, "flip_labels", 22), ("markov-1-3", {"length": 48}, None, 130)],
)
def test_trained_models_have_small_circuits(name, changes, counterfactual, most):
    model = mechstat.load(name)
    result = mechstat.find_circuit(model, model.task.replace(**changes), counterfactual)
    assert len(edges_of(result)) <= most
    assert result.value("faithfulness") >= 0.95


@pytest.mark.usefixtures("quick_fits")
def test_sorted_pairs_are_searched_all_through_and_a_miss_is_noted():
    base = TASK.sample(256)
    source = base.replace(tokens=torch.cat([base.inputs["tokens"][:200], TASK.sample(56, seed=1).inputs["tokens"]]))
    assert edges_of(mechstat.find_circuit(small_model(TASK), TASK, source, method="integrated", episodes=base))
    model = mechstat.load("kernel-smoother")

    def only_held_out_queries_move(episodes, rng):
        return model.task.counterfactuals()["flip_query" if len(episodes) == 7 else "flip_labels"](episodes, rng)

    result = mechstat.find_circuit(model, model.task, only_held_out_queries_move, method="integrated", n=7)
    assert "misses the faithfulness of 0.95" in repr(result)


@pytest.mark.compat
def test_a_users_hook_on_a_wrapped_model_also_acts_on_what_cut_edges_carry():
    guest = bridge(hugging_face("gpt2"))
    guest.add_hook("blocks.1.attn.hook_v", lambda v, hook: v * torch.tensor([0.0, 1.0])[:, None])
    model, base, source = mechstat.wrap(guest, MARKOV), MARKOV.sample(8), MARKOV.sample(8, seed=1)
    unfed = [edge for edge in Graph(model.shape).names if edge[0] != "embedding"]
    circuit = mechstat.find_circuit(model, MARKOV, source, method="attribution", edges=unfed, episodes=base).fitted
    torch.testing.assert_close(circuit.predict(base, source), model.predict(source), atol=1e-4, rtol=0)
