"""What each head can know. On a task's own episodes, what it can't know may still stand in for what it does.

In a chain that nearly always counts up, "the token after copies of mine" fits a head that seeks "my token plus one".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study
from mechstat.analysis.heads.formulas.features import Feature
from mechstat.analysis.heads.formulas.formula import Formulas
from mechstat.analysis.heads.formulas.relations import Relation, Values
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.episodes import Episodes, concatenate
from mechstat.core.forms import Tokens
from mechstat.core.randomness import rng_for
from mechstat.subject.sites import Site

# Activations that differ by less than this share of their size differ only by rounding.
_ROUNDING = 1e-4
# Order is tried on the first examples of this many episodes, or on their commonest tokens.
_EPISODES, _MOST_TOKENS = 32, 256

_Term = TypeVar("_Term", Relation, Feature)


@dataclass(frozen=True)
class Knowledge:
    """Of one layer's heads."""

    #: Whether no earlier head does anything, so that each position holds only its own input.
    isolated: bool
    #: For each head, whether what it computes can depend on where in the sequence a position lies.
    knows_order: Sequence[bool]

    def available(self, library: Sequence[_Term]) -> list[_Term]:
        """Those that the layer could have been supplied with."""
        if not self.isolated:
            return list(library)
        return [replace(each, compute=partial(_when_bare, each.compute)) for each in library if not each.gathered]


def knowledge_at(study: Study, surveyed: Survey, site: Site) -> Knowledge:
    """Of a layer's patterns or its values."""
    shape, isolated = study.model.shape, not any(head.layer < site.layer for head in surveyed.useful)
    # Under a causal mask, what earlier heads have gathered tells of the order too.
    if shape.causal and not isolated:
        return Knowledge(isolated, [True] * shape.n_heads)
    return Knowledge(isolated, _knows_order(study, site).tolist())


def scrambled(sample: Sample) -> Sample:
    """Of tokens. Each position takes its token from another episode, so that none tells of its neighbours."""

    def scramble(episodes: Episodes) -> Episodes:
        tokens = rng_for(sample.seed, "scramble").permuted(episodes.inputs["tokens"].numpy(), axis=0)
        return sample.as_seen(episodes.replace(tokens=torch.from_numpy(tokens)))

    return replace(sample, as_seen=scramble)


def _when_bare(compute: Callable[..., Values], scene: Scene, *others: object) -> Values:
    return compute(scene.bare, *others)


def _knows_order(study: Study, site: Site) -> Bool[Tensor, " head"]:
    """Where one example is repeated throughout, only their order can tell positions of a kind apart."""
    repeated, size = _repeated(study), study.sample.chunk_size
    chunks = (repeated[start : start + size] for start in range(0, len(repeated), size))
    return torch.stack([_tells_apart(study, site, chunk) for chunk in chunks]).any(0)


def _repeated(study: Study) -> Episodes:
    """Episodes that each repeat one example. A head may use positions only from some, such as a delimiter."""
    drawn = concatenate([chunk.episodes for chunk in study.sample.for_fitting(_EPISODES, "order")])
    if isinstance(study.task.form, Tokens):
        tokens, counts = drawn.inputs["tokens"].unique(return_counts=True)
        tokens = tokens[counts.argsort(descending=True, stable=True)[:_MOST_TOKENS]]
        return drawn[torch.zeros_like(tokens)].replace(tokens=tokens[:, None].repeat(1, study.task.form.length))
    firsts = {name: each[:, :1].expand_as(each).clone() for name, each in drawn.inputs.items() if name != "query_x"}
    return drawn.replace(**firsts)


@torch.no_grad()
def _tells_apart(study: Study, site: Site, repeated: Episodes) -> Bool[Tensor, " head"]:
    activation = study.capture(repeated, [site], trim=False).activations[site].cpu().float()
    scene = Formulas.even(study).scene(repeated)
    examples = (scene.example >= 0) & ~(scene.among("query") & scene.ends_in_query)
    kinds = [examples & scene.among("y"), examples & ~scene.among("y")]
    if site.kind == "pattern":
        visible = scene.visible(site.layer)
        return _varies(activation, kinds[0] & visible) | _varies(activation, kinds[1] & visible)
    values = activation.permute(0, 2, 3, 1)
    return _varies(values, kinds[0]) | _varies(values, kinds[1])


def _varies(
    rows: Float[Tensor, "episode head row position"], among: Bool[Tensor, "*row position"]
) -> Bool[Tensor, " head"]:
    spread = rows.masked_fill(~among, -torch.inf).amax(-1) - rows.masked_fill(~among, torch.inf).amin(-1)
    return spread.amax((0, 2)) > _ROUNDING * rows.abs().amax((0, 2, 3))
