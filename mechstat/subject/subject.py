"""All that an analysis may ask of a model, whether it is ours or a wrapped TransformerLens one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task
from mechstat.subject.sites import KINDS, MLP_KINDS, Site, never_fired
from mechstat.transformer.embeddings import Layout

#: Takes an activation and returns its replacement. It must not edit in place.
Edit = Callable[[Tensor], Tensor]

# The most numbers in any one activation of a chunk. Small chunks stay in cache, and are faster for it.
_CHUNK_ELEMENTS = {"cpu": 2**21, "accelerator": 2**26}


class Subject(ABC):
    #: A TransformerLens config.
    cfg: Any
    #: The task that the model was trained on, if known.
    task: Task | None
    #: Where the model came from: its name, and for one that mechstat trained its recipe, seed and history.
    meta: dict[str, Any]

    @abstractmethod
    def check_fits(self, task: Task) -> None:
        """Refuse a task of another kind, dimension or length."""

    @abstractmethod
    def layout(self, episodes: Episodes) -> Layout: ...

    @abstractmethod
    def run(self, episodes: Episodes) -> Prediction:
        """Predictions in one differentiable pass, on the model's device."""

    @abstractmethod
    def read_out(self, resid: Float[Tensor, "episode query d_model"]) -> Prediction:
        """What the model would predict if this were its final stream. A final norm takes its own scale."""

    @abstractmethod
    def head_weights(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        """W_Q, W_K, W_V or W_O."""

    @abstractmethod
    def label_circuit(self) -> tuple[Float[Tensor, "out d_model"], Float[Tensor, "out d_model"]]:
        """For each output, the direction in which its label is embedded and that in which it is read."""

    @abstractmethod
    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        """The name of each token or input feature, and the direction in which it is embedded."""

    @abstractmethod
    def contributions(self, episodes: Episodes) -> dict[str, Prediction]:
        """The prediction as a sum over "embedding", each head ("L0H1"), each MLP ("L0 MLP") and "biases"."""

    def untrained(self) -> "Subject | None":
        """The same architecture with fresh weights, if we can build it."""
        return None

    @abstractmethod
    def hook_point(self, site: Site) -> nn.Module: ...

    @abstractmethod
    def has_hooks(self) -> bool:
        """Whether the user has hooks attached."""

    def predict(self, episodes: Episodes) -> Prediction:
        """`[episode, query, out]`: the logit of class 1, the logits, or the mean."""
        require(isinstance(episodes, Episodes), f"Expected mechstat.Episodes, not {type(episodes).__name__}.")
        require(len(episodes), "There are zero episodes. At least one is needed.")
        # Users' hooks may hold tensors made for this very batch, so a hooked model takes it whole.
        size = len(episodes) if self.has_hooks() else self.chunk_size(episodes)
        with torch.no_grad():
            chunks = [self.run(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        return torch.cat(chunks).to(episodes.targets.device)

    def chunk_size(self, episodes: Episodes) -> int:
        """How many such episodes to run at once."""
        cfg, n_positions = self.cfg, self.layout(episodes).n_positions
        widest = max(cfg.d_model, cfg.d_mlp or 0, cfg.n_heads * n_positions, cfg.d_vocab_out)
        budget = _CHUNK_ELEMENTS["cpu" if torch.device(cfg.device).type == "cpu" else "accelerator"]
        return max(1, budget // (n_positions * widest))

    def site_kinds(self) -> list[str]:
        return [kind for kind in KINDS if not (self.cfg.attn_only and kind in MLP_KINDS)]

    def residual_sites(self) -> list[Site]:
        """The stream after the embedding and after each layer's write, in forward order."""
        kinds = [kind for kind in ("resid_mid", "resid_post") if kind in self.site_kinds()]
        return [Site("resid_pre", 0), *(Site(k, layer) for layer in range(self.cfg.n_layers) for k in kinds)]

    def capture(self, episodes: Episodes, sites: Iterable[Site]) -> tuple[Prediction, dict[Site, Tensor]]:
        """The predictions, and a private copy of the activation at each site."""
        captured: dict[Site, Tensor] = {}

        def recorder(site: Site) -> Edit:
            def record(activation: Tensor) -> Tensor:
                captured[site] = activation.detach().clone()
                return activation

            return record

        return self.intervene(episodes, {site: recorder(site) for site in sites}), captured

    def intervene(self, episodes: Episodes, edits: Mapping[Site, Edit]) -> Prediction:
        """The predictions with some activations replaced."""
        with self.editing(edits):
            return self.run(episodes)

    @contextmanager
    def editing(self, edits: Mapping[Site, Edit]) -> Iterator[None]:
        """Apply edits, after any hooks of the user's, and insist that each one fires."""
        silent = set(edits)

        def hook_for(site: Site) -> Callable[..., Tensor]:
            def hook(module: nn.Module, inputs: object, activation: Tensor) -> Tensor:
                silent.discard(site)
                return edits[site](activation)

            return hook

        # Torch's own handles remove exactly these hooks; TransformerLens's reset would take the user's too.
        with ExitStack() as stack:
            for site in edits:
                stack.enter_context(self.hook_point(site).register_forward_hook(hook_for(site)))
            yield
        if silent:
            raise never_fired(min(silent, key=lambda site: site.order))
