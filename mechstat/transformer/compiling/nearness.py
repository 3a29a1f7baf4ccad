"""How near a compiled model is to its program, and why if it is not."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from mechstat.core.episodes import Episodes, concatenate
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, sample_blocks
from mechstat.programs.listing import OUTPUT, Mistake, refuse
from mechstat.programs.program import Program
from mechstat.transformer.compiling.plan import REFUSAL, Plan
from mechstat.transformer.model import Model

# The model is checked on as many fresh episodes as hold this many queries, within limits.
_QUERIES, _FEWEST_EPISODES, _MOST_EPISODES = 2**14, 128, 2048
#: A model that has less than this of its program says so in every result.
_FAITHFUL = 0.99
# Beside a term of this size, float32 rounds a score by about 0.001.
_LARGE_SCORE = 1e4
_NO_DISTANCE = 1e-10
_TOO_WIDE = "The numbers that lead to this are too far apart in size for float32."


def nearness(model: Model, program: Program, task: Task, plan: Plan) -> dict[str, Any]:
    """For the model's `meta`. A model that float32 has spoiled is refused, since its runs wouldn't agree."""
    answered = plan.listing.signature.answered
    n = min(_MOST_EPISODES, max(_FEWEST_EPISODES, _QUERIES // len(range(task.form.n_queries)[answered])))
    episodes = concatenate(list(sample_blocks(task, n, 0, "nearness")))
    wanted = program.predict(episodes)[:, answered]
    distance, explained = _compared(model, episodes, answered, wanted)
    meta = {"distance_from_program": distance, "explained": explained}
    if explained >= _FAITHFUL:
        return meta

    if math.isnan(explained) or _compared(copy.deepcopy(model).double(), episodes, answered, wanted)[1] >= _FAITHFUL:
        refuse(list(_large_scores(plan)) or [(plan.listing.line_of(OUTPUT).margin.number, _TOO_WIDE)], REFUSAL)
    note = f"This model was compiled from a program that explains only {explained:.3f} of it."
    if not model.architecture.attn_only:
        note += " A layer between two gathers gives their maps another MLP, and smoother maps are easier to fit."
    return meta | {"notes": [note]}


def _compared(model: Model, episodes: Episodes, answered: slice, wanted: Prediction) -> tuple[float, float]:
    """The model's distance from the program, and `explained`. Both are NaN unless its outputs are all numbers."""
    output, own = model.output, model.predict(episodes)[:, answered].double()
    if not own.isfinite().all():
        return math.nan, math.nan
    distance = float(output.distance(own, wanted).mean().clamp_min(0))
    spread = float(output.distance(own, output.pooled_mean(own)).mean())
    return distance, 1.0 if distance < _NO_DISTANCE else 1 - distance / max(spread, _NO_DISTANCE)


def _large_scores(plan: Plan) -> Iterator[Mistake]:
    for wiring in plan.wirings:
        queries, keys = (plan.stream.values_of(each).abs().nan_to_num() for each in (wiring.queries, wiring.keys))
        if (queries.amax(0) @ keys.amax(0)) > _LARGE_SCORE:
            text = "This score's terms are too large for float32. A mask of -100 hides a source as well as -1e9."
            yield wiring.gather.margin.number, text
