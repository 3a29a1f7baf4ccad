"""One pass through our network under edits: fused if nobody watches it, and as the user's modules say otherwise."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mechstat.core.errors import Unavailable
from mechstat.core.hooks import has_own_hooks
from mechstat.core.outputs import Prediction
from mechstat.core.products import affine
from mechstat.subject.edits import Edits
from mechstat.subject.layout import ALL_ROWS, Rows, as_rows, picked
from mechstat.subject.sites import EMBEDDING, Site, Stream
from mechstat.transformer.edits import BlockEdits, editing
from mechstat.transformer.embeddings import Inputs, Prompt
from mechstat.transformer.network import Network, embedded
from mechstat.transformer.shortcuts.fused_attention import Prepared, Projections, joint_weights, taken_apart
from mechstat.transformer.shortcuts.fused_block import FusedBlock
from mechstat.transformer.shortcuts.kernels import normalise
from mechstat.transformer.shortcuts.taps import Taps
from mechstat.transformer.watched import is_replaced, is_watched

# Kept beside the networks and not in them, which could then be neither copied nor pickled.
_COMPILED = WeakKeyDictionary[Network, Callable[[FusedBlock, Stream], Stream]]()


def compile_blocks(network: Network, **options: Any) -> None:
    """From now on, this network's fused blocks run under `torch.compile`, with these options."""
    _COMPILED[network] = torch.compile(FusedBlock.from_resid_pre, **options)


class Pass:
    """The arguments are those of `Backend.run`."""

    def __init__(self, network: Network, n_positions: int, rows: Rows, edits: Edits, trim: bool) -> None:
        self.network, self.n_positions, self.edits = network, n_positions, edits
        self._through = _COMPILED.get(network, FusedBlock.from_resid_pre)
        self.rows = ALL_ROWS if rows == as_rows(range(n_positions)) else rows
        self.last = len(network.blocks) - 1
        self.trim = trim or all(site.layer < self.last for site in edits)

    def block(self, layer: int) -> FusedBlock:
        """For a block that nobody watches."""
        rows = self.rows if layer == self.last and self.trim else ALL_ROWS
        return FusedBlock(self.network.blocks[layer], Taps(_in_layer(self.edits, layer), rows, self.n_positions))

    def fused(self, inputs: Inputs) -> Prediction:
        """From the start, through a network that nobody watches."""
        resid = self.network.embed(inputs)
        if self.network.pos_embed is not None:
            # Under autocast the stream then stays in bf16, which saves a conversion around every product.
            resid = resid + self.network.W_pos[: self.n_positions].to(resid.dtype)
        embedding = self.edits[EMBEDDING](resid) if EMBEDDING in self.edits else resid
        # An edit that only reads the embedding leaves it a linear map of the features.
        projections = self._first_projections(inputs) if embedding is resid else None
        others = _in_layer({site: edit for site, edit in self.edits.items() if site != EMBEDDING}, 0)
        first = FusedBlock(self.network.blocks[0], replace(self.block(0).taps, edits=others), Prepared(projections))
        return self.after_block(0, self._through(first, embedding))

    def after_block(self, layer: int, resid: Stream) -> Prediction:
        """On from what a block put out as `block(layer)`, through a network that nobody watches."""
        for later in range(layer + 1, self.last + 1):
            resid = self._through(self.block(later), resid)
        return fused_read_out(self.network, resid if self.trim else resid[:, self.rows])

    def watched(self, inputs: Inputs) -> Prediction:
        """From the start, calling each hooked or replaced module as `model(inputs)` would."""
        network, firings = self.network, Counter[Site]()

        def counted(site: Site, activation: Tensor) -> Tensor:
            firings[site] += 1
            return self.edits[site](activation)

        edits = {site: partial(counted, site) for site in self.edits}
        if has_own_hooks(network) or is_replaced(network) or is_watched(network.ln_final, network.unembed):
            with editing({block: _in_layer(edits, layer) for layer, block in enumerate(network.blocks)}):
                prediction = network(inputs)[:, self.rows]
        else:
            prediction = Pass(network, self.n_positions, self.rows, edits, self.trim)._block_by_block(inputs)
        for site in sorted(edits):
            if firings[site] != 1:
                fault = "fired more than once" if firings[site] else "never fired"
                raise Unavailable(f"The hook {site} {fault} in this model, so it can't be read or patched.")
        return prediction

    def _block_by_block(self, inputs: Inputs) -> Prediction:
        resid = embedded(self.network, inputs)
        for layer, block in enumerate(self.network.blocks):
            fused = self.block(layer)
            if is_watched(block):
                with editing({block: fused.taps.edits}):
                    resid = fused.taps.pick(block(resid))
            else:
                resid = fused.from_resid_pre(resid)
        return self.after_block(self.last, resid)

    def _first_projections(self, inputs: Inputs) -> Projections | None:
        """With no norm in between, the first heads can act on the few input features and skip the wide stream."""
        network = self.network
        one_row = self.last == 0 and self.trim and len(picked(range(self.n_positions), self.rows)) == 1
        if not (isinstance(inputs, Prompt) and network.architecture.post_norm) or one_row:
            return None
        attn = network.blocks[0].attn
        W, offset = joint_weights(attn)
        if network.pos_embed is not None:
            offset = offset + network.W_pos[: self.n_positions] @ W
        joint = affine(inputs.features, network.embed.table() @ W)
        return taken_apart(attn, joint.add_(offset.to(joint.dtype)))


def fused_read_out(network: Network, resid: Stream) -> Prediction:
    return network.unembed(normalise(network.ln_final, resid))


def _in_layer(edits: Edits, layer: int) -> BlockEdits:
    return BlockEdits({site.kind: edit for site, edit in edits.items() if site.layer == layer})
