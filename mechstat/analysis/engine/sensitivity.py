"""How much the model's output depends on each head's result, to first order."""

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study
from mechstat.core.episodes import Episodes
from mechstat.core.outputs import Prediction
from mechstat.core.randomness import rng_for
from mechstat.subject.sites import Site

#: How much the output depends on each head's result at each position. A head's sum to 1, or to 0 if nothing reads it.
Importance = Float[Tensor, "layer head dest"]


def random_signs(study: Study, prediction: Prediction, rng: np.random.Generator) -> Tensor:
    """For a `projection` of this prediction, or of any other of its shape."""
    return torch.from_numpy(rng.choice([-1.0, 1.0], study.output.euclidean(prediction.cpu().double()).shape))


def projection(study: Study, prediction: Prediction, signs: Tensor) -> Tensor:
    """A number whose squared gradient is, on average, how fast the distance from this prediction grows."""
    return (study.output.euclidean(prediction.cpu().double()) * signs).sum()


def head_sensitivities(study: Study, sample: Sample) -> tuple[Importance, Float[Tensor, "layer head d_head d_head"]]:
    """Each head's importance by position, and the second moment of the output's gradient in its result."""
    squares = sensitivity = torch.zeros(())
    for chunk in sample:
        gradient = _gradient_in_results(study, chunk.episodes, rng_for(sample.seed, "sensitivity", chunk.span.start))
        squares = squares + einsum(gradient, gradient, "layer e p head d, layer e p head d -> layer head p")
        sensitivity = sensitivity + einsum(gradient, gradient, "layer e p head d, layer e p head f -> layer head d f")
    # Sizes and not their squares, since many positions' small effects can add up.
    sizes = squares.sqrt()
    return sizes / sizes.sum(-1, keepdim=True).clamp_min(1e-30), sensitivity


@torch.enable_grad()
def _gradient_in_results(
    study: Study, episodes: Episodes, rng: np.random.Generator
) -> Float[Tensor, "layer episode position head d_head"]:
    shape, like = study.model.shape, study.model.backend.parameter
    size = shape.activation_shape(Site("z", 0), len(episodes), study.layout.n_positions)
    nudges = {site: like.new_zeros(size, requires_grad=True) for site in shape.sites("z")}
    edits = {site: nudge.add for site, nudge in nudges.items()}
    prediction = study.model.run(episodes, edits, queries=study.queries, trim=True)
    projected = projection(study, prediction, random_signs(study, prediction, rng))
    return torch.stack(torch.autograd.grad(projected, list(nudges.values()))).cpu().float()
