"""Reruns of a network that nobody watches. Each computes only the layers, rows and heads that its edit can reach."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.core.devices import kind_of
from mechstat.core.outputs import Prediction
from mechstat.core.products import affine
from mechstat.subject.edits import Constant, Edit, Edits, Region, confined
from mechstat.subject.layout import ALL_ROWS, Rows, as_rows, picked
from mechstat.subject.reruns import Patch, Patched, Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import EMBEDDING, Site, Stream
from mechstat.transformer.attention import PerHead, weighted_values
from mechstat.transformer.edits import BlockEdits
from mechstat.transformer.embeddings import Inputs
from mechstat.transformer.network import Network
from mechstat.transformer.shortcuts.fused_attention import Prepared, Projections
from mechstat.transformer.shortcuts.fused_block import FusedBlock
from mechstat.transformer.shortcuts.one_source import OneSource
from mechstat.transformer.shortcuts.passes import Pass, fused_read_out
from mechstat.transformer.shortcuts.reach import Changed, Crossing, Reach, places_in_extended
from mechstat.transformer.shortcuts.taps import Taps, padded

# The most numbers in one activation of a batch of patches. Larger ones leave the cache, and the allocator's pool.
_BATCH_ELEMENTS = {"cpu": 2**22, "accelerator": 2**26}
# Where a rerun can enter a block without computing anything before it.
_ENTRIES = ("attn_out", "resid_mid", "resid_post")


class _Change(NamedTuple):
    """How one patch's activation differs from the base run's."""

    patch: int
    positions: list[int]
    values: Stream


class IncrementalReruns(Reruns):
    def __init__(
        self, network: Network, shape: Shape, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool
    ) -> None:
        self._network, self._shape = network, shape
        self._n_episodes, self._n_positions = inputs.shape
        self._queries = picked(range(self._n_positions), rows)
        self._projections: dict[int, Projections] = {}
        self._one_source: dict[int, OneSource] = {}
        self._reach = Reach(shape, self._n_positions, self._queries)
        self._budget = _BATCH_ELEMENTS[kind_of(inputs.device)]
        kept = {*sites, EMBEDDING, *shape.sites("z", *_ENTRIES)}
        # It must not refer to self: in a cycle, each chunk's activations would wait for the garbage collector.
        self._pass = start_pass = partial(Pass, network, self._n_positions, rows, trim=trim)
        super().__init__(lambda edits: start_pass(edits).fused(inputs), kept, copy=False)

    def edited(self, edits: Edits) -> Prediction:
        if not edits:
            return self.prediction
        self._shape.check_sites(edits)
        first, onward = min(edits), self._pass(edits)
        fused = onward.block(first.layer)
        entries = [site for site in self._shape.sites(*_ENTRIES) if site.layer == first.layer and not first < site]
        if entries:
            resid = self._finish_block(fused, entries[-1], fused.taps.pick(self.activations[entries[-1]]), ALL_ROWS)
        else:
            resid = fused.from_resid_pre(self._entering(first.layer))
        return onward.after_block(first.layer, resid)

    def patched(self, patches: Sequence[Patch], replacements: Edits) -> Iterator[Patched]:
        by_site: dict[Site, dict[int, Region]] = defaultdict(dict)
        for index, regions in enumerate(patches):
            if len(regions) == 1:
                by_site[regions[0].site][index] = regions[0]
            else:
                yield Patched([index], self.edited(confined(replacements, regions))[None])
        for site, singles in by_site.items():
            unreached = set(singles)
            for batch in self._batches(site, self._changes(site, singles, replacements[site])):
                indices = [change.patch for change in batch]
                unreached.difference_update(indices)
                yield Patched(indices, self._predict(site, batch))
            if unreached:
                yield Patched(sorted(unreached), self.prediction.expand(len(unreached), -1, -1, -1))

    def _changes(self, site: Site, regions: dict[int, Region], replacement: Edit) -> Iterator[_Change]:
        """Each patch that can move a query, as a change to its site or, inside attention, to attention's output."""
        values = self._replaced(site, replacement)

        @lru_cache(maxsize=1)
        def z_with_replaced(positions: tuple[int, ...] | None) -> Tensor:
            return values if site.kind == "z" else self._z_under(Region(site, None, positions), values)

        # Sorted so that the heads' patches at one position follow each other, and share a pass of attention.
        for index, region in sorted(regions.items(), key=lambda item: item[1].positions or ()):
            positions = self._reach.of(region)
            if not positions:
                continue
            rows = as_rows(positions)
            if site.head_axis is not None:
                heads = ALL_ROWS if region.heads is None else as_rows(region.heads)
                if site.kind == "pattern":
                    z = weighted_values(values[:, heads][:, :, rows], self._base_values(site.layer)[:, :, heads])
                else:
                    # A new query moves only its own row, so one pass with all replaced serves every patch.
                    z = z_with_replaced(region.positions if site.kind in ("k", "v") else None)[:, rows][:, :, heads]
                yield _Change(index, positions, self._attn_out_with(z, site.layer, heads, rows))
                continue
            unchanged = site.kind == "resid_pre" and torch.equal(values[:, rows], self._entering(site.layer)[:, rows])
            if not unchanged:
                yield _Change(index, positions, values[:, rows])

    def _replaced(self, site: Site, replacement: Edit) -> Tensor:
        if isinstance(replacement, Constant):
            return replacement.value.expand(self._shape.activation_shape(site, self._n_episodes, self._n_positions))
        return replacement(self.activations[site])

    def _z_under(self, region: Region, values: Tensor) -> Float[Tensor, "episode position head d_head"]:
        """Every head's output, with new values in a region of the queries, keys or values."""
        site = region.site
        block, rows = self._network.blocks[site.layer], as_rows(self._reach.needed(site.layer))
        edit = confined({site: Constant(values)}, [region])[site]
        taps = Taps(BlockEdits({site.kind: edit}), rows, self._n_positions)
        z = FusedBlock(block, taps, Prepared(self._base_projections(site.layer))).z(self._entering(site.layer))
        return padded(z, rows, self._n_positions)

    def _attn_out_with(self, z: PerHead, layer: int, heads: Rows, rows: Rows) -> Stream:
        """Attention's output when some heads take this z. The others' share of it is not computed again."""
        difference = z - self.activations[Site("z", layer)][:, rows][:, :, heads]
        W_O = self._network.blocks[layer].attn.W_O[heads]
        return self.activations[Site("attn_out", layer)][:, rows] + affine(difference.flatten(2), W_O.flatten(0, 1))

    def _batches(self, site: Site, changes: Iterable[_Change]) -> Iterator[list[_Change]]:
        batch: list[_Change] = []
        for change in changes:
            if batch and not self._go_together(site, [each.positions for each in (*batch, change)]):
                yield batch
                batch = []
            batch.append(change)
        if batch:
            yield batch

    def _go_together(self, site: Site, changed: Changed) -> bool:
        held = self._n_episodes * sum(map(len, changed)) * self._shape.d_model
        if max(held, self._elements_per_episode(site, changed)) > self._budget:
            return False
        if not self._later_layers(site):
            return True
        # A patch must not lose a short cut by the company that it keeps.
        routes = {self._reach.route([positions]) for positions in (changed[0], changed[-1])}
        return routes == {self._reach.route(changed)}

    def _elements_per_episode(self, site: Site, changed: Changed) -> int:
        layers, widest = self._later_layers(site), self._shape.widest(self._n_positions)
        if not layers:
            return sum(map(len, changed)) * widest
        n_rows = max(len(self._reach.needed(layers[0])), *map(len, changed))
        return len(changed) * max(n_rows * widest, self._n_positions * self._shape.d_model)

    def _later_layers(self, site: Site) -> range:
        return range(site.layer if site.kind == "resid_pre" else site.layer + 1, self._shape.n_layers)

    def _predict(self, site: Site, batch: list[_Change]) -> Float[Tensor, "patch episode query out"]:
        changed: Changed = [change.positions for change in batch]
        entry = site if site.head_axis is None else Site("attn_out", site.layer)
        # The rest of a block treats each row on its own, so all the patches' rows go through it side by side.
        rows = as_rows([position for each in changed for position in each])
        fused = FusedBlock(self._network.blocks[site.layer], Taps(rows=rows))
        size = max(1, self._budget // self._elements_per_episode(site, changed))
        crossings = []
        for layer in self._later_layers(site):
            crossings.append(self._reach.crossing(layer, self._network.blocks[layer].attn, changed))
            changed = crossings[-1].changed

        outputs = []
        for start in range(0, self._n_episodes, size):
            episodes = slice(start, start + size)
            resid = torch.cat([change.values[episodes] for change in batch], 1)
            if site.kind != "resid_pre":
                resid = self._finish_block(fused, entry, resid, episodes)
            for crossing in crossings:
                resid = self._cross(crossing, resid, episodes)
            outputs.append(fused_read_out(self._network, resid))
        extended = torch.cat([self.prediction, torch.cat(outputs)], 1)
        return extended[:, places_in_extended(changed, self._queries)].transpose(0, 1)

    def _finish_block(self, fused: FusedBlock, site: Site, activation: Stream, episodes: slice) -> Stream:
        match site.kind:
            case "attn_out":
                return fused.from_attn_out(fused.taps.pick(self._entering(site.layer)[episodes]), activation)
            case "resid_mid":
                return fused.from_resid_mid(activation)
            case "mlp_out":
                return fused.from_mlp_out(fused.taps.pick(self._before_mlp_out(site.layer, episodes)), activation)
        return fused.from_resid_post(activation)

    def _cross(self, crossing: Crossing, resid: Stream, episodes: slice) -> Stream:
        if crossing.places is None:
            return self._cross_sharing(crossing, resid, episodes)
        base = self._entering(crossing.layer)[episodes]
        some_rows_are_the_bases = resid.shape[1] < crossing.places.numel()
        if some_rows_are_the_bases:
            resid = torch.cat([base, resid], 1).index_select(1, crossing.places.flatten())
        # The patches go along the axis of episodes.
        fused = FusedBlock(self._network.blocks[crossing.layer], crossing.taps)
        resid = fused.from_resid_pre(resid.reshape(-1, *base.shape[1:]))
        return resid.reshape(len(base), -1, base.shape[-1])

    def _cross_sharing(self, crossing: Crossing, resid: Stream, episodes: slice) -> Stream:
        layer, block = crossing.layer, self._network.blocks[crossing.layer]
        extended = torch.cat([self._entering(layer)[episodes], resid], 1)
        projections = torch.cat([self._base_projections(layer)[episodes], FusedBlock(block).projections(resid)], 1)
        fused = FusedBlock(block, crossing.taps, crossing.prepared._replace(projections=projections))
        if crossing.sources is not None:
            if layer not in self._one_source:
                self._one_source[layer] = OneSource(block.attn, self._base_projections(layer))
            attn_out = self._one_source[layer].attn_out(episodes, crossing.sources, extended, fused)
            if attn_out is not None:
                return fused.from_attn_out(fused.taps.pick(extended), attn_out)
        return fused.from_resid_pre(extended)

    def _base_projections(self, layer: int) -> Projections:
        if layer not in self._projections:
            self._projections[layer] = FusedBlock(self._network.blocks[layer]).projections(self._entering(layer))
        return self._projections[layer]

    def _base_values(self, layer: int) -> PerHead:
        return self._base_projections(layer)[:, :, 2]

    def _before_mlp_out(self, layer: int, episodes: slice) -> Stream:
        if self._shape.parallel:
            return self._entering(layer)[episodes] + self.activations[Site("attn_out", layer)][episodes]
        return self.activations[Site("resid_mid", layer)][episodes]

    def _entering(self, layer: int) -> Stream:
        return self.activations[Site("resid_post", layer - 1) if layer else EMBEDDING]
