"""Running a stock TransformerLens model under edits, and finding by experiment which edits take effect."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from mechstat.adapters.transformer_lens.temporary import attached, evaluating, without_hooks
from mechstat.core.errors import Unavailable
from mechstat.subject.sites import Site
from mechstat.subject.subject import Edit
from mechstat.transformer.layers import Stream

TokenIds = Int[Tensor, "episode position"]


class _Finished(Exception):
    """Ends a forward pass before the unembedding."""


class Guest:
    """A HookedTransformer or a TransformerBridge. Between passes it carries nothing of ours."""

    def __init__(self, model: Any, specimens: Int[Tensor, "2 position"]) -> None:
        self.model = model
        #: Two short inputs that differ, to experiment on.
        self.specimens = specimens
        self.last_site = Site("resid_post", model.cfg.n_layers - 1)
        self._live: set[Site] = set()

    @property
    def device(self) -> torch.device:
        return self.model.W_E.device

    def logits(self, tokens: TokenIds, edits: Mapping[Site, Edit]) -> Float[Tensor, "episode position vocab"]:
        """The model's own output."""
        return self._forward(tokens, self._whole(edits))

    def final_stream(self, tokens: TokenIds, edits: Mapping[Site, Edit]) -> Stream:
        """The stream that leaves the last block. Nothing after it is computed."""
        return self._to_last_site(tokens, self._whole(edits))

    def require_live(self, site: Site) -> None:
        """Refuse a site at which an edit would be lost, wholly or in part."""
        if site in self._live:
            return
        with torch.no_grad(), without_hooks(self.model):
            if site.kind.startswith("resid"):
                live = self._erases_the_input(self._whole({site: _copy_first_episode}))
            else:
                live = self._spreads_poison(site)
        if not live:
            raise Unavailable(
                f"This model ignores edits to {site}, wholly or in part, so a patch there would report a false "
                "result. The activation can still be read. Choose another site."
            )
        self._live.add(site)

    @torch.no_grad()
    def scores_are_plain(self, layer: int) -> bool:
        """Whether attention is the softmax of q k / sqrt(d_head), plus at most a bias that depends on position."""
        seen: list[Tensor] = []
        readers = [(Site(kind, layer), _appending_to(seen)) for kind in ("q", "k", "pattern")]
        with without_hooks(self.model):
            # One pass each, since models differ in the order in which they compute these.
            for reader in readers:
                self._to_last_site(self.specimens, [reader])
        q, k, pattern = seen
        scores = einsum(q, k, "e dest head d, e source head d -> e head dest source") / math.sqrt(q.shape[-1])
        # The bias cancels between the two specimens, and the softmax's normaliser along each row.
        unexplained = (pattern.log() - scores).diff(dim=0)[0].where((pattern > 1e-20).all(0), math.nan)
        error = (unexplained - unexplained.nanmean(-1, keepdim=True)).nan_to_num().abs().max()
        return bool(error <= 1e-5 + 1e-4 * scores.abs().max())

    def _erases_the_input(self, edits: list[tuple[Site, Edit]]) -> bool:
        """Two inputs that are given the same stream must end alike, or something went round the hook."""
        before, after = (self._to_last_site(self.specimens, chosen) for chosen in ([], edits))
        gap, remaining = ((stream[0] - stream[1]).norm() for stream in (before, after))
        return bool(remaining <= 1e-3 * gap + 1e-6 * before.norm())

    def _spreads_poison(self, site: Site) -> bool:
        """NaN passes through zero weights, so a part that really has no effect still counts as live."""
        poison: list[tuple[Site, Edit]] = [(site, partial(torch.full_like, fill_value=math.nan))]
        if self._to_last_site(self.specimens, poison).isnan().any():
            return True
        if site.kind not in ("q", "k"):
            return False
        # HookedTransformer turns a NaN pattern into zeros, which no real pattern is.
        patterns: list[Tensor] = []
        self._to_last_site(self.specimens, [*poison, (Site("pattern", site.layer), _appending_to(patterns))])
        return not patterns[0].any()

    @cached_property
    def _skip_avoids_resid_mid(self) -> bool:
        """A bridge's `hook_resid_mid` is the input of the MLP's norm, which the skip connection goes round."""
        with torch.no_grad(), without_hooks(self.model):
            return not self._erases_the_input([(Site("resid_mid", 0), _copy_first_episode)])

    def _whole(self, edits: Mapping[Site, Edit]) -> list[tuple[Site, Edit]]:
        """The edits, with each change of `resid_mid` also sent down the skip connection where it must be."""
        steps: list[tuple[Site, Edit]] = []
        for site, edit in edits.items():
            if site.kind == "resid_mid" and self._skip_avoids_resid_mid:
                skip = _Skip(edit)
                steps += [(site, skip.leave), (Site("resid_post", site.layer), skip)]
            else:
                steps.append((site, edit))
        return steps

    def _to_last_site(self, tokens: TokenIds, steps: list[tuple[Site, Edit]]) -> Stream:
        streams: list[Tensor] = []

        def finish(stream: Tensor) -> Tensor:
            streams.append(stream)
            raise _Finished

        self._forward(tokens, [*steps, (self.last_site, finish)])
        return streams[0]

    def _forward(self, tokens: TokenIds, steps: list[tuple[Site, Edit]]) -> Any:
        points: dict[str, HookPoint] = self.model.hook_dict
        silent, output = {site for site, _ in steps}, None

        def checked(site: Site, edit: Edit, activation: Tensor) -> Tensor:
            silent.discard(site)
            self._check_shape(site, activation, *tokens.shape)
            return edit(activation)

        with ExitStack() as stack, evaluating(self.model), suppress(_Finished):
            for site, edit in steps:
                if str(site) not in points:
                    raise Unavailable(f"This model has no hook {site}.")
                hook = partial(checked, site, edit)
                stack.enter_context(attached(points[str(site)], hook, first=isinstance(edit, _Skip)))
            output = self.model(tokens.to(self.device))
        if silent:
            site = min(silent, key=lambda site: site.order)
            raise Unavailable(f"The hook {site} never fires in this model, so it can't be read or patched.")
        return output

    def _check_shape(self, site: Site, activation: Tensor, n_episodes: int, n_positions: int) -> None:
        cfg = self.model.cfg
        if site.kind == "pattern":
            expected = [n_episodes, cfg.n_heads, n_positions, n_positions]
        elif site.head_axis is None:
            expected = [n_episodes, n_positions, cfg.d_model]
        else:
            expected = [n_episodes, n_positions, cfg.n_heads, cfg.d_head]
        if list(activation.shape) != expected:
            shared = " Its heads may share keys and values." if site.kind in ("k", "v") else ""
            raise Unavailable(
                f"This model's {site} has shape {list(activation.shape)}, where mechstat needs {expected}.{shared}"
            )


class _Skip:
    """Carries an edit's change from the middle of a block to its end."""

    def __init__(self, edit: Edit) -> None:
        self.edit = edit
        self.change: Tensor | None = None

    def leave(self, resid_mid: Tensor) -> Tensor:
        edited = self.edit(resid_mid)
        self.change = None if edited is resid_mid else edited - resid_mid
        return edited

    def __call__(self, resid_post: Tensor) -> Tensor:
        return resid_post if self.change is None else resid_post + self.change


def _copy_first_episode(activation: Tensor) -> Tensor:
    return activation[:1].expand_as(activation).clone()


def _appending_to(seen: list[Tensor]) -> Edit:
    def record(activation: Tensor) -> Tensor:
        seen.append(activation)
        return activation

    return record
