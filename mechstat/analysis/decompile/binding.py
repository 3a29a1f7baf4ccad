"""Whether a program's gathers could be the heads of this model."""

from collections.abc import Iterator

from mechstat.analysis.engine.study import Study
from mechstat.core.errors import Unavailable
from mechstat.core.forms import Tokens
from mechstat.programs.listing import Listing, Mistake, refuse
from mechstat.programs.matching import task_mistakes
from mechstat.programs.signature import Signature


def check_program(study: Study, listing: Listing) -> None:
    shape = study.model.shape
    shape.require_reachable("z")
    if not shape.n_layers * shape.n_heads:
        raise Unavailable("This model has no heads to swap. To compare outputs alone, use mechstat.compare.")
    mistakes = [*task_mistakes(listing, study.task), *_model_mistakes(study, listing)]
    refuse(mistakes, "This program doesn't go with this model and task")


def signature_of(study: Study) -> Signature | None:
    """What a program must take for its positions to be the model's. None if no program can, as with text."""
    layout, form = study.layout, study.task.form
    prefix = len(layout.groups.get("prefix", ())) if isinstance(form, Tokens) else 0
    signature = Signature.of(form, "y" in layout.groups, study.model.shape.causal, prefix)
    positions = range(signature.n_positions(getattr(form, form.length_field)))
    lines_up = len(positions) == layout.n_positions and list(positions[signature.queries]) == layout.query_positions()
    return signature if lines_up and layout.examples is not None and not layout.ragged else None


def _model_mistakes(study: Study, listing: Listing) -> Iterator[Mistake]:
    shape, own, models = study.model.shape, listing.signature, signature_of(study)
    if own.is_joined and study.grouping.queries != [study.task.form.n_queries - 1]:
        yield listing.signature_margin.number, "In this layout a program answers only the last query. Give queries=-1."
    # A program that binds no head claims only the output, and may lay its positions out as it likes.
    if listing.bound and models is not None and models.form == own.form and models != own:
        yield listing.signature_margin.number, f"It takes {own}, but this model's heads work on {models}."
    for gather in listing.bound:
        for head in gather.heads:
            if head.layer >= shape.n_layers or head.head >= shape.n_heads:
                last = f"L{shape.n_layers - 1}H{shape.n_heads - 1}"
                yield gather.margin.number, f"This model has no {head}. Its heads are L0H0 to {last}."
