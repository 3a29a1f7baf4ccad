"""The tuned lens's affine maps (Belrose et al., 2023), each fitted to match the model's own output."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.study import Study
from mechstat.core.outputs import Prediction
from mechstat.subject.sites import Site

Rows = Float[Tensor, "episode query d_model"]

_ROWS, _MIN_EPISODES, _ITERATIONS = 4096, 256, 60
# Keeps a map near the identity in directions that the data don't settle.
_PENALTY = 1e-5


def fit_translators(study: Study) -> dict[Site, Callable[[Rows], Rows]]:
    """The last site needs none: it is the output already."""
    study.note_fresh_draws("The episodes that the maps are fitted on")
    model, sites = study.model, study.model.residual_sites()[:-1]
    n_episodes = max(_MIN_EPISODES, _ROWS // len(study.queries))
    stride = -(-n_episodes * len(study.queries) // (2 * _ROWS))
    rows: dict[Site, list[Tensor]] = {site: [] for site in sites}
    outputs = []
    for index, episodes in enumerate(study.other_episodes(n_episodes, "tuned lens")):
        with torch.no_grad():
            prediction, streams = model.capture(episodes, sites)
        # Every stride-th row, from a start that moves so that all queries are met.
        episode, query = torch.meshgrid(torch.arange(len(episodes)), torch.arange(len(study.queries)), indexing="ij")
        kept = (episode + query + index) % stride == 0
        outputs.append(prediction[:, study.queries][kept])
        for site in sites:
            rows[site].append(streams[site][:, study.query_positions][kept])
    return {site: _fit(study, torch.cat(rows[site])[None], torch.cat(outputs)[None]) for site in sites}


def _fit(study: Study, resid: Rows, output: Prediction) -> Callable[[Rows], Rows]:
    mean = resid.mean(1)
    variances, directions = torch.linalg.eigh(resid[0].T.cov(correction=0).double())
    # L-BFGS converges in far fewer iterations on whitened inputs.
    whiten = (directions * (variances + 1e-4 * variances.mean() + 1e-12).rsqrt()).to(resid)
    weight, bias = (torch.zeros_like(like, requires_grad=True) for like in (whiten, mean))
    whitened = (resid - mean) @ whiten
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        reading = study.model.read_out(resid + whitened @ weight + bias)
        loss = study.output.distance(output, reading).mean() + _PENALTY * weight.square().mean()
        # Not backward(), which would leave gradients on the model's weights.
        weight.grad, bias.grad = torch.autograd.grad(loss, [weight, bias])
        return loss.detach()

    optimiser.step(closure)
    matrix, offset = (whiten @ weight).detach(), bias.detach()
    return lambda rows: rows + (rows - mean) @ matrix + offset
