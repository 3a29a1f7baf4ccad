"""Whether a model is shown more than the task allows, or so much less that the task's Bayes is no longer Bayes."""

from collections.abc import Iterator, Sequence

import torch

from mechstat.analysis.engine.peeking import spread_out, with_other_future
from mechstat.core.episodes import Episodes
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, has, predictors, sample_blocks
from mechstat.subject.subject import Subject

_EPISODES_FOR_LEAKS, _EPISODES_FOR_ROUNDING = 8, 256
# A smaller change, as a share of the largest output, may be the arithmetic's own.
_LEAST_CHANGE = 1e-4
# Rounding that costs Bayes less than this share of its loss goes unmentioned.
_LEAST_COST = 0.02


def leak_notes(model: Subject, task: Task, queries: Sequence[int]) -> Iterator[str]:
    """What a query must not see is swapped for another episode's, and its answer must then stay as it was."""
    if not model.encoding.may_leak:
        return
    episodes = next(sample_blocks(task, _EPISODES_FOR_LEAKS, 0, "leaks"))
    before, other = model.predict(episodes), episodes[torch.arange(len(episodes)).roll(1)]
    for query in spread_out(sorted(queries)):
        targets = torch.cat([episodes.targets[:, :query], other.targets[:, query:]], 1)
        swapped = Episodes(with_other_future(task.form, episodes, query).inputs, targets, episodes.latents)
        if _differ(before[:, query], model.predict(swapped)[:, query]):
            yield (
                f"The model sees what its queries must not: its answer to query {query} changes with that query's "
                "own target, or with what comes later. Its scores are then no measure of prediction. Check inputs=, "
                "answers= and the model's mask."
            )
            break
    with_other_latents = model.predict(Episodes(episodes.inputs, episodes.targets, other.latents))
    if _differ(before[:, list(queries)], with_other_latents[:, list(queries)]):
        yield "The model sees what its queries must not: inputs= reads the latents, which only the oracle may."


def rounding_notes(model: Subject, task: Task, queries: Sequence[int]) -> Iterator[str]:
    """The task's Bayes knows nothing of rounding. The best loss on rounded numbers lies between its two losses."""
    example = task.sample(1)
    if not has(task, "bayes") or model.encoding.as_seen(example) is example:
        return
    episodes = next(sample_blocks(task, _EPISODES_FOR_ROUNDING, 0, "rounding"))
    bayes, output, chosen = predictors(task)["bayes"], task.output, list(queries)
    exact, rounded = (bayes(each)[:, chosen] for each in (episodes, model.encoding.as_seen(episodes)))
    least = float(output.loss(exact, episodes.targets[:, chosen]).mean())
    cost = float(output.excess_loss(exact, rounded).mean())
    if cost > _LEAST_COST * least:
        yield (
            f"Here an estimator or the model may beat 'bayes', which is then not the best predictor. It allows "
            f"for the task's noise but not for the text's rounding, which raises its loss from about {least:.3g} to "
            f"{least + cost:.3g} ({output.unit}). The best possible on this text lies between the two. Write more "
            "digits, give tokens= finer values over a wider range, or add noise to the task."
        )


def _differ(before: Prediction, after: Prediction) -> bool:
    return bool((after - before).abs().max() > _LEAST_CHANGE * before.abs().max())
