"""Whether a program is for these episodes, or for this task."""

from collections.abc import Iterator

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.forms import FORMS
from mechstat.core.task import Task
from mechstat.programs.functions import described
from mechstat.programs.listing import OUTPUT, Listing, Mistake
from mechstat.programs.signature import Signature

_INPUTS_OF_ANY_FORM = {name for form in FORMS.values() for name in form(1, 1).shapes()}  # type: ignore[call-arg]


def check_episodes_match(listing: Listing, episodes: Episodes) -> None:
    require(isinstance(episodes, Episodes), f"Expected mechstat.Episodes, not {type(episodes).__name__}.")
    require(len(episodes), "There are zero episodes. At least one is needed.")
    try:
        form = listing.signature.form.sized_for(episodes.inputs)
        form.check(episodes.inputs)
        # The x of pairs would pass for a sequence of vectors.
        foreign = sorted(_INPUTS_OF_ANY_FORM.intersection(episodes.inputs).difference(form.shapes()))
        require(not foreign, f"The episodes also have {', '.join(foreign)}, so they are of another form.")
    except MechstatError as error:
        number = listing.signature_margin.number
        raise MechstatError(f"line {number}: This program takes {listing.signature}. {error}") from None


def task_mistakes(listing: Listing, task: Task) -> Iterator[Mistake]:
    signature = listing.signature
    if task.form.with_length(1) != signature.form:
        wanted = Signature.of(task.form, causal=signature.causal)
        yield listing.signature_margin.number, f"It takes {signature}, and {task} gives {wanted}."
    if (width := listing.widths[OUTPUT]) != task.output.width:
        yield (
            listing.line_of(OUTPUT).margin.number,
            f"`{OUTPUT}` is {described(width)}, and the task's {task.output} needs {described(task.output.width)}.",
        )
