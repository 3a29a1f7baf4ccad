"""How well does the model do, beside the best that is possible?"""

import math
from collections.abc import Iterator

import pandas as pd
import torch

from mechstat.analysis.engine.bayes_checks import BayesChecks
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, predictors
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.results.text import first_value
from mechstat.stats.metrics import LEFT_OUT, difference, score
from mechstat.subject.subject import Subject

_OUTLIER = 4


@entry_point
def evaluate(
    model: Subject | Predictor,
    task: Task | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The `loss` and `accuracy` of the model, the oracle, Bayes and each estimator, on the same episodes.

    Where the task has a Bayes predictor, each of the others also gets `loss_over_bayes` and
    `accuracy_over_bayes`, with paired intervals that are far narrower than the two separate ones.
    """
    task = task_of(model, task)
    study = Study("evaluate", model, task, Request(n, seed, episodes, queries, by), default_n=4096)
    rivals = predictors(task)
    names = ["model", *rivals]
    tally = Tally(study, [{"predictor": name} for name in names])
    others = [index for index, name in enumerate(names) if name != "bayes"]
    checks = BayesChecks(study)
    for chunk in study.sample:
        answers = [study.at_queries(predict(chunk.episodes)) for predict in rivals.values()]
        predictions = torch.stack([study.predict(chunk.episodes), *answers])
        scores = study.scores(predictions, chunk.episodes)
        for name, values in scores.items():
            tally.mean(chunk, score(name), values)
        if "bayes" in rivals:
            checks.add(chunk, predictions[0], predictions[names.index("bayes")])
            for name, values in scores.items():
                tally.mean(
                    chunk,
                    difference(score(name), f"{name}_over_bayes"),
                    values[others] - values[names.index("bayes")],
                    others,
                )
        tally.count(chunk, LEFT_OUT, predictions.isnan().any(-1))
    checks.finish()

    titles = {"loss": f"loss ({task.output.unit})", "accuracy": "accuracy", "cost": "cost per decision"}
    views = {
        metric: Chart(
            kind="dots",
            title=f"{metric.capitalize()} by predictor",
            caption="Bayes is the best that the inputs allow. The oracle also knows the hidden parameters.",
            metrics=(metric,),
            value_title=titles[metric],
            axes=("predictor",),
        )
        for metric in scores
    }
    table = tally.table()
    answer = "" if study.grouping.by else " ".join(_in_words(table))
    return study.result(table, views | {"loss": _without_outliers(views["loss"], table)}, answer=answer)


def _in_words(table: pd.DataFrame) -> Iterator[str]:
    metric = "accuracy" if (table["metric"] == "accuracy").any() else "loss"
    is_percent, scores = metric == "accuracy", table[table["metric"] == metric].set_index("predictor")
    others = [
        f"{round(scores['value'][key], 10):{'.1%' if is_percent else '.3g'}} for {name}"
        for key, name in {"bayes": "Bayes", "oracle": "the oracle"}.items()
        if key in scores.index
    ]
    against = f", against {' and '.join(others)}" if others else ""
    yield f"The model's {metric} is {first_value(scores, is_percent)}{against}."
    if "bayes" not in scores.index:
        yield "The task has no Bayes predictor, so the ceiling is unknown."
        return
    lead = table[table["metric"] == f"{metric}_over_bayes"]
    yield f"Episode by episode, the difference from Bayes is {first_value(lead, is_percent)}."
    if is_percent and lead["low"].iloc[0] > 0:
        yield "A model can lead only by chance, or if this is not the task that it learned."


def _without_outliers(chart: Chart, table: pd.DataFrame) -> Chart:
    """One wild estimator would squeeze every other dot against the axis."""
    losses = table[table["metric"] == "loss"]
    limit = _OUTLIER * losses.loc[losses["predictor"] == "model", "value"].max()
    beyond = (losses["value"] > limit) & (losses["value"] < math.inf)
    if not beyond.any():
        return chart
    top = 1.2 * losses.loc[losses["value"] <= limit, "value"].max()
    caption = f"{chart.caption} Off the scale: {', '.join(losses.loc[beyond, 'predictor'].unique())}."
    return chart.model_copy(update={"window": (-0.03 * float(top), float(top)), "caption": caption})
