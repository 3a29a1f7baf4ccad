"""Chaudhry and Gadkari's model and loop from stock torch parts, fed episode by episode as they fed theirs."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

DIM, N_CONTEXT, D_MODEL, BATCH_SIZE, STEPS = 16, 32, 128, 64, 15_620


class MeanShiftEpisodes(Dataset):
    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mu, shift = nn.functional.normalize(torch.randn(DIM), dim=0), 3 * torch.randn(DIM)
        y = torch.randint(2, (N_CONTEXT + 1, 1)).float()
        x = shift + (2 * y - 1) * mu + torch.randn(N_CONTEXT + 1, DIM)
        return x[:-1], y[:-1], x[-1:], y[-1]


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.x, self.y, self.query = nn.Linear(DIM, D_MODEL), nn.Linear(1, D_MODEL), nn.Linear(DIM, D_MODEL)
        self.positions = nn.Parameter(0.02 * torch.randn(N_CONTEXT + 1, D_MODEL))
        layer = nn.TransformerEncoderLayer(D_MODEL, 4, 512, dropout=0.0, activation="gelu", batch_first=True)
        self.blocks, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(D_MODEL, 1)

    def forward(
        self,
        x: Float[Tensor, "episode point dim"],
        y: Float[Tensor, "episode point 1"],
        query: Float[Tensor, "episode 1 dim"],
    ) -> Float[Tensor, "episode 1"]:
        tokens = torch.cat([self.x(x) + self.y(y), self.query(query)], 1)
        return self.head(self.blocks(tokens + self.positions)[:, -1])


def stock_step(bf16: bool = False) -> Callable[[], None]:
    model, batches = Encoder(), iter(DataLoader(MeanShiftEpisodes(), BATCH_SIZE))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-4, total_steps=STEPS)

    def step() -> None:
        *inputs, targets = next(batches)
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = model(*inputs)
        nn.functional.binary_cross_entropy_with_logits(logits.float(), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()

    return step
