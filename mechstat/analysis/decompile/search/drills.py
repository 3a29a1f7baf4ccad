"""What the model does on some episodes, clean and swapped, kept so that the search need not run it again.

Episodes come in pairs, and each is the other's donor. Each has a *variant* for the clean run, and then one for each
depth, in which a team or the whole layer has been swapped.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE_SHARE
from mechstat.analysis.decompile.lessons import Taking
from mechstat.analysis.decompile.search.expressions import Expr, depth_of, given
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.search.teams import Survey, Team
from mechstat.analysis.engine.study import checked
from mechstat.core.episodes import Episodes
from mechstat.core.randomness import rng_for
from mechstat.core.task import BLOCK_SIZE
from mechstat.subject.sites import Site

#: An axis along which nothing varies may have size 1. Positions come last, where there are many.
Values = Float[Tensor, "#variant #episode width #position"]

# The most attention weights, or input numbers, in one drill's variant. More would fall out of the processor's cache.
_DRILL_SIZE = 2**19
# Shared out evenly, so that a team with no effect is swapped too: its gather must have none either.
_ODDS_OF_ALL_ALIKE = 0.1
_TRIALS_IN_FULL, _LEAST_SHARE = 25, 0.25


class Glimpse(NamedTuple):
    """A few rows of a team's attention. The two episodes of a pair have the same rows."""

    #: Among those at which the team is computed.
    rows: Int[Tensor, "episode row"]
    pattern: Float[Tensor, "episode row source"]
    result: Float[Tensor, "episode row direction"]


@dataclass(frozen=True, eq=False)
class Drill:
    inputs: Mapping[Expr, Values]
    n_positions: int
    causal: bool
    #: The positions at which the output is wanted.
    wanted: Int[Tensor, " query"]
    outputs: Float[Tensor, "variant episode query out"]
    #: Under these, the mean distance estimates what the three scores miss, added together.
    weights: Float[Tensor, "variant episode"]
    #: For each score, the episodes in whose variant it is swapped. None if there is only the clean variant.
    swapped: Mapping[Expr, Bool[Tensor, " episode"]] | None
    glimpses: Mapping[Expr, Glimpse]
    #: For what depends on the positions alone.
    cache: dict[tuple[Expr, bool], Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.outputs.shape[1]

    def clean(self) -> Self:
        return replace(self, outputs=self.outputs[:1], weights=self.weights[:1], swapped=None)

    def first(self, n_episodes: int) -> Self:
        """Of an even count, so that the pairs are whole."""
        kept = slice(n_episodes)
        return replace(
            self,
            inputs={expr: values[:, kept] for expr, values in self.inputs.items()},
            outputs=self.outputs[:, kept],
            weights=self.weights[:, kept],
            swapped=None if self.swapped is None else {score: mask[kept] for score, mask in self.swapped.items()},
            glimpses={score: Glimpse(*(part[kept] for part in each)) for score, each in self.glimpses.items()},
        )


Batch = Sequence[Drill]


def thinned(batch: Batch, n_trials: int) -> Batch:
    """With fewer episodes where many drafts are to be tried on it, or a round's cost would grow as its size squared."""
    share = min(1, max(_LEAST_SHARE, _TRIALS_IN_FULL / max(1, n_trials)))
    return [drill.first(2 * math.ceil(share * len(drill) / 2)) for drill in batch]


def partners(n_episodes: int) -> Int[Tensor, " episode"]:
    return torch.arange(n_episodes) ^ 1


class Coach:
    """Makes drills. Teams with larger effects are swapped more often. Without `swapping`, drills are for patterns."""

    def __init__(self, survey: Survey, settings: SearchSettings, swapping: bool) -> None:
        study, signature, self._swapping = survey.study, survey.signature, swapping
        self._study, self._signature, self._survey, self._settings = study, signature, survey, settings
        n_queries = len(study.grouping.queries)
        n_blocks = math.ceil(n_queries / settings.queries_per_drill)
        self._blocks = torch.arange(n_queries).tensor_split(n_blocks)
        self._by_depth = [[t for t in survey.teams if depth_of(t.score) == depth] for depth in range(survey.n_depths)]
        wanted = settings.episodes_per_step / math.sqrt(n_queries / n_blocks) / n_blocks
        if not swapping and n_blocks > 1:
            # A pattern's form shows in the shortest prefixes, which cost far less.
            self._blocks, wanted = self._blocks[:1], 2 * wanted
        n_positions = study.layout.n_positions
        largest = _DRILL_SIZE // (n_positions * max(n_positions, sum(signature.widths().values())))
        self._n_parts = math.ceil(wanted / max(2, min(largest, study.sample.chunk_size, BLOCK_SIZE)))
        self._drill_size = 2 * math.ceil(wanted / self._n_parts / 2)

    @torch.no_grad()
    def batches(self, count: int, purpose: str) -> list[Batch]:
        """The prefixes of one episode go to different batches."""
        study, size = self._study, self._drill_size
        by_part = []
        for index in range(count * self._n_parts):
            sample = replace(study.sample.for_fitting(size, f"{purpose} {index}"), chunk_size=size)
            [chunk] = sample
            by_part.append(list(self.drills(chunk.episodes, rng_for(sample.seed, f"{purpose} swaps", index))))
        places = [(part, block) for part in range(self._n_parts) for block in range(len(self._blocks))]
        return [
            [by_part[(batch + 5 * block) % count * self._n_parts + part][block] for part, block in places]
            for batch in range(count)
        ]

    def drills(self, episodes: Episodes, rng: np.random.Generator) -> Iterator[Drill]:
        study, n = self._study, len(episodes)
        layers = [teams[0].layer for teams in self._by_depth]
        sites = [Site(kind, layer) for layer in layers for kind in ("pattern", "z")]
        clean, activations = study.capture(episodes, sites, trim=False)
        outputs, swapped = [checked(clean)], {}
        weights = [torch.full((n,), self._settings.weight_of_output / self._survey.spread)]
        for teams, layer in zip(self._by_depth, layers, strict=True) if self._swapping else ():
            drawn, weight = self._draw_swaps(teams, n, rng)
            chosen = (drawn == len(teams))[:, None].repeat(1, study.model.shape.n_heads)
            for index, team in enumerate(teams):
                swapped[team.score] = (drawn == index) | (drawn == len(teams))
                chosen[:, [head.head for head in team.heads]] = swapped[team.score][:, None]
            edits = {Site("z", layer): Taking(activations[Site("z", layer)][partners(n)], chosen)}
            outputs.append(checked(study.model.run(episodes, edits, queries=study.queries, trim=True)))
            weights.append(weight * self._survey.damping.weights(study.output.distance(outputs[-1], outputs[0])))

        inputs, positions = self._inputs(episodes), torch.tensor(study.query_positions)
        for block in self._blocks:
            wanted, causal = positions[block], self._signature.causal
            length = int(wanted.max()) + 1 if causal else study.layout.n_positions
            yield Drill(
                {expr: values[..., :length].contiguous() for expr, values in inputs.items()},
                length,
                causal,
                wanted,
                torch.stack(outputs)[:, :, block].float(),
                torch.stack(weights).float() * len(block) * len(self._blocks) / sum(map(len, self._blocks)),
                swapped if self._swapping else None,
                {team.score: self._glimpse(team, activations, wanted, length, rng) for team in self._survey.teams},
            )

    def _draw_swaps(self, teams: Sequence[Team], n: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """For each episode, the team that is swapped or, one past the last, the layer. Then its weight."""
        survey, floor = self._survey, NEGLIGIBLE_SHARE * self._survey.spread
        # Each effect counts against the sum of its own kind, which is its score's denominator.
        of_teams, of_layers = sum(team.effect for team in survey.teams) + floor, sum(survey.layer_effects) + floor
        denominators = torch.tensor([of_teams] * len(teams) + [of_layers], dtype=torch.float64)
        effects = torch.tensor([*(team.effect for team in teams), survey.layer_effects[teams[0].layer]])
        odds = (effects / denominators).sqrt() + _ODDS_OF_ALL_ALIKE / len(effects)
        chances = odds / odds.sum()
        drawn = torch.from_numpy(rng.choice(len(chances), n, p=chances.numpy()))
        return drawn, 1 / (denominators * chances)[drawn]

    def _inputs(self, episodes: Episodes) -> dict[Expr, Values]:
        placed = self._signature.placed(episodes.inputs, torch.float32)
        if "y" in placed:
            # With two classes, the label says nothing that y doesn't.
            placed.pop("label", None)
        for name in {"is_y", "is_query"} & set(placed):
            placed[f"(1 - {name})"] = 1 - placed[name]
        if self._signature.causal:
            placed["at(0)"] = (placed["position"] == 0).float()
        placed["log(1 + position)"] = placed["position"].log1p()
        placed["(1 / (1 + position))"] = 1 / (1 + placed["position"])
        return {given(text, values.shape[-1]): values.mT[None] for text, values in sorted(placed.items())}

    def _glimpse(
        self, team: Team, activations: Mapping[Site, Tensor], wanted: Tensor, length: int, rng: np.random.Generator
    ) -> Glimpse:
        is_last = depth_of(team.score) == self._survey.n_depths - 1
        dests = wanted if is_last else torch.arange(length)
        pattern, result = (activations[Site(kind, team.layer)] for kind in ("pattern", "z"))
        odds, heads = team.importance[dests].double().numpy(), [head.head for head in team.heads]
        shape = (len(pattern) // 2, min(self._settings.rows_per_pattern, len(dests)))
        rows = torch.from_numpy(rng.choice(len(dests), shape, p=odds / odds.sum())).repeat_interleave(2, 0)
        episodes = torch.arange(len(pattern))[:, None]
        return Glimpse(
            rows,
            pattern.transpose(1, 2)[episodes, dests[rows]][:, :, heads, :length].mean(2).cpu().float(),
            result[episodes, dests[rows]][:, :, heads].flatten(2).cpu().float() @ team.directions,
        )
