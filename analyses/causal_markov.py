"""Which components of markov-1-3 carry the decision between the two orders?"""

from functools import partial
from itertools import product

import pandas as pd
import torch
from common import keep, rows
from torch import Tensor

import mechstat

LAST_32 = slice(-32, None)
model = mechstat.load("markov-1-3")
task = model.task
with torch.no_grad():
    _, others = model.run_with_cache(
        task.sample(256, seed=1), names_filter=lambda name: name.endswith(("_z", "mlp_out"))
    )


def weight_on_order_1(component: str) -> pd.DataFrame:
    """Bayes gives about 1 on order-1 chains and 0 on order-3 chains. Losing the decision closes that gap."""
    weighed = mechstat.occam(model, task, n=256, queries=LAST_32, by="order")
    return rows(weighed, "weight", ablated=component).query("hypothesis == 'order_1'")


def to_mean(activation: Tensor, hook: object, name: str, head: int | slice) -> None:
    activation[:, :, head] = others[name].mean(0)[:, head]


tables = [weight_on_order_1("nothing")]
for layer, head in product(range(model.cfg.n_layers), [*range(model.cfg.n_heads), None]):
    name = f"blocks.{layer}." + ("hook_mlp_out" if head is None else "attn.hook_z")
    with model.hooks([(name, partial(to_mean, name=name, head=slice(None) if head is None else head))]):
        tables.append(weight_on_order_1(f"L{layer} MLP" if head is None else f"L{layer}H{head}"))
keep("causal_order_ablation", pd.concat(tables))

keep("causal_order_heads", rows(mechstat.head_scores(model, task, n=64), "previous_token", "induction"))
probed = mechstat.probe(model, task, "order_posterior", n=1024, queries=LAST_32)
keep("causal_order_probe", rows(probed, "r2", "r2_untrained"))
sites = [f"blocks.{layer}.hook_resid_{place}" for layer in (1, 2) for place in ("mid", "post")]
swapped = mechstat.interchange(model, task, "order_posterior", sites, rank=2, n=256, queries=LAST_32)
keep("causal_order_interchange", rows(swapped, "explained", "recovered"))
