"""The runs that `across` takes: opening them, telling how they differ, and finding their snapshots."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mechstat.checkpoints import zoo
from mechstat.checkpoints.folder import snapshots
from mechstat.checkpoints.loading import load
from mechstat.checkpoints.series import foreign_snapshots, is_foreign
from mechstat.checkpoints.series_names import seed_in_name
from mechstat.core.arguments import as_list
from mechstat.core.errors import require
from mechstat.core.files import StrPath
from mechstat.core.settings import flattened
from mechstat.results.chart import MEAN_OVER_SEEDS
from mechstat.subject.subject import Subject
from mechstat.training.recipe import Recipe

Run = Subject | StrPath
Runs = Run | Sequence[Run] | Mapping[Any, Run]


class Labelled(NamedTuple):
    label: str
    model: Subject
    #: Whether the label only counts the runs, since this one's seed is unknown.
    is_made_up: bool = False


def labelled(runs: Runs) -> list[Labelled]:
    if isinstance(runs, str) and runs in zoo.names():
        runs = [load(runs, seed=seed) for seed in zoo.seeds(runs) or [0]]
    if isinstance(runs, Mapping):
        models = {str(label): _opened(run) for label, run in runs.items()}
        require(MEAN_OVER_SEEDS not in models, f"The label {MEAN_OVER_SEEDS!r} is kept for the mean over seeds.")
        named = [Labelled(*item) for item in models.items()]
    else:
        opened = [_opened(run) for run in as_list(runs)]
        named = list(_by_seed(opened))
        unlike = ", ".join(differences(opened))
        require(
            not unlike,
            f"These runs differ in more than their seed: {unlike}. To average them all the same, pass a dict.",
        )
    require(named, "There are no runs to analyse.")
    return named


def differences(models: Sequence[Subject]) -> list[str]:
    """What, apart from the seed, is not the same in all of them."""
    described = [_described(model) for model in models]
    keys = dict.fromkeys(key for description in described for key in description)
    differing = [key for key in keys if any(each.get(key) != described[0].get(key) for each in described)]
    named = list(dict.fromkeys(key.removeprefix("model.") for key in differing))
    # Where the recipes differ, so do the weights, and naming those too would add nothing.
    return named or list(_unexplained_weights([model.meta for model in models]))


def _by_seed(models: Sequence[Subject]) -> Iterator[Labelled]:
    seeds = [model.meta.get("seed") for model in models]
    require(_are_distinct(seeds), "Two runs have the same seed. To label them yourself, pass a dict.")
    # Several runs may share a config or a folder, whose seed then isn't theirs.
    for tell in (_stated_seed, _named_seed):
        fuller = [tell(model) if seed is None else seed for model, seed in zip(models, seeds, strict=True)]
        seeds = fuller if _are_distinct(fuller) else seeds
    taken = set(seeds)
    for place, (model, seed) in enumerate(zip(models, seeds, strict=True)):
        label = next(number for number in count(place) if number not in taken) if seed is None else seed
        taken.add(label)
        yield Labelled(str(label), model, is_made_up=seed is None)


def _stated_seed(model: Subject) -> int | None:
    return model.meta.get("stated_seed")


def _named_seed(model: Subject) -> int | None:
    return seed_in_name(Path(model.meta["source"])) if is_foreign(model) else None


def _are_distinct(seeds: Sequence[int | None]) -> bool:
    known = [seed for seed in seeds if seed is not None]
    return len(set(known)) == len(known)


def over_training(model: Subject) -> Iterator[tuple[dict[str, int], Subject]]:
    if is_foreign(model):
        yield from foreign_snapshots(model)
        return
    name = model.meta.get("name", "This model")
    paths = snapshots(Path(model.meta["source"])) if "source" in model.meta else []
    require(paths, f"{name} has no snapshots. Pass the folder that training wrote.")
    for path in paths:
        snapshot = load(path).to(model.backend.parameter)
        history = snapshot.meta.get("history", [])
        require(
            history and history[-1] in model.meta.get("history", []),
            f"{path} is not from the run that made {name}: its folder has been moved or used again. "
            "Load the model from where its run is now.",
        )
        require(
            model.has_hooks() == snapshot.has_hooks() and not model.backend.replaced_modules(),
            f"The hooks or replaced modules of {name} can't follow to its snapshots. Pass a function in the place "
            "of the analysis, which attaches them to the model that it is given and then calls the analysis.",
        )
        yield {"step": snapshot.meta["step"], "episodes_seen": snapshot.meta["episodes"]}, snapshot


def _opened(run: Run) -> Subject:
    return run if isinstance(run, Subject) else load(run)


def _described(model: Subject) -> dict[str, Any]:
    found = asdict(model.shape)
    found["windows"] = [(layer, window) for layer, window in enumerate(model.shape.windows) if window]
    if architecture := getattr(model, "architecture", None):
        widths = {"d_head": architecture.head_width, "d_mlp": architecture.mlp_width}
        found |= architecture.model_dump() | widths
    # Not meta["step"], which differs between seeds that each kept their best step.
    found["steps trained"] = model.meta["history"][-1]["step"] if model.meta.get("history") else model.meta.get("step")
    return found | _upbringing(model.meta)


def _upbringing(meta: Mapping[str, Any]) -> dict[str, Any]:
    """A run's recipe and its ancestors', without their seeds."""
    if "recipe" not in meta:
        return {}
    # Parsing fills in any key that was added since the run was made.
    recipe = Recipe.parse(meta["recipe"], "The stored recipe")
    found = recipe.model_dump(exclude={"training": {"seed"}, "parent": True})
    if parent := meta.get("parent"):
        # Parents that trained alike may differ in their seed. Of any other, only the weights are known.
        known = {"steps_trained": parent.get("steps_trained", parent.get("step")), **_upbringing(parent)}
        is_as_trained = "recipe" in parent and not parent.get("edited")
        found["parent"] = known if is_as_trained else {"weights_sha256": parent["weights_sha256"]}
    return flattened(found)


def _unexplained_weights(metas: Sequence[Mapping[str, Any]], prefix: str = "parent.") -> Iterator[str]:
    """Parents of one recipe and one line of seeds are the same model, unless one was edited or is from another step."""
    parents = [meta["parent"] for meta in metas if meta.get("parent")]
    checksums: dict[tuple[Any, ...], str] = {}
    for parent in parents:
        if checksums.setdefault(tuple(_seeds_of_line(parent)), parent["weights_sha256"]) != parent["weights_sha256"]:
            yield f"{prefix}weights_sha256"
            return
    if parents:
        yield from _unexplained_weights(parents, f"{prefix}parent.")


def _seeds_of_line(meta: Mapping[str, Any]) -> Iterator[int | None]:
    yield meta.get("seed")
    if meta.get("parent"):
        yield from _seeds_of_line(meta["parent"])
