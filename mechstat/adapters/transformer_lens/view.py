"""How a HookedTransformer or a TransformerBridge is run. Its hooks and config don't always mean what they say."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mechstat.adapters.hooked.backend import HookedBackend
from mechstat.adapters.hooked.calling import Reading
from mechstat.adapters.hooked.live import View
from mechstat.adapters.hooked.readout import NoReadout, Readout
from mechstat.adapters.hooked.trials import Trials, agree
from mechstat.adapters.hooked.writes import WRITES
from mechstat.adapters.temporary import roots
from mechstat.adapters.transformer_lens.runner import HookPointRunner
from mechstat.adapters.transformer_lens.temporary import watched_by_user
from mechstat.adapters.transformer_lens.weights import HookedWeights, output_cap_of
from mechstat.adapters.vocabulary import TokenIds
from mechstat.core.errors import Unavailable, require
from mechstat.core.hooks import is_hooked
from mechstat.subject.layout import ALL_ROWS
from mechstat.subject.shape import Shape
from mechstat.subject.sites import Site

_NO_READOUT = NoReadout(
    "This model's output is not just its final norm and unembedding applied to the last residual stream, so a stream "
    "can't be read as a prediction."
)


@torch.no_grad()
def view_of_lens_model(model: Any, symbols: list[int], outputs: list[int], probe: TokenIds) -> View:
    """`symbols` are the tokens that stand for the task's, and `outputs` the logits that make up a prediction."""
    require(
        model.W_E.dtype == torch.float32,
        f"The analyses work in float32, and this model is in {model.W_E.dtype}. Load it with dtype=torch.float32.",
    )
    shape, reading = _shape(model.cfg), Reading(positions_first=False, only_at=None, columns=outputs)
    writes = [kind for kind in WRITES if kind in shape.site_kinds() and str(Site(kind, 0)) in model.hook_dict]
    trials = Trials(HookPointRunner(model, shape), reading, probe, ALL_ROWS, writes)
    with suppress(Unavailable):
        if "resid_mid" in shape.site_kinds() and not trials.carries_all(Site("resid_mid", 0)):
            trials.runner = HookPointRunner(model, shape, skip_avoids_resid_mid=True)
    readout = _readout(model, outputs, trials)
    weights = partial(HookedWeights, model, symbols, outputs, trials, readout)
    return View(HookedBackend(trials, shape, readout, weights), trials)


def _shape(cfg: Any) -> Shape:
    return Shape(
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        d_model=cfg.d_model,
        d_head=cfg.d_head,
        d_mlp=cfg.d_mlp or 0,
        d_out=cfg.d_vocab_out,
        causal=cfg.attention_dir == "causal",
        has_mlps=not cfg.attn_only,
        parallel=cfg.parallel_attn_mlp,
    )


def _readout(model: Any, outputs: list[int], trials: Trials) -> Readout | NoReadout:
    # A torch hook on a part that holds all the blocks may change what comes after them.
    is_enclosed = any(model.blocks[-1] in set(part.modules()) - {part} for part in watched_by_user(model))
    if len(model.W_U) != model.cfg.d_model or is_enclosed or any(root._forward_hooks for root in roots(model)):
        return _NO_READOUT
    norms = [norm] if (norm := getattr(model, "ln_final", None)) is not None else []
    readout = Readout(model, norms, model.W_U[:, outputs], model.b_U[outputs], output_cap_of(model))
    if is_hooked(model.unembed):
        picking = F.one_hot(torch.tensor(outputs), model.W_U.shape[1]).T.to(readout.W_U)
        readout = replace(readout, layers=[*norms, model.unembed], W_U=picking, b_U=0 * readout.b_U)
    with trials.runner.as_built():
        reading = readout(trials.read(trials.runner.last, {}))
    return readout if agree(reading, trials.prediction, tolerance=1e-5) else _NO_READOUT
