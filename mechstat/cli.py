"""The command line: arguments in, one call out. Heavy imports wait inside the commands, so --help is quick."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import mechstat
from mechstat.core.errors import MechstatError, require

app = typer.Typer(
    help="Look inside transformers trained on statistical tasks with a known optimal answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a name from `mechstat list`.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe value, as in training.steps=200."),
]
OneModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A bundled name (NAME@SEED picks a seed), a folder or a .pt file.")
]
TaskName = Annotated[
    str | None, typer.Option(metavar="NAME", help="A task's name or file.py:Class. By default the model's own.")
]
TaskChanges = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a task parameter, as in shift_std=9.")
]
Config = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE|KEY=VALUE", help="What someone else's weights can't tell: a JSON or YAML file, or n_heads=4."
    ),
]
Queries = Annotated[
    str | None, typer.Option(metavar="WHICH", help="Count only these queries: as in 0,5,9, or a slice such as -32:.")
]
Device = Annotated[str | None, typer.Option(help="A torch device. By default CUDA, when present.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything and say what would run.")]

# A quote inside a word is an apostrophe.
_QUOTED_OR_CHARACTER = re.compile(r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"mechstat {mechstat.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def report(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Bundled names (NAME@SEED picks a seed), folders or .pt files."),
    ],
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = "report.html",
    task: TaskName = None,
    overrides: TaskChanges = None,
    n: Annotated[
        int | None, typer.Option("--n", "-n", help="Episodes for the quick analyses. Slow ones take a share.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the episodes.")] = 0,
    note: Annotated[str, typer.Option(help="A line of your own for the top of the page.")] = "",
    sections: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Run only these, as in algorithm,program,circuit.")
    ] = None,
    queries: Queries = None,
    config: Config = None,
    device: Device = None,
) -> None:
    """Write a self-contained HTML report on one or more models."""
    from mechstat.core.files import check_writable

    check_writable(out)
    from mechstat.reporting.command import opened
    from mechstat.reporting.provenance import Options, rebuilding_command
    from mechstat.reporting.report import write_report

    names = None if sections is None else [name.strip().lower() for name in sections.split(",")]
    options = Options(n, seed, note, names, _queries(queries))
    subjects, their_task = opened(models, task, _assignments(overrides), _config(config), device)
    print(f"Wrote {write_report(subjects, their_task, out, options, rebuilding_command(sys.argv[1:]))}")


@app.command()
def explain(
    model: OneModel,
    task: TaskName = None,
    overrides: TaskChanges = None,
    max_terms: Annotated[int, typer.Option(help="The most terms in a head's formula.")] = 8,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Held-out episodes to score the formulas on.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the episodes.")] = 0,
    queries: Queries = None,
    config: Config = None,
    device: Device = None,
) -> None:
    """Print what each head does, as a formula, with the proof by substitution."""
    from mechstat.reporting.command import opened

    (subject,), its_task = opened([model], task, _assignments(overrides), _config(config), device)
    print(mechstat.explain(subject, its_task, max_terms, n=n, seed=seed, queries=_queries(queries)))


@app.command()
def decompile(
    model: OneModel,
    task: TaskName = None,
    overrides: TaskChanges = None,
    max_constants: Annotated[int | None, typer.Option(help="The most constants. By default, the curve's knee.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A file to save the program's text in.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Held-out episodes to score the program on.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the search and of the episodes.")] = 0,
    queries: Queries = None,
    config: Config = None,
    device: Device = None,
) -> None:
    """Print the model as a short program, with the proof that its gathers are the model's heads."""
    from mechstat.core.files import check_writable
    from mechstat.reporting.command import opened

    if out is not None:
        check_writable(out)
    (subject,), its_task = opened([model], task, _assignments(overrides), _config(config), device)
    result = mechstat.decompile(subject, its_task, max_constants, n=n, seed=seed, queries=_queries(queries))
    print(result)
    if out is not None:
        print(f"Wrote {result.fitted.save(out)}")


@app.command()
def train(
    recipe: Recipe,
    out: Annotated[str | None, typer.Option("--out", "-o", metavar="DIR", help="The run's folder.")] = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set training.seed=N.")] = None,
    overrides: Overrides = None,
    device: Device = None,
    dry_run: DryRun = False,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    values = _assignments(overrides)
    if seed is not None:
        require(values.setdefault("training.seed", seed) == seed, "--seed and --set training.seed disagree.")
    if dry_run:
        from mechstat.training.train import rehearse

        print(json.dumps(rehearse(recipe, out, values, device), indent=2))
        return
    if not out:
        raise MechstatError("Say where the run goes, with -o DIR.")
    with _resumable():
        from mechstat.checkpoints.folder import DESCRIPTION
        from mechstat.training.train import kept_row, status

        finished = os.path.exists(Path(out).expanduser() / DESCRIPTION)  # noqa: PTH110 (Path.exists can raise)
        row = kept_row(mechstat.train(recipe, out, overrides=values, device=device))
    print(f"{'Already trained in' if finished else 'Saved'} {out}: step {row['step']}, {status(row)}")


@app.command()
def sweep(
    recipe: Recipe,
    out: Annotated[str, typer.Option("--out", "-o", metavar="DIR", help="The folder that holds every run.")],
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Values to try, as in training.lr=1e-3,3e-3.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(metavar="0,1,2", help="By default the recipe's seed.")] = None,
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(help="Local processes. By default one per core, or per GPU.")] = None,
    threads: Annotated[int | None, typer.Option(help="Threads per run. By default the cores are shared out.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
    device: Device = None,
    dry_run: DryRun = False,
) -> None:
    """Train a recipe over a grid of values and seeds. Finished runs are skipped."""
    with _resumable():
        runs = mechstat.sweep(
            recipe,
            out,
            grid=_assignments(grid, lists=True),
            seeds=None if seeds is None else _values(seeds),
            overrides=_assignments(overrides),
            workers=workers,
            threads=threads,
            scheduler=scheduler,
            device=device,
            dry_run=dry_run,
        )
    print(runs.drop(columns=["folder", "error"]).to_string(index=False))
    failed = runs[runs["status"] == "failed"]
    details = "".join(f"\n{run.folder}: {run.error}" for run in failed.itertuples())
    require(failed.empty, f"{len(failed)} of {len(runs)} runs failed. The same command tries them again.{details}")


@app.command("list")
def list_bundled() -> None:
    """Show the bundled models, recipes and tasks."""
    from mechstat.checkpoints import zoo
    from mechstat.core.descriptions import description_of
    from mechstat.tasks._names import BUILT_IN

    for heading, trained in (("Models", True), ("Recipes without weights", False)):
        print(f"{heading}:")
        for name in zoo.names():
            if bool(zoo.seeds(name)) == trained:
                seeds = f" (seeds {', '.join(map(str, zoo.seeds(name)))})" if len(zoo.seeds(name)) > 1 else ""
                print(f"  {name:<24}{zoo.summary(name)}{seeds}")
        print()
    print("Tasks:")
    for name, maker in BUILT_IN.items():
        print(f"  {name:<24}{description_of(maker).partition('. ')[0].rstrip('.')}.")


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


def _config(items: list[str] | None) -> str | dict[str, Any] | None:
    if items and len(items) == 1 and ("=" not in items[0] or Path(items[0]).is_file()):
        return items[0]
    return {key: None if value == "None" else value for key, value in _assignments(items).items()} or None


def _queries(text: str | None) -> slice | list[int] | None:
    if text is None:
        return None
    try:
        if ":" in text:
            return slice(*(int(part) if part.strip() else None for part in text.split(":", 2)))
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise MechstatError(
            f"--queries takes whole numbers, as in 0,5,9, or a slice such as -32:. Not {text!r}."
        ) from None


def _assignments(items: list[str] | None, lists: bool = False) -> dict[str, Any]:
    values = {}
    for item in items or []:
        key, equals, text = (part.strip() for part in item.partition("="))
        require(key and equals, f"Expected KEY=VALUE, not {item!r}.")
        require(key not in values, f"{key} is given twice.")
        values[key] = _values(text) if lists else _value(text)
    return values


def _value(text: str) -> Any:
    """A TOML value, or else the text itself. Names need no quotes, even in a list, since shells strip them."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return _values(text[1:-1]) if text.startswith("[") and text.endswith("]") else text


def _values(text: str) -> list[Any]:
    """Values between the commas that lie outside all brackets and quotes."""
    parts, depth = [""], 0
    for piece in _QUOTED_OR_CHARACTER.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [_value(part.strip()) for part in parts if part.strip()]


def main() -> None:
    try:
        app(prog_name="mechstat")
    except MechstatError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
