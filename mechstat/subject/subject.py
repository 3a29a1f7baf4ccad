"""All that an analysis may ask of a model, whether it is ours or someone else's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.core.cores import Workers
from mechstat.core.devices import kind_of
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.memory import require_memory
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, check_declared
from mechstat.subject.backend import Backend, Encoding
from mechstat.subject.edits import Capture, Edits, capture
from mechstat.subject.layout import ALL_ROWS, Layout, Rows, as_rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import Site

# The most numbers in any one activation of a chunk. Small chunks stay in cache, and are faster for it.
_CHUNK_ELEMENTS = {"cpu": 2**21, "accelerator": 2**26}


class Subject:
    """An encoding and a backend, joined.

    `queries` picks among the task's queries. With `trim`, a run may skip the positions of its last layer that
    those queries don't read, and edits and captures then find zeros there.
    """

    encoding: Encoding
    #: The task that the model was trained on, if known.
    task: Task | None
    #: Where the model came from: its name, and for one that mechstat trained its recipe, seed and history.
    meta: dict[str, Any]

    @property
    def backend(self) -> Backend:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.backend.shape

    @property
    def device(self) -> torch.device:
        return self.backend.parameter.device

    def untrained(self) -> "Subject | None":
        """The same architecture with fresh weights, if we can build it."""
        return None

    def has_hooks(self) -> bool:
        return self.backend.has_hooks()

    def workers(self) -> Workers:
        """For running several chunks at once. The user's own code may keep state, and so gets one."""
        return Workers()

    def check_fits(self, task: Task) -> None:
        check_declared(task)
        self.backend.refresh()
        dtype = self.backend.parameter.dtype
        require(dtype.itemsize >= 4, f"Rounding in {dtype} would pass for an effect. Call model.float() first.")
        self.encoding.check_fits(task)

    def layout(self, episodes: Episodes) -> Layout:
        return self.encoding.layout(episodes)

    def to_tokens(self, episodes: Episodes) -> Any:
        """The episodes as the model's own inputs."""
        parameter = self.backend.parameter
        return self.encoding.encode(episodes, parameter.device, parameter.dtype)

    def predict(self, episodes: Episodes) -> Prediction:
        """`[episode, query, out]`: the logit of class 1, the logits, or the mean."""
        return self.in_chunks(self.run, episodes)

    def run(
        self, episodes: Episodes, edits: Edits | None = None, *, queries: Rows = ALL_ROWS, trim: bool = False
    ) -> Prediction:
        """Predictions in one differentiable pass, on the model's device."""
        return self.backend.run(self.to_tokens(episodes), self._rows(episodes, queries), edits or {}, trim)

    def capture(
        self, episodes: Episodes, sites: Iterable[Site], *, queries: Rows = ALL_ROWS, trim: bool = False
    ) -> Capture:
        """The predictions, and the activation at each site."""
        run = partial(self.run, episodes, queries=queries, trim=trim)
        return capture(run, sites, copy=self.backend.may_overwrite_activations())

    @torch.no_grad()
    def reruns(
        self, episodes: Episodes, sites: Iterable[Site] = (), *, queries: Rows = ALL_ROWS, trim: bool = False
    ) -> Reruns:
        """Capture one run, as the base of many edited ones."""
        return self.backend.reruns(self.to_tokens(episodes), self._rows(episodes, queries), sites, trim)

    def read_out(self, resid: Float[Tensor, "episode position d_model"]) -> Prediction:
        return self.backend.read_out(resid)

    def chunk_size(self, episodes: Episodes) -> int:
        """How many such episodes to run at once."""
        n_positions = self.layout(episodes).n_positions
        largest = n_positions * self.shape.widest(n_positions)
        needed = 2 * largest * self.backend.parameter.element_size()
        require_memory(needed, f"One episode of {n_positions:,} positions", "Use shorter episodes.", self.device)
        return max(1, _CHUNK_ELEMENTS[kind_of(self.device)] // largest)

    @torch.no_grad()
    def in_chunks(self, function: Callable[..., Tensor], *batches: Episodes) -> Tensor:
        """Call a function on each chunk of one batch, or of several side by side, and join what it returns."""
        for episodes in batches:
            require(isinstance(episodes, Episodes), f"Expected mechstat.Episodes, not {type(episodes).__name__}.")
            require(len(episodes), "There are zero episodes. At least one is needed.")
            require(len(episodes) == len(batches[0]), f"{len(episodes)} episodes can't pair with {len(batches[0])}.")
        n = len(batches[0])
        self.backend.refresh()
        # Users' hooks may hold tensors made for this very batch, so a hooked model takes it whole.
        size = n if self.has_hooks() else self.chunk_size(batches[0])
        parts = [function(*(episodes[start : start + size] for episodes in batches)) for start in range(0, n, size)]
        return torch.cat(parts).to(batches[0].targets.device)

    def _rows(self, episodes: Episodes, queries: Rows) -> Rows:
        return as_rows(self.layout(episodes).query_positions(queries))


def check_subject(model: object) -> None:
    require(
        isinstance(model, Subject), f"Expected a model from mechstat.load or mechstat.wrap, not {type(model).__name__}."
    )
