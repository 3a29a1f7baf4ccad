"""A language model's backend, seen on a text's shared positions and with its labels' logits as predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.adapters.forwarding import Forwarding
from mechstat.adapters.text.alignment import Alignment, along
from mechstat.adapters.text.encoding import Written
from mechstat.adapters.text.labels import Labels
from mechstat.core.errors import Unavailable
from mechstat.core.outputs import Prediction
from mechstat.subject.backend import Backend
from mechstat.subject.edits import Constant, Edits, Region, capture, confined
from mechstat.subject.layout import Rows
from mechstat.subject.reruns import Patch, Patched, Reruns
from mechstat.subject.sites import Site, Stream
from mechstat.subject.weights import Norm, ScoreRule, Vector, Weights
from mechstat.transformer.encodings import label_contrasts


class TextBackend(Forwarding):
    """`inner` takes token ids, and gives the labels' logits."""

    def __init__(self, inner: Backend, labels: Labels) -> None:
        self.inner, self._labels = inner, labels

    @property
    def weights(self) -> Weights:
        return _TextWeights(self.inner.weights, self._labels)

    def run(self, inputs: Written, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        self.shape.check_sites(edits)
        alignment = Alignment(inputs, rows, self.shape)
        logits = self.inner.run(inputs.ids, alignment.rows, alignment.edits(edits), trim)
        return self._labels.prediction(alignment.answers(logits))

    def reruns(self, inputs: Written, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        alignment, sites = Alignment(inputs, rows, self.shape), list(sites)
        return _TextReruns(self.inner.reruns(inputs.ids, alignment.rows, sites, trim), alignment, self._labels, sites)

    def read_out(self, resid: Stream) -> Prediction:
        return self._labels.prediction(self.inner.read_out(resid))


class _TextReruns(Reruns):
    """Keeps whatever short cuts the model's own reruns have."""

    def __init__(self, inner: Reruns, alignment: Alignment, labels: Labels, sites: list[Site]) -> None:
        self._inner, self._alignment, self._labels = inner, alignment, labels
        self.prediction = self._scored(inner.prediction)
        self.activations = {site: alignment.to_positions(site, inner.activations[site]) for site in sites}

    def edited(self, edits: Edits) -> Prediction:
        return self._scored(self._inner.edited(self._alignment.edits(edits)))

    def patched(self, patches: Sequence[Patch], replacements: Edits) -> Iterator[Patched]:
        on_tokens = self._alignment.edits(replacements)
        as_they_are, by_position = [], {}
        for index, regions in enumerate(patches):
            if self._alignment.is_identity or all(region.positions is None for region in regions):
                as_they_are.append(index)
            elif len(regions) == 1:
                by_position[index] = regions[0]
            else:
                yield Patched([index], self.edited(confined(replacements, regions))[None])
        for indices, logits in self._inner.patched([patches[index] for index in as_they_are], on_tokens):
            yield Patched([as_they_are[index] for index in indices], self._scored(logits))
        if by_position:
            base = capture(self._inner.edited, {region.site for region in by_position.values()}, copy=True).activations
            replaced = {site: on_tokens[site](activation) for site, activation in base.items()}
            for index, region in by_position.items():
                yield Patched([index], self._at_positions(region, base[region.site], replaced[region.site]))

    def _at_positions(self, region: Region, base: Tensor, replaced: Tensor) -> Float[Tensor, "1 episode query out"]:
        """A position is another token in each episode. The patch covers all of those, and changes each one's own."""
        assert region.positions is not None
        chosen = self._alignment.tokens_among(region.positions)
        if not chosen.any():
            return self.prediction[None]
        values = torch.where(along(chosen, base, region.site.position_axis), replaced, base)
        covering = replace(region, positions=tuple(chosen.any(0).nonzero()[:, 0].tolist()))
        (patched,) = self._inner.patched([[covering]], {region.site: Constant(values)})
        return self._scored(patched.predictions)

    def _scored(self, logits: Tensor) -> Tensor:
        return self._labels.prediction(self._alignment.answers(logits))


class _TextWeights(Weights):
    def __init__(self, inner: Weights, labels: Labels) -> None:
        self._inner, self._labels = inner, labels

    def of_heads(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        return self._inner.of_heads(name)

    def score_rule(self) -> ScoreRule:
        return self._inner.score_rule()

    def attention_bias(self, layer: int) -> Vector | None:
        return self._inner.attention_bias(layer)

    def norm_after(self, site: Site) -> Norm | None:
        return self._inner.norm_after(site)

    def final_norm(self) -> Norm | None:
        return self._inner.final_norm()

    def unembedding(self) -> tuple[Float[Tensor, "d_model out"], Float[Tensor, " out"]]:
        if self._labels.values is not None:
            raise Unavailable("A mean over tokens is not linear in the stream. Use path_patch for direct effects.")
        W_U, b_U = self._inner.unembedding()
        return self._labels.prediction(W_U), self._labels.prediction(b_U)

    def output_cap(self) -> float | None:
        return self._inner.output_cap()

    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        return self._labels.texts, self._inner.input_directions()[1]

    def label_directions(self) -> Float[Tensor, "label d_model"]:
        if not self._labels.shown:
            raise Unavailable("This text holds no labels, so there is no label direction to follow.")
        directions = self._inner.label_directions()
        return label_contrasts(directions) if self._labels.are_classes else directions
