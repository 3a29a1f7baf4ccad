"""The positions on which MLPs are fitted: some of the task's episodes, in many of which gathers are swapped."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.randomness import rng_for
from mechstat.core.task import Task, sample_blocks
from mechstat.programs.listing import Listing
from mechstat.programs.running import Run, Setting, chunk_size
from mechstat.transformer.compiling.embedding import Embedding

_ROWS = 2**15
# Episodes are fewer where they are long, but rows of one episode are alike, so never very few.
_FEWEST_EPISODES, _MOST_EPISODES, _POSITIONS = 512, 8192, 2**17


class Samples(NamedTuple):
    basis: Float[Tensor, "row basis"]
    #: The variables that gathers define.
    gathered: Mapping[str, Float[Tensor, "row width"]]
    #: At least half of the rows are.
    is_query: Bool[Tensor, " row"]


@torch.no_grad()
def samples_of(listing: Listing, task: Task, embedding: Embedding) -> Samples:
    n = min(_MOST_EPISODES, max(_FEWEST_EPISODES, _POSITIONS // embedding.n_positions))
    rng, parts = rng_for(0, "rows"), []
    for block, donors in zip(*(sample_blocks(task, n, 0, purpose) for purpose in ("maps", "donors")), strict=True):
        size = chunk_size(listing, block)
        for start in range(0, len(block), size):
            some = slice(start, start + size)
            parts.append(_rows_of(listing, block[some], donors[some], embedding, _ROWS // n // 2, rng))
    return Samples(
        torch.cat([part.basis for part in parts]),
        {name: torch.cat([part.gathered[name] for part in parts]) for name in parts[0].gathered},
        torch.cat([part.is_query for part in parts]),
    )


def _rows_of(
    listing: Listing, episodes: Episodes, donors: Episodes, embedding: Embedding, count: int, rng: np.random.Generator
) -> Samples:
    """From each episode, `count` queries and as many positions of any kind."""
    n, gathers = len(episodes), listing.gathers
    run, donor = (Run.of(Setting.of(listing, each, queries=None)) for each in (episodes, donors))
    # Analyses patch the model, so its MLPs must hold where few or many heads have taken another episode's values.
    chances = rng.uniform(-0.25, 0.75, n)
    run = run.swapped(donor, {gather: torch.from_numpy(rng.random(n) < chances) for gather in gathers})

    positions = run.setting.positions.numpy()
    queries = positions[listing.signature.queries][listing.signature.answered]
    drawn = np.hstack([rng.choice(queries, (n, count)), rng.choice(positions, (n, count))])

    def picked(values: Tensor) -> Tensor:
        return values.expand(n, -1, -1).take_along_dim(torch.from_numpy(drawn)[..., None], 1).flatten(0, 1)

    return Samples(
        picked(embedding.basis_of(episodes)),
        {name: picked(run.values[name]) for gather in gathers for name in gather.names},
        torch.from_numpy(np.isin(drawn, queries).ravel()),
    )
