"""The bundled models: per name a card, a recipe, and a checkpoint for each trained seed."""

import tomllib
from pathlib import Path

from mechstat.core.errors import require, whole_number

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the zoo inside the package. In an editable install it lies beside it.
ROOT = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"


def names() -> list[str]:
    return sorted(card.parent.name for card in ROOT.glob("*/README.md"))


def recipe_names() -> list[str]:
    return [name for name in names() if recipe_path(name).exists()]


def recipe_path(name: str) -> Path:
    return ROOT / name / "recipe.toml"


def summary(name: str) -> str:
    """The first paragraph of the card."""
    return " ".join((ROOT / name / "README.md").read_text("utf-8").split("\n\n")[1].split())


def seeds(name: str) -> list[int]:
    return sorted(int(path.name.removeprefix("seed-")) for path in (ROOT / name).glob("seed-*"))


def checkpoint_path(name: str, seed: int | None) -> Path:
    """The default seed is the recipe's own."""
    available = seeds(name)
    require(available, f"{name} is a recipe without weights. Train it with `mechstat train {name} -o DIR`.")
    if seed is None:
        recipe = tomllib.loads(recipe_path(name).read_text("utf-8")) if name in recipe_names() else {}
        seed = recipe.get("training", {}).get("seed", 0)
    seed = whole_number("seed", seed)
    require(
        seed in available,
        f"{name} is bundled for seeds {available}, not {seed!r}. "
        f"Train it with `mechstat train {name} --seed {seed} -o DIR`.",
    )
    return ROOT / name / f"seed-{seed}"
