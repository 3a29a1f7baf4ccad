"""Episodes as a module's inputs, by the user's function, and what its positions then hold."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from mechstat.adapters.checks import require_wrapped_for
from mechstat.adapters.hooked.calling import Arguments, InputsFunction
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError
from mechstat.core.forms import Form, Labelled, Pairs
from mechstat.core.task import Task, counted
from mechstat.subject.backend import Encoding
from mechstat.subject.components import resolve_positions
from mechstat.subject.layout import ALL_ROWS, Layout, as_rows, standard_layout
from mechstat.subject.sites import Stream

Answers = int | slice | Sequence[int] | None


class ModuleEncoding(Encoding):
    may_leak = True

    def __init__(self, task: Task, inputs: InputsFunction, layout: Layout) -> None:
        self.form, self.output, self._inputs, self._layout = task.form, task.output, inputs, layout

    def check_fits(self, task: Task) -> None:
        require_wrapped_for(self, task, "module")

    def layout(self, episodes: Episodes) -> Layout:
        return self._layout

    def encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Arguments:
        self.form.check(episodes.inputs)
        return arguments(self._inputs, episodes, device, dtype, self._layout.n_positions)


def arguments(
    inputs: InputsFunction, episodes: Episodes, device: torch.device, dtype: torch.dtype, n_positions: int = 0
) -> Arguments:
    def placed(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype) if value.is_floating_point() else value.to(device)

    # The function gets its tensors where the module is, in case it uses the module's own layers.
    shown = episodes.copy().replace(**{name: placed(value.clone()) for name, value in episodes.inputs.items()})
    made, shape = inputs(shown), (len(episodes), n_positions)
    if isinstance(made, Mapping):
        return Arguments((), {name: placed(value) for name, value in made.items()}, shape)
    return Arguments(tuple(map(placed, made if isinstance(made, tuple | list) else [made])), {}, shape)


def inputs_by_name(module: nn.Module, form: Form) -> InputsFunction:
    """For a module that takes the episodes' one input, or all of them under their own names."""
    names, parameters = list(form.shapes()), inspect.signature(module.forward).parameters
    if set(names) <= parameters.keys():
        return lambda episodes: {name: episodes.inputs[name] for name in names}
    if len(names) == 1:
        return lambda episodes: episodes.inputs[names[0]]
    example = ", ".join(f"episodes.inputs[{name!r}]" for name in names)
    raise MechstatError(f"Say what {type(module).__name__} is called with, as in inputs=lambda episodes: ({example}).")


def find_layout(
    task: Task, n_positions: int, answers: Answers, probe: Episodes, embed: Callable[[Episodes], Stream]
) -> Layout:
    """One of our own, if the module's embedding shows its examples in those places. Otherwise they are unknown."""
    form = task.form
    bare = Layout.of([f"p{position}" for position in range(n_positions)], ALL_ROWS, None)
    positions = None if answers is None else list(resolve_positions(answers, bare))
    for layout in _our_layouts(form, n_positions):
        of_queries = layout.query_positions()
        fits = positions is None or (positions == sorted(set(positions)) and set(positions) <= set(of_queries))
        if fits and _holds_its_examples(layout, form, probe, embed):
            if positions is None:
                return layout
            named = tuple(of_queries.index(position) for position in positions)
            return replace(layout, answered=None if positions == of_queries else named)
    if positions is None:
        raise MechstatError(
            f"Say at which of its {n_positions} positions the module answers, as in answers=-1 for the last, or "
            "answers=slice(0, None, 2) for every second."
        )
    answered = _queries_answered(task, positions)
    if len(answered) == form.n_queries:
        return Layout.of(list(bare.labels), as_rows(positions), None)
    # A query with no answer is given the last answer's position, at which nothing is read for it.
    own = dict(zip(answered, positions, strict=True))
    of_queries = [own.get(query, positions[-1]) for query in range(form.n_queries)]
    return replace(Layout.of(list(bare.labels), of_queries, None), answered=tuple(answered))


def _our_layouts(form: Form, n_positions: int) -> list[Layout]:
    layouts = [standard_layout(form)]
    if isinstance(form, Labelled | Pairs):
        layouts.append(standard_layout(form, interleaved=True))
    return [layout for layout in layouts if layout.n_positions == n_positions]


def _queries_answered(task: Task, positions: Sequence[int]) -> list[int]:
    """Where nothing else tells: all of them, those that count, or the last."""
    n_queries, n_named = task.form.n_queries, len(set(positions))
    for queries in (list(range(n_queries)), counted(task), [n_queries - 1]):
        if n_named == len(positions) == len(queries):
            return queries
    raise MechstatError(
        f"answers= must name a position for each of {n_queries} queries, for each that counts, or for the last "
        f"alone, and it names {n_named}."
    )


def _holds_its_examples(layout: Layout, form: Form, probe: Episodes, embed: Callable[[Episodes], Stream]) -> bool:
    """A change to one example's point or label must move the embedding most where the layout has that."""
    assert layout.examples is not None
    before, n_classes = embed(probe), form.symbols()
    for name, shape in form.shapes().items():
        is_query, is_label = name == "query_x", name.endswith("y")
        for index in {0, shape[0] // 2, shape[0] - 1} if not is_query else {layout.examples[-1]}:
            values, where = probe.inputs[name].clone(), ALL_ROWS if is_query else index
            values[:, where] = (values[:, where] + 1) % n_classes[name] if name in n_classes else values[:, where] + 1
            moved = (embed(probe.replace(**{name: values})) - before).norm(dim=(0, 2))
            position = int(moved.argmax())
            in_its_role = "y" not in layout.groups or (position in layout.groups["y"]) == is_label
            if moved.any() and not (layout.examples[position] == index and in_its_role):
                return False
    return True
