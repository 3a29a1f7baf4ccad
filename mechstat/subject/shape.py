"""A model's sizes and wiring, and the sites that follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass

from mechstat.core.errors import Unavailable, require
from mechstat.subject.sites import EMBEDDING, HEAD_INPUTS, KINDS, Site


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    #: How many outputs a run computes at each position.
    d_out: int
    causal: bool
    has_mlps: bool
    #: Whether a layer's MLP reads the stream beside its attention, and not after it.
    parallel: bool = False
    #: For each layer, how many sources a position sees, or None for all. Empty if that can only be told by trying.
    windows: tuple[int | None, ...] = ()
    #: The kinds of site that the model may have, but that we can't reach. A size that we can't tell is then 0.
    hidden: frozenset[str] = frozenset()
    #: What would bring them within reach.
    remedy: str = ""

    def site_kinds(self) -> list[str]:
        """The kinds of site that users may name. Only the graph edits a reader's own copy of the stream."""
        absent = {*HEAD_INPUTS, "mlp_in", *self.hidden}
        if not self.has_mlps:
            absent |= {"resid_mid", "mlp_out"}
        if self.parallel:
            absent.add("resid_mid")
        return [kind for kind in KINDS if kind not in absent]

    def sites(self, *kinds: str) -> list[Site]:
        """Every site of these kinds that the model has, in forward order."""
        self.require_reachable(*kinds)
        present = [kind for kind in self.site_kinds() if kind in kinds]
        return [Site(kind, layer) for layer in range(self.n_layers) for kind in present]

    def require_reachable(self, *kinds: str) -> None:
        missing = [repr(kind) for kind in KINDS if kind in kinds and kind in self.hidden]
        if missing:
            named = f"site{'s' * (len(missing) > 1)} {', '.join(missing)}"
            raise Unavailable(f"This analysis needs the {named}, which mechstat can't reach. {self.remedy}")

    def check_sites(self, sites: Iterable[Site]) -> None:
        """An edit at a site that isn't there would otherwise do nothing, and say nothing."""
        kinds = {*self.site_kinds(), *HEAD_INPUTS, *(["mlp_in"] if self.has_mlps else [])}
        sites = list(sites)
        if self.hidden:
            self.require_reachable(*(site.kind for site in sites))
        for site in sites:
            there = site.kind in kinds and 0 <= site.layer < self.n_layers
            require(there, f"This model has no site {site.kind!r} in layer {site.layer}.")

    def residual_sites(self) -> list[Site]:
        """The stream after the embedding and after each layer's write."""
        return [EMBEDDING, *self.sites(*{"resid_mid"} - self.hidden, "resid_post")]

    def activation_shape(self, site: Site, n_episodes: int, n_positions: int) -> list[int]:
        if site.kind == "pattern":
            return [n_episodes, self.n_heads, n_positions, n_positions]
        if site.kind in HEAD_INPUTS:
            return [n_episodes, n_positions, self.n_heads, self.d_model]
        if site.head_axis is not None:
            return [n_episodes, n_positions, self.n_heads, self.d_head]
        return [n_episodes, n_positions, self.d_model]

    def widest(self, n_positions: int) -> int:
        """The most numbers that any activation holds for one position."""
        return max(self.d_model, self.d_mlp, self.n_heads * n_positions, self.d_out)
