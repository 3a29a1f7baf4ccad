"""Each head's values as a linear map of a few features of the source."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.sample import Chunk, Sample
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.heads.formulas.features import ROLE, Codes, Feature, features_of, gathered_by
from mechstat.analysis.heads.formulas.formula import Formulas, Patterns, as_edits
from mechstat.analysis.heads.formulas.knowledge import knowledge_at, scrambled
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.episodes import Episodes
from mechstat.core.forms import Tokens
from mechstat.core.heads import Head
from mechstat.core.outputs import Prediction
from mechstat.stats.fitting import Adam, minimise, whitening
from mechstat.subject.sites import Site

PerHead = Float[Tensor, "episode position head d_head"]

_MOST_FEATURES = 4
# A feature must remove this share of the error that is left, and this share of all that there was.
_LEAST_OF_THE_REST, _LEAST_OF_THE_WHOLE = 0.05, 1e-3
# The features are listed from the plainest, and the first that does nearly as well as the best is taken.
_NEARLY = 0.25
_STEPS, _RATE = 80, 0.03
# On scrambled episodes, a neighbour that the head really reads keeps this much of its share.
_KEPT_WHEN_SCRAMBLED = 0.1
# The moments of one-hot tokens grow with the square of the vocabulary.
_MOST_ONE_HOT = 256


@dataclass(frozen=True, eq=False)
class ValueMap:
    features: tuple[Feature, ...]
    #: Of each feature after `ROLE`: the share of the values' variation that it adds to those before it.
    shares: tuple[float, ...]
    weight: Float[Tensor, "column d_head"]
    #: A change of `weight` by `whiten` U `spread` moves the values by about U times their misfit.
    whiten: Float[Tensor, "column column"]
    spread: Float[Tensor, "d_head d_head"]


class Computed(NamedTuple):
    """For each layer."""

    values: list[PerHead]
    results: list[PerHead]


def compute(maps: Mapping[Head, ValueMap], scene: Scene, patterns: Sequence[Patterns]) -> Computed:
    """From the inputs alone, for the layers that `patterns` covers."""
    computed, columns = Computed([], []), dict[Feature, Tensor]()
    for layer, pattern in enumerate(patterns):
        own = [maps[Head(layer, head)] for head in range(pattern.shape[1])]
        needed = {feature for each in own for feature in each.features}
        columns |= {feature: feature.compute(scene, computed.results) for feature in needed - columns.keys()}
        values = torch.stack([torch.cat([columns[f] for f in each.features], -1) @ each.weight for each in own], 2)
        computed.values.append(values)
        computed.results.append(einsum(pattern, values, "e head dest source, e source head d -> e dest head d"))
    return computed


def attention_received(
    importance: Float[Tensor, "head dest"], pattern: Patterns, linear: bool
) -> Float[Tensor, "episode head source"]:
    """From the positions that matter. It is each source's weight in a fit of the values."""
    if not linear:
        return (importance[:, None] @ pattern)[:, :, 0]
    # Signed weights count by their squares. A head whose formula has no terms weighs its sources alike.
    squares = pattern.square() + (pattern == 0).all((0, 2, 3))[:, None, None]
    received = (importance[:, None] @ squares)[:, :, 0]
    return received / received.sum(-1, keepdim=True).mean(0).clamp_min(1e-30)


def fit_values(
    study: Study, formulas: Formulas, surveyed: Survey, samples: Mapping[str, Sample]
) -> dict[Head, ValueMap]:
    """By least squares, and then tuned on the output if that helps on other episodes."""
    maps: dict[Head, ValueMap] = {}
    scene = formulas.scene(study.example)
    for layer, codes in enumerate(_token_codes(study)):
        library = features_of(scene, codes)
        known = knowledge_at(study, surveyed, Site("v", layer))
        gathered = [gathered_by(head) for head, each in maps.items() if len(each.features) > 1]
        features = [ROLE, *known.available(library), *gathered]
        regressions = partial(_regressions, study, formulas, surveyed, maps=maps, features=features, layer=layer)
        has_neighbours = any(feature.gathered for feature in features)
        controls = regressions(scrambled(samples["fit"])) if has_neighbours else []
        for index, regression in enumerate(regressions(samples["fit"])):
            head = Head(layer, index)
            barred = {feature for feature in features if feature.ordinal and not known.knows_order[index]}
            sensitivity = surveyed.sensitivity[head].double()
            shares = regression.select(sensitivity, barred) if head in surveyed.useful else {}
            while controls and (proxies := controls[index].proxies(shares, sensitivity)):
                barred |= proxies
                shares = regression.select(sensitivity, barred)
            maps[head] = regression.fit(shares)
    tuned = _tuned(study, formulas, maps, samples["tune"])

    @torch.no_grad()
    def distances(chunk: Chunk) -> list[Tensor]:
        batch = _batch(study, formulas, chunk)
        return [_distance(study, each, batch).sum() for each in (maps, tuned)]

    before, after = torch.tensor(study.workers.map(distances, samples["check"])).sum(0)
    return tuned if after < before else maps


def predict(study: Study, episodes: Episodes, results: Sequence[PerHead]) -> Prediction:
    return checked(study.model.run(episodes, as_edits(study.model, "z", results), queries=study.queries, trim=True))


@torch.no_grad()
def _token_codes(study: Study) -> list[Codes | None]:
    """For each layer, what stands for a token where the vocabulary is too large for one-hot columns.

    It is the token's values in the first layer, which later ones gather, beside those in that layer. Both are taken in
    an episode of that token alone.
    """
    form, shape, sites = study.task.form, study.model.shape, study.model.shape.sites("v")
    if not isinstance(form, Tokens) or form.vocab <= max(_MOST_ONE_HOT, 2 * shape.n_heads * shape.d_head):
        return [None] * shape.n_layers
    held = Formulas.even(study).scene(study.example).example >= 0
    values = torch.zeros(shape.n_layers, form.vocab, shape.n_heads * shape.d_head, dtype=torch.float32)
    for tokens in torch.arange(form.vocab).split(study.sample.chunk_size):
        episodes = study.example[torch.zeros_like(tokens)].replace(tokens=tokens[:, None].repeat(1, form.length))
        for site, each in study.capture(episodes, sites, trim=False).activations.items():
            values[site.layer, tokens] = each.cpu().float()[:, held].mean(1).flatten(1)
    first, *later = values
    return [first, *(torch.cat([first, own], 1) for own in later)]


@torch.no_grad()
def _regressions(
    study: Study,
    formulas: Formulas,
    surveyed: Survey,
    sample: Sample,
    maps: Mapping[Head, ValueMap],
    features: Sequence[Feature],
    layer: int,
) -> list["_Regression"]:
    """For each head, from the second moments of all the features and then its values."""
    site = Site("v", layer)

    def moments_of(chunk: Chunk) -> tuple[list[int], Float[Tensor, "head column column"]]:
        scene = formulas.scene(chunk.episodes)
        patterns = formulas.by_layer(scene, layer + 1)
        earlier = compute(maps, scene, patterns[:layer]).results
        columns = [feature.compute(scene, earlier) for feature in features]
        values = study.activations(chunk.episodes, [site])[site].cpu().float()
        roots = attention_received(surveyed.importance[layer], patterns[layer], study.mixing.linear).sqrt()
        rows = (
            torch.cat([*columns, values[:, :, head]], -1) * roots[:, head, :, None] for head in range(roots.shape[1])
        )
        moments = torch.stack([(each.flatten(0, 1).T @ each.flatten(0, 1)).double() for each in rows])
        return [each.shape[-1] for each in columns], moments / sample.n

    parts = study.workers.stream(moments_of, sample)
    widths, total = next(parts)
    total = sum((moments for _, moments in parts), total)
    return [_Regression(features, widths, of_head) for of_head in total]


class _Regression:
    """Of one head's values on any set of features, from their joint second moments."""

    def __init__(self, features: Sequence[Feature], widths: list[int], moments: Float[Tensor, "column column"]) -> None:
        self._columns = dict(zip(features, torch.arange(sum(widths)).split(widths), strict=True))
        self._moments, self._values = moments, slice(sum(widths), None)

    def select(self, sensitivity: Float[Tensor, "d_head d_head"], barred: Collection[Feature]) -> dict[Feature, float]:
        """Some features, with their shares."""
        error = partial(self._error, sensitivity)
        offered = [feature for feature in self._columns if feature not in barred]
        chosen, shares = [ROLE], {}
        whole = left = error(chosen)
        while len(chosen) <= _MOST_FEATURES:
            errors = {feature: error([*chosen, feature]) for feature in offered if feature not in chosen}
            least = min(errors.values(), default=left)
            if left - least <= max(
                _LEAST_OF_THE_REST * left, _LEAST_OF_THE_WHOLE * whole, 1e-6 * self._size(sensitivity)
            ):
                break
            chosen.append(next(f for f, value in errors.items() if value - least <= _NEARLY * (left - least)))
            shares[chosen[-1]], left = (left - errors[chosen[-1]]) / whole, errors[chosen[-1]]
        return shares

    def proxies(self, shares: Mapping[Feature, float], sensitivity: Float[Tensor, "d_head d_head"]) -> set[Feature]:
        """Of neighbours that had these shares on other episodes, the ones that add next to nothing on these."""
        error = partial(self._error, sensitivity)
        own = [feature for feature in self._columns if feature.name == "token"]
        chosen, whole, proxies = [ROLE, *own], error([ROLE]), set[Feature]()
        for feature in (feature for feature in shares if feature.gathered):
            if error(chosen) - error([*chosen, feature]) < _KEPT_WHEN_SCRAMBLED * shares[feature] * whole:
                proxies.add(feature)
        return proxies

    def fit(self, shares: Mapping[Feature, float]) -> ValueMap:
        features = (ROLE, *shares)
        weight, misfit = self._solve(features)
        columns = self._columns_of(features)
        directions, factors = whitening(self._moments[columns][:, columns], damping=1e-3)
        variances, axes = torch.linalg.eigh(misfit)
        spread = axes * variances.clamp_min(0).sqrt() @ axes.T
        return ValueMap(
            features,
            tuple(shares.values()),
            weight.float(),
            (directions * factors @ directions.T).float(),
            spread.float(),
        )

    def _error(self, sensitivity: Float[Tensor, "d_head d_head"], features: Sequence[Feature]) -> float:
        """Errors count as far as the output feels them, and nuisances don't."""
        return float((self._solve(features)[1] * sensitivity).sum())

    def _size(self, sensitivity: Tensor) -> float:
        return float((self._moments[self._values, self._values] * sensitivity).sum())

    def _columns_of(self, features: Sequence[Feature]) -> Tensor:
        return torch.cat([self._columns[feature] for feature in features])

    def _solve(
        self, features: Sequence[Feature]
    ) -> tuple[Float[Tensor, "column d_head"], Float[Tensor, "d_head d_head"]]:
        """The weight, and the second moments of what it misses."""
        columns = self._columns_of(features)
        gram, cross = self._moments[columns][:, columns], self._moments[columns][:, self._values]
        weight = torch.linalg.solve(gram + torch.diag(1e-5 * gram.diagonal() + 1e-9), cross)
        return weight, self._moments[self._values, self._values] - 2 * weight.T @ cross + weight.T @ gram @ weight


class _Batch(NamedTuple):
    episodes: Episodes
    scene: Scene
    patterns: list[Patterns]
    #: The model's own.
    prediction: Prediction


@torch.no_grad()
def _batch(study: Study, formulas: Formulas, chunk: Chunk) -> _Batch:
    scene = formulas.scene(chunk.episodes)
    return _Batch(chunk.episodes, scene, formulas.by_layer(scene), study.predict(chunk.episodes))


def _distance(study: Study, maps: Mapping[Head, ValueMap], batch: _Batch) -> Tensor:
    results = compute(maps, batch.scene, batch.patterns).results
    return study.output.distance(batch.prediction, predict(study, batch.episodes, results))


def _tuned(study: Study, formulas: Formulas, maps: Mapping[Head, ValueMap], sample: Sample) -> dict[Head, ValueMap]:
    sizes = [each.weight.numel() for each in maps.values()]

    def moved(changes: Float[Tensor, " parameter"]) -> dict[Head, ValueMap]:
        return {
            head: replace(each, weight=each.weight + each.whiten @ change.view_as(each.weight) @ each.spread)
            for (head, each), change in zip(maps.items(), changes.split(sizes), strict=True)
        }

    # A batch costs as much to prepare as a step does, so each serves two.
    chunks = islice((chunk for _ in count() for chunk in sample), math.ceil(_STEPS / 2))
    batches = (batch for batch in study.workers.stream(partial(_batch, study, formulas), chunks) for _ in range(2))

    def loss(changes: Tensor) -> Tensor:
        # The root evens out the batches, whose distances are heavy-tailed.
        return (_distance(study, moved(changes), next(batches)).mean() + 1e-12).sqrt()

    return moved(minimise(loss, torch.zeros(sum(sizes), dtype=torch.float32), Adam(_STEPS, _RATE)))
