"""What takes an activation's place: zero, its mean, its value in another episode, or the user's function of it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from mechstat.analysis.engine.records import name_of
from mechstat.analysis.engine.sample import Chunk, independent
from mechstat.analysis.engine.study import Study
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, choose, require, whole_number
from mechstat.core.task import Counterfactual
from mechstat.subject.components import Component
from mechstat.subject.edits import Edits, constants
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site

Method = Literal["zero", "mean", "resample"] | Callable[..., Tensor]

EPISODES_FOR_MEANS = 512
_CONTEXT = ("component", "episodes")


class Replacement(ABC):
    """Gives, for each chunk of a study, an edit at each of some sites."""

    def __init__(self, study: Study, sites: Collection[Site]) -> None:
        self.study, self.sites, self.sample = study, sites, study.sample

    @abstractmethod
    def edits(self, chunk: Chunk) -> Edits: ...

    def __iter__(self) -> Iterator[tuple[Chunk, Reruns, Edits]]:
        """Each chunk, its unedited run, and the edits."""
        for chunk in self.sample:
            yield chunk, self._base(chunk), self.edits(chunk)

    def _base(self, chunk: Chunk) -> Reruns:
        return self.study.reruns(chunk.episodes)


class Fixed(Replacement):
    """The same for every episode."""

    def __init__(self, study: Study, values: Mapping[Site, Tensor]) -> None:
        super().__init__(study, values)
        self._edits = constants(values)

    def edits(self, chunk: Chunk) -> Edits:
        return self._edits


def zeros(study: Study, sites: Collection[Site]) -> dict[Site, Tensor]:
    shape, like = study.model.shape, study.model.backend.parameter
    return {site: like.new_zeros(shape.activation_shape(site, 1, study.layout.n_positions)) for site in sites}


def means(study: Study, sites: Collection[Site], n: int) -> dict[Site, Tensor]:
    """At each position, over `n` other episodes."""
    values = zeros(study, sites)
    for chunk in study.sample.for_fitting(n, "ablation means"):
        for site, activation in study.capture(chunk.episodes, sites).activations.items():
            values[site] += activation.sum(0) / n
    return values


class Donated(Replacement):
    """From each episode's partner."""

    def __init__(self, study: Study, sites: Collection[Site], partners: Counterfactual | Episodes) -> None:
        super().__init__(study, sites)
        self.sample = study.sample.paired(partners)

    def edits(self, chunk: Chunk) -> Edits:
        return constants(self.study.capture(chunk.partners, self.sites).activations)


class Computed(Replacement):
    """By a function of the activation. It is also given `component` and `episodes` if it names them."""

    def __init__(self, study: Study, sites: Collection[Site], function: Callable[..., Tensor]) -> None:
        super().__init__(study, sites)
        self._function, self._name, self._wanted = function, name_of(function), _context_wanted(function)
        self._check_episodes_are_apart()

    def edits(self, chunk: Chunk) -> Edits:
        return {site: partial(self._apply, site, chunk.episodes) for site in self.sites}

    def _base(self, chunk: Chunk) -> Reruns:
        # The function may look at any position.
        return self.study.reruns(chunk.episodes, self.sites, trim=False)

    def _apply(self, site: Site, episodes: Episodes, activation: Tensor) -> Tensor:
        component = Component("head" if site.kind == "z" else site.kind, site.layer)
        # Copies, in case the function edits its arguments.
        context = {"component": component, "episodes": episodes.copy()}
        returned, name = self._function(activation.clone(), **{key: context[key] for key in self._wanted}), self._name
        require(isinstance(returned, Tensor), f"{name} must return the new activation, not {type(returned).__name__}.")
        # Broadcasting from fewer axes would line positions up with heads, or heads with features.
        fits = returned.ndim in (0, activation.ndim) and all(
            size in (1, full) for size, full in zip(returned.shape, activation.shape, strict=False)
        )
        if not fits:
            raise MechstatError(
                f"{name} returned shape {list(returned.shape)} for {site}, whose shape is {list(activation.shape)}. "
                "Keep every axis. One of size 1 is repeated."
            )
        return returned.to(activation).expand_as(activation)

    def _check_episodes_are_apart(self) -> None:
        """A mean over the batch, say, would be over a chunk, which on long episodes is the episode itself."""
        study = self.study
        two = study.sample.for_fitting(2, "check").first_block()
        for site, activation in study.capture(two, self.sites, trim=False).activations.items():
            together, again = self._apply(site, two, activation), self._apply(site, two, activation)
            if not _close(together, again):
                study.note(
                    f"{self._name} is random. It was given {study.sample.chunk_size} episodes at a time, at most."
                )
                return
            require(
                _close(together[:1], self._apply(site, two[:1], activation[:1])),
                f"{self._name} mixes the episodes of a batch, so its result would depend on the size of a chunk. "
                'Use "mean" or "resample", or compute what it needs beforehand.',
            )


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-4, atol=1e-4 * float(a.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)


def _context_wanted(function: Callable[..., Tensor]) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # torch's own functions have none
        return []
    wanted = [name for name in _CONTEXT if name in list(signature.parameters)[1:]]
    try:
        signature.bind("activation", **dict.fromkeys(wanted))
    except TypeError as error:
        raise MechstatError(
            f"{name_of(function)} must take an activation, and may take `component` and `episodes`: {error}."
        ) from None
    return wanted


def ablation(study: Study, sites: Collection[Site], method: Method, n_mean: int) -> tuple[Replacement, dict[str, Any]]:
    """The replacement that `method` names, and what a result should record of it."""
    n_mean = whole_number("n_mean", n_mean, 1)
    if callable(method):
        return Computed(study, sites, method), {"method": name_of(method)}
    name = choose("method", method, ("zero", "mean", "resample"))
    if name == "zero":
        return Fixed(study, zeros(study, sites)), {"method": name}
    study.note_fresh_draws("The replacements")
    if name == "mean":
        return Fixed(study, means(study, sites, n_mean)), {"method": name, "n_mean": n_mean}
    return Donated(study, sites, independent(study.task)), {"method": name}
