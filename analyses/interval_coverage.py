"""How often do the 95% intervals cover the true value, at each analysis's default n?

A bundled model is run once on a large population of episodes, whose own values are the truth. Samples from it,
drawn with replacement, then go through evaluate, compare and patch, with the model's outputs replayed.
"""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from common import keep
from scipy import stats
from torch import Tensor

import mechstat

N_SCORED, N_PATCHED = 4096, 512
HEAD = [mechstat.Component("head", 0, 0)]


class Replay(mechstat.Task):
    """Each episode is two numbers, which `adder` sums, and the LLR."""

    output = mechstat.Binary()
    form = mechstat.Vectors(dim=2, length=1)

    def oracle(self, episodes: mechstat.Episodes) -> Tensor:
        return episodes.latents["llr"][:, None, None]


@torch.no_grad()
def adder() -> mechstat.Model:
    """The first number reaches the output directly, and the second through the only head."""
    config = {"n_layers": 1, "d_model": 2, "n_heads": 1, "attn_only": True, "normalization_type": None}
    model = mechstat.Model.from_config(config, Replay())
    for weight in model.parameters():
        weight.zero_()
    model.embed.W_x[:] = torch.eye(2)
    model.blocks[0].attn.W_V[0, 1, 0] = model.blocks[0].attn.W_O[0, 0, 0] = model.W_U[0, 0] = 1
    return model


@torch.no_grad()
def base_source_and_patched(model: mechstat.Model, episodes: mechstat.Episodes, layer: int, head: int) -> Tensor:
    source, name = model.task.counterfactuals()["flip_labels"](episodes, None), f"blocks.{layer}.attn.hook_z"
    stored = []
    with model.hooks([(name, lambda z, hook: stored.append(z[:, :, head].clone()))]):
        s = model.predict(source)

    def patch(z: Tensor, hook: object) -> None:
        z[:, :, head] = stored[0]

    with model.hooks([(name, patch)]):
        p = model.predict(episodes)
    return torch.stack([model.predict(episodes), s, p])[..., 0, 0]


def coverage(name: str, population: int, repeats: int) -> pd.DataFrame:
    model = mechstat.load(name)
    effects = mechstat.patch(model, model.task, "flip_labels", n=64).table.query("metric == 'recovered'")
    layer, head = effects.loc[effects["value"].idxmax(), ["layer", "head"]]
    episodes = model.task.sample(population, seed=1)
    b, s, p = torch.cat(
        [base_source_and_patched(model, episodes[i : i + 128], layer, head) for i in range(0, population, 128)], 1
    )
    llr = model.task.oracle(episodes)[:, 0, 0]
    truth = {
        "accuracy": ((b > 0) == episodes.targets[:, 0]).double().mean().item(),
        "pearson": stats.pearsonr(b.double(), llr).statistic,
        "spearman": stats.spearmanr(b, llr).statistic,
        "recovered": (((p - b) * (s - b)).sum() / (s - b).square().sum()).item(),
    }
    base, source = (
        mechstat.Episodes({"x": torch.stack(numbers, 1)[:, None]}, episodes.targets, {"llr": llr})
        for numbers in ((b, torch.zeros_like(b)), (s - (p - b), p - b))
    )
    replayer, task, rng, covered = adder(), Replay(), np.random.default_rng(0), defaultdict(list)
    for _ in range(repeats):
        scored, patched = (torch.from_numpy(rng.integers(population, size=n)) for n in (N_SCORED, N_PATCHED))
        results = [
            mechstat.evaluate(replayer, task, episodes=base[scored]),
            mechstat.compare(replayer, task, episodes=base[scored]),
            mechstat.patch(replayer, task, source[patched], together=HEAD, episodes=base[patched]),
        ]
        table = pd.concat([result.table for result in results]).drop_duplicates("metric").set_index("metric")
        for metric, value in truth.items():
            covered[metric].append(table.loc[metric, "low"] <= value <= table.loc[metric, "high"])
    return pd.DataFrame({"model": name, "metric": m, "truth": truth[m], "coverage": np.mean(covered[m])} for m in truth)


if __name__ == "__main__":
    keep(
        "coverage", pd.concat([coverage(name, population=100_000, repeats=1000) for name in ("mean-shift", "variance")])
    )
