"""Where heads of the well-known kinds would attend."""

import torch
from jaxtyping import Bool
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.forms import Form, Labelled, Tokens
from mechstat.transformer.embeddings import Layout

Mask = Bool[Tensor, "#episode dest source"]


def attention_targets(form: Form, layout: Layout, episodes: Episodes) -> dict[str, Mask]:
    """For each kind of head that makes sense on this form, the sources that each position would pick."""
    position = torch.arange(layout.n_positions)
    distance = (position[:, None] - position)[None]
    targets = {"self": distance == 0, "previous_token": distance == 1}
    if isinstance(form, Tokens):
        tokens = torch.full((len(episodes), layout.n_positions), -1)
        tokens[:, layout.queries] = episodes.inputs["tokens"].long()
        same = (tokens[:, :, None] == tokens[:, None]) & (tokens[:, None] >= 0) & (distance > 0)
        targets["duplicate_token"] = same
        targets["induction"] = same.roll(1, dims=2)
    if isinstance(form, Labelled):
        example = position * form.n_context // (layout.n_positions - 1)
        labels = torch.cat([episodes.inputs["context_y"].long(), episodes.targets.long()], 1)[:, example]
        other_example = (example[:, None] != example) & (example < form.n_context)
        targets["same_label"] = (labels[:, :, None] == labels[:, None]) & other_example
    return targets


def position_labels(form: Form, layout: Layout, episode: Episodes) -> list[str]:
    """The layout's names for the positions, with the token or class that one episode has there."""
    labels = list(layout.labels)
    if isinstance(form, Tokens):
        tokens = episode.inputs["tokens"][0].long().tolist()
        labels[layout.queries] = [f"{name}={token}" for name, token in zip(labels[layout.queries], tokens, strict=True)]
    if isinstance(form, Labelled):
        classes = [*episode.inputs["context_y"][0].long().tolist(), int(episode.targets[0, 0])]
        step = (layout.n_positions - 1) // form.n_context
        labels = [f"{name} ({classes[position // step]})" for position, name in enumerate(labels)]
    return labels
