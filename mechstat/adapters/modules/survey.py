"""One watched pass through a module, which tells its sizes and whether its sites are what they are said to be."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mechstat.adapters.hooked.calling import Inputs, call
from mechstat.adapters.hooked.writes import WRITES, is_added
from mechstat.adapters.modules.runner import SubmoduleRunner, closing_kind, visiting
from mechstat.adapters.modules.site_map import Point, Points
from mechstat.core.errors import MechstatError, require
from mechstat.subject.edits import Edits
from mechstat.subject.sites import KINDS, Site

_HEAD_VECTORS = ("q", "k", "v", "z")


class _Firing(NamedTuple):
    layer: int
    module: nn.Module
    activation: Tensor


class Survey:
    @torch.no_grad()
    def __init__(self, module: nn.Module, points: Points, probe: Inputs, n_episodes: int) -> None:
        parameter = next(module.parameters())
        require(
            parameter.dtype.itemsize >= 4,
            f"Rounding in {parameter.dtype} would pass for an effect. Call model.float() first.",
        )
        by_kind = {"resid_pre": _first_input(points)} | points.by_kind
        self._closing, self._n_episodes = closing_kind(by_kind), n_episodes
        self._firings: dict[str, list[_Firing]] = defaultdict(list)
        with visiting(by_kind, self._record):
            #: The module's own.
            self.output = call(module, probe)
        #: The submodule that ends each layer. A looped model has the same one several times.
        self.layers = [firing.module for firing in self._firings[self._closing]]
        require(self.layers, f"The submodules at {self._closing!r} are never called. Name others in sites=.")
        self._read_stream()
        self._read_heads(points.n_heads)
        for kind in list(by_kind):
            if fault := self._fault(kind):
                require(not points.given and not kind.startswith("resid"), f"The site {kind!r} {fault}")
                del by_kind[kind]
        if points.given and "resid_pre" not in points.by_kind and "resid_post" in by_kind:
            require(
                not torch.equal(*(self._firings[kind][0].activation for kind in ("resid_pre", "resid_post"))),
                "The first submodule at 'resid_post' leaves its input as it is. Name 'resid_pre' in sites= too: "
                "the submodule that puts out the embedding.",
            )
        self.runner = SubmoduleRunner(module, by_kind, len(self.layers), self.n_heads, self._positions_first)

    def false_writes(self, probe: Inputs) -> list[str]:
        """Those of the sites 'attn_out' and 'mlp_out' that are not what a layer adds to the stream."""
        points = self.runner.points
        if "resid_post" not in points:
            return []  # the stream is then their sum, which is checked as a whole
        streams = [firing.activation for firing in self._firings["resid_post"]]

        def run(edits: Edits) -> None:
            ended: list[nn.Module] = []

            def visit(kind: str, module: nn.Module, activation: Tensor) -> Tensor:
                edit = edits.get(Site(kind, len(ended)))
                if kind == "resid_post":
                    ended.append(module)
                return activation if edit is None else edit(activation)

            with visiting(points, visit):
                call(self.runner.module, probe)

        episode_axis, has_mlp_out = int(self._positions_first), "mlp_out" in points
        present = [kind for kind in WRITES if kind in points]
        return [kind for kind in present if not is_added(run, kind, streams, episode_axis, has_mlp_out)]

    def _record(self, kind: str, module: nn.Module, activation: Tensor) -> Tensor:
        self._firings[kind].append(_Firing(len(self._firings[self._closing]), module, activation.clone()))
        return activation

    def _read_stream(self) -> None:
        shape = self._firings[self._closing][0].activation.shape
        require(
            len(shape) == 3 and self._n_episodes in shape[:2],
            f"On {self._n_episodes} episodes the site {self._closing!r} has shape {list(shape)}. A stream must be "
            "[episode, position, d_model] or [position, episode, d_model].",
        )
        self._positions_first, self._stream_shape = shape[0] != self._n_episodes, shape
        self.n_positions, self.d_model = shape[0 if self._positions_first else 1], shape[2]

    def _read_heads(self, n_heads: int | None) -> None:
        """Each size is 0 if unknown."""
        if n_heads is None and self._firings["pattern"]:
            pattern = self._firings["pattern"][0].activation
            n_heads = pattern.shape[1] if pattern.ndim == 4 else 1
        widths = [self._firings[kind][0].activation.shape[-1] for kind in _HEAD_VECTORS if self._firings[kind]]
        if widths and not n_heads:
            raise MechstatError("The sites q, k, v and z are split into heads. Say how many with n_heads=.")
        self.n_heads = n_heads or 0
        self.d_head = widths[-1] // self.n_heads if widths else 0

    def _fault(self, kind: str) -> str | None:
        # Later layers take their `resid_pre` from the layer before.
        firings = self._firings[kind][:1] if kind == "resid_pre" else self._firings[kind]
        expected = [0] if kind == "resid_pre" else list(range(len(self.layers)))
        if [firing.layer for firing in firings] != expected:
            return f"must be reached once in each of {len(self.layers)} layers, and before {self._closing!r} there."
        shapes = self._shapes(kind)
        wrong = [list(firing.activation.shape) for firing in firings if list(firing.activation.shape) not in shapes]
        return f"has shape {wrong[0]}, where mechstat needs {shapes[0]}." if wrong else None

    def _shapes(self, kind: str) -> list[list[int]]:
        if kind == "pattern":
            square = [self.n_positions, self.n_positions]
            return [[self._n_episodes, self.n_heads, *square], *[[self._n_episodes, *square]] * (self.n_heads == 1)]
        return [[*self._stream_shape[:2], self.n_heads * self.d_head if KINDS[kind].head_axis else self.d_model]]


def with_true_writes(module: nn.Module, points: Points, probe: Inputs) -> Survey:
    """A false write of the user's is refused. One of ours gives way to the next guess, or is dropped."""
    survey = Survey(module, points, probe, probe.shape[0])
    false = survey.false_writes(probe)
    require(
        not (false and points.given),
        f"What sites= names as {' and '.join(map(repr, false))} is not what a layer adds to the stream: it holds the "
        "stream too, or more is done to it first. Name the submodule whose output is added as it is, such as the last "
        "linear layer of the attention or the MLP, or a norm that follows it.",
    )
    lost = [kind for kind in WRITES if kind in points.by_kind and (kind in false or kind not in survey.runner.points)]
    if not lost:
        return survey
    by_kind = {kind: point for kind, point in points.by_kind.items() if kind not in lost}
    by_kind |= {kind: points.fallbacks[kind][0] for kind in lost if points.fallbacks.get(kind)}
    fallbacks = {kind: guesses[kind in lost :] for kind, guesses in points.fallbacks.items()}
    return with_true_writes(module, replace(points, by_kind=by_kind, fallbacks=fallbacks), probe)


def _first_input(points: Points) -> Point:
    """Unless the user says otherwise, the embedding is what the first layer is called with."""
    layers = points.by_kind.get("resid_post") or points.by_kind["attn_out"]
    return Point(layers.modules, at_input=True)
