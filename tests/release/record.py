"""Store what the installed mechstat gives, as the fixtures of a release. Run it once, when that release is made:

PYTHONPATH=tests python -m release.record tests/fixtures/release-N
"""

import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from release import calls, surface
from small import small_model
from training import tiny_runs

import mechstat

RECIPES = {
    "adamw": tiny_runs.tiny(training={"schedule": "one-cycle", "warmup": 0.3, "keep": "best"}),
    "muon": tiny_runs.tiny(training={"optimizer": "muon", "targets": "exact", "lr": 0.01}),
}


def stored(model, key, call):
    try:
        result = calls.answer(model, key, call)
    except mechstat.MechstatError:  # the task doesn't offer what the call needs
        return None
    with tempfile.TemporaryDirectory() as scratch:
        text = result.save(Path(scratch, "result.json")).read_text()
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.7g}"))


def record_results(out):
    answers = {}
    for name in calls.MODELS:
        form, norm = name.split("-")
        task, fields = calls.FORMS[form]
        model = small_model(task, norm, **{"attention_dir": "causal"} | fields)
        mechstat.save(model, out / "models" / name)
        made = {name: calls.calls(model, task)}
        if name == "tokens-pre":
            made["defaults"] = calls.with_defaults(model)
        for group, listed in made.items():
            answers[group] = {key: stored(model, key, call) for key, call in calls.also_in_float64(listed).items()}
    (out / "results.json.xz").write_bytes(lzma.compress(json.dumps(answers).encode()))


def record_runs(out):
    def interrupt(trainer):
        raise KeyboardInterrupt

    for name, recipe in RECIPES.items():
        half, whole = out / "runs" / f"{name}-half", out / "runs" / f"{name}-whole"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            tiny_runs.before_step(patch, 3, interrupt)
            tiny_runs.train(recipe, half)
        tiny_runs.train(recipe, whole)
        shutil.rmtree(whole / "snapshots")
        for folder in (half, whole):
            (folder / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True)
    record_results(out)
    record_runs(out)
    promised = {
        "signatures": surface.signatures() | surface.commands(),
        "recipes": surface.recipes(),
        "weights": surface.weights(),
    }
    for part, entries in promised.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        (out / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")
