"""The name of a submodule or a hook doesn't prove what it does. These trials on a probe find out."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mechstat.adapters.hooked.calling import Inputs, Reading
from mechstat.adapters.hooked.runner import Runner
from mechstat.adapters.hooked.writes import is_added
from mechstat.core.errors import Unavailable, require
from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Edits, capture
from mechstat.subject.layout import Rows
from mechstat.subject.sites import EMBEDDING, Site, Stream, projected


class Trials:
    """Args:
    rows: The positions at which the probe's predictions are read.
    untried_writes: Those of 'attn_out' and 'mlp_out' that the model has, unless they are known to be true.
    """

    def __init__(
        self, runner: Runner, reading: Reading, probe: Inputs, rows: Rows, untried_writes: Collection[str] = ()
    ) -> None:
        self.runner, self.reading, self.probe, self.rows = runner, reading, probe, rows
        self._live: set[Site] = set()
        self._untried_writes, self._has_mlp_out = set(untried_writes), "mlp_out" in untried_writes
        with torch.no_grad():
            #: The module's own, on the probe.
            self.prediction = self.predict({})
            require(self.prediction.isfinite().all(), "The model's output holds NaN or infinite values.")
            require(
                agree(self.predict({}), self.prediction),
                "The module gives two outputs for one input, even in evaluation mode. Turn off its randomness.",
            )
            require(
                agree(self.predict({EMBEDDING: _disturb_first_episode})[1:], self.prediction[1:]),
                "One episode's prediction depends on the others in its batch. If the module takes [position, episode], "
                "as with batch_first=False, give it inputs= that are transposed.",
            )

    def predict(self, edits: Edits) -> Prediction:
        with self.runner.as_built():
            return self.reading(self.runner.output(self.probe, edits), self.probe.shape, self.rows)

    @torch.no_grad()
    def read(self, site: Site, edits: Edits) -> Tensor:
        with self.runner.as_built():
            return self.runner.stream(self.probe, site, edits)

    @torch.no_grad()
    def carries_all(self, site: Site) -> bool:
        """Episodes that are given the same stream must end alike, or something went round the site."""
        before, after = self.prediction, self.predict({site: _copy_first_episode})
        gap, remaining = (before - before[:1]).norm(), (after - before[:1]).norm()
        return bool(remaining <= 1e-3 * gap + 1e-5 * before.norm())

    @torch.no_grad()
    def require_live(self, site: Site) -> None:
        """Refuse a site at which an edit would be lost, wholly or in part."""
        site = projected(site)
        if site in self._live:
            return
        if not (self.carries_all(site) if site.kind.startswith("resid") else self._spreads_poison(site)):
            raise Unavailable(
                f"This model ignores edits to {site}, wholly or in part, so a patch there would report a false "
                "result. The activation can still be read. Choose another site or, in a module of your own, name "
                "another submodule in sites=."
            )
        self._live.add(site)

    def require_added(self, kind: str) -> None:
        """Refuse 'attn_out' or 'mlp_out' where it is not what a layer adds to the stream."""
        if kind not in self._untried_writes:
            return
        ends = [Site("resid_post", layer) for layer in range(self.runner.n_layers)]
        with torch.no_grad():
            streams = list(capture(self.predict, ends, copy=True).activations.values())
        if not is_added(partial(self.read, self.runner.last), kind, streams, 0, self._has_mlp_out):
            raise Unavailable(
                f"This model's hook_{kind} is not what a layer adds to the stream: it holds the stream too, or more "
                "is done to it first. Wrap the Hugging Face model itself, freshly loaded, or choose another site."
            )
        self._untried_writes.remove(kind)

    def _spreads_poison(self, site: Site) -> bool:
        """NaN passes through zero weights, so a part that really has no effect still counts as live."""
        poison = {site: partial(torch.full_like, fill_value=math.nan)}
        if self.predict(poison).isnan().any():
            return True
        # HookedTransformer turns a NaN pattern into zeros, which no real pattern is.
        with suppress(Unavailable):
            return site.kind in ("q", "k") and not self.read(Site("pattern", site.layer), poison).any()
        return False

    @torch.no_grad()
    def is_causal(self) -> bool:
        """Whether a change to the later half of the embedding leaves the earlier half of the last stream alone."""
        half, last = self.probe.shape[1] // 2, self.runner.last

        def disturb(embedding: Tensor) -> Tensor:
            return torch.cat([embedding[:, :half], _disturbed(embedding[:, half:])], 1)

        before, after = (self.read(last, edits)[:, :half] for edits in ({}, {EMBEDDING: disturb}))
        return not half or agree(after, before, tolerance=1e-6)


def agree(ours: Tensor, theirs: Tensor, tolerance: float = 1e-4) -> bool:
    """To within rounding, by the size of the largest value."""
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


def same_stream(ours: Stream, theirs: Stream) -> bool:
    return stream_error(ours, theirs) <= 1e-4


def stream_error(ours: Stream, theirs: Stream) -> float:
    """At the worst position, as a share of the stream's size there."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(1e-30)).max())


def _disturbed(stream: Tensor) -> Tensor:
    return stream + torch.linspace(-1, 1, stream.shape[-1]).to(stream) * (1 + stream.abs().max())


def _disturb_first_episode(stream: Tensor) -> Tensor:
    return torch.cat([_disturbed(stream[:1]), stream[1:]])


def _copy_first_episode(activation: Tensor) -> Tensor:
    return activation[:1].expand_as(activation).clone()
