"""On the two hand-built models, each method must find the planted heads and clear the decoys."""

import runpy

import pytest
import torch
from small import values

import mechstat
from mechstat import Component
from mechstat.checkpoints import zoo

CIRCUITS = {
    "kernel-smoother": ("flip_labels", {(0, 1)}),
    "induction": ("resample_chain", {(0, 1), (1, 2)}),
}


def found(result, metric):
    """The heads whose interval excludes zero. The others must be zero outright."""
    rows = result.table[result.table["metric"] == metric]
    clear = (rows["low"] > 0) | (rows["high"] < 0)
    assert (rows.loc[~clear, "value"].abs() < 1e-6).all()
    return set(zip(rows.loc[clear, "layer"], rows.loc[clear, "head"], strict=True))


@pytest.mark.parametrize("name", CIRCUITS)
def test_the_bundled_weights_are_what_the_script_builds(name):
    built = runpy.run_path(str(zoo.ROOT / name / "build.py"))["build"]()
    torch.testing.assert_close(mechstat.load(name).state_dict(), built.state_dict(), rtol=0, atol=0)


def test_the_planted_head_is_exactly_the_kernel_smoother():
    model = mechstat.load("kernel-smoother")
    episodes = model.task.sample(64)
    x, y, query = (episodes.inputs[name].double() for name in ("context_x", "context_y", "query_x"))
    smoothed = (((x * query[:, None]).sum(-1) / 32**0.5).softmax(-1) * y).sum(-1)
    z = model.run_with_cache(episodes)[1]["z", 0][:, -1, 1, 0]
    torch.testing.assert_close(z.double(), smoothed, atol=1e-5, rtol=0)
    assert mechstat.compare(model, model.task, n=256).data["ranking"]["estimator"][0] == "kernel_scaled"


def test_the_induction_circuit_counts_bigrams():
    model = mechstat.load("induction")
    episodes = model.task.sample(64)
    frequencies = model.task.estimators()["order_1_raw"](episodes).exp()
    seen = ~frequencies.isnan()
    torch.testing.assert_close(model.predict(episodes).double()[seen] / 2, frequencies[seen], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", CIRCUITS)
@pytest.mark.parametrize("direction", ["noising", "denoising"])
def test_patching(name, direction):
    model, (counterfactual, planted) = mechstat.load(name), CIRCUITS[name]
    result = mechstat.patch(model, model.task, counterfactual, direction=direction, n=256)
    assert found(result, "recovered") == planted
    layer, head = max(planted)
    assert result.value("recovered", layer=layer, head=head) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("name", CIRCUITS)
def test_attribution_patching(name):
    model, (counterfactual, planted) = mechstat.load(name), CIRCUITS[name]
    result = mechstat.attribution_patch(model, model.task, counterfactual, n=256)
    estimates = result.table.query("metric == 'recovered'").set_index(["layer", "head"])["value"]
    assert set(estimates.index[estimates.abs() > 1e-6]) == planted == found(result, "exact")
    assert estimates[max(planted)] == pytest.approx(1, abs=1e-5)
    # The previous-token head acts through a saturated softmax. The estimate is poor there, and must say so.
    assert found(result, "error") >= planted - {max(planted)}


@pytest.mark.parametrize("name", CIRCUITS)
@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_ablation(name, method):
    model = mechstat.load(name)
    result = mechstat.ablate(model, model.task, method, n=256)
    assert found(result, "loss_change") == CIRCUITS[name][1]
    assert values(result, "loss_change").min() > -1e-6


@pytest.mark.parametrize("name", CIRCUITS)
def test_only_the_last_planted_head_writes_straight_to_the_output(name):
    model, (counterfactual, planted) = mechstat.load(name), CIRCUITS[name]
    layer, head = max(planted)
    assert found(mechstat.path_patch(model, model.task, counterfactual, n=64), "recovered") == {(layer, head)}
    assert found(mechstat.shapley(model, model.task, layer, n=128), "shapley") == {(layer, head)}
    table = mechstat.direct_attribution(model, model.task, n=64).table
    writers = table[(table["metric"] == "rms") & (table["value"] > 1e-6)]["component"]
    assert set(writers) - {"biases"} == {f"L{layer}H{head}"}


@pytest.mark.parametrize(
    ("site", "head", "senders"), [("k", 2, {(0, 1)}), ("q", 2, set()), ("v", 2, set()), ("k", 0, set())]
)
def test_the_previous_token_head_reaches_the_induction_head_through_its_keys(site, head, senders):
    model = mechstat.load("induction")
    result = mechstat.path_patch(model, model.task, "resample_chain", receiver=Component(site, 1, head), n=64)
    assert found(result, "recovered") == senders


def test_the_decoys_fool_the_methods_that_are_not_causal():
    smoother, induction = mechstat.load("kernel-smoother"), mechstat.load("induction")
    assert values(mechstat.ov_alignment(smoother), "cosine") == pytest.approx([0, 1, 1, 0])
    scores = mechstat.head_scores(induction, induction.task, n=16)
    assert values(scores, "previous_token", layer=0)[[1, 2]] == pytest.approx(1)
    assert values(scores, "induction", layer=1)[[0, 2]] == pytest.approx(1)
    assert values(scores, "self", layer=0, head=3) == pytest.approx(1)


def test_the_qk_circuit_of_the_smoother_is_the_kernel():
    scores = mechstat.qk_circuit(mechstat.load("kernel-smoother"))
    assert scores.value("score", head=1, dest="query[3]", source="x[3]") == pytest.approx(32**-0.5)
    assert scores.value("score", head=1, dest="query[3]", source="x[4]") == 0
