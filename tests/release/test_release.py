"""Both promises, held against the surface of every release, and against the first one's answers and files."""

import json
import lzma
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from release import calls, surface

import mechstat

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE = FIXTURES / "release-1"
#: These fits magnify rounding, so other kernels end a little elsewhere.
ITERATIVE = {"tuned_lens": 3e-2, "interchange": 2e-2}

each_release = pytest.mark.parametrize("release", ["release-1", "release-2"])


def promised(release, part):
    return json.loads((FIXTURES / release / f"{part}.json").read_text())


@cache
def answers():
    return json.loads(lzma.decompress((RELEASE / "results.json.xz").read_bytes()))


def breaks(old, new):
    """How a call written for the old parameters could fail, or mean something else, under the new ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if kind != "KEYWORD_ONLY" and (new_kind != kind or (kind != "VAR_KEYWORD" and new_place != place)):
            yield f"{name} has moved"
        if default is not None and new_default != default:
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and must be given"


@pytest.mark.parametrize(
    ("later", "found"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, d=3, *, e=4, c=2: 0, []),
        (lambda a, b=5, *, c=2: 0, ["b has another default"]),
        (lambda a, b=1, *, c: 0, ["c has another default"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has moved"]),
        (lambda a, b=1, *, d: 0, ["c is gone", "d is new, and must be given"]),
    ],
)
def test_a_signature_may_gain_optional_arguments_and_nothing_else(later, found):
    assert list(breaks(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(later))) == found


@each_release
def test_every_signature_and_flag_is_kept(release):
    current = surface.signatures() | surface.commands()
    found = {name: list(breaks(old, current[name])) for name, old in promised(release, "signatures").items()}
    assert {name: problems for name, problems in found.items() if problems} == {}


def known_part(new, old):
    """The new settings without the keys that came later."""
    return {key: known_part(new[key], value) for key, value in old.items()} if isinstance(old, dict) else new


@each_release
def test_bundled_recipes_and_the_defaults_of_any_recipe_are_kept(release):
    assert known_part(surface.recipes(), promised(release, "recipes")) == promised(release, "recipes")


@each_release
def test_bundled_names_keep_their_weights_and_default_seeds(release):
    assert known_part(surface.weights(), promised(release, "weights")) == promised(release, "weights")


def cut_off(table, bounds):
    """A correction: the release let some intervals leave their metric's range."""
    least, most = np.array([bounds.get(metric, (-np.inf, np.inf)) for metric in table["metric"]], dtype=float).T
    return table.assign(**{end: table[end].to_numpy().clip(least, most) for end in ("low", "high")})


def widened(table, new):
    """A correction: the release's intervals were too narrow for these. Ours must hold them, and take their place."""
    corrected = table["metric"].str.match("r2|accuracy_|cost")
    assert not ((new["low"] > table["low"] + 1e-4) | (new["high"] < table["high"] - 1e-4))[corrected].any()
    # With one episode to go by, the release gave an interval of no width.
    corrected |= (table["high"] - table["low"] < 1e-5) & new["low"].isna()
    return table.assign(**{end: np.where(corrected, new[end], table[end]) for end in ("low", "high")})


def check_same(result, stored, skipped_metrics, tmp_path):
    path = tmp_path / "result.json"
    path.write_text(json.dumps(stored))
    old = mechstat.Result.load(path)
    tolerance = ITERATIVE.get(old.meta["analysis"], 1e-4)
    for name, table in {"": old.table, **old.data}.items():
        new = (result.data[name] if name else result.table).reset_index(drop=True)
        if "metric" in table:
            table = widened(cut_off(table, result.meta.get("bounds", {})), new)
        if skipped_metrics and not name:
            new, table = (rows[~rows["metric"].isin(skipped_metrics)] for rows in (new, table))
        pd.testing.assert_frame_equal(new, table, atol=tolerance, rtol=tolerance, obj=f"table {name}")
    assert list(result.views)[: len(old.views)] == list(old.views)
    assert set(old.meta["notes"]) <= set(result.meta["notes"])
    for key, value in old.meta.items():
        if key not in ("mechstat", "model", "notes"):
            assert result.meta[key] == (value if isinstance(value, str) else pytest.approx(value, abs=1e-4)), key


@pytest.mark.parametrize("name", [*calls.MODELS, "defaults"])
def test_every_analysis_gives_what_it_gave(name, tmp_path, subtests):
    model = mechstat.load(RELEASE / "models" / ("tokens-pre" if name == "defaults" else name))
    made = calls.with_defaults(model) if name == "defaults" else calls.calls(model, model.task)
    made = calls.also_in_float64(made)
    for key, stored in answers()[name].items():
        if stored is not None:
            with subtests.test(key):
                result = calls.answer(model, key, made[key])
                held_in_float64 = ["spearman", "error"] if f"{key} in float64" in made else []
                check_same(result, stored, held_in_float64, tmp_path)


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_a_finished_run_is_still_skipped(optimiser, tmp_path):
    run = shutil.copytree(RELEASE / "runs" / f"{optimiser}-whole", tmp_path / "seed-0")
    runs = mechstat.sweep(json.loads((run / "recipe.json").read_text()), tmp_path, device="cpu", progress=False)
    assert runs["status"].tolist() == ["skipped"]


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_a_half_finished_run_resumes_to_the_same_end(optimiser, tmp_path):
    half = shutil.copytree(RELEASE / "runs" / f"{optimiser}-half", tmp_path / "run")
    whole = mechstat.load(RELEASE / "runs" / f"{optimiser}-whole")
    snapshot = next((half / "snapshots").iterdir()) / "weights.safetensors"
    written = snapshot.stat().st_mtime_ns
    resumed = mechstat.train(whole.meta["recipe"], half, device="cpu", progress=False)
    assert snapshot.stat().st_mtime_ns == written  # it went on, and did not start again
    episodes = whole.task.sample(16)
    torch.testing.assert_close(resumed.predict(episodes), whole.predict(episodes), atol=1e-4, rtol=0)
    histories = (model.history.drop(columns="seconds") for model in (resumed, whole))
    pd.testing.assert_frame_equal(*histories, atol=1e-4)
