"""A gather's weights beside the mean pattern of its heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.analysis.decompile.binding import signature_of
from mechstat.analysis.engine.mixing import Mixing
from mechstat.analysis.engine.sensitivity import Importance, head_sensitivities
from mechstat.analysis.engine.study import Study
from mechstat.programs.listing import Gather, Listing
from mechstat.programs.running import Scores, Setting
from mechstat.subject.sites import Site

Pattern = Float[Tensor, "episode dest source"]

_EPISODES_FOR_IMPORTANCE = 64
# It makes the rows of a head that nothing reads count equally.
_LEAST_IMPORTANCE = 1e-9


@dataclass(frozen=True)
class HeadPatterns:
    """The model's side. Only the rows at which the program computes a gather are compared."""

    sites: list[Site]
    importance: Importance
    mixing: Mixing

    @classmethod
    def of(cls, study: Study, listing: Listing) -> Self | None:
        """None, with a note, where the patterns can't be compared."""
        if not listing.bound:
            return None
        if "pattern" in study.model.shape.hidden:
            study.note("Patterns are not compared, since mechstat can't reach this model's.")
            return None
        if signature_of(study) is None:
            study.note("Patterns are not compared, since this model's positions are not the program's.")
            return None
        sites = [Site("pattern", layer) for layer in sorted({gather.heads[0].layer for gather in listing.bound})]
        importance, _ = head_sensitivities(study, study.sample.for_fitting(_EPISODES_FOR_IMPORTANCE, "importance"))
        return cls(sites, importance, study.mixing)

    def mean(self, gather: Gather, setting: Setting, activations: Mapping[Site, Tensor]) -> Pattern:
        of_layer = activations[Site("pattern", gather.heads[0].layer)].cpu()
        return of_layer[:, [head.head for head in gather.heads]].mean(1)[:, setting.rows_of(gather)]

    def even(self, gather: Gather, setting: Setting) -> Scores:
        """Over the sources that its heads may see."""
        return even_scores(self.mixing.visible(gather.heads[0].layer, len(setting.positions))[setting.rows_of(gather)])

    def row_weights(self, gather: Gather, setting: Setting) -> Float[Tensor, " dest"]:
        """How much the model's output depends on the heads at each destination. They sum to 1."""
        of_heads = torch.stack([self.importance[head.layer, head.head] for head in gather.heads])
        weights = of_heads.mean(0)[setting.rows_of(gather)].double() + _LEAST_IMPORTANCE
        return weights / weights.sum()

    def by_cosine(self, gather: Gather) -> bool:
        """Weights that aren't normalised can trade their scale and sign with the values, so only their shape counts."""
        return self.mixing.linear or gather.linear


def weights_of(gather: Gather, scores: Scores) -> Scores:
    return scores if gather.linear else scores.softmax(-1)


def divergence(real: Pattern, scores: Scores, tamed_from: float | None = None) -> Float[Tensor, "episode dest"]:
    """KL(real, softmax(scores)). It works from the scores, whose gradient doesn't vanish where they saturate.

    Past `tamed_from` nats, a source's surprise counts only by its log.
    """
    surprise = -scores.log_softmax(-1).where(real > 0, 0)
    if tamed_from is not None:
        surprise = surprise.clamp_max(tamed_from) + tamed_from * (surprise / tamed_from).clamp_min(1).log()
    return (torch.xlogy(real, real) + real * surprise).sum(-1)


def even_scores(visible: Bool[Tensor, "dest source"]) -> Scores:
    return visible.double().log()[None]
