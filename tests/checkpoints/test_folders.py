"""Our own format: what goes in comes out, and anything damaged is refused."""

import errno
import hashlib
import json
import os
import sys

import pytest
import torch
from training.tiny_runs import contents, same_weights, tiny, trainer_for

import mechstat
from mechstat import MechstatError
from mechstat.checkpoints import zoo
from mechstat.checkpoints.folder import snapshot_path, snapshots

LABELLED = {"name": "mean-shift", "dim": 2, "n_context": 4, "shift_std": 0.5}
KINDS = {
    "summed": (LABELLED, {"norm_placement": "post", "attention_dir": "bidirectional"}),
    "interleaved": (LABELLED, {"label_binding": "interleaved", "act_fn": "relu"}),
    "unlabelled": (LABELLED, {"label_binding": "none", "n_ctx": 20}),
    "classes": ({"name": "multi-class"}, {"normalization_type": "LNPre"}),
    "costs": ({"name": "threshold", "prior_strength": None}, {"attn_only": True}),
    "tokens": ({"name": "markov", "length": 6}, {"positions": "none", "relative_positions": 2}),
    "preset": ({"name": "mess3"}, {"normalization_type": "none"}),
    "vectors": ({"name": "sequential"}, {"d_head": 3}),
    "pairs": ({"name": "regression", "n_points": 3}, {"eps": 0.1}),
}


def make(kind="summed"):
    task, architecture = KINDS[kind]
    model, generator = trainer_for(tiny(task=task, model=architecture)).model, torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(generator=generator)  # so that a weight left at its default shows
    return model


@pytest.fixture
def saved(tmp_path):
    return mechstat.save(make(), tmp_path / "model")


def edit(folder, **changes):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(tmp_path, kind):
    model = make(kind)
    model.meta["note"] = "<b>é</b>"
    loaded = mechstat.load(mechstat.save(model, tmp_path / "model"))
    episodes = model.task.sample(4)
    assert same_weights(loaded, model)
    assert torch.equal(loaded.predict(episodes), model.predict(episodes))
    assert (loaded.task, loaded.output, loaded.architecture) == (model.task, model.output, model.architecture)
    assert loaded.meta["note"] == "<b>é</b>"


@pytest.mark.parametrize("name", ["checkpoint.json", "weights.safetensors"])
def test_either_file_opens_its_folder(saved, name):
    assert same_weights(mechstat.load(saved / name), make())


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
    "foreign": lambda data: b'{"architectures": ["GPT2LMHeadModel"]}',
    "a list": lambda data: b"[]",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["checkpoint.json", "weights.safetensors"])
def test_a_damaged_file_is_named(saved, name, damage):
    (saved / name).write_bytes(DAMAGE[damage]((saved / name).read_bytes()))
    with pytest.raises(MechstatError, match=f"{name} is (damaged|truncated)"):
        mechstat.load(saved)


@pytest.mark.parametrize("name", ["checkpoint.json", "weights.safetensors"])
def test_a_missing_file_and_a_git_lfs_pointer_are_named(saved, name):
    (saved / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(MechstatError, match="git lfs pull"):
        mechstat.load(saved)
    (saved / name).unlink()
    with pytest.raises(MechstatError, match=name):
        mechstat.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2, "architecture": "redesigned"}, "has format 2.*Upgrade mechstat"),
        ({"format": "1"}, "no valid format"),
        ({"architecture": {"rotary": True}}, "Unknown key 'rotary'"),
        ({"architecture": {"d_model": 4}}, "don't fit"),
        ({"architecture": {"d_model": 2**20}}, "the limit"),
        ({"form": {"kind": "images"}}, "damaged"),
    ],
)
def test_a_description_that_this_version_cannot_honour_is_refused(saved, changes, message):
    edit(saved, **changes)
    with pytest.raises(MechstatError, match=message):
        mechstat.load(saved)


def test_weights_in_another_format_are_refused_even_with_their_checksum(saved):
    (saved / "weights.safetensors").write_bytes(b"not tensors")
    edit(saved, weights_sha256=hashlib.sha256(b"not tensors").hexdigest())
    with pytest.raises(MechstatError, match="not a safetensors file"):
        mechstat.load(saved)


def test_nan_weights_are_refused(tmp_path):
    model = make()
    model.unembed.b_U.data.fill_(torch.nan)
    with pytest.raises(MechstatError, match=r"NaN or infinite weights, in unembed\.b_U"):
        mechstat.load(mechstat.save(model, tmp_path / "model"))


@pytest.mark.parametrize("name", ["planted:Task", "planted.py:Task"])
def test_opening_a_checkpoint_never_imports_code_that_it_names(saved, monkeypatch, name):
    monkeypatch.chdir(saved)
    monkeypatch.syspath_prepend(saved)
    (saved / "planted.py").write_text("open('ran', 'w').close()")
    edit(saved, task={"name": name, "built_in": False, "parameters": {}}, meta={"recipe": {"task": {"name": name}}})
    assert mechstat.load(saved).task is None
    edit(saved, task={"name": name, "built_in": True, "parameters": {}})
    with pytest.raises(MechstatError, match="Unknown task"):
        mechstat.load(saved)
    assert not (saved / "ran").exists()
    assert "planted" not in sys.modules


def test_a_subclass_of_a_built_in_task_is_not_reopened_as_its_parent(tmp_path):
    class MeanShift(mechstat.tasks.MeanShift):
        pass

    model = make()
    model.task = MeanShift(2, 4)
    loaded = mechstat.load(mechstat.save(model, tmp_path / "first"))
    assert loaded.task is None
    assert mechstat.load(mechstat.save(loaded, tmp_path / "second")).meta["task"]["parameters"]["n_context"] == 4


def test_saving_never_overwrites(saved):
    before = contents(saved.parent)
    with pytest.raises(MechstatError, match="already exists"):
        mechstat.save(make("tokens"), saved)
    assert contents(saved.parent) == before


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def fill(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = make()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        with pytest.raises(MechstatError, match="No space left"):
            mechstat.save(model, tmp_path / "model")
    model.meta["handle"] = object()
    with pytest.raises(MechstatError, match="plain JSON"):
        mechstat.save(model, tmp_path / "model")
    assert not contents(tmp_path)


def test_snapshots_sort_by_step(tmp_path):
    paths = [snapshot_path(tmp_path, step) for step in (900, 1000, 9_000_000, 10_000_000)]
    for path in (*reversed(paths), tmp_path / "snapshots" / "step-notes"):
        path.mkdir(parents=True)
    assert snapshots(tmp_path) == paths
    assert paths[0].name < paths[1].name  # in a file browser too


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "is one checkpoint"),
        ({"config": {}}, "stores its own config"),
        ({"task": mechstat.tasks.Markov()}, "This model's output is"),
        ({"device": "abacus"}, "can't be used"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(saved, options, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.load(saved, **options)


@pytest.fixture
def small_zoo(tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "ROOT", tmp_path / "zoo")
    for name in ("trained", "planned"):
        (zoo.ROOT / name).mkdir(parents=True)
        (zoo.ROOT / name / "README.md").write_text(f"# {name}\n\nA model.\n")
        (zoo.ROOT / name / "recipe.toml").write_text("[training]\nseed = 2\n")
    for seed, kind in ((2, "summed"), (10, "tokens")):
        mechstat.save(make(kind), zoo.ROOT / "trained" / f"seed-{seed}")


@pytest.mark.usefixtures("small_zoo")
def test_a_bundled_name_opens_its_recipes_seed_and_wins_over_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mechstat.save(make("pairs"), "trained")
    assert same_weights(mechstat.load("trained"), make("summed"))
    assert same_weights(mechstat.load("trained", seed=10), make("tokens"))
    assert same_weights(mechstat.load("./trained"), make("pairs"))


@pytest.mark.usefixtures("small_zoo")
@pytest.mark.parametrize(
    ("source", "seed", "message"),
    [
        ("Trained", 0, r"bundled for seeds \[2, 10\], not 0"),
        ("planned", None, "recipe without weights"),
        ("traned", None, "Did you mean 'trained'"),
        ("missing.pt", None, "no file or folder"),
        (None, None, "Expected a name or a path"),
    ],
)
def test_a_model_that_is_not_there_is_refused(source, seed, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.load(source, seed=seed)
