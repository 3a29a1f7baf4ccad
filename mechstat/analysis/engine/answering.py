"""Which queries an analysis looks at: those asked for, or else those that count and that the model answers."""

from collections.abc import Sequence

from mechstat.core.errors import MechstatError
from mechstat.core.queries import Queries, query_indices
from mechstat.core.task import Task, counted
from mechstat.programs.program import Program, listing_of
from mechstat.subject.subject import Subject


def chosen_queries(models: Sequence[object], task: Task, queries: Queries) -> list[int]:
    """Refuses any that one of the models doesn't answer."""
    if queries is not None:
        chosen = query_indices(queries, task.form.n_queries)
    else:
        chosen = counted(task)
        for answered in filter(None, (_answered_by(model, task) for model in models)):
            chosen = [query for query in chosen if query in answered] or chosen
    for model in models:
        require_answers("This model", model, task, chosen)
    return chosen


def require_answers(what: str, model: object, task: Task, queries: Sequence[int]) -> None:
    answered = _answered_by(model, task)
    if answered is None or set(queries) <= set(answered):
        return
    listed = ", ".join(map(str, answered))
    raise MechstatError(
        f"{what} answers only {'query' if len(answered) == 1 else 'the queries'} {listed}, and its output at the "
        f"others is no prediction. Give queries=[{listed}]. For a shorter context, give a task with shorter episodes."
    )


def _answered_by(model: object, task: Task) -> Sequence[int] | None:
    """None if it answers every query, or if we can't tell."""
    model = getattr(model, "__self__", model)  # as of `model.predict`
    if not isinstance(model, Subject):
        model = getattr(model, "model", model)  # as of a lens or formulas that were fitted to one
    if isinstance(model, Subject):
        return model.layout(task.sample(1)).answered
    if isinstance(model, Program) and listing_of(model).signature.is_joined:
        return [task.form.n_queries - 1]
    return None
