"""The relations that a task adds with `Task.relations()`, checked so that none can smuggle in the answer."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from mechstat.analysis.engine.mixing import visible
from mechstat.analysis.engine.peeking import probed_queries, with_other_future
from mechstat.analysis.heads.formulas.relations import Relation, Values
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.core.episodes import Episodes, as_numbers
from mechstat.core.errors import MechstatError, require
from mechstat.core.forms import Labelled
from mechstat.core.task import Statistic, Task


def task_relations(task: Task, examples: Episodes, taken: Collection[str] = ()) -> Iterator[Relation]:
    for name, entry in task.relations().items():
        require(
            isinstance(name, str) and name.isidentifier() and name not in taken,
            f"{name!r} can't name a relation. Choose one word that isn't already a relation's name.",
        )
        well_formed = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str) and callable(entry[1])
        require(well_formed, f"The relation {name} must be a pair: its description, and a function of episodes.")
        description, function = entry
        _check_sees_no_further(task, name, function, examples)
        yield Relation(name, description, partial(_between_positions, name, function))


def with_reach(relation: Relation, scene: Scene) -> Relation:
    """Marked as gathered if changing what one position holds changes it between two others."""
    before, inputs = relation.values(scene.bare, []), scene.episodes.inputs
    n_examples = int(scene.example[-1]) + 1
    for name, values in inputs.items():
        holds = scene.among("y") if name in ("y", "context_y") and scene.interleaved else scene.bare.has_point
        # Every other example at once, and so on in binary, parts each example from any other.
        for bit, side in product(range(n_examples.bit_length()), (0, 1)):
            changed = (torch.arange(n_examples) >> bit) % 2 == side
            own = changed[-1:] if name == "query_x" else changed[: values.shape[1]]
            other = torch.where(own.view(-1, *[1] * (values.ndim - 2)), values.roll(1, 0), values)
            after = Scene(scene.form, scene.layout, scene.mixing, scene.episodes.replace(**{name: other}), bare=True)
            kept = ~(holds & changed[scene.example])
            between = kept[:, None] & kept & visible(len(kept), scene.mixing.causal)
            if not torch.allclose(before[:, between], relation.values(after, [])[:, between], rtol=1e-4, atol=1e-5):
                return replace(relation, gathered=True)
    return relation


def _between_positions(name: str, function: Statistic, scene: Scene) -> Values:
    return scene.between_positions(_between_examples(name, function, scene.episodes, int(scene.example[-1]) + 1))


def _between_examples(name: str, function: Statistic, episodes: Episodes, n_examples: int) -> Tensor:
    try:
        returned = function(Episodes(episodes.inputs, torch.zeros_like(episodes.targets)).copy())
    except KeyError as error:
        raise MechstatError(
            f"The relation {name} asked for {error}. It gets no latents, only {', '.join(episodes.inputs)}."
        ) from error
    values, full = as_numbers(f"The relation {name}", returned), (len(episodes), n_examples, n_examples)
    require(
        values.ndim == 3 and all(size in (1, whole) for size, whole in zip(values.shape, full, strict=True)),
        f"The relation {name} has shape {list(values.shape)}. Return [episode, dest, source] over examples, here "
        f"{list(full)}. An axis of size 1 is repeated.",
    )
    require(values.isfinite().all(), f"The relation {name} holds NaN or infinite values.")
    return values.float().expand(full)


def _check_sees_no_further(task: Task, name: str, function: Statistic, episodes: Episodes) -> None:
    """Swap in another episode's later inputs, and see whether the relation changes up to that query."""
    form = task.form
    n_examples = form.n_context + 1 if isinstance(form, Labelled) else form.n_queries
    before = _between_examples(name, function, episodes, n_examples)
    for query in probed_queries(form):
        after = _between_examples(name, function, with_other_future(form, episodes, query), n_examples)
        require(
            torch.allclose(before[:, query, : query + 1], after[:, query, : query + 1], rtol=1e-4, atol=1e-5),
            f"The relation {name} looks ahead: its row {query} changes with inputs that query {query} can't see.",
        )
