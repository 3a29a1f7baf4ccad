"""One table: every analysis, on every task, and under post-LayerNorm on one task of each form and kind of output."""

import numpy as np
import pytest
import torch
from analysis.calls import ANALYSES, REFUSED
from small import TASKS, small_model

import mechstat
from mechstat.core.errors import Unavailable
from mechstat.tasks._names import BUILT_IN

pytestmark = pytest.mark.usefixtures("quick_fits")

# Where the norms stand can't interact with anything of a task but its form and its output.
OF_EACH_KIND = {(type(task.form), type(task.output)): name for name, task in TASKS.items()}.values()
CASES = [(name, "pre") for name in TASKS] + [
    pytest.param(name, "post", marks=pytest.mark.slow) for name in OF_EACH_KIND
]


def test_the_table_covers_every_task_and_analysis():
    assert {type(task) for task in TASKS.values()} == {m for m in BUILT_IN.values() if isinstance(m, type)}
    public = {name for name, home in mechstat._HOMES.items() if home.startswith("analysis.")}
    assert set(ANALYSES) == public - {"across", "check_task", "crossing"}


@pytest.mark.parametrize(("task_name", "norm_placement"), CASES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "decompile" else name for name in ANALYSES]
)
def test_analysis(name, task_name, norm_placement):
    task, (analysis, coordinates, metric) = TASKS[task_name], ANALYSES[name]
    model = small_model(task, norm_placement)
    if task_name in REFUSED.get(name, ()):
        with pytest.raises(Unavailable):
            analysis(model, task, n=24)
        return
    table = analysis(model, task, n=24).table
    assert list(table) == [*coordinates, "metric", "value", "low", "high"]
    assert np.isfinite(table.loc[table["metric"] == metric, "value"]).any()
    assert not table.duplicated([*coordinates, "metric"]).any()
    assert not ((table["low"] > table["value"] + 1e-9) | (table["high"] < table["value"] - 1e-9)).any()


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_leaves_no_trace_and_its_result_survives_a_file(name, tmp_path):
    task = TASKS["markov"]
    model, calls = small_model(task).train(), []
    model.add_hook("blocks.0.hook_attn_out", lambda activation, hook: calls.append(1))
    weights = {key: weight.clone() for key, weight in model.state_dict().items()}
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002

    result = ANALYSES[name][0](model, task, n=24)

    assert all(module.training for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()  # noqa: NPY002
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1
    calls.clear()
    model.predict(task.sample(2))
    assert calls == [1]

    again = mechstat.Result.load(result.save(tmp_path / "result.json"))
    assert again.table.equals(result.table)
    assert again.meta == result.meta
    for view in result.views:
        assert again.plot(view).to_json() == result.plot(view).to_json()


@pytest.mark.parametrize("name", sorted(set(ANALYSES) - {"ov_alignment", "qk_circuit"}))
def test_grouping_adds_columns_and_still_plots(name):
    task, (analysis, coordinates, _) = TASKS["markov"], ANALYSES[name]
    result = analysis(small_model(task), task, n=24, queries=slice(-2, None), by=["order", "query"])
    assert set(result.table) == {*coordinates, "order", "query", "metric", "value", "low", "high"}
    assert set(result.table["query"].dropna()) == {6, 7}
    assert set(result.table["order"].dropna()) == {1, 2}
    assert result.plot().data


@pytest.mark.parametrize("name", ANALYSES)
def test_a_misspelt_option_is_not_dropped(name):
    task = TASKS["markov"]
    with pytest.raises(TypeError, match="querys"):
        ANALYSES[name][0](small_model(task), task, querys=0)


@pytest.mark.parametrize("name", ANALYSES)
def test_a_task_that_does_not_fit_is_refused(name):
    with pytest.raises(mechstat.MechstatError, match="Use length<=8"):
        ANALYSES[name][0](small_model(TASKS["markov"]), TASKS["markov"].replace(length=9))
