"""Running one batch again and again under different patches, recomputing only what each can change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.outputs import Prediction
from mechstat.subject.components import Unit, splice
from mechstat.subject.sites import Site
from mechstat.subject.subject import Edit, Subject
from mechstat.transformer.layers import Stream
from mechstat.transformer.model import Model

# Within their own block, a change to one of these at some position reaches no other position.
_ROW_LOCAL = ("q", "pattern", "z", "attn_out", "resid_mid", "mlp_out", "resid_post")


def splices(units: Sequence[Unit], replacements: Mapping[Site, Tensor]) -> dict[Site, Edit]:
    return {
        site: partial(splice, replacement=replacements[site], units=[u for u in units if u.site == site])
        for site in {unit.site for unit in units}
    }


class Reruns:
    """The plain way: one full hooked pass per patch. It works on any model, whatever hooks it carries."""

    def __init__(self, model: Subject, episodes: Episodes, sites: Iterable[Site] = ()) -> None:
        self.model, self.episodes = model, episodes
        self.prediction, self.activations = model.capture(episodes, sites)

    def edited(self, edits: Mapping[Site, Edit]) -> Prediction:
        return self.model.intervene(self.episodes, edits)

    def patched(self, units: Sequence[Unit], replacements: Mapping[Site, Tensor]) -> Prediction:
        return self.edited(splices(units, replacements))


class _ResumingReruns(Reruns):
    """Starts from the stored stream just before the first edit."""

    model: Model

    def __init__(self, model: Model, episodes: Episodes, sites: Iterable[Site] = ()) -> None:
        self.last = model.cfg.n_layers - 1
        boundaries = [Site("resid_pre", 0), *(Site("resid_post", i) for i in range(self.last + 1))]
        super().__init__(model, episodes, {*sites, *boundaries})
        #: The stream entering each block, and leaving the last.
        self.streams = [self.activations[site] for site in boundaries]
        layout = model.layout(episodes)
        self.queries, self.query_positions = layout.queries, set(range(layout.n_positions)[layout.queries])
        self._everywhere: tuple[Unit, Tensor, Stream] | None = None

    def edited(self, edits: Mapping[Site, Edit]) -> Prediction:
        if not edits:
            return self.prediction
        first = min(edits, key=lambda site: site.order)
        layer, resid = first.layer, self.streams[first.layer]
        if first.kind in ("resid_pre", "resid_post") and len(edits) == 1:
            layer += first.kind == "resid_post"
            return self.model.resume(edits[first](self.streams[layer]), layer, self.queries)
        with self.model.editing(edits):
            return self.model.resume(resid, layer, self.queries)

    def patched(self, units: Sequence[Unit], replacements: Mapping[Site, Tensor]) -> Prediction:
        if len(units) != 1 or units[0].positions is None or units[0].site.kind not in _ROW_LOCAL:
            return super().patched(units, replacements)
        unit, positions = units[0], list(units[0].positions)
        layer = unit.site.layer
        if layer == self.last and self.query_positions.isdisjoint(positions):
            return self.prediction
        # One pass with every position patched holds the block's output for each single-position patch.
        resid = self.streams[layer + 1].clone()
        resid[:, positions] = self._patched_everywhere(unit, replacements[unit.site])[:, positions]
        return self.model.resume(resid, layer + 1, self.queries)

    def _patched_everywhere(self, unit: Unit, replacement: Tensor) -> Stream:
        whole = replace(unit, positions=None)
        if self._everywhere is None or self._everywhere[0] != whole or self._everywhere[1] is not replacement:
            with self.model.editing(splices([whole], {unit.site: replacement})):
                output = self.model.blocks[unit.site.layer](self.streams[unit.site.layer])
            self._everywhere = whole, replacement, output
        return self._everywhere[2]


@torch.no_grad()
def reruns(model: Subject, episodes: Episodes, sites: Iterable[Site] = ()) -> Reruns:
    """Run the batch once, keeping the activations at `sites`. Users' hooks rule out the short cuts."""
    if isinstance(model, Model) and not model.has_hooks():
        return _ResumingReruns(model, episodes, sites)
    return Reruns(model, episodes, sites)
