"""The data behind the page's attention viewer."""

import base64
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from mechstat.analysis.engine.mixing import are_probabilities
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, require
from mechstat.core.forms import Form, Labelled, Tokens
from mechstat.core.task import Task
from mechstat.subject.layout import Layout
from mechstat.subject.subject import Subject

_MOST_EPISODES = 4
# The level of a signed weight of 0, with as many levels on either side. patterns.js has the same number.
_ZERO_LEVEL = 127


@torch.no_grad()
def attention_data(model: Subject, task: Task, seed: int, most_bytes: int) -> dict[str, Any] | None:
    """Patterns `[episode, layer, head, dest, source]`, a byte each. Large ones keep their last rows only.

    Patterns that are not rows of probabilities come with `scales`, the largest weight of each in absolute value.
    """
    if "pattern" in model.shape.hidden:
        return None
    episodes = task.sample(_MOST_EPISODES, seed)
    layout, n_layers, n_heads = model.layout(episodes), model.shape.n_layers, model.shape.n_heads
    row_bytes = n_layers * n_heads * layout.n_positions
    n_episodes = min(_MOST_EPISODES, max(1, most_bytes // (row_bytes * layout.n_positions)))
    n_rows = min(layout.n_positions, max(1, most_bytes // row_bytes))
    sites = model.shape.sites("pattern")
    try:
        patterns = model.capture(episodes[:n_episodes], sites).activations
    except Unavailable:  # the page's list of skipped analyses gives the reason, under head_scores
        return None
    stacked = torch.stack([patterns[site][:, :, -n_rows:] for site in sites], 1).cpu()
    if are_probabilities(stacked):
        # The square root spends the 256 levels where attention over a long context lies: near zero.
        levels, scales = (stacked.clamp(0, 1).sqrt() * 255).round().to(torch.uint8), None
    else:
        levels, scales = _signed_levels(stacked)
    return {
        "shape": list(levels.shape),
        "levels": base64.b64encode(levels.numpy().tobytes()).decode(),
        "scales": scales,
        "labels": [position_labels(task.form, layout, episodes[index]) for index in range(n_episodes)],
    }


def _signed_levels(
    patterns: Float[Tensor, "episode layer head dest source"],
) -> tuple[UInt8[Tensor, "episode layer head dest source"], list[list[list[float]]]]:
    """Even steps from minus to plus each pattern's scale, and those scales."""
    require(patterns.isfinite().all(), "The model's attention patterns hold NaN or infinite values.")
    scales = patterns.abs().amax((-2, -1))
    fractions = patterns / scales.where(scales > 0, 1)[..., None, None]
    return (_ZERO_LEVEL * (1 + fractions)).round().to(torch.uint8), scales.tolist()


def position_labels(form: Form, layout: Layout, episode: Episodes) -> list[str]:
    """The layout's names for the positions, with the token or class that one episode has there."""
    labels = list(layout.labels)
    if layout.examples is None:
        return labels
    if isinstance(form, Tokens):
        shown, holders = episode.inputs["tokens"][0].long().tolist(), layout.groups.get("token")
        for position in holders or layout.query_positions():
            labels[position] += f"={shown[layout.examples[position]]}"
    if isinstance(form, Labelled):
        classes = [*episode.inputs["context_y"][0].long().tolist(), f"{int(episode.targets[0, 0])}, unseen"]
        labels = [
            f"{name} ({classes[of]})" if of >= 0 else name for name, of in zip(labels, layout.examples, strict=True)
        ]
    return labels
