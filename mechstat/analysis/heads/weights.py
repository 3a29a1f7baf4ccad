"""What the weights alone say about each head: its OV and QK circuits. Norms and biases are ignored."""

from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.answers import largest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import describe, tidy
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, require
from mechstat.core.forms import Labelled
from mechstat.core.queries import Queries
from mechstat.core.randomness import rng_for
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.intervals import TAIL
from mechstat.stats.metrics import CORRELATION, Metric, stored_bounds
from mechstat.subject.subject import Subject, check_subject

_NULL_DRAWS = 4000


@entry_point
def ov_alignment(
    model: Subject,
    task: Task | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The `cosine` between the label's embedding, sent through a head's W_V W_O, and the readout.

    With several outputs it is the mean over them. `meta["random_band"]` holds 95% of the values that
    heads writing in random directions would give. No episodes are used, so `n`, `episodes` and `queries`
    change nothing.
    """
    _check(model, task, by)
    labels, readouts = _label_circuit(model)
    W_V, W_O = (model.backend.weights.of_heads(name).cpu().double() for name in ("W_V", "W_O"))
    values = einsum(labels, W_V, "out model, layer head model d -> layer head out d")
    cosines = F.cosine_similarity(values @ W_O, readouts, dim=-1, eps=1e-30).mean(-1)
    band = _random_band(labels, readouts, seed)
    rows = [
        {"layer": layer, "head": head, "metric": "cosine", "value": float(cosines[layer, head])}
        for layer, head in np.ndindex(*cosines.shape)
    ]
    shared: dict[str, Any] = {"title": "OV alignment with the readout", "metrics": ("cosine",), "value_title": "cosine"}
    caption = "A positive head copies the labels to which it gives a positive weight towards the answer."
    views = {
        "heatmap": Chart(kind="heatmap", axes=("head", "layer"), caption=caption, **shared),
        "dots": Chart(
            kind="dots",
            axes=("layer", "head"),
            baseline=band,
            caption=f"{caption} The grey band holds 95% of random directions.",
            **shared,
        ),
    }
    notes = [*model.meta.get("notes", []), f"Random directions give {band[0]:.2f} to {band[1]:.2f}, 95% of the time."]
    meta = describe("ov_alignment", model, task) | {"seed": int(seed), "random_band": list(band), "notes": notes}
    meta["bounds"] = stored_bounds([Metric("cosine", bounds=CORRELATION)])
    table = tidy(rows)
    return Result(table, meta | {"answer": largest(table, "cosine")}, views)


def _label_circuit(model: Subject) -> tuple[Float[Tensor, "out d_model"], Float[Tensor, "out d_model"]]:
    """For each output, the direction in which its label is embedded and that in which it is read."""
    weights, encoding = model.backend.weights, model.encoding
    W_U, _ = weights.unembedding()
    labels, readouts = weights.label_directions(), encoding.output.centre(W_U).T
    if isinstance(encoding.form, Labelled) and (len(labels), len(readouts)) == (1, 2):
        readouts = readouts[1:] - readouts[:1]
    if labels.shape != readouts.shape:
        raise Unavailable("This model's outputs are not its input labels or tokens, so no label is copied.")
    return labels.cpu().double(), readouts.cpu().double()


def _random_band(
    labels: Float[Tensor, "out d_model"], readouts: Float[Tensor, "out d_model"], seed: int
) -> tuple[float, float]:
    """The spread of the mean cosine when a random rotation stands in for W_V W_O."""
    # Only the rotation's action on the labels' span matters, which is a random orthonormal frame.
    coordinates = torch.linalg.qr(labels.T).R.T
    draws = max(200, min(_NULL_DRAWS, 2**22 // (labels.shape[1] * coordinates.shape[1])))
    gaussian = rng_for(seed, "random directions").standard_normal((draws, labels.shape[1], coordinates.shape[1]))
    frames, triangles = torch.linalg.qr(torch.from_numpy(gaussian))
    frames = frames * triangles.diagonal(dim1=1, dim2=2).sign()[:, None]
    cosines = F.cosine_similarity(coordinates @ frames.mT, readouts, dim=-1).mean(-1)
    half_width = float(cosines.abs().quantile(1 - 2 * TAIL))
    return -half_width, half_width


@entry_point
def qk_circuit(
    model: Subject,
    task: Task | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Each head's attention `score` from one embedded token or input feature (`dest`) to another (`source`).

    Past the first layer this is only the part of the score that comes straight from the embedding.
    """
    _check(model, task, by)
    names, directions = model.backend.weights.input_directions()
    W_Q, W_K = (model.backend.weights.of_heads(name).cpu().double() for name in ("W_Q", "W_K"))
    directions = directions.cpu().double()
    rule = model.backend.weights.score_rule()
    scores = (directions @ W_Q) @ (directions @ W_K).mT / W_Q.new_tensor(rule.scales)[:, None, None, None]
    notes = list(model.meta.get("notes", []))
    if rule.is_rotary:
        notes.append("Rotary positions turn the queries and keys, so these are the scores at distance 0 only.")
    if rule.cap:
        notes.append(f"These are the scores before the model caps them at ±{rule.cap:g}.")
    places = product(range(W_Q.shape[0]), range(W_Q.shape[1]), names, names)
    rows = [
        {"layer": layer, "head": head, "dest": dest, "source": source, "metric": "score", "value": score}
        for (layer, head, dest, source), score in zip(places, scores.flatten().tolist(), strict=True)
    ]
    chart = Chart(
        kind="heatmap",
        title="QK circuits on the embedding",
        caption="A diagonal stripe is a dot-product kernel, or attention to the same token.",
        metrics=("score",),
        value_title="attention score",
        axes=("source", "dest"),
        axis_titles=("attended to", "attending"),
    )
    meta = describe("qk_circuit", model, task) | {"notes": notes}
    return Result(tidy(rows), meta, {"heatmap": chart})


def _check(model: Subject, task: Task | None, by: By) -> None:
    check_subject(model)
    require(by is None, "This analysis reads the weights alone, so there is nothing to group by.")
    if task is not None:
        model.check_fits(task)
