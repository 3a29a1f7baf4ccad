"""The weights that turn encoded inputs into the residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechstat.core.errors import require
from mechstat.subject.sites import Stream
from mechstat.transformer.watched import stock

Table = Float[Tensor, "feature d_model"]


@dataclass(frozen=True)
class Prompt:
    """Continuous inputs in the place of tokens.

    TransformerLens's tools take an input's last axis for its length, so `shape` leaves out the features.
    """

    features: Float[Tensor, "episode position feature"]

    @property
    def shape(self) -> torch.Size:
        return self.features.shape[:2]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, episodes: slice) -> "Prompt":
        require(isinstance(episodes, slice), "A prompt can only be sliced along its episodes.")
        return Prompt(self.features[episodes])

    def to(self, device: torch.device | str) -> "Prompt":
        return Prompt(self.features.to(device))


Inputs = Prompt | Int[Tensor, "episode position"]


@stock
class TokenEmbed(nn.Module):
    def __init__(self, vocab: int, d_model: int) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.empty(vocab, d_model))

    def forward(self, tokens: Int[Tensor, "episode position"]) -> Stream:
        return F.embedding(tokens, self.W_E)

    def table(self) -> Table:
        """The direction in which each token is embedded."""
        return self.W_E


@stock
class LinearEmbed(nn.Module):
    """Each position holds a few features, and every parameter is the rows that some of them multiply."""

    def __init__(self, n_rows: Mapping[str, int], d_model: int) -> None:
        super().__init__()
        self.n_rows = n_rows
        for name, rows in n_rows.items():
            shape = (d_model,) if name.startswith("b_") else (rows, d_model)
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def forward(self, prompt: Prompt) -> Stream:
        return prompt.features @ self.table()

    def table(self) -> Table:
        """The direction in which each feature is embedded."""
        return torch.vstack([getattr(self, name) for name in self.n_rows])
