"""198 patches by layer and position, against TransformerLens's own sweep. Run it on a quiet machine."""

from statistics import median

import numpy as np
import torch
from timing import ratio, times
from transformer_lens.patching import get_act_patch_block_every

import mechstat

model = mechstat.load("mean-shift")
base = model.task.sample(128)
source = model.task.counterfactuals()["flip_labels"](base, np.random.default_rng(0))
answers = {}


@torch.no_grad()
def transformer_lens() -> None:
    b, (s, cache) = model(base)[:, -1], model.run_with_cache(source)
    change = s[:, -1] - b
    recovered = get_act_patch_block_every(
        model, model.to_tokens(base), cache, lambda p: ((p[:, -1] - b) * change).sum() / change.square().sum()
    )
    answers["theirs"] = recovered.flatten().numpy()


def ours() -> None:
    table = mechstat.patch(model, model.task, source, ["resid_pre", "attn_out", "mlp_out"], episodes=base).table
    answers["ours"] = table.loc[table["metric"] == "recovered", "value"].to_numpy()


seconds = times({"TransformerLens": transformer_lens, "mechstat": ours}, rounds=5)
print(f"{len(answers['ours'])} patches on {len(base)} pairs, {torch.get_num_threads()} threads")
print(*(f"{name}: {median(values):.2f} s" for name, values in seconds.items()), sep="\n")
print(f"times faster, intervals included: {ratio(seconds['TransformerLens'], seconds['mechstat'])}")
print(f"largest difference: {np.abs(answers['ours'] - answers['theirs']).max():.1e}")
