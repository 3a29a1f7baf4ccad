"""What does each head do?"""

from collections.abc import Iterator
from itertools import islice

from mechstat.analysis.heads.explain import explain
from mechstat.analysis.heads.formulas.wording import UNWORDED
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named
from mechstat.results.text import listed

_KINDS_NAMED = 4


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "explain",
        "A head's attention pattern is written as a formula of its inputs, and the formula is put in its place. "
        "Faithfulness is 1 if the output is then the model's own, and 0 if it is no nearer than with even (uniform) "
        "attention. "
        "This is fitted apart from the program, head by head, and the MLPs stay real, so the two can differ.",
        case.call(explain, cost=4),
        named("cost", "curve"),
        slow=True,
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "explain" not in results:
        return
    result = results["explain"]
    heads = result.data["heads"]
    if result.meta["has_program"]:
        explained = heads[(heads["role"] == "explained") & ~heads["description"].str.startswith(UNWORDED)]
        sentences = []
        for description, alike in islice(explained.groupby("description", sort=False), _KINDS_NAMED):
            first, *others = (f"L{row['layer']}H{row['head']}" for row in alike.to_dict("records"))
            also = f", as {'does' if len(others) == 1 else 'do'} {listed(others)}" if others else ""
            sentences.append(f"{first} {description}{also}.")
        if unexplained := int((heads["role"] == "unexplained").sum()):
            sentences.append(
                f"Of {len(heads)} heads, {unexplained} {'fits' if unexplained == 1 else 'fit'} no formula well."
            )
        if sentences:
            yield " ".join(sentences)
    yield from result.meta["verdicts"]


SECTION = Section("formulas", "What does each head do?", ("explain",), _steps, _answer, leads=True)
