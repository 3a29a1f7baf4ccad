"""Reruns of a network that nobody watches. Each computes only the layers, rows and heads that its edit can reach."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Constant, Edit, Edits, Region, confined
from mechstat.subject.layout import Rows, as_rows, picked
from mechstat.subject.reruns import Patch, Patched, Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import EMBEDDING, INSIDE_HEADS, Site
from mechstat.transformer.embeddings import Inputs
from mechstat.transformer.layers import Stream
from mechstat.transformer.network import Network
from mechstat.transformer.passes import Pass, fused_read_out
from mechstat.transformer.taps import Projections, Taps, padded

# The most numbers in one activation of a batch of patches.
_BATCH_ELEMENTS = {"cpu": 2**21, "accelerator": 2**26}
# Where a rerun can enter a block without computing anything before it.
_ENTRIES = ("attn_out", "resid_mid", "resid_post")
_FUSED = Taps(fused=True)


class _Change(NamedTuple):
    """How one patch's activation differs from the base run's."""

    positions: Sequence[int]
    values: Float[Tensor, "episode position ..."]


class IncrementalReruns(Reruns):
    def __init__(
        self, network: Network, shape: Shape, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool
    ) -> None:
        self._network, self._shape, self._rows, self._trim = network, shape, rows, trim
        self._n_episodes, self._n_positions = inputs.shape
        self._queries = picked(range(self._n_positions), rows)
        self._projections: dict[int, Projections] = {}
        kept = {*sites, EMBEDDING, *shape.sites("z", *_ENTRIES)}
        super().__init__(lambda edits: self._pass(edits).fused(inputs), kept)

    def edited(self, edits: Edits) -> Prediction:
        if not edits:
            return self.prediction
        first, onward = min(edits), self._pass(edits)
        taps = onward.taps(first.layer)
        entries = [site for site in self._shape.sites(*_ENTRIES) if site.layer == first.layer and not first < site]
        if entries:
            resid = self._finish_block(entries[-1], self.activations[entries[-1]][:, taps.rows], taps.rows, taps)
        else:
            resid = self._network.blocks[first.layer](self._entering(first.layer), taps)
        return onward.after_block(first.layer, resid)

    def patched(self, patches: Sequence[Patch], replacements: Edits) -> Iterator[Patched]:
        by_site: dict[Site, dict[int, Region]] = defaultdict(dict)
        for index, regions in enumerate(patches):
            if len(regions) == 1:
                by_site[regions[0].site][index] = regions[0]
            else:
                yield Patched([index], self.edited(confined(replacements, regions))[None])
        for site, singles in by_site.items():
            changes, unreached = self._changes(site, singles, replacements[site]), set(singles)
            size = self._batch_size(site, singles.values())
            while batch := dict(islice(changes, size)):
                unreached -= batch.keys()
                yield Patched(list(batch), self._predict(site, list(batch.values())))
            if unreached:
                yield Patched(sorted(unreached), self.prediction.expand(len(unreached), -1, -1, -1))

    def _changes(self, site: Site, regions: dict[int, Region], replacement: Edit) -> Iterator[tuple[int, _Change]]:
        """Each patch that can move a query, as a change to its site or, inside attention, to attention's output."""
        values = self._replaced(site, replacement)
        z_under = lru_cache(maxsize=1)(lambda positions: self._z_under(Region(site, None, positions), values))
        # Sorted so that the heads' patches at one position follow each other, and share a pass of attention.
        for index, region in sorted(regions.items(), key=lambda item: item[1].positions or ()):
            positions = self._reached(region)
            if not positions:
                continue
            if site.head_axis is None:
                change = _Change(positions, values[:, as_rows(positions)])
            else:
                # A new query or pattern moves only its own row, so one pass with all replaced serves every patch.
                z = values if site.kind == "z" else z_under(region.positions if site.kind in ("k", "v") else None)
                change = self._written(site.layer, region.heads, positions, z)
            if not (site.kind == "resid_pre" and self._is_base(site.layer, change)):
                yield index, change

    def _replaced(self, site: Site, replacement: Edit) -> Tensor:
        if isinstance(replacement, Constant):
            return replacement.value.expand(self._shape.activation_shape(site, self._n_episodes, self._n_positions))
        return replacement(self.activations[site])

    def _is_base(self, layer: int, change: _Change) -> bool:
        return torch.equal(change.values, self._entering(layer)[:, as_rows(change.positions)])

    def _reached(self, region: Region) -> list[int]:
        """The positions at which a patch changes something that a query reads."""
        site, positions = region.site, region.positions
        needed = self._needed(site.layer - 1 if site.kind == "resid_pre" else site.layer)
        if positions is None:
            return needed
        if site.kind in ("k", "v"):
            return self._seeing(min(positions), needed)
        return sorted(set(positions).intersection(needed))

    def _needed(self, layer: int) -> list[int]:
        """The positions at which a block's output can reach a query."""
        if layer == self._shape.n_layers - 1:
            return sorted(self._queries)
        return list(range(max(self._queries) + 1 if self._shape.causal else self._n_positions))

    def _seeing(self, source: int, positions: list[int]) -> list[int]:
        return [position for position in positions if position >= source] if self._shape.causal else positions

    def _z_under(self, region: Region, values: Tensor) -> Float[Tensor, "episode position head d_head"]:
        site = region.site
        assert site.kind in INSIDE_HEADS
        block, rows = self._network.blocks[site.layer], as_rows(self._needed(site.layer))
        edit = confined({site: Constant(values)}, [region])[site]
        taps = Taps({site.kind: edit}, True, rows, self._n_positions, self._base_projections(site.layer))
        z = block.attn.attend(*block.attention_inputs(self._entering(site.layer), taps), taps)
        return padded(z, rows, self._n_positions)

    def _written(self, layer: int, heads: tuple[int, ...] | None, positions: list[int], z: Tensor) -> _Change:
        """Attention's output when some heads take this z. The others' share of it is not computed again."""
        rows, chosen = as_rows(positions), slice(None) if heads is None else list(heads)
        difference = z[:, rows][:, :, chosen] - self.activations[Site("z", layer)][:, rows][:, :, chosen]
        W_O = self._network.blocks[layer].attn.W_O[chosen]
        base = self.activations[Site("attn_out", layer)][:, rows]
        return _Change(positions, base + difference.flatten(2) @ W_O.flatten(0, 1))

    def _predict(self, site: Site, changes: list[_Change]) -> Float[Tensor, "patch episode query out"]:
        next_layer = site.layer
        if site.kind != "resid_pre":
            # The rest of a block treats each row on its own, so all the patches' rows go through it side by side.
            entry = site if site.head_axis is None else Site("attn_out", site.layer)
            rows = as_rows([position for change in changes for position in change.positions])
            changes = _like(changes, self._finish_block(entry, _side_by_side(changes), rows, _FUSED))
            next_layer += 1
        for layer in range(next_layer, self._shape.n_layers):
            changes = self._through_block(layer, changes)
        slots = {position: slot for slot, position in enumerate(self._queries)}
        outputs = _like(changes, fused_read_out(self._network, _side_by_side(changes)))
        return _overlaid(self.prediction, [_Change([slots[p] for p in at], values) for at, values in outputs])

    def _finish_block(self, site: Site, activation: Stream, rows: Rows, taps: Taps) -> Stream:
        block = self._network.blocks[site.layer]
        match site.kind:
            case "attn_out":
                return block.from_attn_out(self._entering(site.layer)[:, rows], activation, taps)
            case "resid_mid":
                return block.from_resid_mid(activation, taps)
            case "mlp_out":
                return block.from_mlp_out(self.activations[Site("resid_mid", site.layer)][:, rows], activation, taps)
        return block.from_resid_post(activation, taps)

    def _through_block(self, layer: int, changes: list[_Change]) -> list[_Change]:
        """The patches go through as one batch, each with its own copy of the episodes."""
        block = self._network.blocks[layer]
        positions = self._seeing(min(change.positions[0] for change in changes), self._needed(layer))
        taps = Taps(fused=True, rows=as_rows(positions), n_positions=self._n_positions)
        few_changed = 2 * sum(len(change.positions) for change in changes) < len(changes) * self._n_positions
        if few_changed and len(positions) > 1:
            projected = _like(changes, self._project(layer, _side_by_side(changes)))
            taps = replace(taps, projections=_overlaid(self._base_projections(layer), projected).flatten(0, 1))
        resid = block(_overlaid(self._entering(layer), changes).flatten(0, 1), taps)
        return [_Change(positions, values) for values in resid.split(self._n_episodes)]

    def _batch_size(self, site: Site, regions: Iterable[Region]) -> int:
        shape, n_positions = self._shape, self._n_positions
        n_blocks_after = shape.n_layers - site.layer - (site.kind != "resid_pre")
        if n_blocks_after > 1:
            n_rows = n_positions
        else:
            n_rows = max(len(self._queries), *(len(self._reached(region)) for region in regions))
        per_episode = max(n_rows * shape.widest(n_positions), n_positions * shape.d_model)
        budget = _BATCH_ELEMENTS["cpu" if self.prediction.device.type == "cpu" else "accelerator"]
        return max(1, budget // (self._n_episodes * per_episode))

    def _pass(self, edits: Edits) -> Pass:
        return Pass(self._network, self._n_positions, self._rows, edits, self._trim)

    def _entering(self, layer: int) -> Stream:
        return self.activations[Site("resid_post", layer - 1) if layer else EMBEDDING]

    def _project(self, layer: int, resid: Stream) -> Projections:
        block = self._network.blocks[layer]
        return block.attn.project(block.read(resid, block.ln1, _FUSED))

    def _base_projections(self, layer: int) -> Projections:
        if layer not in self._projections:
            self._projections[layer] = self._project(layer, self._entering(layer))
        return self._projections[layer]


def _side_by_side(changes: list[_Change]) -> Tensor:
    return changes[0].values if len(changes) == 1 else torch.cat([change.values for change in changes], 1)


def _like(changes: list[_Change], side_by_side: Tensor) -> list[_Change]:
    """The inverse of `_side_by_side`, for other values at the same positions."""
    parts = side_by_side.split([len(change.positions) for change in changes], 1)
    return [_Change(change.positions, part) for change, part in zip(changes, parts, strict=True)]


def _overlaid(base: Tensor, changes: list[_Change]) -> Float[Tensor, "patch episode position ..."]:
    copies = base.new_empty(len(changes), *base.shape)
    for copy, (positions, values) in zip(copies, changes, strict=True):
        if len(positions) < base.shape[1]:
            copy.copy_(base)
        copy[:, as_rows(positions)] = values
    return copies
