"""How a torch module is run: as a twin where that matches it, and through hooks on its submodules where not."""

from dataclasses import replace
from functools import partial

from torch import nn

from mechstat.adapters.hooked.backend import HookedBackend
from mechstat.adapters.hooked.calling import Inputs, Reading
from mechstat.adapters.hooked.live import View
from mechstat.adapters.hooked.trials import Trials
from mechstat.adapters.modules.blocks import KNOWN
from mechstat.adapters.modules.readout import find_readout
from mechstat.adapters.modules.runner import SubmoduleRunner
from mechstat.adapters.modules.site_map import SiteMap
from mechstat.adapters.modules.survey import Survey, with_true_writes
from mechstat.adapters.modules.translations import has_translations
from mechstat.adapters.modules.twin import twin_of
from mechstat.core.errors import Unavailable, require
from mechstat.subject.layout import Rows
from mechstat.subject.shape import Shape
from mechstat.subject.sites import EMBEDDING, KINDS, Site
from mechstat.subject.weights import Weights


def view_of_module(
    module: nn.Module, site_map: SiteMap, reading: Reading, rows: Rows, symbols: list[int] | None, probe: Inputs
) -> View:
    """Args:
    rows: The positions at which the probe's predictions are read.
    symbols: The tokens that stand for the task's, if the module reads tokens.
    """
    points = site_map.points(module)
    survey = with_true_writes(module, points, probe)
    trials = _with_embedding_reached(survey.runner, Trials(survey.runner, reading, probe, rows))
    readout, remedy = find_readout(trials), points.remedy
    if not points.given and has_translations(module, survey.layers):
        try:
            return View(twin_of(survey.layers, trials, readout, symbols), trials)
        except Unavailable as reason:
            remedy = f"{reason} {points.remedy}".strip()
    shape = _shape(survey, trials, remedy, points.given)
    weights = partial(_no_weights, f"It knows those of {KNOWN}, without sites=." if points.given else remedy)
    return View(HookedBackend(trials, shape, readout, weights), trials)


def _with_embedding_reached(runner: SubmoduleRunner, trials: Trials) -> Trials:
    """The embedding may be hooked at a layer's input, which the skip connection goes round."""
    if "attn_out" not in runner.points or trials.carries_all(EMBEDDING):
        return trials
    others = Trials(replace(runner, skip_avoids_embedding=True), trials.reading, trials.probe, trials.rows)
    return others if others.carries_all(EMBEDDING) else trials


def _shape(survey: Survey, trials: Trials, remedy: str, is_mapped: bool) -> Shape:
    kinds = {*survey.runner.points, *_true_sums(survey.runner, trials, is_mapped)}
    return Shape(
        n_layers=survey.runner.n_layers,
        n_heads=survey.n_heads,
        d_model=survey.d_model,
        d_head=survey.d_head,
        # Only chunks are sized by these two.
        d_mlp=4 * survey.d_model,
        d_out=trials.reading.whole(survey.output, trials.probe.shape[0]).shape[-1],
        causal=trials.is_causal(),
        has_mlps=True,
        hidden=frozenset(KINDS.keys() - kinds),
        remedy=remedy,
    )


def _true_sums(runner: SubmoduleRunner, trials: Trials, is_mapped: bool) -> list[str]:
    """Those of the streams that we add up ourselves which really are the model's."""
    ends = {0, runner.n_layers - 1}
    sums = runner.sums.values()
    true = [kind for kind in sums if all(trials.carries_all(Site(kind, layer)) for layer in ends)]
    require(
        "resid_post" in (*true, *runner.points),
        "This model's stream is not the sum of 'resid_pre' and what its layers write. In sites=, name the "
        "submodule that puts out the embedding as 'resid_pre', or the one after each layer as 'resid_post'.",
    )
    require(
        not is_mapped or trials.carries_all(runner.last),
        "What sites= names as 'resid_post' is not the residual stream: the output doesn't follow from the last "
        "one alone. If the model adds each of those to the stream, name them as 'attn_out'.",
    )
    return true


def _no_weights(remedy: str) -> Weights:
    raise Unavailable(f"This analysis reads the heads' weights, and mechstat can't find this model's. {remedy}")
