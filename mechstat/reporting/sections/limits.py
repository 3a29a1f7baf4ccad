"""Do the program and the formulas still hold on the other tasks that the model's recipe monitors?"""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch

from mechstat.analysis.behaviour.adequacy import FITS, NEGLIGIBLE
from mechstat.analysis.decompile import proof
from mechstat.analysis.decompile.baseline import BestConstants
from mechstat.analysis.engine.records import joined
from mechstat.analysis.engine.study import Request, Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.errors import MechstatError, Unavailable
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, counted, predictors
from mechstat.reporting.sections.program import has_program
from mechstat.reporting.sections.section import Case, Results, Section, Step, rows_of
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.results.text import first_value
from mechstat.subject.subject import Subject

_OWN = "this page's task"
_ACCOUNTS = {"program": "decompile", "formulas": "explain"}
_CHART = Chart(
    kind="dots",
    title="How much of the model's output each account gives, by task",
    caption="0 is the best constant, and 1 is the model itself. Short of the line, an account doesn't hold. "
    "One with no dot is below 0.",
    metrics=(proof.EXPLAINED.name,),
    value_title="share explained",
    axes=("setting",),
    series="account",
    baseline=(FITS, FITS),
    window=(-0.02, 1.02),
)


def _steps(case: Case) -> Iterator[Step]:
    accounts = {name: case.results[step].fitted.predict for name, step in _ACCOUNTS.items() if step in case.results}
    if not has_program(case.results):
        accounts.pop("program", None)
    if accounts and case.model.meta.get("recipe", {}).get("monitors"):
        yield Step(
            "monitors",
            "A monitor is a changed task that the model was scored on while it trained. The program, and the model "
            "with formulas for its patterns, are run there as they stand, with nothing fitted again.",
            case.call(partial(_on_monitors, accounts), cost=2),
        )


def _on_monitors(
    accounts: dict[str, Predictor], model: Subject, task: Task, n: int, seed: int, queries: list[int]
) -> Result:
    chosen: Queries = None if queries == counted(task) else queries
    own = Study("monitors", model, task, Request(n, seed, queries=queries), default_n=n)
    tables = [_scores(own, accounts).assign(setting=_OWN)]
    for name, changes in model.meta["recipe"]["monitors"].items():
        setting = ", ".join(f"{key}={value}" for key, value in changes.items())
        try:
            other = (model.task or task).replace(**changes)
            if other != task:
                study = Study("monitors", model, other, Request(n, seed, queries=chosen), default_n=n)
                tables.append(_scores(study, accounts).assign(setting=setting))
        except MechstatError as error:
            own.note(f"The monitor {name} is left out: {error}")
    if len(tables) == 1:
        raise Unavailable(" ".join(["The recipe monitors no other task that can be scored here.", *own.notes]))
    return own.result(joined(tables, ["setting", "account"]), {"explained": _CHART})


@torch.no_grad()
def _scores(study: Study, accounts: dict[str, Predictor]) -> pd.DataFrame:
    distance, constant = study.output.distance, BestConstants(study).overall
    tally, bayes = Tally(study, [{}, *({"account": name} for name in accounts)]), predictors(study.task).get("bayes")
    for chunk in study.sample:
        model = study.predict(chunk.episodes)
        missed = [distance(model, study.at_queries(predict(chunk.episodes))) for predict in accounts.values()]
        tally.against(
            chunk, proof.EXPLAINED, torch.stack(missed), distance(model, constant), NEGLIGIBLE, slice(1, None)
        )
        if bayes is not None:
            tally.mean(
                chunk, proof.MODEL_FROM_BAYES, distance(study.at_queries(bayes(chunk.episodes)), model)[None], [0]
            )
    return tally.table()


def _answer(results: Results, task: Task) -> Iterator[str]:
    """The monitor on which the first account does worst comes first, since the first screen has only one sentence."""
    if "monitors" not in results:
        return
    result = results["monitors"]
    shares = rows_of(result, "explained")
    accounts = shares["account"].unique()
    elsewhere = shares[(shares["setting"] != _OWN) & (shares["account"] == accounts[0])]
    for setting in elsewhere.sort_values("value")["setting"].unique():
        for account in accounts:
            here, there = (rows_of(result, "explained", setting=each, account=account) for each in (_OWN, setting))
            yield f"At {setting} {_verdict(account, here, there)}."
        if len(there := rows_of(result, proof.MODEL_FROM_BAYES.name, setting=setting)):
            yield f"The model itself is then {first_value(there)} from Bayes ({task.output.unit})."


def _verdict(account: str, here: pd.DataFrame, there: pd.DataFrame) -> str:
    ending, share = "s" * (account == "program"), there["value"].iloc[0]
    if math.isnan(share):
        return f"the model's output varies too little to score the {account}"
    amount = (
        f"{first_value(there, percent=True)} of the model's output" if share > 0 else "no more than a constant does"
    )
    if share >= FITS:
        return f"the {account} hold{ending}, giving {amount}"
    return f"the {account} {'no longer hold' if here['value'].iloc[0] >= FITS else 'fail'}{ending}, giving {amount}"


SECTION = Section("limits", "Where does the explanation stop?", ("monitors",), _steps, _answer)
