"""mechstat.compile: a model whose mechanism is known, because it is a program's."""

from collections.abc import Iterator
from typing import Literal

import torch

from mechstat.core.forms import Labelled
from mechstat.core.task import Task, check_declared
from mechstat.programs.listing import Listing, Mistake, refuse
from mechstat.programs.matching import task_mistakes
from mechstat.programs.printing import text_of
from mechstat.programs.program import Program, listing_of
from mechstat.programs.signature import Signature
from mechstat.transformer.compiling.embedding import Embedding
from mechstat.transformer.compiling.nearness import nearness
from mechstat.transformer.compiling.plan import REFUSAL, Plan
from mechstat.transformer.compiling.samples import samples_of
from mechstat.transformer.compiling.stream import Stream
from mechstat.transformer.compiling.weights import model_of
from mechstat.transformer.config import Architecture
from mechstat.transformer.encodings import make_encoding
from mechstat.transformer.model import Model


@torch.no_grad()
def compile(program: Program | str, task: Task) -> Model:
    """An ordinary model that runs a program, so that any method can be tested against a known mechanism.

    Each gather becomes the heads that it is bound to, which share the work equally, or else a free head. MLPs are
    fitted to the maps on the task's episodes, so the model follows the program only as far as those reach.

    `meta["program"]` is the text with every gather bound. `meta["distance_from_program"]` and `meta["explained"]` say
    how near the model is to it, on other episodes.
    """
    check_declared(task)
    listing = listing_of(program)
    refuse([*task_mistakes(listing, task), *_unsupported(listing)], REFUSAL)
    base = _wiring_of(listing)
    embedding = Embedding(make_encoding(task.form, task.output, base), listing.signature)
    plan = Plan(listing, Stream(embedding, samples_of(listing, task, embedding)))
    model = model_of(plan, base, task)
    text = text_of(plan.with_every_gather_bound())
    model.meta = {"targets": "none", "program": text, **nearness(model, Program(text), task, plan)}
    return model


def _unsupported(listing: Listing) -> Iterator[Mistake]:
    if listing.signature.prefix:
        yield listing.signature_margin.number, "A mechstat.Model reads no prefix."
    for gather in listing.gathers:
        if gather.linear != (first := listing.gathers[0]).linear:
            text = f"Of this gather and that of line {first.margin.number}, only one is linear. A model has one kind."
            yield gather.margin.number, text
        if gather.window != first.window:
            yield gather.margin.number, f"Its window is not that of line {first.margin.number}, and all layers get one."
        if gather.window and not listing.signature.causal:
            yield gather.margin.number, "A mechstat.Model has windows only under causal attention."


def _wiring_of(listing: Listing) -> Architecture:
    """All but the sizes. There is no LayerNorm, since a program says for itself where it rescales."""
    signature = listing.signature
    return Architecture(
        normalization_type="none",
        attention_dir="causal" if signature.causal else "bidirectional",
        attention_type="linear" if any(gather.linear for gather in listing.gathers) else "softmax",
        label_binding=_label_binding(signature),
        window_size=next((gather.window for gather in listing.gathers), None),
    )


def _label_binding(signature: Signature) -> Literal["summed", "interleaved", "joined"]:
    if signature.is_joined:
        return "joined"
    return "interleaved" if signature.interleaved and isinstance(signature.form, Labelled) else "summed"
