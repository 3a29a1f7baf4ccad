"""Small tasks, and small random models in which every weight matters."""

import numpy as np
import torch

import mechstat
from mechstat import tasks
from mechstat.analysis.decompile.search.settings import SearchSettings

TASKS = {
    "mean-shift": tasks.MeanShift(dim=3, n_context=6, shift_std=1.0),
    "variance": tasks.Variance(dim=3, n_context=6),
    "threshold": tasks.Threshold(dim=2, n_context=6),
    "multi-class": tasks.MultiClass(dim=2, n_context=6),
    "composite": tasks.Composite(dim=2, n_context=6),
    "sequential": tasks.Sequential(dim=2, length=5),
    "markov": tasks.Markov(orders=(1, 2), length=8),
    "mess3": tasks.mess3(length=5),
    "hidden-lag": tasks.HiddenLag(lags=(1, 2), length=6),
    "regression": tasks.Regression(dim=4, n_points=4),
    "sparse-regression": tasks.SparseRegression(dim=3, sparsity=1, n_points=4),
}

#: One round of each kind, on few episodes and few candidates.
QUICK_SEARCH = SearchSettings(
    queries_surveyed=32,
    episodes_per_step=96,
    n_batches=2,
    n_checking=1,
    pattern_rounds=1,
    first_weights_of_patterns=(0.5,),
    rates=(0.4,),
    rates_within_a_budget=(0.4,),
    n_sizes=1,
    episodes_per_size=32,
    pool_width=12,
    pool_numbers=8,
    n_uses=6,
)


def quicken(monkeypatch):
    """Every fit gets few steps and few episodes."""
    monkeypatch.setattr("mechstat.analysis.readout.translators._ITERATIONS", 3)
    monkeypatch.setattr("mechstat.analysis.readout.translators._ROWS", 256)
    monkeypatch.setattr("mechstat.analysis.heads.explain._MOST_EPISODES", 32)
    monkeypatch.setattr("mechstat.analysis.heads.formulas.estimation._STEPS", 1)
    monkeypatch.setattr("mechstat.analysis.heads.formulas.values._STEPS", 2)
    monkeypatch.setattr("mechstat.analysis.circuits.budget._MOST_PAIRS", 16)
    monkeypatch.setattr("mechstat.analysis.circuits.budget._STEPS", 10)
    monkeypatch.setattr("mechstat.analysis.decompile.decompile.SearchSettings", lambda: QUICK_SEARCH)
    monkeypatch.setattr("mechstat.reporting.sections.program.SMALL_SEARCH", QUICK_SEARCH)


def small_model(task, norm_placement="pre", seed=0, **fields):
    direction = "bidirectional" if task.form.n_queries == 1 else "causal"
    config = {"n_layers": 2, "d_model": 8, "n_heads": 2, "d_head": 4, "d_mlp": 16, "act_fn": "gelu"}
    fields = {"attention_dir": direction, "norm_placement": norm_placement, **fields}
    model = mechstat.Model.from_config(config, task, **fields)
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.from_numpy(0.3 * rng.standard_normal(tuple(weight.shape)))
    return model


def values(result, metric, **coordinates):
    rows = result.table[result.table["metric"] == metric]
    for name, value in coordinates.items():
        rows = rows[rows[name] == value]
    assert len(rows)
    return rows["value"].to_numpy()
